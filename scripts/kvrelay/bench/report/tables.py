"""Prints a result as tables."""

import statistics
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from kvrelay.bench.caveats import compare_sides
from kvrelay.bench.measures import (
    GOODPUT,
    Measure,
    all_measures,
    draft_measures,
    headline_measures,
    is_complete,
    shape_measures,
    stream_measures,
)
from kvrelay.bench.ranking import compare_verdict, representative_runs, sweep_verdict, whole_runs
from kvrelay.bench.report.terminal import Terminal, number
from kvrelay.bench.results import BreakdownFigures, Result, Run, Series, Stats

_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_ERRORS_SHOWN = 5


def print_result(result: Result, terminal: Terminal) -> None:
    terminal.line()
    if isinstance(result, Run):
        _print_run(result, terminal)
        return
    if result.runs and result.purpose == "compare":
        _print_shapes(result, terminal)
    elif result.swept:
        for runs in result.by_label().values():
            _print_sweep(runs, terminal)
    elif result.runs:
        _print_rounds(result, terminal)
    problems: list[tuple[str, str]] = []
    for run in result.runs:
        rate = f" at {run.offered_rate:.3g} a second" if result.swept and run.offered_rate else ""
        load = "" if result.purpose == "compare" or result.swept else f", {run.load}"
        problems += _problems(run, f"{run.label}{load}{rate}: ")
    # Every round repeats a warning about the load or the server, and once is enough.
    for position, (text, style) in enumerate(problems):
        if style == "red" or (text, style) not in problems[:position]:
            terminal.line(text, style)
    for warning in describe_sides(result):
        terminal.line(f"Warning: {warning}", "yellow")
    for label, why in result.not_run.items():
        terminal.line(f"{label} did not run: {why}", "red")
    if result.stopped:
        terminal.line(f"Not every run was made: {result.stopped}.", "red")
    if result.purpose == "compare":
        terminal.line(compare_verdict(result), "bold")
    elif result.swept:
        for label, runs in result.by_label().items():
            terminal.line(f"{label}: {sweep_verdict(runs)}", "bold")


def describe_load(run: Run, *, with_rate: bool = True) -> str:
    rate = f", {run.offered_rate:.3g} a second" if run.offered_rate and with_rate else ""
    return f"{'Simulated ' * run.simulated}{run.server.get('model', '')}: {run.load}{rate}"


def describe_sides(series: Series) -> list[str]:
    """The caveats of a comparison of two servers."""
    sides = series.by_label()
    return compare_sides(sides) if series.purpose == "bench" and len(sides) == 2 else []


def describe_drafting(run: Run) -> str:
    """Empty for a server that gave no figures of drafts."""
    if run.drafting is None:
        return ""
    drafting, methods = run.drafting, ", ".join(run.speculative_methods)
    text = "none were made"
    if drafting.acceptance is not None:
        text = (
            f"{drafting.acceptance:.0%} accepted ({drafting.accepted_tokens:,} of "
            f"{drafting.draft_tokens:,} tokens), {number(drafting.tokens_per_step)} tokens a step"
        )
    return f"{text}, by {methods}" if methods else text


def describe_method(series: Series) -> str:
    """Where a comparison's figures come from."""
    hardware = " or ".join(dict.fromkeys(map(_describe_hardware, series.runs)))
    sizes = {(w.get("role"), 1 + len(w.get("followers") or [])) for w in _workers(*series.runs)}
    if len(distinct := {size for _, size in sizes}) > 1:
        named = sorted(f"{size} for {role}" for role, size in sizes)
        hardware += f", at tensor-parallel size {', '.join(named)}"
    elif max(distinct, default=1) > 1:
        hardware += f", at tensor-parallel size {max(distinct)}"
    if series.simulated:
        return f"Estimates from a simulation of {hardware}, not measurements."
    rounds = max(len(whole_runs(runs)) for runs in series.by_label().values())
    return (
        f"Medians of {rounds} rounds on {hardware}."
        if rounds > 1 and not series.swept
        else f"On {hardware}."
    )


def _workers(*runs: Run) -> list[dict[str, Any]]:
    return [worker for run in runs for worker in run.server.get("workers") or []]


