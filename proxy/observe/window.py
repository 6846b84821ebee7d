"""Turns a run of snapshots into rates, means and quantiles."""

from collections.abc import Mapping, Sequence
from operator import sub
from statistics import fmean

from kvrelay.common.protocol.messages import Stats
from kvrelay.common.protocol.step_times import StepTimes, StepWork
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.drafts import DraftCounts
from kvrelay.proxy.cluster.links import LinkHandle
from kvrelay.proxy.cluster.pools import fullest_pool
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.proxy.observe.histogram import quantile_s
from kvrelay.proxy.observe.load import Absences, ClusterLoad, WorkerLoad
from kvrelay.proxy.observe.report import (
    Latency,
    LinkReport,
    Phases,
    ProxyReport,
    SpeculationReport,
    WorkerReport,
    WorkerSpeculation,
)
from kvrelay.proxy.observe.snapshot import Snapshot, WorkerSnapshot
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
    """The mean time of a step between two heartbeats, if the steps only decoded.

    Drafts lengthen a step whatever the batch's size, so steps that had any do not compare.
    """
    steps = after.steps - before.steps
    if steps < _MIN_STEPS or after.tokens_prefilled != before.tokens_prefilled:
        return None
    if after.draft_tokens != before.draft_tokens or after.drafter_s != before.drafter_s:
        return None
    return (after.busy_s - before.busy_s) / steps or None


def _busy(beats: Sequence[WorkerSnapshot]) -> float:
    """The fraction of the time in which a worker had a step in flight."""
    first, last = beats[0], beats[-1]
    busy_s = last.stats.busy_s - first.stats.busy_s
    # A step is timed at its end, so a long one shows only as a sequence that runs with no progress.
    # With a transfer open all that time, the sequence is held up by its link instead.
    since = [b for b in beats if b.stats.busy_s == last.stats.busy_s and b.stats.running]
    if last.stats.running and not all(beat.stats.transfers for beat in since):
        busy_s += last.at_s - since[0].at_s
    return min(1.0, busy_s / (last.at_s - first.at_s)) if last.at_s > first.at_s else 0.0


