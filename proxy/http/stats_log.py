"""The log's periodic line of statistics."""

import asyncio
import logging
from typing import Any

from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.observe.monitor import Monitor
from kvrelay.proxy.observe.report import Report

log = logging.getLogger(__name__)

INTERVAL_S = 10.0


async def log_statistics(monitor: Monitor, budget: MemoryBudget) -> None:
    while True:
        await asyncio.sleep(INTERVAL_S)
        if fields := statistics(monitor.report(INTERVAL_S), budget):
            log.info("statistics", extra={"fields": fields})


def statistics(report: Report, budget: MemoryBudget) -> dict[str, Any]:
    """Nothing, for a cluster that was idle."""
    tokens_per_s = report.output_tokens_per_s + report.prompt_tokens_per_s
    if not (report.requests_open or report.requests_waiting or tokens_per_s):
        return {}
    workers = [worker for worker in report.workers if worker.state != "lost"]
    figures: dict[str, Any] = {
        "requests_open": report.requests_open,
        "running": report.requests_running,
        "waiting": report.requests_waiting,
        "requests_per_s": report.requests_per_s,
        "prompt_tokens_per_s": report.prompt_tokens_per_s,
        "output_tokens_per_s": report.output_tokens_per_s,
        "cached_share": report.cached_share,
        "draft_acceptance": report.speculation and report.speculation.acceptance,
        "tokens_per_step": report.speculation and report.speculation.tokens_per_step,
        "kv_usage": max((w.fullest_pool_held for w in workers), default=None),
        "ttft_p50_ms": report.ttft.p50_ms,
        "ttft_p99_ms": report.ttft.p99_ms,
        "itl_p50_ms": report.itl.p50_ms,
        "itl_p99_ms": report.itl.p99_ms,
        "request_memory_mib": budget.held_bytes / 2**20,
        "workers": len(workers),
    }
    rounded = {name: round(value, 2) for name, value in figures.items() if value is not None}
    return {**rounded, "bottleneck": report.verdict.bottleneck}