def _describe_hardware(run: Run) -> str:
    workers, host = _workers(run), run.hardware
    if host.get("gpus") and any(worker.get("device") != "cpu" for worker in workers):
        ranks = [*workers, *(rank for worker in workers for rank in worker.get("followers") or [])]
        used = len({rank.get("device") for rank in ranks})
        return f"{used} × {host['gpus'][0]}"
    cores = host.get("cores", "?")
    return f"{cores} {'core' if cores == 1 else 'cores'} of {host.get('cpu', 'a CPU')}"


def _print_run(run: Run, terminal: Terminal) -> None:
    terminal.line(f"{run.label}, {describe_load(run)}", "bold")
    rows = [
        _stats_row("time to first token (TTFT)", run.ttft_ms),
        _stats_row("gap to the second token", run.second_token_ms),
        _stats_row("each gap (ITL)", run.itl_ms),
        *[_stats_row("each gap between bursts", run.burst_gap_ms)] * run.drafted,
        _stats_row("time per output token (TPOT)", run.tpot_ms),
        _stats_row("end to end", run.e2e_ms),
    ]
    if run.interference:
        rows.append(_stats_row("chats' gaps during the long prompts", run.interference.gap_ms))
        rows.append(_stats_row("long prompts' TTFT", run.interference.ttft_ms))
    terminal.table(("ms", *_STATISTICS), rows)
    cancelled = f", {run.cancelled} cancelled" if run.cancelled else ""
    terminal.line(
        f"Requests:   {run.completed} completed, {run.failed} failed{cancelled}, "
        f"in {number(run.duration_s)} s"
    )
    terminal.line(
        f"Tokens:     {run.input_tokens:,} in ({run.cached_tokens:,} cached), "
        f"{run.output_tokens:,} out"
    )
    terminal.line(
        f"Throughput: {number(run.requests_per_s)} requests/s, {number(run.output_tokens_per_s)} "
        f"output tokens/s, {number(run.total_tokens_per_s)} tokens/s in all"
    )
    terminal.line(
        f"Goodput:    {number(run.goodput.requests_per_s)} requests/s; "
        f"{run.goodput.share:.0%} met {run.goodput.limits}"
    )
    if stream_measures([run]):
        terminal.line(f"A stream:   {number(run.stream_tokens_per_s)} tokens/s after its first")
    if run.drafting:
        terminal.line(f"Drafts:     {describe_drafting(run)}")
    if run.breakdown:
        _print_breakdown(run.breakdown, terminal)
    for text, style in _problems(run, ""):
        terminal.line(text, style)


def _stats_row(name: str, stats: Stats | None) -> list[str]:
    return [name, *(number(getattr(stats, field, None)) for field in _STATISTICS)]


def phase_name(phase: str) -> str:
    return {
        "decode_wait": "wait for a decode worker",
        "transfer_exposed": "transfer not hidden by prefill",
    }.get(phase, phase)


def _print_breakdown(breakdown: BreakdownFigures, terminal: Terminal) -> None:
    rows = [_stats_row(phase_name(phase), stats) for phase, stats in breakdown.phases_ms.items()]
    terminal.table(("in the server, ms", *_STATISTICS), rows)
    workers = ", ".join(f"{name} ({n})" for name, n in breakdown.requests_by_worker.items())
    terminal.line(f"KV moved:   {number(breakdown.kv_bytes / 2**20)} MiB")
    terminal.line(f"Workers:    {workers}")
    if breakdown.retried:
        terminal.line(f"Retried:    {breakdown.retried} requests took more than one attempt")


def _problems(run: Run, prefix: str) -> Iterator[tuple[str, str]]:
    """Lines, and their styles."""
    errors = list(run.errors.items())
    for error, count in errors[:_ERRORS_SHOWN]:
        yield f"{prefix}{count} failed: {error}", "red"
    if others := sum(count for _, count in errors[_ERRORS_SHOWN:]):
        yield f"{prefix}{others} failed in other ways", "red"
    if run.stopped:
        yield f"{prefix}The run ended early: {run.stopped}.", "red"
    for warning in run.warnings:
        yield f"Warning: {prefix}{warning}", "yellow"


