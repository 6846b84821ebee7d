"""Reads a server's counters of speculative decoding, under vLLM's names, from /metrics."""

import asyncio
import math
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.bench.client.requests import RequestFailed
from kvrelay.bench.client.target import Target
from kvrelay.bench.results import Drafting

# By the series' name, and its `position` label if it has one. Other labels are summed over.
Counters = Counter[tuple[str, str]]

_TIMEOUT_S = 10.0
_DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
# Each counts one for every stream in every decode step. The first that a server has is used.
_STREAM_STEPS = ("kvrelay_stream_steps_total", "vllm:inter_token_latency_seconds_count")
_SERIES = (_DRAFT_TOKENS, _ACCEPTED, _BY_POSITION, *_STREAM_STEPS)


async def read_counters(target: Target) -> Counters | None:
    """None for a server that has no such counters, or does not show them."""
    counters: Counters = Counter()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            if target.workers:  # it makes kvrelay's workers report now, not at their next heartbeat
                await target.client.read("/cluster")
            page = (await target.client.read("/metrics")).decode(errors="replace")
        wanted = "\n".join(line for line in page.splitlines() if line.startswith(_SERIES))
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                if math.isfinite(sample.value):
                    counters[sample.name, sample.labels.get("position", "")] += int(sample.value)
    except (RequestFailed, TimeoutError, ValueError):
        return None
    return counters if (_DRAFT_TOKENS, "") in counters else None


def drafting_between(before: Counters | None, after: Counters | None) -> Drafting | None:
    if before is None or after is None or before - after:  # a counter that fell was restarted
        return None
    added = after - before
    positions = (place for name, place in after if name == _BY_POSITION and place.isdecimal())
    return Drafting.of(
        draft_tokens=added[_DRAFT_TOKENS, ""],
        accepted_tokens=added[_ACCEPTED, ""],
        stream_steps=next((added[name, ""] for name in _STREAM_STEPS if (name, "") in after), 0),
        accepted_by_position={int(place): added[_BY_POSITION, place] for place in positions},
    )
