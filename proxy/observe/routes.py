"""The routes `/metrics`, `/status` and `/`."""

import time
from collections.abc import Callable
from typing import Annotated

import msgspec
from fastapi import FastAPI, Query, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.observe.monitor import Monitor
from kvrelay.proxy.observe.page import build_page
from kvrelay.proxy.observe.prometheus.kvrelay_series import KvrelaySeries
from kvrelay.proxy.observe.prometheus.vllm_series import VllmSeries
from kvrelay.proxy.observe.report import DEFAULT_WINDOW_S, LONGEST_WINDOW_S, SHORTEST_WINDOW_S
from kvrelay.proxy.observe.usage import Usage, UsageReader

WindowS = Annotated[float, Query(ge=SHORTEST_WINDOW_S, le=LONGEST_WINDOW_S)]


def add_observe_routes(
    app: FastAPI,
    cluster: Cluster,
    clock: Callable[[], float] = time.monotonic,
    usage: Callable[[], Usage] | None = None,
    *,
    model_name: str | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> Monitor:
    """`model_name` is the first served name, and by default the checkpoint's.

    The routes are coroutines so that they run on the cluster's loop, and not in a thread.
    """
    monitor = cluster.dispatcher.meter = Monitor(cluster, clock, usage or UsageReader())
    registry = CollectorRegistry()
    registry.register(KvrelaySeries(cluster, monitor))
    registry.register(VllmSeries(cluster, monitor, model_name or cluster.config.model.name))
    ProcessCollector(registry=registry)
    page = build_page()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Latencies, requests, workers and links, for Prometheus."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status(window_s: WindowS = DEFAULT_WINDOW_S, history: bool = False) -> Response:
        """Rates and latencies over the last seconds, and which side is the bottleneck."""
        report = monitor.report(window_s, history)
        report.stopping = stopping()
        body = msgspec.json.encode(report)
        return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return HTMLResponse(page.html, headers=page.headers)

    return monitor
