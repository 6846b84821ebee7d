"""The simulator's core: closed-form cases, the loads that it plays, and that nothing leaks."""

import itertools

import msgspec
import pytest
from msgspec.structs import replace

from kvrelay.bench.flags import LoadOptions, RunOptions, Workload
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.bench.results import Limits
from kvrelay.bench.shapes import ClusterShape, ParallelSizes
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.engine.cores import Demand
from kvrelay.common.engine.step import StepPlan
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.protocol.step_times import StepTimes, StepWork
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.simulate import gpus
from kvrelay.simulate.capture import merge_step_times
from kvrelay.simulate.cluster import ROUND_TRIP_S
from kvrelay.simulate.cores import VirtualCores
from kvrelay.simulate.device import TimedRunner
from kvrelay.simulate.events import Events
from kvrelay.simulate.links import VirtualLinks
from kvrelay.simulate.machine import LinkSpeed, WindowTimes
from kvrelay.simulate.player import REQUEST_S
from kvrelay.simulate.profile import Profile, Profiled
from kvrelay.simulate.simulator import Simulator

LIMITS = Limits(2000.0, 100.0)
TIMES = StepTimes(
    tokens=(1, 256),
    layers_s=(0.01, 0.2),
    head_s=1e-3,
    sample_s=1e-4,
    context_token_s=1e-6,
    attention_pair_s=1e-7,
    slowdowns={1: 1.5},
)
PROFILE = Profile(
    model="shape:tiny",
    processor="abacus",
    on_gpu=False,
    tensor_parallel_size=1,
    threads=2,
    cores=2,
    pool_tokens=8192,
    token_bytes=256,
    step_times=TIMES,
    link=LinkSpeed(latency_s=0.004, bytes_per_s=1e6),
)
COLOCATED, SPLIT = ClusterShape(colocated=1), ClusterShape(1, 1)


@pytest.fixture
def simulate(tmp_path):
    """Plays a load on the profile above, and gives the run and the finished simulation."""

    def run(shape, engine=None, **flags):
        path = tmp_path / "profile.json"
        path.write_bytes(msgspec.json.encode(PROFILE))
        model = resolve_model("shape:tiny", dummy=True)
        simulator = Simulator(model, str(path), EngineOptions(**engine or {}))
        [load] = build_loads(LoadOptions(**flags), RunOptions())
        simulation = simulator.start(load, shape, ParallelSizes())
        while simulation.advance():
            pass
        return simulation.result(LIMITS), simulation

    return run


@pytest.mark.parametrize(("threads", "slowdown"), [(None, 1.0), (1, 1.5)])
def test_a_lone_request_takes_what_the_model_says(simulate, threads, slowdown):
    lengths = {"input_len": "100", "output_len": "9", "num_prompts": 1}
    run, _ = simulate(COLOCATED, {"threads": threads}, **lengths)
    prefill_s = slowdown * TIMES.seconds(StepWork().with_chunk(0, 100, True))
    assert run.ttft_ms.mean == pytest.approx(1000 * (REQUEST_S + ROUND_TRIP_S + prefill_s))
    decodes_s = [slowdown * TIMES.seconds(StepWork(1, context)) for context in range(101, 109)]
    assert run.tpot_ms.mean == pytest.approx(1000 * sum(decodes_s) / 8, rel=1e-3)


def test_a_lone_hand_over_has_all_the_cores_and_waits_for_its_link(simulate):
    run, _ = simulate(SPLIT, input_len="96", output_len="9", num_prompts=1)
    prefill_s = TIMES.seconds(StepWork().with_chunk(0, 96, True))
    assert run.ttft_ms.mean == pytest.approx(1000 * (REQUEST_S + 2 * ROUND_TRIP_S + prefill_s))
    assert run.breakdown.kv_bytes == 96 * 256
    second_s = ROUND_TRIP_S + 0.004 + 96 * 256 / 1e6 + TIMES.seconds(StepWork(1, 97))
    assert run.second_token_ms.mean == pytest.approx(1000 * second_s, rel=1e-3)


