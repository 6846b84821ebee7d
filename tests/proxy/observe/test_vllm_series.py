"""The series under vLLM's names, over the simulation, whose clock makes every figure exact."""

import pytest

from support.fake_device import BLOCK
from support.scenes import MonitoredSimulation, Scrape
from support.simulation import TICK_S

# What vLLM's dashboards, and the autoscalers and routers in front of it, ask for.
READ = """
    num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc
    prompt_tokens_total generation_tokens_total num_preemptions_total prefix_cache_hits_total
    prefix_cache_queries_total gpu_prefix_cache_hits_total gpu_prefix_cache_queries_total
    time_to_first_token_seconds_sum inter_token_latency_seconds_sum e2e_request_latency_seconds_sum
    time_per_output_token_seconds_sum request_time_per_output_token_seconds_sum
    request_queue_time_seconds_sum request_prefill_time_seconds_sum request_decode_time_seconds_sum
    request_inference_time_seconds_sum request_prompt_tokens_sum request_generation_tokens_sum
    request_max_num_generation_tokens_sum iteration_tokens_total_count
"""


def scrape(sim):
    return Scrape(sim, "vllm:")


@pytest.mark.parametrize("roles", [(), ("prefill", "decode")])
def test_every_series_is_there_from_the_start_with_the_served_name(roles):
    name = 'my "model"\n\\'
    value = scrape(MonitoredSimulation(*roles, model_name=name))
    for series in READ.split():
        (sample,) = value.matching(series)
        assert (sample.labels, sample.value) == ({"model_name": name, "engine": "0"}, 0)


def test_buckets_are_vllms():
    value = scrape(MonitoredSimulation("colocated"))  # its context is 256 tokens

    def bounds(name):
        return " ".join(sample.labels["le"] for sample in value.matching(f"{name}_bucket"))

    assert bounds("request_prompt_tokens") == "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 +Inf"
    assert bounds("request_params_n") == "1.0 2.0 5.0 10.0 20.0 +Inf"
    for name, first, last in (
        ("time_to_first_token", "0.001 0.005 0.01 0.02 0.04 0.06", "160.0 640.0 2560.0 +Inf"),
        ("inter_token_latency", "0.01 0.025 0.05 0.075 0.1 0.15", "20.0 40.0 80.0 +Inf"),
        ("e2e_request_latency", "0.3 0.5 0.8 1.0 1.5", "960.0 1920.0 7680.0 +Inf"),
    ):
        text = bounds(f"{name}_seconds")
        assert text.startswith(first) and text.endswith(last)


def test_a_requests_times_add_up():
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[1].frozen = True  # its reservation waits two ticks
    sim.submit_many(1, 32, 5)
    sim.play(2)
    sim.nodes[1].frozen = False
    sim.play(10)
    value = scrape(sim)
    for name, ticks in (
        ("request_queue_time", 2),
        ("request_prefill_time", 2),
        ("time_to_first_token", 4),
        ("request_decode_time", 3),  # in `play`, decode steps in the first token's tick
        ("request_inference_time", 5),
        ("e2e_request_latency", 7),
        ("request_time_per_output_token", 3 / 4),
    ):
        assert value(f"{name}_seconds_count") == 1
        assert value(f"{name}_seconds_sum") == pytest.approx(ticks * TICK_S), name
    assert value("inter_token_latency_seconds_bucket", le="0.15") == 1
    assert value("inter_token_latency_seconds_bucket", le="0.3") == 4
    assert (value("iteration_tokens_total_count"), value("iteration_tokens_total_sum")) == (6, 36)


def test_each_choice_is_a_request_and_one_that_is_cancelled_is_no_success():
    sim = MonitoredSimulation("prefill", "decode")
    prompt = sim.text(18)
    sim.submit(prompt, 0)
    sim.play(4)
    request, (left,) = sim.submit(prompt, 8, n=3), sim.submit_many(1, 4, 50)
    sim.play(5)
    assert scrape(sim)("num_requests_running") == 4
    stopped_at = len(request.generation.choices[1].tokens)
    request.generation.stop(1)  # as a stop string does
    left.hang_up()
    sim.play(10)

    value = scrape(sim)
    reasons = value.matching("request_success_total")
    assert {s.labels["finished_reason"]: s.value for s in reasons} == {"stop": 1, "length": 3}
    for name, count, total in (
        ("request_prompt_tokens", 4, 4 * 18),
        ("request_prefill_kv_computed_tokens", 4, 18 + 18 - 4 * BLOCK),
        ("request_generation_tokens", 4, 2 * 8 + stopped_at),
        ("request_params_max_tokens", 4, 3 * 8),
        ("request_max_num_generation_tokens", 2, 8),
        ("request_params_n", 2, 4),
    ):
        assert (value(f"{name}_count"), value(f"{name}_sum")) == (count, total), name
    assert value("prefix_cache_queries_total") == value("prompt_tokens_total") == 18 + 18 + 4
    assert value("prefix_cache_hits_total") == 4 * BLOCK


def test_a_failover_adds_no_queue_time_and_no_counter_falls():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 16})
    sim.submit_many(2, 8, 50)
    sim.play(30)
    before = scrape(sim)
    assert before("num_preemptions_total") == before("num_requests_waiting") == 1
    sim.nodes[1].kill()
    sim.nodes[0].join()  # with a new connection, and its old counters
    sim.play(1, steps={"prefill": 0})
    for name in ("num_preemptions_total", "iteration_tokens_total_sum"):
        assert scrape(sim)(name) == before(name)
    sim.play(120)
    value = scrape(sim)
    assert value("request_success_total", finished_reason="length") == 2
    assert value("request_queue_time_seconds_sum") <= value("time_to_first_token_seconds_sum")


def test_the_pool_is_that_of_the_fullest_role_and_its_size_that_of_decode():
    sim = MonitoredSimulation("prefill", node={"blocks": 512})
    decoders = [sim.add("decode", blocks=32) for _ in range(2)]
    sim.run()
    sim.submit_many(2, 60, 30)
    sim.play(14)
    value = scrape(sim)
    held = sum(node.handle.stats.blocks_held for node in decoders)
    assert value("kv_cache_usage_perc") == held / 64 > 0.5
    assert value("cache_config_info", block_size=str(BLOCK), num_gpu_blocks="64", engine="0") == 1
