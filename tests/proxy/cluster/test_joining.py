"""Workers that join, leave and change role, against fakes."""

import pytest
from msgspec.structs import replace

from kvrelay.common.protocol import messages as m
from kvrelay.proxy.cluster.attempt import Phase
from support.simulation import TWO_OF_EACH, Simulation


@pytest.mark.parametrize("seed", range(10))
def test_draining_workers_finish_what_they_have(seed):
    sim = Simulation("prefill", "decode", seed=seed)
    old = list(sim.nodes)
    requests = [sim.submit(sim.text(40), 20) for _ in range(12)]
    for _ in range(40 * seed):
        sim.step()
    sim.add("prefill"), sim.add("decode")
    for node in old:
        node.drain()
    sim.wait(1)
    assert all(node.exited for node in old)
    assert sim.cluster.counters["workers_lost"] == 0
    for request in [*requests, sim.ask(sim.text(9))]:
        request.assert_same()
        assert request.report.breakdown.attempts == 1
    sim.assert_clean()


@pytest.mark.parametrize(
    "field",
    [
        *({"model": "x"}, {"dtype": "x"}, {"block_size": 8}, {"kv_layout": "x"}),
        *({"quantization": "int8"}, {"kv_cache_dtype": "fp8", "kv_layout": "x"}),
        {"arithmetic": "bfloat16", "kv_dtype": "bfloat16", "kv_layout": "x"},
        *({"kernels": "x", "kv_layout": "x"}, {"deterministic": False}, {"compile": True}),
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_worker_that_differs_is_refused_by_name(field):
    sim = Simulation("prefill")
    stranger = sim.add("decode", identity=field)
    sim.run()
    assert stranger.refusal.startswith(f"{next(iter(field))} differs")
    assert ("--dtype float32" in stranger.refusal) == ("arithmetic" in field)
    assert len(sim.cluster.workers.all()) == 1


@pytest.mark.parametrize(
    "field", [{"tokenizer": "x"}, {"token_limit": 3}, {"eos_token_ids": (3,)}], ids=str
)
def test_even_the_first_worker_must_read_the_checkpoint_as_the_proxy_does(field):
    sim = Simulation()
    stranger = sim.add("colocated", identity=field)
    sim.run()
    ((name, value),) = field.items()
    assert stranger.refusal.startswith(f"{name} differs: the worker has {value}, the cluster ")


@pytest.mark.parametrize(
    ("hardware", "warning"),
    [
        ({}, None),
        ({"processor": "other"}, "its processor is other"),
        ({"followers": (m.Rank(1, "cpu", "cpu"),)}, "its parallel_size is 2"),
    ],
)
def test_a_worker_that_only_rounds_differently_joins_with_a_warning(hardware, warning, caplog):
    sim = Simulation("colocated")
    outbox = sim.add("colocated").outbox
    outbox[0].hardware = replace(outbox[0].hardware, **hardware)
    sim.run()
    assert len(sim.cluster.workers.working()) == 2
    assert warning in caplog.text if warning else not caplog.text


def test_workers_bring_their_caches_to_a_restarted_proxy():
    sim = Simulation(*TWO_OF_EACH)
    prompts = [sim.text(41) for _ in range(4)]
    for prompt in prompts:
        sim.ask(prompt)
    sim.submit(sim.text(50), 100)
    sim.reach(Phase.TRANSFERRING)
    sim.requests.clear()
    sim.restart_proxy()
    sim.run()
    assert [sim.ask(prompt).report.cached_tokens for prompt in reversed(prompts)] == [40] * 4
    sim.assert_clean()


@pytest.mark.parametrize("seed", range(10))
def test_two_full_workers_swap_roles(seed):
    sim = Simulation("prefill", "decode", seed=seed, node={"blocks": 16})
    p, d = sim.nodes
    requests = [sim.submit(sim.text(50), 10) for _ in range(6)]
    for _ in range(15 * seed):
        sim.step()
    sim.cluster.set_role(p.handle, "decode")
    sim.cluster.set_role(d.handle, "prefill")
    sim.assert_clean()
    for request in requests:
        request.assert_same()
    assert sim.ask(sim.text(9)).report.breakdown.workers == [d.worker.id, p.worker.id]


def test_a_role_change_keeps_the_cache():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    prompt = sim.text(41)
    sim.ask(prompt)
    sim.cluster.set_role(p.handle, "decode")
    sim.cluster.set_role(d.handle, "prefill")
    sim.run()
    assert sim.ask(prompt).report.cached_tokens == 40


FP8 = {"kv_cache_dtype": "fp8", "kv_dtype": "fp8"}


@pytest.mark.parametrize("leave", ["drain", "kill"])
def test_an_emptied_cluster_takes_another_arithmetic(leave):
    sim = Simulation("prefill", "decode")
    unread = sim.submit(sim.text(9))
    sim.run()
    for node in list(sim.nodes):
        getattr(node, leave)()
    sim.wait(0.4)
    waiting = sim.submit(sim.text(9))
    newcomer = sim.add("prefill", identity=FP8)
    sim.run()
    old_kind = sim.add("decode")
    sim.run()
    assert newcomer.refusal is None and old_kind.refusal.startswith("kv_cache_dtype differs")
    unread.assert_same()
    waiting.assert_same()


def test_an_unfinished_answer_keeps_another_arithmetic_out():
    sim = Simulation("colocated")
    request = sim.submit(sim.text(9), 100)
    sim.reach(Phase.DECODING)["decode"].kill()
    sim.wait(0.4)
    early = sim.add("colocated", identity=FP8)
    sim.run()
    assert early.refusal.startswith("kv_cache_dtype differs") and "unfinished" in early.refusal
    request.hang_up()
    late = sim.add("colocated", identity=FP8)
    sim.run()
    assert late.refusal is None
