"""The cluster at one instant, from the proxy's own state and the last heartbeats."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from kvrelay.common.config import Role
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.attempt import Attempt, Phase
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.drafts import DraftCounts
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.proxy.observe.load import SATURATED, streams_dominate
from kvrelay.proxy.observe.occupancy import GRANT_GRACE_S, Occupancy
from kvrelay.proxy.observe.report import Phases
from kvrelay.proxy.observe.tally import Tally
from kvrelay.proxy.observe.usage import Usage


@dataclass(slots=True)
class _Jobs:
    """What the proxy has given one worker. Its heartbeat does not tell these kinds apart."""

    prompts: int = 0  # to compute
    streams: int = 0
    stream_tokens: int = 0
    reservations: int = 0
    ungranted: int = 0  # reservations that it has been asked for
    overdue: int = 0  # of those, the ones that it has not granted in time
    next_tokens: int = 0  # the prompt of the oldest of those


@dataclass(frozen=True, slots=True)
class WorkerSnapshot:
    """A worker's last heartbeat, and what follows from it."""

    role: Role
    stats: Stats
    at_s: float
    only_streams: bool  # it has streams, and no prompt to compute
    queued: int  # prompts that wait for it to compute them
    held_up: int  # streams that were preempted or have no slot yet, unless `queued` has them
    full_of_streams: bool

    @classmethod
    def take(cls, worker: WorkerHandle, jobs: _Jobs) -> Self:
        stats, only_streams = worker.stats, jobs.streams > 0 and not jobs.prompts
        if worker.role == "colocated":
            queued = stats.waiting
        elif worker.role == "decode":  # whose `waiting` includes reservations
            queued = max(0, min(jobs.prompts, stats.waiting + stats.running) - 1)
        else:  # prompts that share a step wait for one another too
            sharing = max(0, stats.running - jobs.streams - 1)
            queued = 0 if only_streams else stats.waiting + sharing
        others = stats.receiving + jobs.ungranted + (queued if jobs.prompts else 0)
        held_up = 0 if worker.role == "colocated" else min(jobs.streams, stats.waiting - others)
        full = _full_of_streams(worker, jobs)
        return cls(
            worker.role, stats, worker.stats_at_s, only_streams, queued, max(0, held_up), full
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    at_s: float
    workers: dict[str, WorkerSnapshot]
    link_bytes: dict[int, int]
    phases: Phases
    ungranted: int  # requests that are unrouted, or overdue for a decode worker's reservation
    occupancy: Occupancy
    behind_streams: float  # requests that wait for slots or blocks that streams hold
    usage: Usage
    counters: dict[str, int]
    draft_counts: DraftCounts
    ttft: tuple[int, ...]
    itl: tuple[int, ...]
    second_gap: tuple[int, ...]
    completed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ticks: int
    lag_s: float

    @property
    def queued(self) -> int:
        """Never below the count of waiting requests that a report shows."""
        on_workers = sum(worker.queued + worker.held_up for worker in self.workers.values())
        return max(self.ungranted + on_workers, self.occupancy.waiting)

    @classmethod
    def take(cls, cluster: Cluster, tally: Tally, usage: Usage, now_s: float) -> Self:
        attempts, unrouted = list(cluster.dispatcher.attempts.values()), cluster.dispatcher.queued
        phases, jobs = Counter(a.phase for a in attempts), _jobs_by_worker(attempts, now_s)
        workers = {w.id: WorkerSnapshot.take(w, jobs[w.id]) for w in cluster.workers.all()}
        full = [w.full_of_streams for w in workers.values() if w.role == "decode"]
        return cls(
            at_s=now_s,
            workers=workers,
            link_bytes={link.id: link.kv_bytes for link in cluster.links.by_id.values()},
            phases=Phases(
                unrouted=unrouted,
                decode_wait=phases[Phase.RESERVING],
                prefill=phases[Phase.PREFILLING],
                transfer=phases[Phase.TRANSFERRING],
                decode=phases[Phase.DECODING],
            ),
            ungranted=unrouted + sum(given.overdue for given in jobs.values()),
            occupancy=Occupancy.of(cluster, now_s),
            behind_streams=unrouted * fmean(full or [False])
            + sum(
                jobs[name].overdue + worker.queued
                for name, worker in workers.items()
                if worker.full_of_streams and worker.role != "colocated"
            ),
            usage=usage,
            counters=dict(cluster.counters),
            draft_counts=cluster.draft_counts,
            ttft=tuple(tally.ttft.counts),
            itl=tuple(tally.itl.counts),
            second_gap=tuple(tally.second_gap.counts),
            completed=tally.outcomes["completed"],
            prompt_tokens=tally.prompt_tokens,
            cached_tokens=tally.cached_tokens,
            output_tokens=tally.output_tokens,
            ticks=sum(tally.loop_lag.counts),
            lag_s=tally.loop_lag.sum,
        )


def _jobs_by_worker(attempts: list[Attempt], now_s: float) -> defaultdict[str, _Jobs]:
    jobs: defaultdict[str, _Jobs] = defaultdict(_Jobs)
    for attempt in attempts:
        decoder, prompt_tokens = jobs[attempt.route.decoder.id], len(attempt.job.prompt)
        if attempt.phase is Phase.DECODING:
            decoder.streams += len(attempt.choices)
            decoder.stream_tokens += prompt_tokens
            decoder.stream_tokens += sum(len(c.tokens) for c in attempt.choices.values())
        elif attempt.phase is not Phase.RESERVING:
            jobs[attempt.route.prefiller.id].prompts += attempt.phase is Phase.PREFILLING
            decoder.reservations += attempt.route.link is not None
        else:
            decoder.ungranted += 1
            if attempt.phase_age_s(now_s) > GRANT_GRACE_S:
                decoder.overdue += 1
                decoder.next_tokens = decoder.next_tokens or prompt_tokens
    return jobs


def _full_of_streams(worker: WorkerHandle, jobs: _Jobs) -> bool:
    """Each figure is the lesser of the proxy's and the worker's, as either may be behind."""
    stats, block_size = worker.stats, worker.identity.block_size
    streams = min(jobs.streams, stats.running)
    slots = stats.running + min(jobs.reservations, stats.waiting)
    if slots >= SATURATED * stats.max_num_seqs and streams_dominate(streams, slots - streams):
        return True
    if cache := worker.bounded_cache:
        each = cache.retention.sequence_blocks(jobs.next_tokens, block_size)
        held, reserved = stats.bounded_blocks_held, stats.bounded_blocks_reserved
        full = held + each >= SATURATED * worker.hardware.bounded_blocks_total
        if full and streams and streams_dominate(held - reserved, reserved):
            return True
    blocks = min(jobs.stream_tokens / block_size, stats.blocks_held - stats.blocks_reserved)
    wanted = stats.blocks_held + slots + jobs.next_tokens / block_size  # with a spare for each
    return wanted >= SATURATED * worker.hardware.blocks_total and streams_dominate(
        blocks, stats.blocks_held - blocks
    )
