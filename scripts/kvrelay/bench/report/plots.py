"""Draws a result: distributions, timelines of tokens, and shapes side by side."""

import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from kvrelay.bench.figures import gaps_ms
from kvrelay.bench.measures import (
    GOODPUT,
    Measure,
    draft_measures,
    headline_measures,
    is_complete,
    shape_measures,
)
from kvrelay.bench.ranking import (
    compare_verdict,
    ranked,
    representative_runs,
    sweep_verdict,
    whole_runs,
)
from kvrelay.bench.report import panels
from kvrelay.bench.report.tables import (
    describe_drafting,
    describe_load,
    describe_method,
    describe_sides,
)
from kvrelay.bench.report.terminal import number, printable
from kvrelay.bench.results import Result, Run, Series
from kvrelay.common.errors import ConfigError

WIDTH_INCHES = 12.0


def draw(result: Result, path: Path) -> None:
    if isinstance(result, Series) and not result.runs:
        raise ConfigError("there is no run to plot")
    style: dict[Any, Any] = {
        "font.size": 9.5,
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": "#888888",
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "axes.axisbelow": True,
        "grid.color": "#e6e6e6",
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style):
        figure = Figure(layout="constrained")
        if isinstance(result, Run):
            _draw_run(figure, result)
        elif result.purpose == "compare":
            _draw_shapes(figure, result)
        elif result.swept:
            _draw_sweep(figure, result)
        else:
            _draw_rounds(figure, result)
        try:
            figure.savefig(path, dpi=130, facecolor="white")
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _sections(figure: Figure, title: str, note: str, inches: list[float]) -> list[FigureBase]:
    lines = textwrap.wrap(printable(note), 150)
    heights = [0.4 + 0.19 * len(lines), *inches]
    figure.set_size_inches(WIDTH_INCHES, sum(heights))
    head, *sections = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat
    head.text(0.006, 0.92, printable(title), size=12, weight="bold", va="top")
    head.text(0.006, 0.04, "\n".join(lines), color="#444444", va="bottom")
    return sections


def _row(section: FigureBase, count: int, *, shared: bool = False) -> list[Axes]:
    return list(section.subplots(1, count, sharey=shared, squeeze=False).flat)


def _distributions(section: FigureBase, runs: list[Run], colors: list[str]) -> None:
    first, gaps, mean = _row(section, 3)
    limits = runs[0].goodput.limits
    for run, color in zip(runs, colors, strict=True):
        label = printable(run.label)
        ttfts_ms = [r.ttft_ms for r in run.requests if r.ttft_ms is not None]
        tpots_ms = [r.tpot_ms for r in run.requests if r.served and r.tpot_ms is not None]
        panels.tail(first, np.array(ttfts_ms), color, label)
        panels.tail(gaps, gaps_ms(run.requests), color, label)
        panels.tail(mean, np.array(tpots_ms), color, label)
    panels.finish_tail(first, "Time to first token", limits.ttft_ms, deep=False)
    panels.finish_tail(gaps, "Each gap between tokens", limits.gap_ms, deep=True)
    panels.finish_tail(mean, "Time per output token", limits.tpot_ms, deep=False)
    first.set_ylabel("fraction that took longer")
    if len(runs) > 1 and (handles := first.get_legend_handles_labels()[0]):
        section.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def _draw_run(figure: Figure, run: Run) -> None:
    note = (
        f"{run.label}: {run.completed} completed and {run.failed} failed, "
        f"{number(run.output_tokens_per_s)} output tokens/s. "
        f"{run.goodput.share:.0%} met {run.goodput.limits}."
    )
    note += f" Drafts: {describe_drafting(run)}." if run.drafting else ""
    spread, tokens = _sections(figure, describe_load(run), note, [2.8, 3.8])
    _distributions(spread, [run], [panels.SERVER_COLORS[0]])
    panels.timelines(tokens, [run], ["Tokens as they arrived"])


def _draft_notes(runs: list[Run]) -> list[str]:
    return [f"Drafts of {run.label}: {describe_drafting(run)}." for run in runs if run.drafting]


def _draw_shapes(figure: Figure, series: Series) -> None:
    """Bars for every shape. Curves and timelines are only for the best of each kind."""
    runs = representative_runs(series)
    title = describe_load(runs[0], with_rate=not series.swept)
    note = f"{describe_method(series)} {compare_verdict(series)}"
    note += "".join(f" {label} did not run." for label in series.not_run)
    note = " ".join([note, *_draft_notes(ranked(series)[:1])])
    heights = [0.6 + 0.25 * len(runs), 2.9, 3.0]
    bars, spread, tokens = _sections(figure, title, note, heights)
    _shape_bars(bars, series, runs)
    spread.suptitle("The best shape of each kind", x=0.006, ha="left", size=10, weight="bold")
    order = ranked(series) or runs
    best = {_color(run): run for run in reversed(order)}
    colors = [color for color in panels.SHAPE_COLORS.values() if color in best]
    if series.swept:
        sweeps = {best[color].label: series.by_label()[best[color].label] for color in colors}
        panels.attainment(_row(spread, 1)[0], sweeps, colors)
    else:
        _distributions(spread, [best[color] for color in colors], colors)
    colocated = [run for run in order if not _is_disaggregated(run)]
    shown = colocated[:1] + [best[color] for color in colors if _is_disaggregated(best[color])]
    titles = [r.label + f", at {r.offered_rate or 0:.3g} a second" * series.swept for r in shown]
    tokens.suptitle("Tokens as they arrived", x=0.006, ha="left", size=10, weight="bold")
    panels.timelines(tokens, shown, titles)


