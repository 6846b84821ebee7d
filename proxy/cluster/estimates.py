"""What a worker's step-time model and its load say about a request that it might take."""

import math
from dataclasses import dataclass
from operator import attrgetter

from kvrelay.common.protocol.step_times import StepTimes, StepWork
from kvrelay.proxy.cluster.drafts import RecentDrafts
from kvrelay.proxy.cluster.workers import WorkerHandle

# A worker that has done less of some work than this fraction of what a like worker has done is
# estimated by that worker's model: a decode worker may never have prefilled.
EXPERIENCE = 0.05
LOAD_HORIZON_STEPS = 500  # lone decode steps, over which a worker's share of prefill is averaged
MOST_LOAD = 0.9


@dataclass(frozen=True, slots=True)
class _Rates:
    """Worked out once for each of a worker's heartbeats."""

    stats_at_s: float
    prefill: StepTimes
    decode: StepTimes
    chunk: int  # tokens in a step with no streams
    chunk_s: float
    streams_step_s: float  # of a step that prefills within the gap target
    stretch: float  # how many times as long prefill takes in such steps
    drafts: RecentDrafts


class Estimates:
    """For one worker. It knows nothing until `refresh` has said so."""

    _rates: _Rates

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._known = False
        self._load_s = 0.0  # of prefill routed to it, fading with time
        self._load_at_s = 0.0

    def refresh(self, workers: list[WorkerHandle]) -> bool:
        """Whether there is a model to estimate by."""
        worker = self._worker
        if self._known and self._rates.stats_at_s == worker.stats_at_s:
            return True
        alike = [w for w in workers if w.stats.step_times and _kind(w) == _kind(worker)]
        if not alike:
            return self._known
        prefill = _model(worker, alike, "tokens_prefilled")
        decode = _model(worker, alike, "tokens_decoded")
        stats, chunk = worker.stats, worker.stats.max_num_batched_tokens
        chunk_s = prefill.seconds(StepWork(prompt_tokens=chunk))
        streams = StepWork(max(1, worker.sequences), worker.context_tokens)
        within_s = stats.prefill_step_s or math.inf
        # The worker plans by its own model, and its streams have changed since the heartbeat.
        within_s = max(within_s, 1.25 * prefill.seconds(streams))
        beside = max(1, prefill.largest_chunk(streams, 0, chunk, within_s))
        step_s = prefill.seconds(streams._replace(prompt_tokens=beside))
        stretch = max(1.0, step_s / beside * chunk / chunk_s) if chunk_s else 1.0
        self._rates = _Rates(
            worker.stats_at_s, prefill, decode, chunk, chunk_s, step_s, stretch,
            _drafts(worker, alike),
        )  # fmt: skip
        self._known = True
        return True

    def prefill_s(self, work: StepWork) -> float:
        """The time that a prompt takes with the worker to itself."""
        rates = self._rates
        if work.prompt_tokens <= rates.chunk:
            return rates.prefill.seconds(work)
        attention_s = work.attention_pairs * rates.prefill.attention_pair_s
        return work.prompt_tokens / rates.chunk * rates.chunk_s + attention_s

    def first_token_s(self, work: StepWork, now_s: float) -> float:
        """Its queue and then this prompt, in steps that keep its streams within their target."""
        worker, rates = self._worker, self._rates
        stretch = rates.stretch if worker.sequences else 1.0
        queue_s = 0.0
        if worker.prefill_tokens:
            queued = StepWork(0, 0, worker.prefill_tokens, worker.prefill_pairs)
            queue_s = stretch * self.prefill_s(queued)
            queue_s -= min(now_s - worker.prefill_began_s, MOST_LOAD * queue_s)
        elif worker.sequences:
            queue_s = rates.decode.seconds(self._streams(0, 0))  # the steps planned already
        return queue_s + stretch * self.prefill_s(work)

    def gap_s(self, context: int, now_s: float) -> float:
        """One more stream's time for a token, with the worker's prefill and drafts of late."""
        rates = self._rates
        token_s = rates.drafts.token_s(rates.decode, self._streams(1, context))
        load = min(self._faded_load_s(now_s) / self._horizon_s, MOST_LOAD)
        return min(token_s / (1 - load), max(token_s, rates.streams_step_s))

    def add_prefill(self, work: StepWork, now_s: float) -> None:
        self._load_s = self._faded_load_s(now_s) + self.prefill_s(work)
        self._load_at_s = now_s

    @property
    def _horizon_s(self) -> float:
        return max(LOAD_HORIZON_STEPS * self._rates.decode.lone_decode_s, 1.0)

    def _faded_load_s(self, now_s: float) -> float:
        return self._load_s * math.exp((self._load_at_s - now_s) / self._horizon_s)

    def _streams(self, more_streams: int, more_context: int) -> StepWork:
        worker = self._worker
        return StepWork(worker.sequences + more_streams, worker.context_tokens + more_context)


def _kind(worker: WorkerHandle) -> tuple[str, int, int]:
    return worker.hardware.processor, worker.hardware.threads, worker.hardware.parallel_size


def _drafts(worker: WorkerHandle, alike: list[WorkerHandle]) -> RecentDrafts:
    """Until a worker has decoded, it is taken to do as well as one that drafts in the same way."""
    way = attrgetter("hardware.speculative_method", "hardware.drafter", "hardware.max_drafts")
    known = (w for w in (worker, *alike) if w.recent_drafts.known and way(w) == way(worker))
    return next(known, worker).recent_drafts


def _model(worker: WorkerHandle, alike: list[WorkerHandle], count: str) -> StepTimes:
    most = max(alike, key=lambda other: getattr(other.stats, count))
    experienced = getattr(worker.stats, count) >= EXPERIENCE * getattr(most.stats, count)
    times = (experienced and worker.stats.step_times) or most.stats.step_times
    assert times is not None
    return times
