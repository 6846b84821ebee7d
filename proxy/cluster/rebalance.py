"""Decides when a worker should change between the prefill and the decode role."""

from dataclasses import dataclass

from kvrelay.common.config import Role
from kvrelay.proxy.cluster.pools import fullest_pool
from kvrelay.proxy.cluster.workers import WorkerHandle

# A worker changes role only if its old role stays well below the load that would move it back,
# so a steady load moves it at most once.
PREFILL_SATURATED = 0.9
PREFILL_SPARE = 0.5
DECODE_SPARE = 0.7
STREAMS_WORTH_SPREADING = 2.0


@dataclass(slots=True)
class _Window:
    """Each load integrated over the window's time."""

    seconds: float = 0.0
    prefill_busy: float = 0.0  # the fraction of prefill workers with work
    decode_full: float = 0.0  # the fraction of running slots or blocks used for decoding
    streams: float = 0.0  # running sequences for each decode worker


class Rebalancer:
    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._window = _Window()
        self._workers: tuple[list[WorkerHandle], list[WorkerHandle]] = ([], [])

    def observe(
        self, prefillers: list[WorkerHandle], decoders: list[WorkerHandle], elapsed_s: float
    ) -> tuple[WorkerHandle, Role] | None:
        """Take a sample. After a whole window with the same workers, maybe return a role change."""
        if (prefillers, decoders) != self._workers:
            self._workers, self._window = (prefillers, decoders), _Window()
        if not prefillers or not decoders:
            return None
        window = self._window
        window.seconds += elapsed_s
        # Not with only streams that `auto` kept, or only prompts that wait for a decode worker.
        busy = sum(w.stats.running > 0 and w.prefill_tokens > 0 for w in prefillers)
        window.prefill_busy += elapsed_s * busy / len(prefillers)
        window.decode_full += elapsed_s * sum(map(_fullness, decoders)) / len(decoders)
        window.streams += elapsed_s * sum(w.stats.running for w in decoders) / len(decoders)
        if window.seconds < self._window_s:
            return None
        self._window = _Window()

        prefill_busy = window.prefill_busy / window.seconds
        decode_full = window.decode_full / window.seconds
        if (
            prefill_busy > PREFILL_SATURATED
            and _with_one_less(decode_full, decoders) < DECODE_SPARE
        ):
            return min(decoders, key=lambda w: w.sequences), "prefill"
        decode_loaded = (
            window.streams / window.seconds >= STREAMS_WORTH_SPREADING or decode_full > DECODE_SPARE
        )
        if decode_loaded and _with_one_less(prefill_busy, prefillers) < PREFILL_SPARE:
            return min(prefillers, key=lambda w: w.prefill_tokens), "decode"
        return None


def _fullness(worker: WorkerHandle) -> float:
    """Reservations do not count: they pile up when prefill is the bottleneck."""
    stats = worker.stats
    held, reserved = fullest_pool(stats, worker.hardware)
    return max(stats.running / stats.max_num_seqs, held - reserved)


def _with_one_less(load: float, workers: list[WorkerHandle]) -> float:
    return load * len(workers) / (len(workers) - 1) if len(workers) > 1 else float("inf")
