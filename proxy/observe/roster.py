"""Follows workers as they join and leave, which the cluster forgets within a minute."""

from collections import Counter

from kvrelay.common.config import Role
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.proxy.observe.load import Absences

_TOTALS = ("preemptions", "steps", "tokens_prefilled", "tokens_decoded")


class Roster:
    def __init__(self, cluster: Cluster) -> None:
        self.totals: Counter[str] = Counter()  # of some counters, over past and present workers
        self._cluster = cluster
        self._seen: dict[WorkerHandle, Stats] = {}
        self._vacancies: Counter[Role] = Counter()

    def update(self) -> None:
        """A worker counts from when it is first seen, as one that rejoins keeps its counters."""
        before, self._seen = self._seen, {w: w.stats for w in self._cluster.workers.all()}
        for worker, stats in before.items():
            for name in _TOTALS:
                self.totals[name] += getattr(worker.stats, name) - getattr(stats, name)
        self._vacancies += Counter(worker.role for worker in before if worker.state == "lost")
        self._vacancies -= Counter(worker.role for worker in self._seen if worker not in before)

    def absences(self, now_s: float) -> Absences:
        cluster, config = self._cluster, self._cluster.config
        working = cluster.workers.working()
        linking = Counter(worker.role for worker in working if not worker.ready)
        if not cluster.started:
            awaited = Counter(config.expected) - Counter(worker.role for worker in working)
            # With every worker ready, it is a failed link that holds the start up.
            starting = bool(awaited or linking or not working)
            return Absences(config.supervised, starting, coming=awaited, linking=linking)
        # A launcher replaces only the workers that it started. A restarted proxy expects none.
        short = len(working) < sum(config.expected.values())
        if config.supervised and (short or not config.expected):
            lost = coming = self._vacancies.copy()
        else:
            listed = Counter(worker.role for worker in cluster.workers.recently_lost(now_s))
            lost, coming = self._vacancies & (self._vacancies if short else listed), Counter()
        return Absences(config.supervised, lost=lost, coming=coming, linking=linking)
