"""/metrics and /status, over the simulation, whose clock makes every figure exact."""

import random
import re
import statistics

import pytest
import torch
from fastapi.testclient import TestClient
from msgspec.structs import replace
from torch.utils.flop_counter import FlopCounterMode

from kvrelay.common.models.layers.mlp import Experts
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.protocol import messages as m
from kvrelay.proxy.observe.histogram import Histogram, quantile_s
from kvrelay.proxy.observe.work import Work
from support.fake_device import BLOCK
from support.models.specs import reshaped
from support.scenes import MonitoredSimulation, Scrape
from support.scripted_drafts import ScriptedDrafts
from support.simulation import STEP_TIMES, TICK_S


def test_latencies_are_those_of_the_clock():
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[0].links_paused = True
    (request,) = sim.submit_many(
        1, 32, 5
    )  # two chunks, so the first token comes at the second tick
    sim.play(4)
    sim.nodes[0].links_paused = False
    sim.play(6)
    request.assert_same()

    value = Scrape(sim)
    for name, count, ticks in (
        ("time_to_first_token", 1, 2),
        ("second_token_gap", 1, 3),
        ("inter_token_latency", 4, 6),
        ("request_duration", 1, 8),
    ):
        assert value(f"{name}_seconds_count") == count
        assert value(f"{name}_seconds_sum") == pytest.approx(ticks * TICK_S)
    assert value("inter_token_latency_seconds_bucket", le="0.1") == 0
    assert value("inter_token_latency_seconds_bucket", le="0.3") == 3
    assert value("inter_token_latency_seconds_bucket", le="0.75") == 4
    assert value("request_part_seconds_sum", part="transfer_exposed") == pytest.approx(2 * TICK_S)
    assert value("request_part_seconds_sum", part="decode") == pytest.approx(4 * TICK_S)
    assert (
        value("link_kv_bytes_total") == value("worker_kv_bytes_sent_total", role="prefill") == 800
    )
    assert value("worker_tokens_prefilled_total", role="prefill") == 32
    assert value("worker_tokens_decoded_total", role="decode") == 4


def test_a_prompt_counts_once_whatever_its_choices_and_attempts():
    sim = MonitoredSimulation("prefill", "decode", "decode")
    prompt = sim.text(18)
    request = sim.submit(prompt, 8, n=3)
    sim.play(5)
    next(node for node in sim.nodes if node.stats.tokens_decoded).kill()
    sim.play(25)
    request.assert_same()
    sim.submit(prompt, 0)
    sim.play(3)

    value = Scrape(sim)
    assert value("failovers_total") == 1
    assert value("prompt_tokens_total") == 2 * 18
    assert value("cached_tokens_total") == 4 * BLOCK
    assert value("output_tokens_total") == 3 * 8
    assert value("time_to_first_token_seconds_count") == 1
    assert value("second_token_gap_seconds_count") == 3
    assert value("inter_token_latency_seconds_count") == 3 * 7


def test_each_outcome_is_counted_and_only_completed_prompts_are_timed():
    sim = MonitoredSimulation("colocated", no_worker_timeout_s=0.5)
    stopped, left, rejected, _ = sim.submit_many(4, 4, 50)
    sim.play(3)
    stopped.generation.stop(0)  # as a stop string does
    left.hang_up()
    sim.cluster.receive(sim.nodes[0].peer, m.Failed(rejected.generation.choices[0].job, "no"))
    sim.play(1)
    sim.nodes[0].kill()
    sim.play(6)

    value = Scrape(sim)
    for outcome in ("completed", "cancelled", "rejected", "failed"):
        assert value("requests_ended_total", outcome=outcome) == 1
    assert (value("requests_total"), value("requests_open"), value("healthy")) == (4, 0, 0)
    assert value("request_duration_seconds_count") == 1
    assert value("request_part_seconds_count", part="prefill") == 1
    assert value("request_part_seconds_count", part="transfer") == 0


