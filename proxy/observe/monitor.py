"""Keeps recent snapshots of the cluster, and builds `/status` without asking any worker."""

from collections import deque
from collections.abc import Callable
from typing import get_args

from kvrelay.common.config import Role
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.service import TICK_S
from kvrelay.proxy.observe.occupancy import Occupancy
from kvrelay.proxy.observe.report import LONGEST_WINDOW_S, HistoryPoint, Latency, Report
from kvrelay.proxy.observe.roster import Roster
from kvrelay.proxy.observe.snapshot import Snapshot
from kvrelay.proxy.observe.suggestions import suggest
from kvrelay.proxy.observe.tally import Tally
from kvrelay.proxy.observe.usage import Usage
from kvrelay.proxy.observe.verdict import judge
from kvrelay.proxy.observe.window import Window, decode_step_s, latency

HISTORY_STEP_S = 1.0
HISTORY_POINTS = 120
_SLACK_S = 0.05  # ticks are not exactly on time


class Monitor(Tally):
    """Install a Monitor as the dispatcher's meter. `clock` must be the cluster's clock."""

    def __init__(
        self, cluster: Cluster, clock: Callable[[], float], usage: Callable[[], Usage]
    ) -> None:
        super().__init__()
        self._cluster = cluster
        self._clock = clock
        self.usage = usage
        self.roster = Roster(cluster)
        self._ticked_s: float | None = None
        self._point_began = self._snapshot()
        self._snapshots = deque([self._point_began])
        self._history: deque[tuple[float, Latency, Latency]] = deque(maxlen=HISTORY_POINTS)
        self._best_steps_s: dict[str, float] = {}

    def tick(self) -> None:
        if self._ticked_s is not None:
            self.loop_lag.add(max(0.0, self._clock() - self._ticked_s - TICK_S))
        now = self._snapshot()
        self._ticked_s = self._clock()
        self._snapshots.append(now)
        while now.at_s - self._snapshots[0].at_s > LONGEST_WINDOW_S + _SLACK_S:
            self._snapshots.popleft()
        began = self._point_began
        if now.at_s - began.at_s >= HISTORY_STEP_S - _SLACK_S:
            ttft, itl = latency(began.ttft, now.ttft), latency(began.itl, now.itl)
            self._history.append((now.at_s, ttft, itl))
            self._update_best_steps(began, now)
            self._point_began = now

    def report(self, window_s: float, history: bool = False) -> Report:
        cluster, now = self._cluster, self._snapshot()
        recent = [s for s in self._snapshots if now.at_s - s.at_s <= window_s + _SLACK_S]
        window = Window(cluster, [*recent, now])
        absences = self.roster.absences(now.at_s)
        first, load = window.first, window.load(self._best_steps_s, absences)
        workers = cluster.workers.all() + cluster.workers.recently_lost(now.at_s)
        workers.sort(key=lambda worker: get_args(Role).index(worker.role))
        prompt_tokens = now.prompt_tokens - first.prompt_tokens
        cached_tokens = now.cached_tokens - first.cached_tokens
        verdict, reports = judge(load), [window.worker(worker) for worker in workers]
        return Report(
            model=cluster.config.model.name,
            healthy=cluster.healthy,
            starting=absences.starting,
            window_s=window.length_s,
            verdict=verdict,
            suggestions=suggest(load, verdict.bottleneck, reports),
            proxy=load.proxy,
            disaggregate=cluster.config.disaggregate,
            prefilled_on_decode=window.counted("prefilled_on_decode"),
            kept_on_prefill=window.counted("kept_on_prefill"),
            speculation=window.speculation(),
            requests_open=cluster.dispatcher.admitted,
            requests_running=now.occupancy.running,
            requests_waiting=now.occupancy.waiting,
            phases=load.phases,
            requests_per_s=window.rate(now.completed - first.completed),
            output_tokens_per_s=window.rate(now.output_tokens - first.output_tokens),
            prompt_tokens_per_s=window.rate(prompt_tokens),
            cached_share=cached_tokens / prompt_tokens if prompt_tokens else None,
            ttft=latency(first.ttft, now.ttft),
            itl=latency(first.itl, now.itl),
            second_gap=latency(first.second_gap, now.second_gap),
            workers=reports,
            workers_coming=dict(absences.coming),
            links=[window.link(link) for link in cluster.links.by_id.values()],
            history=[
                HistoryPoint(age_s=round(now.at_s - at_s, 2), ttft=ttft, itl=itl)
                for at_s, ttft, itl in (self._history if history else ())
            ],
        )

    def occupancy(self) -> Occupancy:
        return Occupancy.of(self._cluster, self._clock())

    def _snapshot(self) -> Snapshot:
        self.roster.update()
        return Snapshot.take(self._cluster, self, self.usage(), self._clock())

    def _update_best_steps(self, before: Snapshot, after: Snapshot) -> None:
        known, self._best_steps_s = self._best_steps_s, {}
        for worker in before.workers.keys() & after.workers.keys():
            step_s = decode_step_s(before.workers[worker].stats, after.workers[worker].stats)
            if steps_s := [s for s in (step_s, known.get(worker)) if s is not None]:
                self._best_steps_s[worker] = min(steps_s)
