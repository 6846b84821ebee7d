"""The series that vLLM's dashboards, autoscalers and routers read, under its names and labels.

The whole cluster is engine 0, because a router picks among proxies and not among workers.
"""

from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvrelay.common.config import Role
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.pools import fullest_pool
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.proxy.observe.finished import COUNT_BOUNDS, GAP_BOUNDS_S
from kvrelay.proxy.observe.histogram import Histogram
from kvrelay.proxy.observe.monitor import Monitor

_ENGINE = "0"
_LABELS = ("model_name", "engine")
# vLLM has renamed these, and some routers still read the older names.
_OLDER_NAMES = MappingProxyType(
    {
        "kv_cache_usage_perc": "gpu_cache_usage_perc",
        "prefix_cache_queries": "gpu_prefix_cache_queries",
        "prefix_cache_hits": "gpu_prefix_cache_hits",
        "inter_token_latency_seconds": "time_per_output_token_seconds",
    }
)


class VllmSeries(Collector):
    def __init__(self, cluster: Cluster, monitor: Monitor, model_name: str) -> None:
        self._cluster = cluster
        self._monitor = monitor
        self._labels = [model_name, _ENGINE]

    def collect(self) -> Iterator[Metric]:
        self._monitor.roster.update()
        yield from self._gauges()
        yield from self._counters()
        yield from self._speculation()
        yield from self._times()
        yield from self._sizes()
        yield self._steps()
        yield self._cache_config()

    def _gauges(self) -> Iterator[Metric]:
        running, waiting = self._monitor.occupancy()
        # One full side stops the cluster, and a mean over both would hide that.
        usage = max(_pool_usage(self._cluster.workers.working(role)) for role in get_args(Role))
        for name, text, value in (
            ("num_requests_running", "Requests in prefill, hand-over or decode.", running),
            ("num_requests_waiting", "Requests queued at the proxy or on a worker.", waiting),
            ("kv_cache_usage_perc", "The fraction of KV blocks held in the fullest role.", usage),
        ):
            yield from self._single(GaugeMetricFamily, name, text, value)

    def _counters(self) -> Iterator[Metric]:
        monitor, preemptions = self._monitor, self._monitor.roster.totals["preemptions"]
        for name, text, value in (
            ("prompt_tokens", "Tokens of prefilled prompts.", monitor.prompt_tokens),
            ("prompt_tokens_cached", "Prompt tokens that were cached.", monitor.cached_tokens),
            ("generation_tokens", "Tokens generated.", monitor.output_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up.", monitor.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in a prefix cache.", monitor.cached_tokens),
            ("num_preemptions", "Sequences and reservations that were preempted.", preemptions),
        ):
            yield from self._single(CounterMetricFamily, name, text, value)
        reasons = CounterMetricFamily(
            "vllm:request_success",
            "Choices of completed prompts.",
            labels=[*_LABELS, "finished_reason"],
        )
        for reason, count in monitor.finished.reasons.items():
            reasons.add_metric([*self._labels, reason], count)
        yield reasons

    def _speculation(self) -> Iterator[Metric]:
        """vLLM has these only if it speculates. Here they stay once any worker has done so."""
        counts, positions = self._cluster.draft_counts, self._cluster.workers.max_drafts
        if not positions:
            return
        for name, text, value in (
            ("drafts", "Times that a step verified draft tokens for a stream.", counts.drafts),
            ("draft_tokens", "Draft tokens verified.", counts.draft_tokens),
            ("accepted_tokens", "Draft tokens accepted.", counts.accepted_tokens),
        ):
            yield from self._single(CounterMetricFamily, f"spec_decode_num_{name}", text, value)
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their place in the draft.",
            labels=[*_LABELS, "position"],
        )
        accepted = dict(enumerate(counts.accepted_by_position))
        for position in range(positions):
            by_position.add_metric([*self._labels, str(position)], accepted.get(position, 0))
        yield by_position

    def _times(self) -> Iterator[Metric]:
        monitor, finished = self._monitor, self._monitor.finished
        yield from self._histogram(
            "inter_token_latency_seconds", "Each gap between two steps.", monitor.itl, GAP_BOUNDS_S
        )
        for name, text, histogram in (
            ("time_to_first_token", "From admission to the first token.", monitor.coarse_ttft),
            ("e2e_request_latency", "From admission to the last token.", finished.end_to_end),
            ("request_queue_time", "From admission to the start of prefill.", finished.queue),
            ("request_prefill_time", "From prefill's start to the first token.", finished.prefill),
            ("request_decode_time", "From the first token to the last.", finished.decode),
            ("request_inference_time", "Prefill and decode together.", finished.inference),
            ("request_time_per_output_token", "A choice's time for a token, or 0.", finished.tpot),
        ):
            yield from self._histogram(f"{name}_seconds", text, histogram, histogram.bounds)

    def _sizes(self) -> Iterator[Metric]:
        finished = self._monitor.finished
        bounds = [bound for bound in COUNT_BOUNDS if bound <= self._cluster.workers.max_model_len]
        for name, text, histogram in (
            ("prompt", "The length of a choice's prompt.", finished.prompt_tokens),
            ("prefill_kv_computed", "Prompt tokens computed for it.", finished.computed_tokens),
            ("generation", "The length of a choice.", finished.output_tokens),
            ("max_num_generation", "A prompt's longest choice.", finished.longest_output),
            ("params_max", "A choice's max_tokens.", finished.max_tokens),
        ):
            yield from self._histogram(f"request_{name}_tokens", text, histogram, bounds)
        yield from self._histogram(
            "request_params_n", "A prompt's choices.", finished.n, finished.n.bounds
        )

    def _steps(self) -> Metric:
        """Heartbeats carry only totals, so this histogram has a count and a sum but one bucket.

        As in vLLM, the sum has the drafts that were accepted, and not those that were rejected.
        """
        totals = self._monitor.roster.totals
        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in each step of a worker.", labels=_LABELS
        )
        tokens = totals["tokens_prefilled"] + totals["tokens_decoded"]
        steps.add_metric(self._labels, [("+Inf", totals["steps"])], tokens)
        return steps

    def _cache_config(self) -> Metric:
        info = GaugeMetricFamily(
            "vllm:cache_config_info",
            "The KV pools of the workers that decode, together.",
            labels=["engine", "block_size", "cache_dtype", "num_gpu_blocks"],
        )
        if workers := self._cluster.workers.working():
            decoders = [worker for worker in workers if worker.role != "prefill"] or workers
            identity, blocks = workers[0].identity, sum(w.hardware.blocks_total for w in decoders)
            labels = [_ENGINE, str(identity.block_size), identity.kv_cache_dtype, str(blocks)]
            info.add_metric(labels, 1)
        return info

    def _single(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        value: float,
    ) -> Iterator[Metric]:
        for full_name in _full_names(name):
            family = kind(full_name, text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family

    def _histogram(
        self, name: str, text: str, histogram: Histogram, bounds: Sequence[float]
    ) -> Iterator[Metric]:
        for full_name in _full_names(name):
            family = HistogramMetricFamily(full_name, text, labels=_LABELS)
            family.add_metric(self._labels, histogram.buckets(bounds), histogram.sum)
            yield family


def _full_names(name: str) -> list[str]:
    return [f"vllm:{each}" for each in (name, _OLDER_NAMES.get(name)) if each]


def _pool_usage(workers: list[WorkerHandle]) -> float:
    blocks = sum(worker.hardware.blocks_total for worker in workers)
    held = sum(fullest_pool(w.stats, w.hardware).held * w.hardware.blocks_total for w in workers)
    return held / blocks if blocks else 0.0
