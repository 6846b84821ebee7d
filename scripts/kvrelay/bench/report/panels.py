"""The kinds of chart that the plots are made of."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import FigureBase
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from kvrelay.bench.figures import FloatArray, burst_gaps_ms
from kvrelay.bench.flags import TARGET_PERCENT
from kvrelay.bench.report.terminal import number, printable
from kvrelay.bench.results import Run

SERVER_COLORS = ("#0b4f94", "#e8590c")
# Colocated shapes are blue, and disaggregated ones warm.
SHAPE_COLORS = {
    "fixed chunks": "#8fbbdc",
    "gap target": "#0b4f94",
    "always": "#f08c2e",
    "auto": "#b5301f",
}
_WAITING = "#d4d4d4"
_CURVE_POINTS = 2000
_TIMELINE_ROWS = 256


def bars(
    axes: Axes,
    title: str,
    values: list[float | None],
    colors: list[str],
    dots: list[list[float]] | None = None,
) -> None:
    axes.barh(range(len(values)), [value or 0.0 for value in values], 0.72, color=colors)
    longest = 0.0
    for row, value in enumerate(values):
        own = dots[row] if dots else []
        axes.plot(own, [row] * len(own), "o", color="black", mec="white", mew=0.6, markersize=4)
        end = max([value or 0.0, *own])
        text = f"{value:.0f}" if value is not None and "%" in title else number(value)
        axes.annotate(text, (end, row), (5, 0), textcoords="offset points", va="center")
        longest = max(longest, end)
    axes.set(xlim=(0, 1.35 * longest or 1), ylim=(len(values) - 0.5, -0.5), xticks=[])
    axes.set_title(title, size=9)
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


def tail(axes: Axes, values_ms: FloatArray, color: str, label: str) -> None:
    """The fraction of samples above each value."""
    if not values_ms.size:
        return
    falling = np.sort(values_ms)[::-1]
    # Every rank near the top, where the stalls are, and fewer further down.
    ranks = np.unique(np.geomspace(1, falling.size, _CURVE_POINTS).round().astype(int))
    ranks = ranks[falling[ranks - 1] > 0]
    if ranks.size:
        x_ms, fraction = falling[ranks - 1], ranks / falling.size
        axes.step([x_ms[0], *x_ms], [0, *fraction], where="post", color=color, label=label, lw=1.7)


def finish_tail(axes: Axes, title: str, limit_ms: float | None, *, deep: bool) -> None:
    """`deep` gives the fractions a logarithmic scale, on which one gap in a thousand shows."""
    axes.set(title=title, xlabel="ms")
    if not axes.lines:
        axes.text(0.5, 0.5, "none measured", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if deep:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%"))
    if limit_ms is not None:
        axes.axvline(limit_ms, color="#555555", linestyle=":", linewidth=1.2)
        axes.text(limit_ms, 1, " limit", va="top", size=8.5, transform=axes.get_xaxis_transform())
    _log_x(axes)
    axes.grid(True)


def _log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high / low < 4:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    else:
        steps = (1, 2, 5) if high / low < 60 else (1, 3) if high / low < 1000 else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def attainment(axes: Axes, sweeps: dict[str, list[Run]], colors: list[str]) -> None:
    for (label, runs), color in zip(sweeps.items(), colors, strict=True):
        points = sorted((run.offered_rate or 1.0, 100 * run.goodput.share) for run in runs)
        axes.plot(*zip(*points, strict=True), "o-", color=color, label=printable(label))
    axes.axhline(TARGET_PERCENT, color="#555555", linestyle=":", linewidth=1.2)
    axes.set(title="Requests that met the limits, %", xlabel="arrivals a second", ylim=(-4, 104))
    _log_x(axes)
    axes.grid(True)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def timelines(section: FigureBase, runs: list[Run], titles: list[str]) -> None:
    """A row for each request, on scales that the runs share. A gap's colour is its length."""
    row = list(section.subplots(1, len(runs), sharex=True, squeeze=False).flat)
    gaps = burst_gaps_ms(record for run in runs for record in run.requests)
    usual_ms = float(np.percentile(gaps, 25)) if gaps.size else 1.0
    scale = LogNorm(usual_ms, max(8 * usual_ms, float(gaps.max(initial=0.0))), clip=True)
    colors = LinearSegmentedColormap.from_list("gaps", ["#1b7f79", "#f2c14e", "#c1121f"])
    for axes, run, title in zip(row, runs, titles, strict=True):
        lines = _timeline(axes, run)
        lines.set(cmap=colors, norm=scale)
        axes.set(title=printable(title), xlabel="seconds (grey: waiting for the first token)")
    row[0].set_ylabel("request")
    row[0].set_xlim(0, max((r.ended_s for run in runs for r in run.requests), default=0) or 1)
    key = section.colorbar(lines, ax=row, label="gap between tokens, ms", pad=0.01, aspect=18)
    key.ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    key.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    key.ax.yaxis.set_minor_formatter(NullFormatter())


def _timeline(axes: Axes, run: Run) -> LineCollection:
    stride = -(-len(run.requests) // _TIMELINE_ROWS) or 1
    shown = list(enumerate(run.requests, 1))[::stride]
    width = float(np.clip(110 / max(1, len(shown)), 0.6, 9))
    segments, lengths_ms = [np.empty((0, 2, 2))], [np.empty(0)]
    for row, record in shown:
        times_s = np.array(record.chunk_s)
        points = np.column_stack([times_s, np.full(times_s.size, row)])
        segments.append(np.stack([points[:-1], points[1:]], axis=1))
        lengths_ms.append(np.maximum(1000 * np.diff(times_s), 1e-3))
        if record.status == "failed":
            axes.plot(record.ended_s, row, "x", color="black", clip_on=False)
    axes.hlines(
        [row for row, _ in shown],
        [record.sent_s for _, record in shown],
        [record.chunk_s[0] if record.chunk_s else record.ended_s for _, record in shown],
        color=_WAITING,
        linewidth=width,
    )
    lines = LineCollection(
        list(np.concatenate(segments)), linewidths=width, antialiaseds=False, rasterized=True
    )
    lines.set_array(np.concatenate(lengths_ms))
    axes.add_collection(lines)
    axes.set_ylim(max(1, len(run.requests)) + 0.7 * stride, 1 - 0.7 * stride)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return lines
