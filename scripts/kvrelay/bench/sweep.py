"""Searches for the highest rate at which 90% of requests meet the limits."""

import math

from kvrelay.bench.figures import limit_factor
from kvrelay.bench.flags import TARGET_PERCENT
from kvrelay.bench.results import Run

PRECISION = 1.1  # the search ends when a rate that failed is within this of one that passed


def passed(run: Run) -> bool:
    return run.stopped is None and run.goodput.share >= TARGET_PERCENT / 100


def highest_rate(runs: list[Run]) -> float | None:
    return max((run.offered_rate or 0.0 for run in runs if passed(run)), default=None)


def lowest_failing_rate(runs: list[Run]) -> float | None:
    failed = (run for run in runs if run.stopped is None and not passed(run))
    return min((run.offered_rate or 0.0 for run in failed), default=None)


def next_rate(runs: list[Run]) -> float | None:
    """Doubles or halves until the answer is bracketed, then bisects. None: it is done."""
    good, bad = highest_rate(runs), lowest_failing_rate(runs)
    if runs[-1].stopped is not None:
        return None
    if good is None:
        return None if bad is None or misses_when_alone(runs[-1]) else bad / 2
    if bad is None:
        return good * 2
    return math.sqrt(good * bad) if bad > good * PRECISION else None


def misses_when_alone(run: Run) -> bool:
    """Whether too many missed with the server to themselves for a lower rate to help."""
    records = sorted(run.requests, key=lambda record: record.sent_s)
    next_starts_s = [*(record.sent_s for record in records[1:]), math.inf]
    missed, busy_until_s = 0, -math.inf
    for record, next_start_s in zip(records, next_starts_s, strict=False):
        alone = busy_until_s <= record.sent_s and record.ended_s <= next_start_s
        missed += alone and limit_factor(record, run.goodput.limits) > 1
        busy_until_s = max(busy_until_s, record.ended_s)
    return 100 * missed > (100 - TARGET_PERCENT) * len(records)