def _print_sweep(runs: list[Run], terminal: Terminal) -> None:
    terminal.line(f"{runs[0].label}, {describe_load(runs[0], with_rate=False)}", "bold")
    measures = (*all_measures(runs[0]), *draft_measures(runs))
    rows = [
        [
            f"{run.offered_rate or 0:.3g}",
            f"{run.goodput.share:.0%}",
            number(run.goodput.requests_per_s),
            *(number(measure.of(run)) for measure in measures),
            str(run.failed),
        ]
        for run in sorted(runs, key=lambda run: run.offered_rate or 0.0)
    ]
    names = (measure.name for measure in measures)
    terminal.table(("rate/s", "met limits", "goodput/s", *names, "failed"), rows)


def _print_shapes(series: Series, terminal: Terminal) -> None:
    """A row for each shape. The best figure in a column is green, whoever has it."""
    runs = representative_runs(series)
    terminal.line(describe_load(runs[0], with_rate=not series.swept), "bold")
    terminal.line(describe_method(series), "yellow" if series.simulated else "")
    measures = (GOODPUT, *shape_measures(runs[0]), *draft_measures(runs))
    failed = ["failed"] if any(run.failed for run in runs) else []
    rows = []
    for run in runs:
        row: list[str | Text] = [run.label, f"{run.goodput.share:.0%}"]
        if series.swept:
            row.insert(1, number(series.highest_rate.get(run.label)))
        row += [_highlighted(measure, run, runs) for measure in measures]
        rows.append([*row, *(str(run.failed) for _ in failed)])
    rate = ["highest rate/s"] if series.swept else []
    terminal.table(("shape", *rate, "met limits", *(m.name for m in measures), *failed), rows)
    breakdowns = [(run.label, run.breakdown.phases_ms) for run in runs if run.breakdown]
    if breakdowns:
        phases = list(breakdowns[0][1])
        terminal.table(
            ("server, mean ms", *map(phase_name, phases)),
            [[label, *(number(s.mean) for s in found.values())] for label, found in breakdowns],
        )


def _highlighted(measure: Measure, run: Run, among: list[Run]) -> Text:
    values = [value for r in among if is_complete(r) and (value := measure.of(r)) is not None]
    best = (max if measure.higher_is_better else min)(values, default=None)
    is_best = best is not None and measure.of(run) == best
    return Text(number(measure.of(run)), "bold green" if is_best else "")


def _print_rounds(series: Series, terminal: Terminal) -> None:
    servers = series.by_label()
    rows, rounds = [], 0
    for load in dict.fromkeys(run.load for run in series.runs):
        sides = [[run for run in runs if run.load == load] for runs in servers.values()]
        rounds = max(rounds, *map(len, sides))
        rows.append([load])
        every = [run for side in sides for run in side]
        headlines = headline_measures(every[0])
        for measure in (*headlines, *stream_measures(every), *draft_measures(every)):
            row = [f"  {measure.name}"]
            row += [number(measure.median([r for r in side if is_complete(r)])) for side in sides]
            if len(sides) == 2:
                ratios = measure.advantages(*sides)
                row.append(f"{number(statistics.median(ratios))}×" if ratios else "-")
                row.append(_spread(ratios))
            else:
                row.append(
                    _spread([v for r in sides[0] if is_complete(r) and (v := measure.of(r))])
                )
            rows.append(row)
    names = [chr(ord("A") + position) for position in range(len(servers))]
    for name, (label, runs) in zip(names, servers.items(), strict=True):
        terminal.line(f"{name}: {label}, {runs[0].server.get('model', '')}", "bold")
    ratio = ["A's advantage"] if len(servers) == 2 else []
    terminal.table(("load", *names, *ratio, "range"), rows)
    note = " The advantage is taken round by round; below 1, B is better." if ratio else ""
    terminal.line(f"Medians of {rounds} round(s), without runs in which a request failed.{note}")
    if len(servers) == 2 and (matches := _matching_answers(*servers.values())):
        terminal.line(f"{sum(matches):,} of {len(matches):,} answers had the same text on both.")


def _matching_answers(ours: list[Run], theirs: list[Run]) -> list[bool]:
    """For each real prompt that both servers answered in a round, whether they said the same."""
    matches = []
    for pair in zip(ours, theirs, strict=False):
        first, second = (
            {r.conversation: r.answer_hash for r in run.requests if r.served and r.answer_hash}
            for run in pair
        )
        matches += [first[number] == second[number] for number in first if number in second]
    return matches


def _spread(values: list[float]) -> str:
    return f"{number(min(values))} to {number(max(values))}" if values else "-"
