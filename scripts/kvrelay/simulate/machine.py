"""What a simulation needs to know of the hardware, whether it was measured or worked out."""

from dataclasses import dataclass
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from kvrelay.common.engine.step import StepPlan
from kvrelay.common.protocol.step_times import Seconds, StepTimes


class LinkSpeed(Struct, frozen=True, kw_only=True):
    latency_s: Seconds  # of each transfer, whatever its size
    bytes_per_s: Annotated[float, Meta(gt=0)]  # into or out of one worker, over all its links


@dataclass(frozen=True, kw_only=True)
class WindowTimes:
    """The windowed layers' attention. `StepTimes` has no term that stops growing at a window."""

    window: int
    context_token_s: float
    attention_pair_s: float

    def seconds(self, plan: StepPlan) -> float:
        decodes, window = plan.num_decodes, self.window
        tokens = sum(min(start + 1, window) for start in plan.starts[:decodes])
        pairs = sum(
            self._pairs(start + count) - self._pairs(start)
            for start, count in zip(plan.starts[decodes:], plan.counts[decodes:], strict=True)
        )
        return tokens * self.context_token_s + pairs * self.attention_pair_s

    def _pairs(self, tokens: int) -> int:
        """Those of a sequence's first tokens."""
        within = min(tokens, self.window)
        return within * (within + 1) // 2 + (tokens - within) * self.window


@dataclass(frozen=True, kw_only=True)
class WorkerModel:
    """One worker's speed and memory."""

    step_times: StepTimes
    pool_tokens: int
    token_bytes: int  # with each of the model's KV heads once
    link: LinkSpeed | None  # None: unknown
    bounded_blocks: int = 0
    bounded_block_bytes: int = 0  # with each head once
    window_times: WindowTimes | None = None  # added to `step_times`
    threads: int = 1
    lends_cores: bool = False  # `threads` is then all the host's cores


class Machine(Protocol):
    """A kind of hardware, with one model on it."""

    @property
    def name(self) -> str: ...

    @property
    def on_gpu(self) -> bool: ...

    @property
    def cores(self) -> int:
        """Those that its workers share; 0 on GPUs."""

    def parallel_sizes(self) -> list[int]:
        """The tensor-parallel sizes whose speed it can tell, ascending."""

    def worker(self, size: int, workers: int, ranks: int) -> WorkerModel:
        """A worker of `size` ranks, in a cluster with that many workers and ranks in all."""

    def is_roomy(self, model: WorkerModel, size: int) -> bool:
        """Whether the pool is large enough for the worker's size to be chosen without a flag."""
