"""Routing by cache and load, `--disaggregate auto` and `--rebalance`, against fakes."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kvrelay.common.protocol import messages as m
from support.simulation import Simulation

TWO_OF_EACH = ("prefill", "prefill", "decode", "decode")
ROOMY = {"blocks": 2000, "max_num_batched_tokens": 256, "max_num_seqs": 32}


def chat_hit_rate(roles, blocks, **config):
    """Twelve chats with one system prompt take five turns each, in a shuffled order."""
    sim = Simulation(*roles, node={**ROOMY, "blocks": blocks}, **config)
    system = sim.text(40)
    chats = [list(system) for _ in range(12)]
    cached = total = 0
    for _ in range(5):
        sim.random.shuffle(chats)
        for first in range(0, len(chats), 3):
            turns = [(c, sim.submit(c + sim.text(60), 8)) for c in chats[first : first + 3]]
            sim.run()
            for chat, request in turns:
                request.assert_same()
                chat[:] = request.prompt.tokens + request.outputs[0]
                cached += request.report.cached_tokens
                total += len(request.prompt.tokens)
    return cached / total


def test_the_router_nearly_matches_one_big_cache():
    one_big = chat_hit_rate(("prefill", "decode"), blocks=1200)
    routed = chat_hit_rate(TWO_OF_EACH, blocks=600)
    blind = chat_hit_rate(TWO_OF_EACH, blocks=600, routing="round-robin")
    assert blind < 0.9 * one_big <= routed


def test_a_conversation_stays_on_its_warm_workers():
    sim = Simulation(*TWO_OF_EACH, node=ROOMY)
    chat, used = [], set()
    for _ in range(6):
        request = sim.ask(chat + sim.text(50))
        chat = request.prompt.tokens + request.outputs[0]
        used.add(tuple(request.report.breakdown.workers))
        sim.ask(sim.text(30))
    assert len(used) == 1


def test_a_very_popular_prefix_spreads_out():
    sim = Simulation(*TWO_OF_EACH, node=ROOMY)
    prefix = sim.text(200)
    sim.ask([*prefix, 1])
    requests = [sim.submit(prefix + sim.text(40), 4) for _ in range(60)]
    sim.assert_clean()
    counts = Counter(worker for r in requests for worker in r.report.breakdown.workers)
    assert len(counts) == 4 and min(counts.values()) >= 15


def test_a_request_goes_only_to_workers_that_can_hold_it():
    sim = Simulation("prefill", "decode")
    request = sim.submit(sim.text(100))
    sim.nodes[1].kill()
    sim.add("decode", blocks=10)
    sim.wait(1)
    request.assert_same()
    assert sim.cluster.workers.max_model_len == 40


@pytest.mark.parametrize(("mode", "prefilled_on_d"), [("always", 0), ("auto", 13)])
def test_auto_keeps_a_short_next_turn_on_the_decode_worker(mode, prefilled_on_d):
    sim = Simulation("prefill", "decode", disaggregate=mode, local_prefill_tokens=16)
    first = sim.ask(sim.text(60), 21)
    assert sim.nodes[1].stats.tokens_prefilled == 0
    sim.ask(first.prompt.tokens + first.outputs[0] + sim.text(12))
    assert sim.nodes[1].stats.tokens_prefilled == prefilled_on_d


def steady_load(sim, seconds, prompt_tokens, output_tokens, clients):
    """Closed-loop clients, on workers that each run three steps a tick."""
    open_requests = []
    for _ in range(seconds * 5):
        open_requests = [request for request in open_requests if not request.read().done]
        while len(open_requests) < clients:
            open_requests.append(sim.submit(sim.text(prompt_tokens), output_tokens))
        for _ in range(3):
            sim.step_devices()
        sim.tick()
    return Counter(node.worker.role for node in sim.nodes)


def test_rebalancing_follows_the_load_and_does_not_flap():
    node = {"blocks": 600, "max_num_seqs": 16, "max_num_batched_tokens": 16}
    sim = Simulation(*TWO_OF_EACH, node=node, rebalance=True, rebalance_window_s=2)
    assert steady_load(sim, 20, 150, 3, clients=12) == {"prefill": 3, "decode": 1}
    assert sim.cluster.counters["role_changes"] == 1
    assert steady_load(sim, 30, 5, 100, clients=20) == {"prefill": 1, "decode": 3}
    assert sim.cluster.counters["role_changes"] == 3
    for node in sim.nodes:
        node.device_paused = False
    sim.wait(20)
    assert sim.cluster.counters["role_changes"] == 3
    for request in sim.requests:
        request.assert_same()


def test_nccl_joins_different_gpus_and_its_links_open_one_at_a_time():
    sim = Simulation()
    for role, gpu in zip(TWO_OF_EACH, "abac", strict=True):
        sim.add(role, gpu=gpu)
    links = sim.cluster.links.by_id
    while sim.step():
        assert sum(link.transport == "nccl" and not link.up for link in links.values()) <= 1
    assert {
        link.sender.hardware.device_id + link.receiver.hardware.device_id: link.transport
        for link in links.values()
    } == {"aa": "gloo", "ac": "nccl", "ba": "nccl", "bc": "nccl"}


def test_workers_whose_followers_share_a_gpu_are_linked_by_gloo():
    sim = Simulation()
    for role, gpus in (("prefill", "ab"), ("decode", "cb"), ("decode", "de")):
        node = sim.add(role, gpu=gpus[0])
        followers = (m.Rank(1, "cuda:1", gpus[1]),)
        node.outbox[0].hardware = replace(node.outbox[0].hardware, followers=followers)
    while sim.step():
        pass
    links = sim.cluster.links.by_id.values()
    transports = {link.receiver.hardware.device_id: link.transport for link in links}
    assert transports == {"c": "gloo", "d": "nccl"}


def test_auto_does_not_count_on_kv_that_has_yet_to_arrive():
    sim = Simulation("prefill", "decode", node=ROOMY, disaggregate="auto")
    prefix = sim.text(1000)
    for last in range(5):
        sim.submit([*prefix, last])
    sim.assert_clean()
    assert sim.nodes[1].stats.tokens_prefilled == 0