def _is_disaggregated(run: Run) -> bool:
    return any(worker.get("role") == "decode" for worker in run.server.get("workers") or [])


def _color(run: Run) -> str:
    if _is_disaggregated(run):
        return panels.SHAPE_COLORS["auto" if run.label.endswith("auto") else "always"]
    return panels.SHAPE_COLORS["fixed chunks" if "chunk" in run.label else "gap target"]


def _shape_bars(section: FigureBase, series: Series, runs: list[Run]) -> None:
    """With several rounds, a bar is their median and a dot is one of them."""
    colors = [_color(run) for run in runs]
    rounds = [[] if series.swept else whole_runs(own) for own in series.by_label().values()]
    measures = (GOODPUT, *shape_measures(runs[0], brief=True))
    row = _row(section, 1 + len(measures), shared=True)
    if series.swept:
        rates = [series.highest_rate.get(run.label) for run in runs]
        panels.bars(row[0], "highest rate/s ↑", rates, colors)
    else:
        panels.bars(row[0], "met limits, % ↑", [100 * run.goodput.share for run in runs], colors)
    for axes, measure in zip(row[1:], measures, strict=True):
        dots = [[v for r in own if len(own) > 1 and (v := measure.of(r))] for own in rounds]
        panels.bars(axes, _with_arrow(measure), [measure.of(run) for run in runs], colors, dots)
    row[0].set_yticks(range(len(runs)), [_flagged(run) for run in runs])
    for tick, run in zip(row[0].get_yticklabels(), runs, strict=True):
        tick.set_fontweight("bold" if run.label == series.best else "normal")


def _with_arrow(measure: Measure) -> str:
    return f"{measure.name} {'↑' if measure.higher_is_better else '↓'}"


def _flagged(run: Run) -> str:
    flaw = " (ended early)" if run.stopped else f" ({run.failed} failed)" if run.failed else ""
    return printable(run.label) + flaw


def _draw_sweep(figure: Figure, series: Series) -> None:
    runs, servers = representative_runs(series), series.by_label()
    colors = list(panels.SERVER_COLORS[: len(runs)])
    note = " ".join(f"{label}: {sweep_verdict(own)}" for label, own in servers.items())
    note = " ".join([note, *_draft_notes(runs), *describe_sides(series)])
    title = describe_load(runs[0], with_rate=False)
    rates, spread, tokens = _sections(figure, title, note, [2.8, 2.6, 3.2])
    panels.attainment(_row(rates, 1)[0], servers, colors)
    _distributions(spread, runs, colors)
    panels.timelines(tokens, runs, [f"{r.label} at {r.offered_rate or 0:.3g}/s" for r in runs])


def _draw_rounds(figure: Figure, series: Series) -> None:
    servers = series.by_label()
    colors = list(panels.SERVER_COLORS[: len(servers)])
    loads = {run.load: run for run in series.runs}
    title = str(series.runs[0].server.get("model", ""))
    note = "Bars are the medians of the rounds, and dots the rounds. Timelines are of the last."
    note = " ".join([note, *describe_sides(series)])
    heights = [1.0 + 0.27 * len(servers), 2.0] * len(loads)
    sections = iter(_sections(figure, title, note, heights))
    for load, example in loads.items():
        section = next(sections)
        drafts = draft_measures([run for run in series.runs if run.load == load])
        measures = (*headline_measures(example), *drafts)
        section.suptitle(printable(load), x=0.006, ha="left", size=10, weight="bold")
        sides = [[run for run in runs if run.load == load] for runs in servers.values()]
        complete = [[run for run in side if is_complete(run)] for side in sides]
        row = _row(section, len(measures), shared=True)
        for axes, measure in zip(row, measures, strict=True):
            rounds = [
                [v for run in side if (v := measure.of(run)) is not None] for side in complete
            ]
            medians = [measure.median(side) for side in complete]
            panels.bars(axes, _with_arrow(measure), medians, colors, rounds)
        row[0].set_yticks(range(len(servers)), [printable(label) for label in servers])
        last = [side[-1] for side in sides if side]
        panels.timelines(next(sections), last, [run.label for run in last])
