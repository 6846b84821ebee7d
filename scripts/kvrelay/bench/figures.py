"""Turns the records of a run into its figures."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from kvrelay.bench.flags import TARGET_PERCENT
from kvrelay.bench.loads.load import Load
from kvrelay.bench.results import (
    BreakdownFigures,
    Drafting,
    Figures,
    Goodput,
    Interference,
    Limits,
    Record,
    Run,
    Stats,
)

FloatArray = NDArray[np.float64]

PHASES = ("queue", "decode_wait", "prefill", "transfer", "transfer_exposed", "decode")
# A server may send the tokens of one step as separate events. Those this close are one burst.
BURST_MS = 0.5


def stats(values: Iterable[float | None] | FloatArray) -> Stats | None:
    if not isinstance(values, np.ndarray):
        values = np.array([value for value in values if value is not None], dtype=np.float64)
    if not values.size:
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return Stats(values.size, float(values.mean()), p50, p90, p99, float(values.max()))


def token_times_s(record: Record) -> FloatArray:
    """The tokens of one chunk arrive together, so all but the first have a gap of zero."""
    counts = np.array(record.chunk_tokens, dtype=np.int64)
    return np.repeat(np.array(record.chunk_s, dtype=np.float64), counts)


def gaps_ms(
    records: Iterable[Record], start_s: float = -math.inf, end_s: float = math.inf
) -> FloatArray:
    """Each gap that overlaps the window, at its full length."""
    parts = [np.empty(0)]
    for record in records:
        times_s = token_times_s(record)
        parts.append(np.diff(times_s)[(times_s[1:] > start_s) & (times_s[:-1] < end_s)])
    return 1000 * np.concatenate(parts)


def burst_gaps_ms(records: Iterable[Record]) -> FloatArray:
    """The waits that a reader sees, without the gaps between tokens that arrive together."""
    gaps = gaps_ms(records)
    return gaps[gaps > BURST_MS]


def limit_factor(record: Record, limits: Limits) -> float:
    """How much of its tightest limit a request used. It met them all if this is at most 1."""
    if not record.served or record.ttft_ms is None:
        return math.inf
    factor = max(record.ttft_ms / limits.ttft_ms, (record.tpot_ms or 0.0) / limits.tpot_ms)
    if limits.gap_ms is None:
        return factor
    return max(factor, float(gaps_ms([record]).max(initial=0.0)) / limits.gap_ms)


def summarize(records: list[Record], limits: Limits) -> Figures:
    """The tokens of a request that later failed were still measured, and count for TTFT and ITL."""
    served = [record for record in records if record.served]
    statuses = Counter(record.status for record in records)
    duration_s = max(r.ended_s for r in records) - min(r.sent_s for r in records) if records else 0
    per_s = 1 / duration_s if duration_s > 0 else 0.0
    input_tokens = sum(record.input_tokens for record in served)
    output_tokens = sum(record.output_tokens for record in served)
    errors = Counter(record.error for record in records if record.error)
    return Figures(
        completed=len(served),
        failed=statuses["failed"],
        cancelled=statuses["cancelled"],
        duration_s=duration_s,
        input_tokens=input_tokens,
        cached_tokens=sum(record.cached_tokens for record in served),
        output_tokens=output_tokens,
        requests_per_s=len(served) * per_s,
        output_tokens_per_s=output_tokens * per_s,
        total_tokens_per_s=(input_tokens + output_tokens) * per_s,
        ttft_ms=stats(record.ttft_ms for record in records),
        second_token_ms=stats(float(gap) for record in records for gap in gaps_ms([record])[:1]),
        itl_ms=stats(gaps_ms(records)),
        tpot_ms=stats(record.tpot_ms for record in served),
        e2e_ms=stats(1000 * (r.ended_s - r.sent_s) for r in served if r.status == "completed"),
        goodput=_goodput(records, limits, per_s),
        errors=dict(errors.most_common()),
        interference=_interference(records),
        breakdown=_breakdown(records),
        burst_gap_ms=stats(burst_gaps_ms(records)),
        stream_tokens_per_s=_stream_tokens_per_s(served),
        drafting=_drafting(records),
    )


def make_run(records: list[Record], limits: Limits, load: Load, label: str) -> Run:
    return Run(
        **asdict(summarize(records, limits)),
        label=label,
        load=load.name,
        offered_rate=load.rate,
        started_at=timestamp(),
        requests=records,
    )


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _goodput(records: list[Record], limits: Limits, per_s: float) -> Goodput:
    factors = sorted(limit_factor(r, limits) for r in records if r.status != "cancelled")
    factors = factors or [math.inf]
    good = sum(factor <= 1 for factor in factors)
    needed = factors[math.ceil(len(factors) * TARGET_PERCENT / 100) - 1]
    return Goodput(
        limits=limits,
        share=good / len(factors),
        requests_per_s=good * per_s,
        limit_factor=needed if math.isfinite(needed) else None,
    )


def _stream_tokens_per_s(served: list[Record]) -> float | None:
    """The speed of one stream. Unlike TPOT's statistics, it weighs an answer by its length."""
    decoded = [record for record in served if record.later_tokens]
    seconds = sum(record.chunk_s[-1] - record.chunk_s[0] for record in decoded)
    return sum(record.later_tokens for record in decoded) / seconds if decoded else None


def _drafting(records: list[Record]) -> Drafting | None:
    """From the counts that end each answer. A step gives its accepted drafts and one token more."""
    done = [record for record in records if record.status == "completed" and record.output_tokens]
    if not any(record.draft_tokens for record in done):
        return None
    return Drafting.of(
        draft_tokens=sum(record.draft_tokens for record in done),
        accepted_tokens=sum(record.accepted_tokens for record in done),
        stream_steps=sum(max(0, r.output_tokens - 1 - r.accepted_tokens) for r in done),
        accepted_by_position={},
    )


def _interference(records: list[Record]) -> Interference | None:
    chats = [record for record in records if record.group == "background"]
    prompts = [record for record in records if record.group == "main"]
    if not (chats and prompts):
        return None
    start_s, end_s = min(r.sent_s for r in prompts), max(r.ended_s for r in prompts)
    return Interference(
        start_s=start_s,
        end_s=end_s,
        gap_ms=stats(gaps_ms(chats, start_s, end_s)),
        ttft_ms=stats(record.ttft_ms for record in prompts),
    )


def _breakdown(records: list[Record]) -> BreakdownFigures | None:
    breakdowns = [record.breakdown for record in records if record.breakdown is not None]
    if not breakdowns:
        return None
    phases = {phase: stats(getattr(one, f"{phase}_ms") for one in breakdowns) for phase in PHASES}
    return BreakdownFigures(
        phases_ms={phase: figures for phase, figures in phases.items() if figures},
        kv_bytes=sum(one.kv_bytes for one in breakdowns),
        requests_by_worker=dict(Counter(worker for one in breakdowns for worker in one.workers)),
        retried=sum(one.attempts > 1 for one in breakdowns),
    )
