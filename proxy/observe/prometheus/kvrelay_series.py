"""The `kvrelay_` series, read from the cluster at each scrape.

No state is kept for each label, so a worker's series disappear when it leaves.
"""

from collections import Counter
from collections.abc import Iterator
from types import MappingProxyType
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvrelay.common.config import Role
from kvrelay.common.protocol.messages import Stats
from kvrelay.proxy.cluster.cluster import Cluster
from kvrelay.proxy.cluster.drafts import DraftCounts
from kvrelay.proxy.observe.monitor import Monitor
from kvrelay.proxy.observe.work import Work

_CLUSTER_COUNTERS = MappingProxyType(
    {
        "requests": "Prompts admitted.",
        "requests_failed": "Prompts, or choices of one, that a worker rejected or none served.",
        "requests_shed": "Requests refused because the queue was full.",
        "failovers": "Attempts repeated because a worker or a link failed.",
        "reroutes": (
            "Attempts repeated with no failure: a decode worker took a reservation back to make "
            "room, a role changed, or a link came up before a fallback was prefilled."
        ),
        "fallbacks": "Attempts served by one worker because no link was up.",
        "prefilled_on_decode": "Attempts that `auto` had a decode worker prefill itself.",
        "kept_on_prefill": "Attempts that `auto` had a prefill worker decode itself.",
        "workers_lost": "Workers that died, fell silent or had a bad or missing control message.",
        "workers_refused": "Workers that were not allowed to join.",
        "links_failed": "Links that failed while both ends lived.",
        "role_changes": "Changes of a worker's role.",
        "malformed_messages": "Frames from workers that the proxy could not use.",
    }
)
_WORKER_GAUGES = MappingProxyType(
    {
        "running": "Sequences in prefill or decode.",
        "waiting": (
            "Sequences that wait for a running slot, blocks, a grammar or KV. Includes "
            "reservations, so sum kvrelay_requests_waiting instead to count requests."
        ),
        "receiving": "Of the waiting sequences, the reservations that it has granted.",
        "max_num_seqs": "Running slots, which sequences and granted reservations take.",
        "max_num_batched_tokens": "The most tokens that a step may have.",
        "blocks_held": "KV blocks in use by a sequence or a transfer.",
        "blocks_reserved": "Of the blocks held, those that wait for another worker's KV.",
        "blocks_cached": "Evictable blocks in the prefix cache.",
        "bounded_blocks_held": "Blocks of windows, or recurrent states, that are in use.",
        "bounded_blocks_reserved": "Of those held, the ones that wait for another worker's.",
        "bounded_blocks_cached": "Evictable blocks of windows, or snapshots of states.",
        "transfers": "KV transfers under way.",
    }
)
_WORKER_COUNTERS = MappingProxyType(
    {
        "tokens_prefilled": "Tokens computed by prefill, with those recomputed to resume a stream.",
        "tokens_decoded": "Tokens that decode steps gave, accepted drafts included.",
        "tokens_sampled": "Tokens sampled, also after drafts that were rejected.",
        "kv_bytes_sent": "KV sent to other workers.",
        "kv_bytes_received": "KV received from other workers.",
        "preemptions": "Sequences and reservations that gave up their slots or KV blocks.",
        "steps": "Steps launched.",
        "kv_tokens_read": "Tokens of context read by attention, once a step.",
        "attention_pairs": "Query-key pairs computed by attention.",
        "malformed_messages": "Frames from the proxy that the worker could not use.",
    }
)
_DRAFT_COUNTERS = MappingProxyType(
    {
        "stream_steps": "Decode steps, counted once for each stream in them, with drafts or not.",
        "drafts": "Times that a step verified draft tokens for a stream.",
        "draft_tokens": "Draft tokens verified.",
        "accepted_tokens": "Draft tokens accepted.",
        "drafter_seconds": "Of the busy time, that with a step of the draft model in flight.",
    }
)
_STATES = ("starting", "ready", "draining")
_WORKER_LABELS = ("worker", "role")