def test_departed_workers_leave_no_series_and_clusters_share_none():
    sim, other = MonitoredSimulation("prefill", "decode"), MonitoredSimulation("colocated")
    series = len(Scrape(sim).samples)
    for _ in range(5):
        sim.nodes[-1].kill()
        sim.add("decode")
        sim.play(2)
    value = Scrape(sim)
    assert len(value.samples) == series
    named = {s.labels.get(key) for s in value.samples for key in ("worker", "sender", "receiver")}
    assert named == {None, *(node.worker.id for node in sim.nodes)}
    assert (value("workers_lost_total"), Scrape(other)("workers_lost_total")) == (5, 0)


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("colocated",)])
def test_each_open_request_is_either_waiting_or_running_once(roles):
    sim = MonitoredSimulation(*roles, node={"blocks": 128})
    sim.submit_many(22, 40, 30)
    sim.play(2, steps=dict.fromkeys(roles, 0))
    value = Scrape(sim)
    started = sim.nodes[0].stats.running
    assert (value("requests_running"), value("requests_waiting")) == (started, 22 - started)
    if len(roles) == 2:  # the reservations are in the prefill worker's figures too
        assert value("worker_receiving", role="decode") == 8
    while sim.cluster.dispatcher.admitted:
        sim.play(1)
        report = sim.monitor.report(1)
        assert report.requests_running + report.requests_waiting == report.requests_open


def test_a_reservation_is_a_wait_only_after_its_round_trip():
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[1].frozen = True
    sim.submit_many(3, 4, 4)
    assert Scrape(sim)("requests_waiting") == 0
    sim.play(1)
    assert Scrape(sim)("requests_waiting") == 3 and "reached 3" in sim.verdict().evidence


def test_a_preempted_stream_waits():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 16})
    sim.submit_many(2, 8, 50)
    sim.play(30)
    value = Scrape(sim)
    assert value("worker_preemptions_total", role="decode") == 1
    assert (value("requests_running"), value("requests_waiting")) == (1, 1)


def test_a_reservation_that_is_taken_back_is_a_reroute_and_the_help_says_so():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 16})
    sim.submit_many(1, 4, 50)
    sim.play(4)
    sim.submit_many(1, 40, 2)
    sim.play(30, steps={"prefill": 0})
    value = Scrape(sim)
    assert (value("reroutes_total"), value("role_changes_total")) == (1, 0)
    helps = {family.name: family.documentation for family in value.families}
    assert "took a reservation back" in helps["kvrelay_reroutes"]
    assert [name for name, text in helps.items() if not text.endswith(".")] == []


def test_every_figure_of_a_worker_is_exported():
    ScriptedDrafts(sim := MonitoredSimulation())
    value = Scrape(sim)
    names = {sample.name.removesuffix("_total") for sample in value.samples}
    fields = [re.sub("_s$", "_seconds", field) for field in m.Stats.__struct_fields__]
    fields[fields.index("step_times")] = "lone_step_seconds"
    assert {f"kvrelay_worker_{field}" for field in fields} <= names


def test_the_proxys_loop_and_the_gap_target_are_exported():
    sim = MonitoredSimulation("colocated", node={"step_times": STEP_TIMES, "target_gap_s": 0.05})
    sim.cores_used["proxy"] = 0.5
    sim.play(3)
    sim.now_s += 0.03
    sim.play(2)
    value = Scrape(sim)
    assert value("proxy_loop_cpu_seconds_total") == pytest.approx(0.5 * 5 * TICK_S)
    assert value("proxy_loop_lag_seconds_count") == 4
    assert value("proxy_loop_lag_seconds_sum") == pytest.approx(0.03)
    assert value("worker_target_gap_seconds") == 0.05
    assert value("worker_lone_step_seconds") == STEP_TIMES.lone_decode_s
    assert value("prefilled_on_decode_total") == value("kept_on_prefill_total") == 0


def test_a_workers_strings_cannot_add_a_series():
    sim = MonitoredSimulation("colocated")
    host, handle = 'a"} 1\nkvrelay_healthy 7\n\\', sim.nodes[0].handle
    handle.hardware = replace(handle.hardware, host=host)
    value = Scrape(sim)
    assert value("worker_info", host=host) == value("healthy") == 1


