"""A histogram of durations, cheap enough to take every token's gap."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

# Fine enough for a live quantile to be within an eighth. Prometheus gets only the round ones.
_STEPS = (
    1, 1.1, 1.2, 1.35, 1.5, 1.65, 1.8, 2, 2.25, 2.5, 2.75, 3, 3.3, 3.6, 4, 4.5, 5, 5.5, 6, 6.75,
    7.5, 8.25, 9,
)  # fmt: skip
_ROUND_STEPS = (1, 2, 3, 5, 7.5)


def _bounds_s(steps: Sequence[float], least_power: int) -> tuple[float, ...]:
    decades = range(least_power, 3)
    return (*(float(f"{step}e{power}") for power in decades for step in steps), 1000.0)


BOUNDS_S = _bounds_s(_STEPS, -4)
EXPORTED_BOUNDS_S = _bounds_s(_ROUND_STEPS, -3)


class Histogram:
    """prometheus-client's own takes locks and walks its buckets, once for each value."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # the last is for what passes every bound
        self.sum_s = 0.0

    def add(self, *durations_s: float) -> None:
        counts = self.counts
        for duration_s in durations_s:
            counts[bisect_left(BOUNDS_S, duration_s)] += 1
        self.sum_s += sum(durations_s)

    def cumulative(self) -> list[tuple[float, int]]:
        """How many were at most each exported bound, the last of which is infinity."""
        totals = dict(zip((*BOUNDS_S, float("inf")), accumulate(self.counts), strict=True))
        return [(bound_s, totals[bound_s]) for bound_s in (*EXPORTED_BOUNDS_S, float("inf"))]


def quantile_s(counts: Iterable[int], share: float) -> float | None:
    """Interpolated within its bucket. None if nothing was counted."""
    totals = [0, *accumulate(counts)]
    if not totals[-1]:
        return None
    rank = share * totals[-1]
    bucket = bisect_left(totals, rank) - 1
    if bucket == len(BOUNDS_S):
        return BOUNDS_S[-1]
    low_s = BOUNDS_S[bucket - 1] if bucket else 0.0
    within = (rank - totals[bucket]) / (totals[bucket + 1] - totals[bucket])
    return low_s + within * (BOUNDS_S[bucket] - low_s)