def test_a_prefill_step_loses_and_regains_cores_in_mid_step():
    events, host, ends_s = Events(), [], []
    runners = [TimedRunner(events, TIMES, 1, 1, lambda: ends_s.append(events.now_s)) for _ in "pd"]
    prefiller, decoder = (VirtualCores(host, 2, runner) for runner in runners)
    runners[0].sample(StepPlan(work=StepWork(prompt_tokens=256)), {})
    prefiller.post(Demand(prefilling=True))
    for at_s, claimed in ((0.05, 1), (0.11, 2), (0.5, 0)):
        events.at(at_s, decoder.post, Demand(streaming=True, claimed=claimed))
    assert not events.run(100)
    assert ends_s == [pytest.approx(0.5 + 0.2 - 0.05 - 0.06 / 1.5)]
    assert decoder.neighbours() == [Demand(prefilling=True)]


def test_two_links_into_one_worker_share_its_rate():
    events, wires, done_s = Events(), {}, []
    speed = LinkSpeed(latency_s=0.5, bytes_per_s=100)
    receiver = VirtualLinks(events, wires, speed, 100, lambda _: done_s.append(events.now_s))
    for link in (0, 1):
        sender = VirtualLinks(events, wires, speed, 100, lambda _: None)
        receiver.listen(link, "gloo", 1)
        sender.connect(link, "gloo", "", 1)
        sender.send(link, 0, [0, 1])
        events.at(1.0, receiver.receive, link, 0, 2, None)
    events.run(100)
    assert done_s[-2:] == [3.5, 5.5]


@pytest.mark.parametrize(
    "shape", [ClusterShape(colocated=2, chunk_tokens=32), SPLIT, ClusterShape(2, 2, auto=True)]
)
def test_a_crowded_run_repeats_exactly_and_leaks_nothing(simulate, shape):
    load = {"input_len": "20-200", "output_len": "1-90", "num_prompts": 30, "request_rate": 40.0}
    (run, simulation), (again, _) = (
        simulate(shape, {"num_blocks": 48}, **load, prefix_len=32, turns=2) for _ in range(2)
    )
    assert run.requests == again.requests and run.simulated
    assert [r.output_tokens for r in run.requests] == [r.asked_output_tokens for r in run.requests]
    assert (run.completed, run.failed) == (60, 0)
    cluster = simulation.cluster
    assert (cluster.proxy.dispatcher.attempts, cluster.proxy.dispatcher.admitted) == ({}, 0)
    stats = [node.worker.stats() for node in cluster.nodes]
    assert all(node.worker.idle for node in cluster.nodes)
    assert not any(one.blocks_held for one in stats) and any(one.preemptions for one in stats)


def test_prefixes_turns_think_time_and_the_concurrency_limit(simulate):
    load = {"input_len": "16", "output_len": "17", "num_prompts": 3, "prefix_len": 64, "turns": 2}
    load |= {"num_prefixes": 2, "think_time": 1.5, "max_concurrency": 1}
    records = simulate(COLOCATED, **load)[0].requests
    assert [record.input_tokens for record in records] == [80, 113] * 3
    assert [record.cached_tokens for record in records] == [0, 96, 0, 96, 64, 96]
    pauses_s = [b.sent_s - a.ended_s for a, b in itertools.pairwise(records)]
    assert pauses_s == pytest.approx([1.5, 0, 1.5, 0, 1.5])
    assert records[2].held_s == records[1].ended_s
    assert simulate(COLOCATED, {"enable_prefix_caching": False}, **load)[0].cached_tokens == 0


