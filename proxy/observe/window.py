"""Turns a run of snapshots into rates, means and quantiles."""

from collections.abc import Mapping, Sequence
from operator import sub
from statistics import fmean

from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.links import LinkHandle
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.proxy.observe.histogram import quantile_s
from kvrelay.proxy.observe.report import Latency, LinkReport, Phases, WorkerReport
from kvrelay.proxy.observe.snapshot import Snapshot, WorkerSnapshot
from kvrelay.proxy.observe.verdict import ClusterLoad, WorkerLoad
from kvrelay.proxy.observe.work import Work

_MIN_STEPS = 3  # a step is counted at its launch and timed at its end, so one or two mislead


def latency(before: Sequence[int], after: Sequence[int]) -> Latency:
    """The quantiles of what a histogram counted between two snapshots."""
    counts = list(map(sub, after, before))
    p50, p90, p99 = (
        None if (seconds := quantile_s(counts, fraction)) is None else round(1000 * seconds, 3)
        for fraction in (0.5, 0.9, 0.99)
    )
    return Latency(count=sum(counts), p50_ms=p50, p90_ms=p90, p99_ms=p99)


def decode_step_s(before: Stats, after: Stats) -> float | None:
    """The mean time of a step between two heartbeats, if the steps only decoded."""
    steps = after.steps - before.steps
    if steps < _MIN_STEPS or after.tokens_prefilled != before.tokens_prefilled:
        return None
    return (after.busy_s - before.busy_s) / steps or None


class Window:
    """A run of snapshots, of which the last is the cluster as it is now."""

    def __init__(self, cluster: Cluster, snapshots: Sequence[Snapshot]) -> None:
        self.first, self.last = snapshots[0], snapshots[-1]
        self.length_s = self.last.at_s - self.first.at_s
        self._cluster = cluster
        self._snapshots = snapshots

    def rate(self, gain: float) -> float:
        return gain / self.length_s if self.length_s else 0.0

    def phases(self) -> Phases:
        return Phases(
            **{
                name: fmean([getattr(snapshot.phases, name) for snapshot in self._snapshots])
                for name in Phases.__struct_fields__
            }
        )

    def load(self, best_steps_s: Mapping[str, float]) -> ClusterLoad:
        workers = [worker for worker in self._cluster.workers.working() if worker.ready]
        return ClusterLoad(
            workers=[self._worker_load(worker, best_steps_s.get(worker.id)) for worker in workers],
            linked=any(link.up for link in self._cluster.links.by_id.values()),
            served=self.last.output_tokens > self.first.output_tokens,
            phases=self.phases(),
            ungranted=fmean([snapshot.ungranted for snapshot in self._snapshots]),
        )

    def worker(self, worker: WorkerHandle) -> WorkerReport:
        """A lost worker has no rates."""
        stats, hardware = worker.stats, worker.hardware
        before, elapsed_s = stats, 0.0
        if worker.id in self.last.workers:
            first = self._heartbeats(worker)[0]
            # Rates use the times of the heartbeats, not those of the snapshots.
            before, elapsed_s = first.stats, worker.stats_at_s - first.at_s
        per_s = 1 / elapsed_s if elapsed_s else 0.0
        work = Work.since(before, worker, self._cluster.config.model.spec)
        return WorkerReport(
            id=worker.id,
            role=worker.role,
            state=worker.state,
            host=hardware.host,
            device=hardware.device,
            devices=[rank.device for rank in hardware.ranks],
            kernels=worker.identity.kernels,
            notices=hardware.notices,
            running=stats.running,
            waiting=stats.waiting,
            max_num_seqs=stats.max_num_seqs,
            blocks_total=hardware.blocks_total,
            blocks_held=stats.blocks_held,
            blocks_reserved=stats.blocks_reserved,
            blocks_cached=stats.blocks_cached,
            busy=min(1.0, (stats.busy_s - before.busy_s) * per_s),
            prefill_tokens_per_s=(stats.tokens_prefilled - before.tokens_prefilled) * per_s,
            decode_tokens_per_s=(stats.tokens_decoded - before.tokens_decoded) * per_s,
            flops_per_s=work.flops * per_s,
            memory_bytes_per_s=work.memory_bytes * per_s,
            preemptions=stats.preemptions - before.preemptions,
        )

    def link(self, link: LinkHandle) -> LinkReport:
        return LinkReport(
            sender=link.sender.id,
            receiver=link.receiver.id,
            transport=link.transport,
            up=link.up,
            kv_bytes_per_s=self.rate(link.kv_bytes - self.first.link_bytes.get(link.id, 0)),
        )

    def _heartbeats(self, worker: WorkerHandle) -> list[WorkerSnapshot]:
        return [s.workers[worker.id] for s in self._snapshots if worker.id in s.workers]

    def _worker_load(self, worker: WorkerHandle, best_step_s: float | None) -> WorkerLoad:
        beats = [r.stats for r in self._heartbeats(worker) if r.role == worker.role]
        running = fmean([stats.running for stats in beats])
        blocks = fmean([stats.blocks_held - stats.blocks_reserved for stats in beats])
        step_s = decode_step_s(beats[0], beats[-1])
        return WorkerLoad(
            role=worker.role,
            # Not from `busy_s`, which does not advance until a step ends.
            busy=fmean([stats.running > 0 for stats in beats]),
            running=running,
            waiting=fmean([stats.waiting for stats in beats]),
            slots_used=running / max(1, worker.stats.max_num_seqs),
            pool_used=blocks / max(1, worker.hardware.blocks_total),
            transferring=fmean([stats.transfers > 0 for stats in beats]),
            preemptions=beats[-1].preemptions - beats[0].preemptions,
            slowdown=step_s / best_step_s if step_s and best_step_s else 1.0,
        )
