"""Windows and recurrent states: what is kept, what hits, and what travels."""

import pytest

from kvrelay.common.engine import bounded
from kvrelay.common.protocol.retention import Retention
from kvrelay.proxy.cluster.attempt import Phase
from support.fake_device import BLOCK, FakeLinks
from support.simulation import Simulation, recurrent_model, windowed_model

WINDOW = 16


@pytest.fixture(params=["windowed", "recurrent"])
def model(request):
    return windowed_model(WINDOW) if request.param == "windowed" else recurrent_model()


def bounded_blocks_sent(request, paged_blocks):
    paged_bytes = paged_blocks * FakeLinks.block_bytes
    return (request.report.breakdown.kv_bytes - paged_bytes) / FakeLinks.bounded_block_bytes


def test_a_prefix_resumes_only_where_its_whole_window_or_its_snapshot_is():
    cached = {0, 1, 3, 4, 5, 7}.__contains__
    assert [Retention(9).resumable(n, 4, cached) for n in range(9)] == [0, 1, 2, 2, 2, 5, 6, 6, 6]
    assert [Retention().resumable(n, 4, cached) for n in range(9)] == [0, 1, 2, 2, 4, 5, 6, 6, 8]


@pytest.mark.parametrize("roles", [["colocated"], ["prefill", "decode"]])
def test_a_next_turn_hits_although_it_drops_the_end_of_the_last_prompt(model, roles):
    sim = Simulation(*roles, model=model)
    first = sim.text(64)
    sim.ask(first)
    assert sim.ask(first[:-4] + sim.text(30)).report.cached_tokens >= 56
    sim.assert_clean()


def test_a_repeated_prompt_leaves_tokens_to_run(model):
    sim = Simulation("prefill", "decode", model=model)
    prompt = sim.text(16 * BLOCK)
    sim.ask(prompt)
    assert 56 <= sim.ask(prompt).report.cached_tokens < len(prompt)


def test_a_system_prompt_hits_once_two_prompts_have_parted_there(model):
    sim = Simulation("prefill", "decode", model=model, node={"blocks": 200, "bounded_blocks": 30})
    system = sim.text(40)
    hits = [sim.ask(system + sim.text(120)).report.cached_tokens for _ in range(4)]
    assert hits[2:] == [40, 40]
    sim.assert_clean()


def test_a_long_prefix_hits_for_the_most_part_the_second_time(model, monkeypatch):
    monkeypatch.setattr(bounded, "CHECKPOINT_INTERVAL_TOKENS", 64)
    sim = Simulation("colocated", model=model, node={"blocks": 200, "bounded_blocks": 30})
    system = sim.text(150)
    sim.ask(system + sim.text(100))
    assert sim.ask(system + sim.text(100)).report.cached_tokens == 128


def test_a_long_prompt_does_not_flush_the_windows_of_other_chats():
    node = {"blocks": 400, "bounded_blocks": 40}
    sim = Simulation("colocated", model=windowed_model(WINDOW), node=node)
    chat = sim.text(64)
    sim.ask(chat)
    sim.ask(sim.text(1000))
    assert sim.ask(chat[:-4] + sim.text(9)).report.cached_tokens >= 56


