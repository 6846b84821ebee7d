"""Workers that die, freeze, join, leave and change role, against fakes."""

import itertools

import pytest
from msgspec.structs import replace

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec, Malformed
from kvrelay.common.protocol.request import Token
from kvrelay.proxy.backend import Overloaded, Unavailable
from kvrelay.proxy.cluster.attempt import Phase
from support.fake_device import undisturbed
from support.simulation import Simulation

TWO_OF_EACH = ("prefill", "prefill", "decode", "decode")


def reach(sim, phase):
    """Run until the one attempt is in a phase, and give its workers."""
    attempts = sim.cluster.dispatcher.attempts
    sim.run(until=lambda: [attempt.phase for attempt in attempts.values()] == [phase])
    (route,) = [attempt.route for attempt in attempts.values()]
    node_of = {node.handle: node for node in sim.nodes}
    return {"prefill": node_of[route.prefiller], "decode": node_of[route.decoder]}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("phase", Phase)
def test_a_stream_resumes_with_the_same_tokens(phase, role, fault, seed):
    sim = Simulation(*TWO_OF_EACH, seed=seed)
    request = sim.submit(sim.text(70), 40, n=1 + seed % 2)
    victim = reach(sim, phase)[role]
    for _ in range(3 * seed):
        sim.step()
    others = {node: node.worker.id for node in sim.nodes if node is not victim}
    if fault == "kill":
        victim.kill()
        sim.wait(0.4)
    else:
        victim.frozen = True
        sim.wait(10)
    request.assert_same()
    assert all(node.worker.id == worker_id for node, worker_id in others.items())
    victim.frozen = False
    sim.assert_clean()


def test_a_thawed_worker_comes_back_as_another_and_repeats_no_token():
    sim = Simulation("colocated", "colocated")
    request = sim.submit(sim.text(9), 200)
    victim = reach(sim, Phase.DECODING)["decode"]
    old_id, victim.frozen = victim.worker.id, True
    for node in sim.nodes:
        node.device_paused = node is not victim
    sim.wait(10)
    for node in sim.nodes:
        node.frozen = node.device_paused = False
    sim.assert_clean()
    request.assert_same()
    states = {worker["id"]: worker["state"] for worker in sim.cluster.describe()["workers"]}
    assert (states[old_id], states[victim.worker.id]) == ("lost", "ready")


def test_a_worker_restarted_within_a_heartbeat_is_not_its_old_self():
    sim = Simulation("prefill", "decode")
    request = sim.submit(sim.text(30), 40)
    reach(sim, Phase.DECODING)["decode"].kill()
    successor = sim.add("decode")
    sim.run()
    assert successor.stats.tokens_decoded == 0
    sim.wait(0.4)
    request.assert_same()
    sim.assert_clean()


def test_a_broken_link_is_opened_again_and_only_its_hand_overs_restart():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    d.device_paused = True
    decoding = sim.submit(sim.text(9))
    sim.run()
    p.links_paused = True
    crossing = sim.submit(sim.text(30))
    sim.run()
    (link,) = p.links.open
    p.links.close(link, "broken")
    p.links_paused = d.device_paused = False
    sim.wait(1)
    for request in (decoding, crossing):
        request.assert_same()
    assert [r.report.breakdown.attempts for r in (decoding, crossing)] == [1, 2]
    assert [link.up for link in sim.cluster.links.by_id.values()] == [True]
    sim.assert_clean()


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_one_role_alone_does_both_and_it_is_counted(role, caplog):
    sim = Simulation(role)
    sim.ask(sim.text(30))
    sim.ask(sim.text(30))
    assert sim.cluster.counters["fallbacks"] == 2
    assert caplog.text.count(f"{role} workers do both") == 1


def test_with_no_worker_a_request_waits_a_bounded_time():
    sim = Simulation("colocated", no_worker_timeout_s=5)
    doomed = sim.submit(sim.text(9), 100)
    reach(sim, Phase.DECODING)["decode"].kill()
    sim.wait(4)
    lucky = sim.submit(sim.text(9))
    assert not sim.cluster.healthy and not doomed.read().done
    sim.wait(2)
    assert isinstance(doomed.read().error, Unavailable) and doomed.finishes == [None]
    assert doomed.outputs[0] == undisturbed(doomed.prompt)[: len(doomed.outputs[0])]
    sim.add("decode")
    sim.assert_clean()
    lucky.assert_same()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("roles", [TWO_OF_EACH, ("prefill", "decode"), ("colocated",)], ids=len)
def test_a_request_that_crashes_its_workers_fails_alone(roles, seed):
    sim = Simulation(*roles, seed=seed, poison=13)
    bystanders = [sim.submit(sim.text(20), 30) for _ in range(3)]
    poison = sim.submit(sim.text(20), 30, seed=13)
    bystanders += [sim.submit(sim.text(20), 30) for _ in range(6)]
    for _ in range(20):
        sim.wait(0.4)
        for role in set(roles):
            for _ in range(roles.count(role) - sum(n.worker.role == role for n in sim.nodes)):
                sim.add(role)
    assert isinstance(poison.read().error, Unavailable)
    # Once, before it is a suspect, it may be moved off a worker that it is about to kill.
    assert sim.cluster.counters["workers_lost"] - sim.cluster.config.max_tries in (0, 1)
    for request in bystanders:
        request.assert_same()
    sim.assert_clean()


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
    reach(sim, Phase.TRANSFERRING)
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


def test_the_queue_is_bounded_by_what_is_still_to_generate():
    sim = Simulation("prefill", "decode", max_requests=3)
    unread = [sim.submit(sim.text(9), n=2) for _ in range(3)]
    with pytest.raises(Overloaded):
        sim.submit(sim.text(9))
    sim.run()
    assert sim.cluster.dispatcher.unfinished == 0
    sim.ask(sim.text(9))
    for request in unread:
        request.assert_same()
    sim.assert_clean()


