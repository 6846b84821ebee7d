"""The cluster's load over a window: the evidence for the verdict and the suggestions."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from kvrelay.common.config import Role
from kvrelay.proxy.observe.report import Phases, ProxyReport

SATURATED = 0.85  # a fraction of the time, of the running slots, of the KV pool or of the cores
QUEUE = 0.5  # requests waiting, on average
LARGE_BATCH = 4.0  # sequences on one worker; with fewer, slow steps have another cause
LARGE_BATCH_SLOWDOWN = 2.0
LAGGING_MS = 25.0


def streams_dominate(streams: float, others: float) -> bool:
    """Whether streams hold enough of a worker's slots or pool to be why it has no room."""
    return streams > 0 and streams >= others / 2


@dataclass(frozen=True)
class Absences:
    """The workers that the cluster should have and that take no work now, by role."""

    supervised: bool = False  # a launcher starts the workers
    starting: bool = False  # the cluster has not had all its workers yet
    lost: Counter[Role] = field(default_factory=Counter)  # and not replaced yet
    coming: Counter[Role] = field(default_factory=Counter)  # awaited at start-up, or as successors
    linking: Counter[Role] = field(default_factory=Counter)  # joined, and opening their links


@dataclass(frozen=True, kw_only=True)
class WorkerLoad:
    """Means over the window."""

    role: Role
    busy: float = 0.0  # the fraction of the time in steps; on a prefill worker, in prompts
    running: float = 0.0
    queued: float = 0.0  # prompts that wait for this worker to compute them
    held_up: float = 0.0  # streams that wait for a running slot or for blocks
    slots_used: float = 0.0  # running sequences over `max_num_seqs`, without reservations
    pool_used: float = 0.0  # the fraction of KV blocks held, without reservations
    pool_reserved: float = 0.0
    transferring: float = 0.0  # the fraction of the time with a KV transfer in flight
    preemptions: int = 0
    slowdown: float = 1.0  # its decode step's time, divided by that of a small batch
    cores_used: float = 0.0
    beside_proxy: bool = False  # it computes on the CPU of the proxy's host
    lends_cores: bool = False
    misses_target: bool = False  # its streams leave no time for prefill within its gap target

    @property
    def usage(self) -> float:
        return max(self.slots_used, self.pool_used)


@dataclass(frozen=True, kw_only=True)
class ClusterLoad:
    workers: list[WorkerLoad]  # those that take work
    linked: bool = True  # some link is up
    served: bool = False  # a token was generated, or a request completed
    open: int = 0  # prompts whose response has not ended, now
    absences: Absences = field(default_factory=Absences)
    auto: bool = False  # `--disaggregate auto` is on
    phases: Phases = field(default_factory=Phases)
    proxy: ProxyReport = field(default_factory=ProxyReport)
    ungranted: float = 0.0  # requests that are unrouted, or overdue for a reservation
    behind_streams: float = 0.0  # requests that wait for slots or blocks that streams hold
    longest_queue: int = 0  # the most requests that were queued at once, anywhere
    slowest_ttft_s: float = 0.0

    @property
    def requests(self) -> float:
        now = self.phases
        return now.unrouted + now.decode_wait + now.prefill + now.transfer + now.decode

    @property
    def queued(self) -> float:
        return self.ungranted + sum(worker.queued + worker.held_up for worker in self.workers)

    @property
    def prefill_queue(self) -> float:
        """Reservations are held until their prompts are prefilled, so a request that waits for
        one is in prefill's queue too, unless it is streams that leave it no room."""
        split = sum(worker.queued for worker in self.workers if worker.role != "colocated")
        return max(0.0, split + self.ungranted - self.behind_streams)

    @property
    def proxy_strained(self) -> bool:
        return self.proxy.busy >= SATURATED or self.proxy.lag_ms >= LAGGING_MS

    @property
    def host_exhausted(self) -> bool:
        return self.proxy.host_cores_used >= SATURATED * self.proxy.host_cores

    def side(self, role: Role) -> list[WorkerLoad]:
        return [worker for worker in self.workers if worker.role == role]

    def busy(self, role: Role) -> float:
        return fmean([worker.busy for worker in self.side(role)] or [0.0])

    def usage(self, role: Role) -> float:
        return fmean([worker.usage for worker in self.side(role)] or [0.0])

    def large_batches(self, role: Role) -> tuple[float, float] | None:
        """The batch size and its slowdown, if large batches keep the role's workers busy."""
        if self.busy(role) < SATURATED:
            return None
        batch_size = fmean(worker.running for worker in self.side(role))
        slowdown = fmean(worker.slowdown for worker in self.side(role))
        large = batch_size >= LARGE_BATCH and slowdown >= LARGE_BATCH_SLOWDOWN
        return (batch_size, slowdown) if large else None
