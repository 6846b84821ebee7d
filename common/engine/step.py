"""The contract between the engine, which decides a step, and the runner, which computes it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.common.protocol.request import Logprobs, Sampling
from kvrelay.common.protocol.step_times import StepWork

STEPS_IN_FLIGHT = 2
FED_FORWARD = -1  # in place of a token: the one last sampled in this row, still on the device


@dataclass(slots=True)
class RowSetup:
    """Gives a row of the runner's state to a sequence, and resets all that the row held."""

    row: int
    sampling: Sampling
    choice: int
    prompt_len: int
    tokens: list[int]  # prompt and output so far, to rebuild penalties from; else it may be empty
    blocks: list[int]  # the start of the row's block table


@dataclass(slots=True)
class PromptScoring:
    """A request for the log-probabilities of the tokens that follow a chunk's tokens."""

    entry: int
    targets: list[int]  # targets[i] follows the entry's token i; the last token may have none
    alternatives: int


@dataclass(slots=True)
class StepPlan:
    """One step, never changed once the runner has it.

    Setups, then table writes, then block copies take effect before the model runs. Entry i runs
    `counts[i]` tokens of row `rows[i]` from position `starts[i]`. The first `num_decodes` entries
    have one token each. The next `num_verifies` have a sequence's last token and then its drafts.
    Every token of both kinds is sampled. A verify leaves no token to be fed forward.
    """

    setups: list[RowSetup] = field(default_factory=list)
    table_writes: list[tuple[int, int, int]] = field(default_factory=list)  # row, index, block
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # source, destination
    # As table writes, for the bounded pool's tables, which `Batch` describes. A setup leaves those.
    bounded_writes: list[tuple[int, int, int]] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # index in tokens, bounded block
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of all entries; a decode's may be FED_FORWARD
    num_decodes: int = 0
    num_verifies: int = 0
    sampled_chunks: list[int] = field(default_factory=list)  # later entries that are sampled too
    scorings: list[PromptScoring] = field(default_factory=list)
    work: StepWork = StepWork()  # noqa: RUF009 - immutable

    @property
    def first_chunk(self) -> int:
        return self.num_decodes + self.num_verifies


@dataclass(slots=True)
class StepResult:
    """Samples are in the order of the decodes, the verifies' tokens and the sampled chunks."""

    tokens: list[int]
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by sample, where asked for
    scores: list[list[Logprobs]] = field(default_factory=list)  # for each of the plan's scorings


class Runner(Protocol):
    """Runs steps in the order given, without making the caller wait for the device.

    Calls alternate: `forward(plan)`, `sample(plan, ...)`. At most two steps are unfinished.
    """

    @property
    def num_blocks(self) -> int: ...

    @property
    def bounded_blocks(self) -> int:
        """In the pool of windows or recurrent states; 0 if the model has neither."""

    @property
    def max_model_len(self) -> int: ...

    def forward(self, plan: StepPlan) -> None:
        """Start the model on a step."""

    def sample(self, plan: StepPlan, masks: dict[int, bytes]) -> Future[StepResult]:
        """Start sampling that step.

        `masks` gives, by sample, the tokens that a grammar allows: bit `t % 8` of byte `t // 8`,
        in at least `ceil(vocab_size / 8)` bytes. Once the future is done, the step's KV is in
        the pool, where any thread or stream may read it, and the step touches no block again.
        """
