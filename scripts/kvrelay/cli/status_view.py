"""Lays out a status report for the terminal."""

from types import MappingProxyType

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvrelay.proxy.observe.report import Latency, Report, SpeculationReport, WorkerReport

_WIDE_COLUMNS = 110
_LINKS_LISTED = 6
_COLOURS = MappingProxyType(
    {"good": "green", "neutral": "default", "warning": "yellow", "fault": "red"}
)
_HEADINGS = MappingProxyType(
    {"held": "KV\nheld", "cached": "KV\ncached", "flops": "compute\nFLOP/s", "gb": "memory\nGB/s"}
)


def render(report: Report | str, width: int) -> RenderableType:
    """A string says why there is no report."""
    if isinstance(report, str):
        return _text(f"No report: {report}", "red")
    verdict = report.verdict
    serving = "serving" if report.healthy else "starting" if report.starting else "not serving"
    serving = "stopping" if report.stopping else serving
    notices = dict.fromkeys(notice for worker in report.workers for notice in worker.notices)
    return Group(
        _text(
            f"{report.model}: {serving}. Figures cover the last {report.window_s:.0f} s.", "bold"
        ),
        "",
        _workers(report.workers, width >= _WIDE_COLUMNS) if report.workers else "No workers.",
        *(f"Not joined yet: {count} {role}" for role, count in report.workers_coming.items()),
        "",
        _summary(report),
        *(_text(f"Note: {notice}", "yellow") for notice in notices),
        "",
        _text(verdict.headline, f"bold {_COLOURS[verdict.severity]}"),
        _text(verdict.evidence),
        _text(verdict.advice),
        *(_text(suggestion, "cyan") for suggestion in report.suggestions),
    )