class KvrelaySeries(Collector):
    """A scrape sends nothing to the workers: their figures come from their last heartbeats."""

    def __init__(self, cluster: Cluster, tally: Monitor) -> None:
        self._cluster = cluster
        self._tally = tally

    def collect(self) -> Iterator[Metric]:
        yield from self._latencies()
        yield from self._requests()
        yield from self._overview()
        yield from self._workers()
        yield from self._speculation()
        yield from self._links()

    def _latencies(self) -> Iterator[Metric]:
        tally = self._tally
        for name, text, histogram in (
            ("time_to_first_token", "From admission to a prompt's first token.", tally.ttft),
            ("inter_token_latency", "Each gap between two steps of a choice.", tally.itl),
            ("second_token_gap", "The first gap, with any KV hand-over in it.", tally.second_gap),
            ("request_duration", "From admission to a completed prompt's end.", tally.end_to_end),
            ("proxy_loop_lag", "How late the proxy's event loop ran a timer.", tally.loop_lag),
        ):
            yield HistogramMetricFamily(
                f"kvrelay_{name}_seconds", text, histogram.buckets(), histogram.sum
            )
        parts = HistogramMetricFamily(
            "kvrelay_request_part_seconds", "Where a completed prompt's time went.", labels=["part"]
        )
        for part, histogram in tally.parts.items():
            parts.add_metric([part], histogram.buckets(), histogram.sum)
        yield parts

    def _requests(self) -> Iterator[Metric]:
        tally, dispatcher = self._tally, self._cluster.dispatcher
        ended = CounterMetricFamily(
            "kvrelay_requests_ended", "Prompts that have ended.", labels=["outcome"]
        )
        for outcome, count in tally.outcomes.items():
            ended.add_metric([outcome], count)
        yield ended
        for name, text, count in (
            ("prompt", "Tokens of prompts that have been prefilled.", tally.prompt_tokens),
            ("cached", "Of the prompt tokens, those found in a prefix cache.", tally.cached_tokens),
            ("output", "Tokens generated.", tally.output_tokens),
        ):
            yield CounterMetricFamily(f"kvrelay_{name}_tokens", text, count)
        for name, count in self._cluster.counters.items():
            yield CounterMetricFamily(f"kvrelay_{name}", _CLUSTER_COUNTERS.get(name, name), count)
        running, waiting = self._tally.occupancy()
        for name, text, count in (
            ("open", "Prompts whose response has not ended.", dispatcher.admitted),
            ("unrouted", "Prompts, or choices to resume, with no worker yet.", dispatcher.queued),
            ("waiting", "Requests queued at the proxy or on a worker, each once.", waiting),
            ("running", "Requests in prefill, hand-over or decode, each once.", running),
        ):
            yield GaugeMetricFamily(f"kvrelay_requests_{name}", text, count)

    def _overview(self) -> Iterator[Metric]:
        cluster = self._cluster
        yield GaugeMetricFamily("kvrelay_healthy", "1 while it can serve.", cluster.healthy)
        yield InfoMetricFamily("kvrelay_model", "The model.", {"name": cluster.config.model.name})
        yield CounterMetricFamily(
            "kvrelay_proxy_loop_cpu_seconds",
            "CPU time of the proxy's event loop, which has one core at most.",
            self._tally.usage().loop_cpu_s,
        )
        present = Counter((worker.role, worker.state) for worker in cluster.workers.all())
        workers = GaugeMetricFamily("kvrelay_workers", "Workers now.", labels=["role", "state"])
        for role in get_args(Role):
            for state in _STATES:
                workers.add_metric([role, state], present[role, state])
        yield workers

    def _workers(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        info = InfoMetricFamily("kvrelay_worker", "Where a worker runs.", labels=_WORKER_LABELS)
        for worker in self._cluster.workers.all():
            stats, hardware, labels = worker.stats, worker.hardware, [worker.id, worker.role]
            work = Work.since(Stats(), worker, self._cluster.config.model.spec)
            gauges = [(name, text, getattr(stats, name)) for name, text in _WORKER_GAUGES.items()]
            lone_step_s = stats.step_times.lone_decode_s if stats.step_times else 0.0
            gauges += [
                ("blocks", "KV blocks in the pool.", hardware.blocks_total),
                ("bounded_blocks", "Of windows or states, or 0.", hardware.bounded_blocks_total),
                ("target_gap_seconds", "Its streams' gap target, or 0.", stats.target_gap_s),
                ("prefill_step_seconds", "A mixed step's time limit, or 0.", stats.prefill_step_s),
                ("lone_step_seconds", "The modelled step of one stream, or 0.", lone_step_s),
            ]
            counters = [
                *((name, text, getattr(stats, name)) for name, text in _WORKER_COUNTERS.items()),
                ("busy_seconds", "Time with a step in flight.", stats.busy_s),
                ("cpu_seconds", "CPU time of the process.", stats.cpu_s),
                ("flops", "Floating-point operations that its steps needed.", work.flops),
                ("memory_bytes", "Weights and KV that its steps had to move.", work.memory_bytes),
            ]
            for kind, figures in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
                for name, text, value in figures:
                    if name not in families:
                        families[name] = kind(f"kvrelay_worker_{name}", text, labels=_WORKER_LABELS)
                    families[name].add_metric(labels, value)
            kernels = worker.identity.kernels
            info.add_metric(
                labels, {"host": hardware.host, "device": hardware.device, "kernels": kernels}
            )
        yield info
        yield from families.values()

    def _speculation(self) -> Iterator[Metric]:
        cluster = self._cluster
        if not cluster.workers.max_drafts:
            return
        stream_steps = cluster.draft_counts.stream_steps
        yield CounterMetricFamily(
            "kvrelay_stream_steps", _DRAFT_COUNTERS["stream_steps"], stream_steps
        )
        info = InfoMetricFamily(
            "kvrelay_worker_speculation", "How a worker drafts.", labels=_WORKER_LABELS
        )
        families = {
            name: CounterMetricFamily(f"kvrelay_worker_{name}", text, labels=_WORKER_LABELS)
            for name, text in _DRAFT_COUNTERS.items()
        }
        for worker in (worker for worker in cluster.workers.all() if worker.speculates):
            hardware, labels = worker.hardware, [worker.id, worker.role]
            way = {"method": hardware.speculative_method, "drafter": hardware.drafter}
            info.add_metric(labels, {**way, "max_drafts": str(hardware.max_drafts)})
            values = DraftCounts.of(worker.stats).describe()
            values["drafter_seconds"] = worker.stats.drafter_s
            for name, family in families.items():
                family.add_metric(labels, values[name])
        yield info
        yield from families.values()

    def _links(self) -> Iterator[Metric]:
        names = ["sender", "receiver", "transport"]
        up = GaugeMetricFamily("kvrelay_link_up", "1 if up, 0 while it opens.", labels=names)
        moved = CounterMetricFamily("kvrelay_link_kv_bytes", "KV sent over the link.", labels=names)
        for link in self._cluster.links.by_id.values():
            labels = [link.sender.id, link.receiver.id, link.transport]
            up.add_metric(labels, link.up)
            moved.add_metric(labels, link.kv_bytes)
        yield up
        yield moved
