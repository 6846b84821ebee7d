"""The cluster at one instant, from the proxy's own state and the last heartbeats."""

from dataclasses import dataclass
from typing import Self

from kvrelay.common.config import Role
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.attempt import Phase
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.observe.report import Phases
from kvrelay.proxy.observe.tally import Tally

# Every request waits one round trip for its reservation. A longer wait means that decode is full.
GRANT_GRACE_S = 0.05


@dataclass(frozen=True, slots=True)
class WorkerSnapshot:
    """A worker's last heartbeat."""

    role: Role
    stats: Stats
    at_s: float


@dataclass(frozen=True, slots=True)
class Snapshot:
    at_s: float
    workers: dict[str, WorkerSnapshot]
    link_bytes: dict[int, int]
    phases: Phases
    ungranted: int  # requests that are unrouted, or overdue for a decode worker's reservation
    ttft: tuple[int, ...]
    itl: tuple[int, ...]
    second_gap: tuple[int, ...]
    completed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @classmethod
    def take(cls, cluster: Cluster, tally: Tally, now_s: float) -> Self:
        attempts = cluster.dispatcher.attempts.values()
        phases = [attempt.phase for attempt in attempts]
        return cls(
            at_s=now_s,
            workers={
                w.id: WorkerSnapshot(w.role, w.stats, w.stats_at_s) for w in cluster.workers.all()
            },
            link_bytes={link.id: link.kv_bytes for link in cluster.links.by_id.values()},
            phases=Phases(
                unrouted=cluster.dispatcher.queued,
                decode_wait=phases.count(Phase.RESERVING),
                prefill=phases.count(Phase.PREFILLING),
                transfer=phases.count(Phase.TRANSFERRING),
                decode=phases.count(Phase.DECODING),
            ),
            ungranted=cluster.dispatcher.queued
            + sum(
                attempt.phase_age_s(now_s) > GRANT_GRACE_S
                for attempt, phase in zip(attempts, phases, strict=True)
                if phase is Phase.RESERVING
            ),
            ttft=tuple(tally.ttft.counts),
            itl=tuple(tally.itl.counts),
            second_gap=tuple(tally.second_gap.counts),
            completed=tally.outcomes["completed"],
            prompt_tokens=tally.prompt_tokens,
            cached_tokens=tally.cached_tokens,
            output_tokens=tally.output_tokens,
        )