def _modelled_slowdown(before: Stats, after: Stats) -> float:
    """How much longer its mean batch takes than one stream, on all its threads, without drafts."""
    steps, decoded = after.steps - before.steps, DraftCounts.between(before, after).stream_steps
    if after.step_times is None or not after.step_times.lone_decode_s or not decoded or not steps:
        return 1.0
    work = StepWork(max(1, round(decoded / steps)))
    if after.tokens_prefilled == before.tokens_prefilled:  # or prompts' reads would be counted
        work = work._replace(context_tokens=(after.kv_tokens_read - before.kv_tokens_read) // steps)
    return after.step_times.seconds(work) / after.step_times.lone_decode_s


def _prompt_token_s(model: StepTimes) -> float:
    """What a token adds to a step, in the largest step measured, without its attention."""
    extra_tokens = model.tokens[-1] - model.tokens[0]
    return (model.layers_s[-1] - model.layers_s[0]) / extra_tokens if extra_tokens else 0.0


def _speculation(worker: WorkerHandle, before: Stats, per_s: float) -> WorkerSpeculation:
    hardware, counts = worker.hardware, DraftCounts.between(before, worker.stats)
    return WorkerSpeculation(
        method=hardware.speculative_method,
        drafter=hardware.drafter,
        max_drafts=hardware.max_drafts,
        acceptance=counts.acceptance,
        tokens_per_step=counts.tokens_per_step,
        drafter_busy=min(1.0, (worker.stats.drafter_s - before.drafter_s) * per_s),
    )


def _misses_target(stats: Stats) -> bool:
    return 0 < stats.target_gap_s < stats.prefill_step_s


def _ms(seconds: float) -> float | None:
    """To three digits or more. A worker reports 0 for a time that it does not have."""
    return float(f"{1000 * seconds:.3g}" if seconds < 0.1 else round(1000 * seconds)) or None


class Window:
    """A run of snapshots, of which the last is the cluster as it is now."""

    def __init__(self, cluster: Cluster, snapshots: Sequence[Snapshot]) -> None:
        self.first, self.last = snapshots[0], snapshots[-1]
        self.length_s = self.last.at_s - self.first.at_s
        self._cluster = cluster
        self._snapshots = snapshots

    def rate(self, gain: float) -> float:
        return gain / self.length_s if self.length_s else 0.0

    def counted(self, counter: str) -> int:
        return self.last.counters[counter] - self.first.counters[counter]

    def proxy(self) -> ProxyReport:
        before, after = self.first.usage, self.last.usage
        ticks = self.last.ticks - self.first.ticks
        return ProxyReport(
            busy=min(1.0, self.rate(after.loop_cpu_s - before.loop_cpu_s)),
            lag_ms=round(1000 * (self.last.lag_s - self.first.lag_s) / max(1, ticks), 3),
            cores_used=self.rate(after.process_cpu_s - before.process_cpu_s),
            host_cores=after.cores,
            host_cores_used=self.rate(after.host_cpu_s - before.host_cpu_s),
        )

    def speculation(self) -> SpeculationReport | None:
        if not any(worker.speculates for worker in self._cluster.workers.all()):
            return None
        gain = self.last.draft_counts - self.first.draft_counts
        return SpeculationReport(acceptance=gain.acceptance, tokens_per_step=gain.tokens_per_step)

    def phases(self) -> Phases:
        return Phases(
            **{
                name: fmean([getattr(snapshot.phases, name) for snapshot in self._snapshots])
                for name in Phases.__struct_fields__
            }
        )

    def load(self, best_steps_s: Mapping[str, float], absences: Absences) -> ClusterLoad:
        workers = [worker for worker in self._cluster.workers.working() if worker.ready]
        loads = [self._worker_load(worker, best_steps_s.get(worker.id)) for worker in workers]
        proxy = self.proxy()
        # Some sandboxes report no times for the host.
        ours = proxy.cores_used + sum(load.cores_used for load in loads if load.beside_proxy)
        proxy.host_cores_used = max(proxy.host_cores_used, ours)
        return ClusterLoad(
            workers=loads,
            linked=any(link.up for link in self._cluster.links.by_id.values()),
            served=self.last.output_tokens > self.first.output_tokens
            or self.last.completed > self.first.completed,
            open=self._cluster.dispatcher.admitted,
            absences=absences,
            auto=self._cluster.config.disaggregate == "auto",
            phases=self.phases(),
            proxy=proxy,
            ungranted=fmean([snapshot.ungranted for snapshot in self._snapshots]),
            behind_streams=fmean([snapshot.behind_streams for snapshot in self._snapshots]),
            longest_queue=max(snapshot.queued for snapshot in self._snapshots),
            slowest_ttft_s=(latency(self.first.ttft, self.last.ttft).p99_ms or 0.0) / 1000,
        )

    def worker(self, worker: WorkerHandle) -> WorkerReport:
        """A lost worker has no rates."""
        stats, hardware = worker.stats, worker.hardware
        before, elapsed_s = stats, 0.0
        busy, model = 0.0, stats.step_times
        # Only under `auto` does a prefill worker have streams, to which a target applies.
        streams = worker.role != "prefill" or self._cluster.config.disaggregate == "auto"
        if worker.id in self.last.workers:
            beats = self._heartbeats(worker)
            first, busy = beats[0], _busy(beats)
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
            receiving=stats.receiving,
            max_num_seqs=stats.max_num_seqs,
            blocks_total=hardware.blocks_total,
            blocks_held=stats.blocks_held,
            blocks_reserved=stats.blocks_reserved,
            blocks_cached=stats.blocks_cached,
            bounded_kind=worker.bounded_cache.retention.kind if worker.bounded_cache else None,
            bounded_blocks_total=hardware.bounded_blocks_total,
            bounded_blocks_held=stats.bounded_blocks_held,
            bounded_blocks_cached=stats.bounded_blocks_cached,
            lends_cores=hardware.lends_cores,
            target_gap_ms=_ms(stats.target_gap_s) if streams else None,
            prefill_step_ms=_ms(stats.prefill_step_s) if streams else None,
            misses_target=streams and worker.state != "lost" and _misses_target(stats),
            lone_step_ms=_ms(model.lone_decode_s) if model else None,
            prompt_token_ms=_ms(_prompt_token_s(model)) if model else None,
            busy=busy,
            prefill_tokens_per_s=(stats.tokens_prefilled - before.tokens_prefilled) * per_s,
            decode_tokens_per_s=(stats.tokens_decoded - before.tokens_decoded) * per_s,
            flops_per_s=work.flops * per_s,
            memory_bytes_per_s=work.memory_bytes * per_s,
            preemptions=stats.preemptions - before.preemptions,
            speculation=_speculation(worker, before, per_s) if worker.speculates else None,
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
        hardware = worker.hardware
        beats = [beat for beat in self._heartbeats(worker) if beat.role == worker.role]
        first, last, elapsed_s = beats[0].stats, beats[-1].stats, beats[-1].at_s - beats[0].at_s
        running = fmean([beat.stats.running for beat in beats])
        uses = [fullest_pool(beat.stats, hardware) for beat in beats]
        held, reserved = fmean(use.held for use in uses), fmean(use.reserved for use in uses)
        busy = _busy(beats)
        if worker.role == "prefill":  # the streams that it keeps under `auto` are not prefill
            busy = max(0.0, busy - fmean([beat.only_streams for beat in beats]))
        step_s = decode_step_s(first, last)
        # A worker that lends its cores runs steps on fewer threads, so their times do not compare.
        if step_s and best_step_s and not hardware.lends_cores:
            slowdown = step_s / best_step_s
        else:
            slowdown = _modelled_slowdown(first, last)
        return WorkerLoad(
            role=worker.role,
            busy=busy,
            running=running,
            queued=fmean([beat.queued for beat in beats]),
            held_up=fmean([beat.held_up for beat in beats]),
            slots_used=running / last.max_num_seqs,
            pool_used=held - reserved,
            pool_reserved=reserved,
            transferring=fmean([beat.stats.transfers > 0 for beat in beats]),
            preemptions=last.preemptions - first.preemptions,
            slowdown=slowdown,
            cores_used=(last.cpu_s - first.cpu_s) / elapsed_s if elapsed_s else 0.0,
            beside_proxy=hardware.device_id == "cpu" and hardware.host == self.last.usage.host,
            lends_cores=hardware.lends_cores,
            misses_target=_misses_target(last),
        )