def test_batches_that_fill_the_queue_shut_out_only_batches():
    sim = Simulation("prefill", "decode", max_requests=4)
    for _ in range(2):
        sim.submit_batch([sim.text(9), sim.text(9)])
    with pytest.raises(Overloaded):
        sim.submit_batch([sim.text(9), sim.text(9)])
    for _ in range(4):
        sim.submit(sim.text(9))
    with pytest.raises(Overloaded):
        sim.submit(sim.text(9))
    assert sim.cluster.dispatcher.unfinished == 2 * 4
    sim.assert_clean()


def test_a_failed_over_request_keeps_its_place_in_the_queue():
    sim = Simulation("colocated", node={"max_num_seqs": 1})
    first = sim.submit(sim.text(9), 30)
    victim = reach(sim, Phase.DECODING)["decode"]
    victim.device_paused = sim.add("colocated").device_paused = True
    sim.run()
    later = [sim.submit(sim.text(9), 30) for _ in range(10)]
    victim.kill()
    sim.wait(0.4)
    sim.nodes[0].device_paused = False
    sim.run(until=lambda: first.read().done)
    assert sum(request.read().done for request in later) <= 2


def test_a_backlog_takes_the_usual_path_again_once_a_prefill_worker_is_back():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    d.device_paused = True
    requests = [sim.submit(sim.text(40)) for _ in range(100)]
    p.kill()
    sim.wait(0.4)
    sim.add("prefill")
    sim.run()
    d.device_paused = False
    sim.assert_clean()
    for request in requests:
        request.assert_same()
    assert d.stats.tokens_prefilled <= 2 * 16


def test_a_new_worker_shares_the_backlog_and_a_draining_one_leaves_it():
    sim = Simulation("colocated")
    (old,) = sim.nodes
    requests = [sim.submit(sim.text(10)) for _ in range(100)]
    sim.add("colocated")
    old.drain()
    sim.wait(0.4)
    for request in requests:
        request.assert_same()
    assert old.exited and old.stats.tokens_prefilled <= 12 * 10


def test_two_deaths_in_a_row_do_not_serialise_the_queue():
    sim = Simulation("colocated")
    requests = [sim.submit(sim.text(2), 10) for _ in range(12)]
    for _ in range(2):
        sim.nodes[0].device_paused = True
        sim.run()
        sim.nodes[0].kill()
        sim.wait(0.4)
        last = sim.add("colocated")
    sim.assert_clean()
    for request in requests:
        request.assert_same()
    assert max(plan.num_decodes for plan in last.runner.plans) == 8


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
    reach(sim, Phase.DECODING)["decode"].kill()
    sim.wait(0.4)
    early = sim.add("colocated", identity=FP8)
    sim.run()
    assert early.refusal.startswith("kv_cache_dtype differs") and "unfinished" in early.refusal
    request.hang_up()
    late = sim.add("colocated", identity=FP8)
    sim.run()
    assert late.refusal is None


def test_the_breakdown_ends_on_the_worker_that_finished():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    request = sim.submit(sim.text(9), 100)
    reach(sim, Phase.DECODING)["decode"].kill()
    sim.wait(0.4)
    request.assert_same()
    breakdown = request.report.breakdown
    assert breakdown.workers == [d.worker.id, p.worker.id]
    assert (breakdown.attempts, breakdown.failovers) == (2, 1)


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("colocated",)], ids=len)
def test_any_one_message_may_be_lost(roles):
    lost = []
    for place in itertools.count():
        sim, places = Simulation(*roles, seed=place), itertools.count()

        def loses(message, place=place, places=places):
            if hit := not isinstance(message, m.Ping | m.Heartbeat) and next(places) == place:
                lost.append(type(message))
            return hit

        sim.loses = loses
        requests = [sim.submit(sim.text(30), 4, n=2), sim.submit(sim.text(9), 3, prompt_logprobs=0)]
        sim.run()
        sim.wait(1)
        for request in requests:
            request.assert_same()
        assert len(requests[1].report.logprobs) == 8
        sim.assert_clean()
        if len(lost) == place:
            break
    split = {m.Reserve, m.Granted, m.Prefill, m.Announce, m.Handover, m.Arrived}
    assert {m.Tokens, m.Prefilled, *(split if len(roles) == 2 else {m.Serve})} <= set(lost)


def test_a_lost_cancel_leaves_nothing_running():
    sim = Simulation("colocated")
    request = sim.submit(sim.text(9), 200)
    reach(sim, Phase.DECODING)["decode"].device_paused = True
    sim.loses = lambda message: isinstance(message, m.Cancel)
    request.hang_up()
    sim.wait(0.4)
    assert sim.nodes[0].stats.running == 0


@pytest.mark.parametrize(
    "message",
    [
        m.Heartbeat(m.Stats(max_num_seqs=0)),
        m.Granted(1, -1),
        m.Announce(1, 0, [m.BlockRun(1, 0, 0)]),
        m.Handover(1, 1, -5, False),
        m.Tokens([Token(1, 0, 0, 2**40)]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_number_out_of_range_makes_a_message_malformed(message):
    codec = Codec()
    with pytest.raises(Malformed):
        codec.for_proxy(codec.encode(message))


def test_a_worker_that_sends_a_malformed_message_costs_no_request():
    sim = Simulation("prefill", "decode")
    request = sim.submit(sim.text(30), 30)
    sim.cluster.reject_frame(reach(sim, Phase.DECODING)["decode"].peer, "it lacks a field")
    sim.assert_clean()
    request.assert_same()
    assert len(sim.cluster.workers.working()) == 2
    assert sim.cluster.counters["failovers"] == 1