def test_background_chats_outlast_the_load_and_feel_its_chunks(simulate):
    longest_ms = {}
    for chunk in (32, 256):
        shape = ClusterShape(colocated=1, chunk_tokens=chunk)
        run, simulation = simulate(shape, workload=[Workload.INTERFERENCE])
        chats = [record for record in run.requests if record.group == "background"]
        assert [chat.status for chat in chats] == ["cut"] * 4
        assert all(chat.chunk_s[7] <= run.interference.start_s for chat in chats)
        assert all(chat.chunk_s[-1] >= run.interference.end_s for chat in chats)
        assert simulation.cluster.nodes[0].worker.stats().blocks_held == 0
        longest_ms[chunk] = run.interference.gap_ms.max
    assert longest_ms[32] < 50 and longest_ms[256] > 200


def test_no_request_is_shed_however_many_are_open(simulate):
    run, _ = simulate(COLOCATED, input_len="1", output_len="1", num_prompts=4100)
    assert (run.completed, run.errors) == (4100, {})


def named_gpu(name, model, **engine):
    return gpus.NamedGpu(gpus.GPUS[name], SHAPES[model], EngineOptions(**engine), WorkerOptions())


def test_a_gpus_steps_follow_from_its_peak_rates():
    times = named_gpu("h100", "shape:llama-3.1-8b").worker(1, 1, 1).step_times
    fixed_s, layer_weights, head_weights = gpus.STEP_S + 32 * gpus.LAYER_S, 6.979e9, 128256 * 4096
    read_s = 2 * (layer_weights + head_weights) / (3.35e12 * gpus.MEMORY_EFFICIENCY)
    assert times.lone_decode_s == pytest.approx(fixed_s + read_s, rel=1e-3)
    multiply_s = 2 * layer_weights * 4096 / (989e12 * gpus.MATMUL_EFFICIENCY)
    work = StepWork(prompt_tokens=4096)
    assert times.seconds(work) == pytest.approx(fixed_s + multiply_s, rel=1e-3)

    def gain_from_four(name):
        one, four = (named_gpu(name, "shape:llama-3.1-8b").worker(n, 1, n) for n in (1, 4))
        return one.step_times.seconds(work) / four.step_times.seconds(work)

    assert gain_from_four("l40s") < gain_from_four("h100") < 4