def _text(content: str, style: str = "") -> Text:
    """Escapes control characters, since some of these strings come from workers."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in content), style)


def _workers(workers: list[WorkerReport], wide: bool) -> Table:
    names = ["worker", "role", *(["device"] if wide else [])]
    figures = ["run", "wait", *(["reserved"] if wide else [])]
    bounded = next((worker.bounded_kind for worker in workers), None)  # "windows" or "states"
    figures += ["held", *(["cached"] if wide or not bounded else []), *filter(None, [bounded])]
    figures += ["busy", "tokens/s", "flops", "gb"]
    table = Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(_HEADINGS.get(name, name), justify="right", overflow="fold") for name in figures),
        box=None,
        pad_edge=False,
    )
    for worker in workers:
        blocks = max(1, worker.blocks_total)
        cells = {
            "worker": worker.id,
            "role": worker.role if worker.state == "ready" else f"{worker.role} ({worker.state})",
            "device": f"{'+'.join(worker.devices or [worker.device])} on {worker.host}",
            "run": str(worker.running),
            "wait": str(worker.waiting - worker.receiving),
            "reserved": str(worker.receiving),
            "held": f"{worker.blocks_held / blocks:.0%}",
            "cached": f"{worker.blocks_cached / blocks:.0%}",
            "busy": f"{worker.busy:.0%}",
            "tokens/s": f"{worker.prefill_tokens_per_s + worker.decode_tokens_per_s:,.0f}",
            "flops": _scaled(worker.flops_per_s).strip(),
            "gb": f"{worker.memory_bytes_per_s / 1e9:,.2f}",
        }
        if bounded:
            cells[bounded] = f"{worker.bounded_blocks_held / worker.bounded_blocks_total:.0%}"
        style = "red" if worker.state == "lost" else None
        table.add_row(*(_text(cells[name]) for name in names + figures), style=style)
    return table


def _summary(report: Report) -> Table:
    phases = report.phases
    cached = "" if report.cached_share is None else f" ({report.cached_share:.0%} cached)"
    rows = [
        (
            "Requests",
            f"{report.requests_open} open, {report.requests_waiting} waiting, "
            f"{report.requests_per_s:,.1f} completed/s",
        ),
        (
            "Mean at stage",
            f"{phases.unrouted + phases.decode_wait:.1f} routing, {phases.prefill:.1f} prefill, "
            f"{phases.transfer:.1f} transfer, {phases.decode:.1f} decode",
        ),
        (
            "Tokens/s",
            f"{report.prompt_tokens_per_s:,.0f} in{cached}, {report.output_tokens_per_s:,.0f} out",
        ),
        ("TTFT", _quantiles(report.ttft)),
        ("ITL", _quantiles(report.itl)),
        ("Second token", _quantiles(report.second_gap)),
        *_links(report),
        *_steps(report.workers),
        *_speculation(report),
    ]
    if proxy := report.proxy:
        host = f"its host uses {proxy.host_cores_used:.1f} of {proxy.host_cores} cores"
        rows.append(("Proxy", f"{proxy.busy:.0%} busy, {proxy.lag_ms:,.0f} ms late; {host}"))
    if report.disaggregate == "auto":
        on_decode, on_prefill = report.prefilled_on_decode, report.kept_on_prefill
        rows.append(("Auto", f"{on_decode} prefilled on decode, {on_prefill} kept on prefill"))
    table = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for name, value in rows:
        table.add_row(name, _text(value))
    return table


def _links(report: Report) -> list[tuple[str, str]]:
    links = sorted(report.links, key=lambda link: (link.up, -link.kv_bytes_per_s))
    lines = [
        f"{link.sender} -> {link.receiver}, {link.transport}, "
        + (f"{_scaled(link.kv_bytes_per_s)}B/s" if link.up else "opening")
        for link in links[:_LINKS_LISTED]
    ]
    if rest := links[_LINKS_LISTED:]:
        rate = _scaled(sum(link.kv_bytes_per_s for link in rest))
        lines.append(f"and {len(rest)} more, {rate}B/s together")
    return [("" if index else "KV links", line) for index, line in enumerate(lines)]


def _steps(workers: list[WorkerReport]) -> list[tuple[str, str]]:
    """Each worker's step-time model and gap target."""
    lines = []
    for worker in workers:
        parts = []
        if worker.lone_step_ms:
            per_token = f" + {worker.prompt_token_ms:g}/token" if worker.prompt_token_ms else ""
            parts.append(f"{worker.lone_step_ms:g} ms{per_token}")
        if worker.target_gap_ms:
            parts.append(f"gap target {worker.target_gap_ms:g} ms")
        if worker.lends_cores:
            parts.append("shared cores")
        if parts and worker.state != "lost":
            lines.append(f"{worker.id}: {', '.join(parts)}")
    return [("" if index else "Steps", line) for index, line in enumerate(lines)]


def _speculation(report: Report) -> list[tuple[str, str]]:
    """The cluster's figures, and then those of each worker that speculates."""
    if report.speculation is None:
        return []
    rows = [("Speculation", _drafts(report.speculation))]
    for worker in report.workers:
        if (own := worker.speculation) and worker.state != "lost":
            way = f"{own.method} {own.drafter}".strip()
            busy = f", drafter {own.drafter_busy:.0%} busy" if own.drafter else ""
            rows.append(("", f"{worker.id}: {way}, up to {own.max_drafts}: {_drafts(own)}{busy}"))
    return rows


def _drafts(figures: SpeculationReport) -> str:
    accepted = "no drafts" if figures.acceptance is None else f"{figures.acceptance:.0%} accepted"
    if figures.tokens_per_step is None:
        return accepted
    return f"{figures.tokens_per_step:.2f} tokens/step, {accepted}"


def _quantiles(latency: Latency) -> str:
    if not latency.count:
        return "-"
    return f"p50 {latency.p50_ms:,.1f}, p90 {latency.p90_ms:,.1f}, p99 {latency.p99_ms:,.1f} ms"


def _scaled(value: float) -> str:
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if value >= 10**power:
            return f"{value / 10**power:.1f} {prefix}"
    return f"{value:.0f} "
