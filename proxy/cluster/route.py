"""The workers that a job goes to."""

from dataclasses import dataclass

from kvrelay.common.protocol.step_times import StepWork
from kvrelay.proxy.cluster.links import LinkHandle
from kvrelay.proxy.cluster.workers import WorkerHandle


@dataclass(eq=False, slots=True)
class Route:
    prefiller: WorkerHandle
    decoder: WorkerHandle
    link: LinkHandle | None = None  # None: one worker prefills and decodes
    prefill: StepWork = StepWork()  # noqa: RUF009 - immutable. What the prefiller will compute
    fallback: bool = False  # one worker prefills and decodes only because no link is up
    optional: bool = False  # one worker does both against its role, if `auto` so chooses

    @property
    def keeps(self) -> bool:
        """Whether `auto` has a prefill worker decode the job too."""
        return self.optional and self.decoder.role == "prefill"


def prefill_work(length: int, uncached: int) -> StepWork:
    uncached = max(1, uncached)  # the last token is always computed
    return StepWork().with_chunk(length - uncached, uncached, sampled=True)
