"""How many requests wait and how many run, across the cluster and with each counted once."""

from collections import Counter
from typing import NamedTuple, Self

from kvrelay.proxy.cluster.attempt import Phase
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.workers import WorkerHandle

# Every request waits one round trip for its reservation. Only a longer wait is a queue.
GRANT_GRACE_S = 0.05


class Occupancy(NamedTuple):
    """A prompt is one request until it starts to decode, and then one for each open choice."""

    running: int
    waiting: int

    @classmethod
    def of(cls, cluster: Cluster, now_s: float) -> Self:
        """The proxy knows where each request is. A heartbeat says how many wait there."""
        reserving: Counter[WorkerHandle] = Counter()
        computing: Counter[WorkerHandle] = Counter()
        transferring = overdue = 0
        for attempt in cluster.dispatcher.attempts.values():
            match attempt.phase:
                case Phase.RESERVING:
                    reserving[attempt.route.decoder] += 1
                    overdue += attempt.phase_age_s(now_s) > GRANT_GRACE_S
                case Phase.PREFILLING:
                    computing[attempt.route.prefiller] += 1
                case Phase.TRANSFERRING:
                    transferring += 1
                case Phase.DECODING:
                    computing[attempt.route.decoder] += len(attempt.choices)
        queued = overdue + sum(
            min(count, max(0, worker.stats.waiting - worker.stats.receiving - reserving[worker]))
            for worker, count in computing.items()
        )
        return cls(
            running=reserving.total() + computing.total() + transferring - queued,
            waiting=cluster.awaiting_workers + cluster.dispatcher.queued + queued,
        )
