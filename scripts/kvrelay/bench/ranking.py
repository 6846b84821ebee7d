"""Decides which shape served the limits best."""

import math
import statistics
from collections import Counter
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from kvrelay.bench.flags import TARGET_PERCENT
from kvrelay.bench.results import Figures, Run, Series
from kvrelay.bench.sweep import highest_rate, lowest_failing_rate, misses_when_alone, passed

_FIGURES = Figures.__struct_fields__


def representative_runs(series: Series) -> list[Run]:
    """One run for each label: the medians of its rounds.

    In a sweep it is the run at the highest rate that passed, or else at the lowest rate.
    """
    chosen = []
    for runs in series.by_label().values():
        whole = whole_runs(runs)
        if series.swept:
            by_rate = sorted(whole, key=lambda run: run.offered_rate or 0.0)
            chosen.append(next((run for run in reversed(by_rate) if passed(run)), by_rate[0]))
        else:
            chosen.append(_median_run(whole))
    return chosen


def whole_runs(runs: list[Run]) -> list[Run]:
    """Those that were not stopped early, if there are any."""
    return [run for run in runs if run.stopped is None] or runs


def _median_run(runs: list[Run]) -> Run:
    """Each figure's median, beside the requests of the middle round. No failure is left out."""
    middle = sorted(runs, key=_merit)[(len(runs) - 1) // 2]
    if len(runs) == 1:
        return middle
    figures = {name: _median([getattr(run, name) for run in runs]) for name in _FIGURES}
    errors = sum((Counter(run.errors) for run in runs), Counter())
    factor = statistics.median(-_merit(run)[1] for run in runs)
    goodput = replace(figures["goodput"], limit_factor=factor if math.isfinite(factor) else None)
    exceptions = {"failed": sum(run.failed for run in runs), "errors": errors, "goodput": goodput}
    return replace(middle, **figures | exceptions)


def _median(values: list[Any]) -> Any:
    """Of numbers, or of structs and dicts of them, part by part. None is left out."""
    values = [value for value in values if value is not None]
    if not values:
        return None
    if isinstance(first := values[0], Struct):
        return replace(first, **_median([asdict(value) for value in values]))
    if isinstance(first, dict):
        return {key: _median([value.get(key) for value in values]) for key in first}
    return statistics.median_low(values) if isinstance(first, int) else statistics.median(values)


def _merit(run: Run) -> tuple[float, float]:
    factor = run.goodput.limit_factor
    return run.goodput.share, -(math.inf if factor is None else factor)


def ranked(series: Series) -> list[Run]:
    """Best first: by swept rate, then the fraction within the limits, then the margin."""

    def sort_key(run: Run) -> tuple[float, float, float]:
        rate = (run.offered_rate or 0.0) if series.swept and passed(run) else 0.0
        return rate, *_merit(run)

    finished = [run for run in representative_runs(series) if run.stopped is None and run.completed]
    return sorted(finished, key=sort_key, reverse=True)


def conclude(series: Series) -> None:
    if series.swept:
        series.highest_rate = {label: highest_rate(r) for label, r in series.by_label().items()}
    if series.purpose == "compare":
        series.best = next((run.label for run in ranked(series)), None)
    if series.purpose == "compare" and not series.swept:
        series.medians = {
            run.label: Figures(**{name: getattr(run, name) for name in _FIGURES})
            for run in representative_runs(series)
        }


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
    opening = "Estimated best" if series.simulated else "Best"
    return f"{opening}{among} for {best.goodput.limits}: {best.label}. {how}."
