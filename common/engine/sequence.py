"""One choice of one job, as a worker's engine tracks it."""

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.common.engine.matcher import Matcher
from kvrelay.common.protocol.keys import chained_keys
from kvrelay.common.protocol.request import Fork, Job, Logprobs, Token

if TYPE_CHECKING:
    from kvrelay.common.engine.bounded import Holding


class State(enum.Enum):
    COMPILING = enum.auto()  # waits for its grammar to compile, and to read the output so far
    WAITING = enum.auto()
    RECEIVING = enum.auto()  # has a running slot and blocks, which another worker fills
    RUNNING = enum.auto()
    ENDED = enum.auto()


class SequenceHooks:
    """A role's callbacks for one sequence. The base class, for no hand-over, does nothing."""

    def held_back(self, sequence: "Sequence") -> bool:
        """Whether the prompt must wait: while it does, it is neither admitted nor computed."""
        return False

    def admitted(self, sequence: "Sequence") -> None:
        """The sequence has a running slot and its blocks, with the KV of `computed` tokens."""

    def chunk_done(self, sequence: "Sequence") -> None:
        """A prefill chunk's KV is in the pool, and its sampled token, if any, has been sent."""

    def revoke(self, sequence: "Sequence") -> None:
        """End this reservation: a sequence with a lower `sort_key` needs its blocks."""

    def ended(self, sequence: "Sequence") -> None:
        """The sequence has finished or been cancelled. A last chunk's `chunk_done` comes first."""


class SortKey(NamedTuple):
    """The lowest is admitted first and preempted last."""

    priority: int
    surplus: bool  # beyond its request's fair share
    arrival: int
    job: int
    choice: int


@dataclass(eq=False, slots=True)
class Family:
    """A job's choices on this worker. They have one copy of the prompt, its keys and its KV."""

    job: Job
    keys: list[bytes]  # of the prompt's leading full blocks
    choices: dict[int, "Sequence"] = field(default_factory=dict)
    admitted: int = 0  # choices that have a running slot
    # Held while there are several choices: the KV of all the prompt's tokens but the last.
    blocks: list[int] | None = None
    # With a bounded pool, `blocks` end at the prompt's checkpoint, and these are its blocks there.
    bounded: dict[int, int] | None = None


class Sequence:
    """Tokens and a count of those computed, which prefill, cache hits and received KV advance."""

    __slots__ = (
        "admitted_s", "blocks", "borrowed", "bounded", "cached_tokens", "choice", "computed",
        "copy_from", "created_s", "decoding", "family", "finished", "forks", "hooks", "job", "keys",
        "last_step", "length", "mask", "mask_late", "matcher", "max_len", "output", "patience",
        "prefill_only", "prefill_reported", "prompt_len", "prompt_logprobs", "published", "remote",
        "row", "samples_in_flight", "scheduled", "sort_key", "state", "stop_at", "stop_ids",
        "uncached", "unsent",
    )  # fmt: skip

    def __init__(
        self,
        family: Family,
        choice: int,
        output: list[int],
        priority: int,
        hooks: SequenceHooks,
        now_s: float,
    ) -> None:
        self.family = family
        self.job = job = family.job
        self.choice = choice
        self.sort_key = SortKey(priority, False, job.arrival, job.id, choice)
        self.hooks = hooks
        self.state = State.COMPILING
        self.remote = False  # its KV is to come from another worker
        self.prefill_only = False  # its KV is to go to another worker

        self.output = list(output)
        self.prompt_len = len(job.prompt)
        self.length = self.prompt_len + len(output)
        self.max_len = self.prompt_len + job.sampling.max_tokens
        self.stop_at = self.max_len  # this worker stops at this many tokens
        self.stop_ids = frozenset(job.sampling.stop_token_ids)
        self.finished = False
        self.forks: list[Fork] = []  # choices that start once the prompt's KV is here

        self.matcher: Matcher | None = None
        self.mask: bytes | None = b""  # for its next token. None: the matcher is working on it
        self.mask_late = False  # no step waits for its masks, until one comes in time again
        self.unsent: Token | None = None  # until the matcher says whether it ends the choice
        self.prompt_logprobs: list[Logprobs] | None = None  # set while they are being computed

        self.uncached = 0  # tokens that the prefix cache lacked when it joined the queue
        self.patience = 0  # see prompt_order.py
        self.computed = 0  # tokens whose KV is in the pool
        self.scheduled = 0  # the same, counting steps in flight
        self.samples_in_flight = 0  # not yet in `tokens`
        self.decoding = False
        self.last_step = -1  # the last one in which it decoded
        self.row = -1
        self.blocks: list[int] = []
        self.borrowed = 0  # leading blocks that its family holds for it
        self.bounded: Holding | None = None  # while it is admitted, if there is a bounded pool
        self.copy_from: int | None = None  # a fork's held source for its partial last block
        self.keys: list[bytes] = []  # those that follow its family's
        self.published = 0  # leading blocks that have been offered to the prefix cache

        self.prefill_reported = False  # the proxy needs no `Prefilled` message
        self.cached_tokens = 0
        self.created_s = now_s
        self.admitted_s: float | None = None

    @property
    def interrupted(self) -> bool:
        """It was streaming until a preemption or a failover took its KV."""
        return bool(self.output)

    @property
    def admitted(self) -> bool:
        return self.state is State.RUNNING or self.state is State.RECEIVING

    @property
    def has_next_mask(self) -> bool:
        return self.mask is not None and not self.samples_in_flight

    @property
    def leaving(self) -> bool:
        """It has its last token here, which waits for the matcher. A hand-over needs its blocks."""
        return self.unsent is not None and self.length == self.stop_at

    @property
    def standing(self) -> tuple[int, bool]:
        """Lower is better. To be admitted, a sequence preempts those of a worse standing."""
        return self.sort_key[:2]

    @property
    def needs_no_prefill(self) -> bool:
        """Of a waiting sequence: it is a reservation, or a fork that starts with a decode."""
        family = self.family
        rewinds = family.blocks is not None and family.bounded is None
        return self.remote or (rewinds and not self.output)

    @property
    def keeps_checkpoint(self) -> bool:
        """With a bounded pool: other choices, here or elsewhere, will start from its checkpoint."""
        family, later = self.family, self.job.forks if self.prefill_only else self.forks
        return family.blocks is None and (len(family.choices) > 1 or bool(later))

    @property
    def held_back(self) -> bool:
        """Of a waiting sequence: its role says so, or another choice is computing the prompt."""
        family = self.family
        return (family.admitted > 0 and family.blocks is None) or self.hooks.held_back(self)

    def append(self, token: int) -> None:
        self.output.append(token)
        self.length += 1

    def tokens(self, start: int, stop: int) -> list[int]:
        edge = self.prompt_len
        return self.job.prompt[start:stop] + self.output[max(0, start - edge) : max(0, stop - edge)]

    def block_keys(self, start: int, stop: int, block_size: int) -> list[bytes]:
        """Of these blocks, which must be full. Each is hashed once."""
        shared, own, edge = self.family.keys, self.keys, self.prompt_len // block_size
        if (known := len(shared) + len(own)) < stop:
            previous = (own or shared)[-1] if known else None
            tokens = self.tokens(known * block_size, stop * block_size)
            keys = chained_keys(previous, tokens, block_size, self.job.cache_salt)
            lacking = edge - len(shared)
            shared += keys[:lacking]
            own += keys[lacking:]
        return shared[start:stop] + own[max(0, start - edge) : max(0, stop - edge)]