def test_only_the_window_is_held_and_sent():
    sim = Simulation("prefill", "decode", model=windowed_model(WINDOW))
    request = sim.submit(sim.text(8 * WINDOW), 100)
    decoder, most = sim.reach(Phase.DECODING)["decode"], 0
    while sim.step():
        most = max(most, decoder.stats.bounded_blocks_held)
    request.assert_same()
    assert most == WINDOW // BLOCK + 2
    assert bounded_blocks_sent(request, 8 * WINDOW // BLOCK) == WINDOW // BLOCK


def test_the_part_of_a_window_that_the_decoder_has_is_not_sent():
    sim = Simulation("prefill", "decode", model=windowed_model(WINDOW))
    prompt = sim.text(8 * WINDOW + 1)
    sim.ask(prompt)
    assert bounded_blocks_sent(sim.ask(prompt), 1) == 1


@pytest.mark.parametrize(("n", "states"), [(1, 1), (4, 2)])
def test_one_state_is_sent_and_a_snapshot_for_the_other_choices(n, states):
    sim = Simulation("prefill", "decode", model=recurrent_model())
    assert bounded_blocks_sent(sim.ask(sim.text(64), n=n), 16) == states
    sim.assert_clean()


def test_other_choices_compute_only_the_end_of_the_prompt(model):
    sim = Simulation("prefill", "decode", model=model, node={"caching": False})
    sim.ask(sim.text(100), n=5)
    assert [node.stats.tokens_prefilled for node in sim.nodes] == [100, 4 * 8]


def test_a_decode_whose_mask_is_late_does_not_advance_the_state_twice(model):
    sim = Simulation("colocated", model=model)
    (node,) = sim.nodes
    request = sim.submit(sim.text(10), 12, grammar="a")
    sim.run(until=lambda: node.stats.tokens_decoded >= 2)
    node.grammars.maskers.paused = True
    sim.run()
    sim.now_s += 1
    node.worker.advance()
    node.grammars.maskers.paused = False
    sim.run()
    request.assert_same()
    assert node.stats.tokens_decoded > len(request.outputs[0]) - 1  # one was run again


@pytest.mark.parametrize("keeper", [0, 1])
def test_the_router_goes_where_the_state_is_and_not_just_the_paged_blocks(model, keeper):
    sim = Simulation("colocated", "colocated", model=model)
    prompt = sim.text(100)
    for node in sim.nodes:  # each serves it while the other takes no work
        node.handle.draining = True
        sim.ask(prompt)
        node.handle.draining = False
    sim.nodes[1 - keeper].scheduler.bounded.forget_prefixes()
    sim.nodes[1 - keeper].worker.advance()
    sim.run()
    request = sim.ask(prompt)
    assert request.report.breakdown.workers == [sim.nodes[keeper].worker.id]
    assert request.report.cached_tokens >= 92


def test_an_urgent_request_preempts_for_a_state():
    node = {"bounded_blocks": 5, "policy": "priority", "blocks": 200}
    sim = Simulation("colocated", model=recurrent_model(), node=node)
    others = [sim.submit(sim.text(5), 100, priority=9) for _ in range(5)]
    sim.run(until=lambda: sim.nodes[0].stats.running == 5)
    urgent = sim.submit(sim.text(5), 3, priority=0)
    sim.run(until=lambda: urgent.read().done)
    assert not any(other.read().done for other in others)
    sim.assert_clean()
    for request in sim.requests:
        request.assert_same()


def test_many_choices_leave_a_state_for_another_client():
    node = {"bounded_blocks": 5, "blocks": 400, "max_num_seqs": 64, "max_num_batched_tokens": 64}
    sim = Simulation("colocated", model=recurrent_model(), node=node)
    big = sim.submit(sim.text(5), 100, n=8)
    sim.run(until=lambda: sim.nodes[0].stats.running == 5)
    small = sim.submit(sim.text(5), 3)
    sim.run(until=lambda: small.read().done)
    assert max(map(len, big.read().outputs)) < 50
    sim.assert_clean()
    big.assert_same()


def test_a_decode_does_not_walk_its_whole_window():
    class Unwalkable(dict):
        def __iter__(self):
            raise AssertionError("the cost of a step grows with the window")

    sim = Simulation("colocated", model=windowed_model(WINDOW))
    request = sim.submit(sim.text(40), 60)
    sim.run(until=lambda: sim.nodes[0].stats.tokens_decoded >= 4)
    (sequence,) = sim.nodes[0].scheduler.running
    sequence.bounded.blocks = Unwalkable(sequence.bounded.blocks)
    sim.run()
    request.assert_same()
