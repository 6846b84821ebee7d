"""Decides which shape served the limits best."""

import math

from kvrelay.bench.flags import TARGET_PERCENT
from kvrelay.bench.results import Run, Series
from kvrelay.bench.sweep import highest_rate, lowest_failing_rate, misses_when_alone, passed


def representative_runs(series: Series) -> list[Run]:
    """One run for each label: in a sweep, the highest rate that passed, or else the lowest rate."""
    chosen = []
    for runs in series.by_label().values():
        whole = [run for run in runs if run.stopped is None] or runs
        by_rate = sorted(whole, key=lambda run: run.offered_rate or 0.0)
        chosen.append(next((run for run in reversed(by_rate) if passed(run)), by_rate[0]))
    return chosen


def ranked(series: Series) -> list[Run]:
    """Best first: by swept rate, then the fraction within the limits, then the margin."""

    def sort_key(run: Run) -> tuple[float, float, float]:
        rate = (run.offered_rate or 0.0) if series.swept and passed(run) else 0.0
        factor = run.goodput.limit_factor
        return rate, run.goodput.share, -(math.inf if factor is None else factor)

    finished = [run for run in representative_runs(series) if run.stopped is None and run.completed]
    return sorted(finished, key=sort_key, reverse=True)


def conclude(series: Series) -> None:
    if series.swept:
        series.highest_rate = {label: highest_rate(r) for label, r in series.by_label().items()}
    if series.purpose == "compare":
        series.best = next((run.label for run in ranked(series)), None)


def sweep_verdict(runs: list[Run]) -> str:
    good, bad = highest_rate(runs), lowest_failing_rate(runs)
    goal = f"{TARGET_PERCENT}% meet {runs[0].goodput.limits}"
    if good is None:
        alone = " Requests miss even with the server to themselves."
        return f"At no rate tried did {goal}.{alone if misses_when_alone(runs[-1]) else ''}"
    if bad is None:
        return (
            f"At every rate tried, up to {good:.3g} a second, {goal}. The highest rate is "
            "above that: raise --request-rate or --num-prompts."
        )
    return f"The highest rate at which {goal} is {good:.3g} a second; {bad:.3g} is too much."


def compare_verdict(series: Series) -> str:
    order = ranked(series)
    if not order:
        return "No shape finished the load, so none can be named."
    best = order[0]
    if series.swept and passed(best):
        how = f"{TARGET_PERCENT}% of requests met them at {best.offered_rate:.3g} a second"
    else:
        how = f"{best.goodput.share:.0%} of requests met them"
    tied = any(
        (run.goodput.share, run.offered_rate) == (best.goodput.share, best.offered_rate)
        for run in order[1:]
    )
    if tied:
        how += ", as with another shape, but it " + (
            "had the most room to spare" if passed(best) else "came closest"
        )
    if not passed(best):
        how += f"; no shape reached {TARGET_PERCENT}%"
    among = " of those measured" if series.stopped else ""
    return f"Best{among} for {best.goodput.limits}: {best.label}. {how}."
