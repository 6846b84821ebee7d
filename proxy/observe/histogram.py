"""A histogram that is cheap enough to record every inter-token latency."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString

# Fine enough for a live quantile to be within 12.5%. Prometheus gets only some bounds: the round
# ones, and those of vLLM's inter-token latency.
_STEPS = (
    1, 1.1, 1.2, 1.35, 1.5, 1.65, 1.8, 2, 2.25, 2.5, 2.75, 3, 3.3, 3.6, 4, 4.5, 5, 5.5, 6, 6.75,
    7.5, 8, 9,
)  # fmt: skip
_ROUND_STEPS = (1, 2, 3, 5, 7.5)


def _bounds_s(steps: Sequence[float], min_power: int) -> tuple[float, ...]:
    decades = range(min_power, 3)
    return (*(float(f"{step}e{power}") for power in decades for step in steps), 1000.0)


BOUNDS_S = _bounds_s(_STEPS, -4)
EXPORTED_BOUNDS_S = _bounds_s(_ROUND_STEPS, -3)


class Histogram:
    """Replaces prometheus-client's histogram, which locks and scans its buckets for each value."""

    def __init__(self, bounds: Sequence[float] = BOUNDS_S) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last bucket is unbounded
        self.sum = 0.0

    def add(self, *values: float) -> None:
        counts, bounds = self.counts, self.bounds
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self.sum += sum(values)

    def repeat(self, value: float, times: int) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def buckets(self, bounds: Sequence[float] = EXPORTED_BOUNDS_S) -> list[tuple[str, float]]:
        """Prometheus's `le` and cumulative count, at some of its own bounds and at infinity."""
        totals = dict(zip((*self.bounds, math.inf), accumulate(self.counts), strict=True))
        return [(floatToGoString(bound), totals[bound]) for bound in (*bounds, math.inf)]  # type: ignore[no-untyped-call]


def quantile_s(counts: Iterable[int], fraction: float) -> float | None:
    """A quantile, interpolated within its bucket. None if nothing was counted."""
    totals = [0, *accumulate(counts)]
    if not totals[-1]:
        return None
    rank = fraction * totals[-1]
    bucket = bisect_left(totals, rank) - 1
    if bucket == len(BOUNDS_S):
        return BOUNDS_S[-1]
    low_s = BOUNDS_S[bucket - 1] if bucket else 0.0
    within = (rank - totals[bucket]) / (totals[bucket + 1] - totals[bucket])
    return low_s + within * (BOUNDS_S[bucket] - low_s)
