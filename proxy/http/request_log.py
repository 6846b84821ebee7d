"""The log's line for each request. It has none of the request's text, and so no error message."""

import logging
import re
import time
from typing import Any

from kvrelay.proxy.backend import Generation
from kvrelay.proxy.http.open_request import OpenRequest

log = logging.getLogger(__name__)

_POLLED = frozenset(
    {"/", "/health", "/health/live", "/health/ready", "/metrics", "/status", "/cluster"}
)
_CLIENT_LEFT = 499  # as nginx logs it
_MAX_PATH_CHARS = 200
# Whoever knows the id of a stored response or item can read it. It may be in a mistaken path too.
_STORED_ID = re.compile(r"(?<=_)[0-9a-f]{32,}")
_TIMES = "queue decode_wait prefill transfer transfer_exposed decode"


def log_request(request: OpenRequest) -> None:
    scope = request.scope
    polled = scope["path"].removeprefix(scope["root_path"]) in _POLLED
    level = logging.DEBUG if polled and request.status in (200, 503) else logging.INFO
    if log.isEnabledFor(level):
        log.log(level, "request", extra={"fields": describe(request)})


def describe(request: OpenRequest) -> dict[str, Any]:
    scope, error = request.scope, request.error
    fields = {
        "id": request.id,
        "client": (scope.get("client") or [""])[0],
        "method": scope["method"],
        "path": _STORED_ID.sub("...", scope["path"])[:_MAX_PATH_CHARS],
        "status": request.status or _CLIENT_LEFT,
        "outcome": "completed" if request.answered else "cancelled",
        "duration_ms": round(1000 * (time.monotonic() - request.began_s), 1),
    }
    if error is not None and request.status is not None:
        fields["outcome"] = "failed" if error.status >= 500 else "rejected"
        fields["error"] = error.code or error.kind
    if request.generation is not None:
        fields |= {"prompt_tokens": request.prompt_tokens, **_totals(request.generation)}
    if request.trace_id is not None:
        fields["trace_id"] = request.trace_id
    return fields


def _totals(generation: Generation) -> dict[str, Any]:
    """Summed over the prompts of a batch."""
    breakdowns = [report.breakdown for report in generation.reports]
    times = [f"{name}_ms" for name in _TIMES.split()]
    return {
        "completion_tokens": generation.generated,
        "cached_tokens": sum(report.cached_tokens for report in generation.reports),
        "prompts": len(breakdowns),
        "workers": list({worker: None for one in breakdowns for worker in one.workers}),
        "attempts": sum(one.attempts for one in breakdowns),
        **{name: round(sum(getattr(one, name) for one in breakdowns), 1) for name in times},
        "kv_bytes": sum(one.kv_bytes for one in breakdowns),
    }