def test_rates_cover_the_window_and_nothing_is_sent_to_workers():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256})
    sim.submit_many(3, 4, 200)
    sim.play(30)
    client = TestClient(sim.app)
    report = client.get("/status", params={"window_s": 2, "history": True}).json()
    client.get("/metrics")
    assert not any(node.inbox for node in sim.nodes)

    prefiller, decoder = report["workers"]
    assert report["window_s"] == pytest.approx(2)
    assert decoder["decode_tokens_per_s"] == pytest.approx(3 / TICK_S)
    assert (prefiller["flops_per_s"], report["ttft"]["p50_ms"]) == (0, None)
    assert decoder["flops_per_s"] > 0
    assert report["itl"]["p50_ms"] == pytest.approx(1000 * TICK_S, rel=0.125)
    assert [moment["ttft"]["count"] for moment in report["history"]] == [3, 0, 0, 0, 0, 0]
    assert client.get("/status", params={"window_s": 60}).json()["ttft"]["count"] == 3
    for bad in ("0", "61", "nan", "soon"):
        assert client.get("/status", params={"window_s": bad}).is_client_error


def test_the_history_is_bounded():
    sim = MonitoredSimulation("colocated")
    sim.play(round(130 / TICK_S))
    report = sim.monitor.report(1000, history=True)
    assert (round(report.window_s), len(report.history)) == (60, 120)


def test_quantiles_are_within_an_eighth():
    draws = random.Random(0)
    durations_s = [draws.lognormvariate(-3, 1.5) for _ in range(5000)]
    histogram = Histogram()
    histogram.add(*durations_s)
    exact = statistics.quantiles(durations_s, n=100)
    for percent in (1, 50, 90, 99):
        estimate = quantile_s(histogram.counts, percent / 100)
        assert estimate == pytest.approx(exact[percent - 1], rel=0.125)
    histogram = Histogram()
    histogram.add(0.0, 0.002, 1e6)
    buckets = dict(histogram.buckets())
    assert [buckets[le] for le in ("0.001", "0.002", "1000.0", "+Inf")] == [1, 2, 2, 3]
    assert quantile_s(histogram.counts, 0.99) == 1000


def test_work_is_what_torch_counts_for_the_same_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    spec, tokens = SHAPES["shape:tiny"], 10
    mixer, mlp = spec.layers[0].mixer, spec.layers[0].mlp
    config = LlamaConfig(
        vocab_size=spec.vocab_size, hidden_size=spec.hidden_size, head_dim=mixer.head_dim,
        intermediate_size=mlp.width, num_hidden_layers=len(spec.layers),
        num_attention_heads=mixer.heads, num_key_value_heads=mixer.kv_heads,
        attn_implementation="eager",
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, tokens, dtype=torch.long), logits_to_keep=1)
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))

    handle = MonitoredSimulation("colocated").nodes[0].handle
    handle.stats = m.Stats(
        steps=1, tokens_prefilled=tokens, tokens_sampled=1, kv_tokens_read=tokens,
        attention_pairs=tokens**2,  # eager attention computes the masked half too
    )  # fmt: skip
    work = Work.since(m.Stats(), handle, spec)
    assert work.flops == pytest.approx(counter.get_total_flops(), abs=tokens * mixer.head_dim)
    assert work.memory_bytes == 4 * weights + 2 * tokens * handle.hardware.block_bytes // BLOCK


def test_work_counts_a_tokens_own_experts_and_8_bit_weights():
    dense, handle = SHAPES["shape:tiny"], MonitoredSimulation("colocated").nodes[0].handle
    # Two experts of half the width are as much work as the plain MLP, but for the router.
    experts = Experts(count=8, per_token=2, width=128 // 2, normalise=True)
    sparse, routers = reshaped(dense, mlp=experts), len(dense.layers) * 8 * dense.hidden_size
    mlps = len(dense.layers) * 3 * 128 * dense.hidden_size

    def work(spec, tokens):
        handle.stats = m.Stats(steps=1, tokens_decoded=tokens, tokens_sampled=tokens)
        total = Work.since(m.Stats(), handle, spec)
        return total.flops, total.memory_bytes - tokens * (handle.hardware.block_bytes // BLOCK)

    flops, weight_bytes = work(dense, 1)
    assert work(sparse, 1) == (flops + 2 * routers, weight_bytes + 4 * routers)
    assert work(sparse, 500)[1] == weight_bytes + 4 * (routers + 3 * mlps)  # all eight are read
    handle.identity = replace(handle.identity, quantization="int8")
    rows = 2 * (128 + 64 + 256 + 64) + dense.vocab_size  # each has a float32 scale
    assert work(dense, 1) == (flops, weight_bytes // 4 + 4 * rows)