@pytest.mark.parametrize(
    ("model", "size", "workers", "engine"),
    [
        ("shape:llama-3.1-8b", 1, 8, {}),
        ("shape:llama-3.1-70b", 4, 2, {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        ("shape:qwen3-30b-a3b", 8, 1, {"gpu_memory_utilization": 0.5}),
        ("shape:qwen3.5-27b", 1, 8, {}),
        ("shape:gemma-4-31b", 2, 4, {"max_model_len": 32_768}),
    ],
)
def test_pools_have_their_real_sizes(model, size, workers, engine):
    from kvrelay.launch.gpu_plan import GpuPlanner

    planner = GpuPlanner(
        SHAPES[model],
        EngineOptions(tensor_parallel_size=size, **engine),
        WorkerOptions(),
        {"prefill": None, "decode": None, "colocated": workers},
        [gpus.GPUS["h100"].memory_mib << 20] * 8,
    )
    worker = named_gpu("h100", model, **engine).worker(size, workers, 8)
    assert f"about {round(worker.pool_tokens, -2):,} tokens" in planner.explain(planner.choose())


def test_a_profile_takes_small_steps_from_the_decoder_and_large_ones_from_the_prefiller():
    decoder = replace(TIMES, tokens=(1, 4), layers_s=(0.01, 0.02), attention_pair_s=0.0)
    curve = {"tokens": (1, 8, 32, 64), "layers_s": (0.001, 0.015, 0.03, 0.1)}
    merged = merge_step_times(decoder, StepTimes(**curve, attention_pair_s=1e-7))
    raised_s = (0.01, 0.02, 0.02, 0.05, 0.1)  # it never falls, and no token is cheaper than at 64
    assert merged == replace(TIMES, tokens=(1, 4, 8, 32, 64), layers_s=raised_s)


@pytest.mark.parametrize(
    ("auto", "flag", "slots"), [(False, None, 64), (True, None, 256), (True, 9, 9)]
)
def test_under_auto_a_prefill_worker_has_a_decode_workers_slots(simulate, auto, flag, slots):
    _, simulation = simulate(ClusterShape(1, 1, auto=auto), {"max_num_seqs": flag}, num_prompts=1)
    by_role = {w.role: w.stats.max_num_seqs for w in simulation.cluster.proxy.workers.all()}
    assert by_role["prefill"] == slots


def play(model, hardware, engine, **flags):
    simulator = Simulator(resolve_model(model, dummy=True), hardware, EngineOptions(**engine))
    [load] = build_loads(LoadOptions(**flags), RunOptions())
    simulation = simulator.start(load, SPLIT, ParallelSizes())
    while simulation.advance():
        pass
    assert not any(node.worker.stats().bounded_blocks_held for node in simulation.cluster.nodes)
    return simulation.result(LIMITS)


@pytest.mark.parametrize(
    ("model", "token_bytes", "bounded_bytes"),
    [
        ("shape:qwen3.5-27b", 16 * 4 * 256 * 4, 48 * 4 * (48 * 128 * 128 + 3 * 10_240)),
        ("shape:gemma-4-26b-a4b", 5 * 2 * 512 * 4, 1024 * 25 * 8 * 256 * 4),
    ],
)
def test_a_hand_over_carries_one_state_or_only_the_window(model, token_bytes, bounded_bytes):
    load = {"input_len": "8192", "output_len": "20", "num_prompts": 3}
    run, again = (play(model, "h100", {}, **load) for _ in range(2))
    assert run.requests == again.requests and run.completed == 3
    assert {r.breakdown.kv_bytes for r in run.requests} == {8192 * token_bytes + bounded_bytes}


def test_a_small_pool_of_states_makes_requests_wait():
    load = {"input_len": "100", "output_len": "50", "num_prompts": 20}
    roomy, small = (
        max(r.ttft_ms for r in play("shape:qwen3.5-0.8b", "h100", engine, **load).requests)
        for engine in ({}, {"num_bounded_blocks": 5})
    )
    assert small > 5 * roomy


def test_a_windows_attention_stops_growing_with_the_context():
    times = WindowTimes(window=8, context_token_s=1000, attention_pair_s=1)
    plan = StepPlan(starts=[2, 90, 5, 50], counts=[1, 1, 6, 3], num_decodes=2)
    assert times.seconds(plan) == 1000 * (3 + 8) + (6 + 7 + 8 * 4) + 8 * 3
    windowed = named_gpu("h100", "shape:mistral-7b").worker(1, 1, 1)
    full = named_gpu("h100", "shape:llama-3.1-8b").worker(1, 1, 1)
    assert windowed.step_times.context_token_s == windowed.step_times.attention_pair_s == 0
    assert windowed.window_times.context_token_s == full.step_times.context_token_s
    assert windowed.window_times.attention_pair_s == full.step_times.attention_pair_s


@pytest.mark.parametrize(
    "sizes",
    [
        {"token_bytes": 131_072},  # every layer's, as the first release wrote it
        {"token_bytes": 4096, "bounded_pool_bytes": 900 * 16 * 126_976},
    ],
)
def test_a_windowed_models_profile_keeps_its_memory_in_either_form(sizes):
    profile = replace(PROFILE, model="shape:mistral-7b", pool_tokens=65_536, **sizes)
    info = resolve_model("shape:mistral-7b", dummy=True)
    model = Profiled(profile, info, EngineOptions(), WorkerOptions()).worker(1, 1, 1)
    assert (model.token_bytes, model.bounded_block_bytes) == (4096, 16 * 126_976)
    held_bytes = model.pool_tokens * 4096 + model.bounded_blocks * model.bounded_block_bytes
    assert held_bytes == 65_536 * profile.token_bytes + profile.bounded_pool_bytes
    assert model.bounded_blocks >= 900
