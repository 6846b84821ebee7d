"""Transfers that carry several requests' blocks, and links that fall behind."""

import pytest

from kvrelay.common.protocol import messages as m
from kvrelay.prefill_node.outbound import BACKLOG_STEPS
from support.fake_device import BLOCK as B
from support.fake_device import FakeLinks, undisturbed
from support.simulation import Simulation

seeds = pytest.mark.parametrize("seed", range(5))


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(FakeLinks, "max_blocks", 32)


def pile_up(seed):
    """One request's transfer is stuck, and the blocks of four more wait behind it."""
    sim = Simulation("prefill", "decode", seed=seed)
    p, d = sim.nodes
    p.links_paused = True
    sim.submit(sim.text(B))
    sim.run()
    requests = [sim.submit(sim.text(2 * B + 1)) for _ in range(4)]
    sim.run()
    return sim, p, d, requests


def queued_blocks(node):
    return [blocks for queue in node.links.open.values() for *_, blocks, _ in queue]


@seeds
def test_what_piles_up_behind_a_transfer_leaves_in_one(roomy, seed):
    sim, p, d, requests = pile_up(seed)
    assert [r.read().outputs for r in requests] == [[undisturbed(r.prompt)[:1]] for r in requests]
    p.links_paused, d.links_paused = False, True
    sim.run()
    assert [len(blocks) for blocks in queued_blocks(d)] == [1, 12]
    d.links_paused = False
    sim.assert_clean()
    for request in requests:
        request.assert_same()
        assert request.report.breakdown.kv_bytes == 3 * d.links.block_bytes
    assert sum(r.report.breakdown.transfer_ms for r in requests) == pytest.approx(1)


@seeds
@pytest.mark.parametrize("announced", [False, True])
def test_a_cancel_inside_a_batch_spares_the_rest_and_the_next_owner_of_its_blocks(
    roomy, seed, announced
):
    sim, p, d, requests = pile_up(seed)
    p.links_paused, d.links_paused = not announced, True
    sim.run()
    requests.pop(1).hang_up()
    sim.run()
    requests.append(sim.submit(sim.text(2 * B + 1)))
    sim.run()
    p.links_paused = d.links_paused = False
    sim.assert_clean()
    for request in requests:
        request.assert_same()


def test_a_prompt_cancelled_in_mid_prefill_sends_none_of_its_waiting_blocks(roomy):
    sim, p, d, _ = pile_up(0)
    prefilled = p.stats.tokens_prefilled
    request = sim.submit(sim.text(30 * B))
    sim.run(until=lambda: p.stats.tokens_prefilled >= prefilled + 12 * B)
    p.device_paused = True
    request.hang_up()
    sim.run()
    p.links_paused = p.device_paused = False
    sim.assert_clean()
    assert d.stats.kv_bytes_received == 13 * d.links.block_bytes


@seeds
@pytest.mark.parametrize("end", [0, 1])
def test_a_link_that_closes_with_a_batch_waiting_loses_nothing(roomy, seed, end):
    sim, p, _, _ = pile_up(seed)
    links = sim.nodes[end].links
    links.close(next(iter(links.open)), "broken")
    p.links_paused = False
    sim.wait(2)
    sim.assert_clean()
    for request in sim.requests:
        request.assert_same()


@seeds
def test_a_backed_up_link_holds_back_its_own_prompts_alone(seed):
    sim = Simulation("prefill", "decode", "decode", seed=seed, node={"blocks": 256})
    p, *decoders = sim.nodes
    requests = [sim.submit(sim.text(length)) for length in (50 * B, 50 * B + 1)]
    routes = [attempt.route for attempt in sim.cluster.dispatcher.attempts.values()]
    assert {route.decoder for route in routes} == {d.handle for d in decoders}
    movable = p.links.movable
    p.links.movable = lambda: [link for link in movable() if link != routes[0].link.id]
    sim.run()
    requests[1].assert_same()
    assert requests[0].read().outputs == [[]]
    # Two steps may be in flight when the link is found to be behind.
    assert p.stats.tokens_prefilled - (50 * B + 1) <= (BACKLOG_STEPS + 2) * 16
    p.links.movable = movable
    sim.assert_clean()
    requests[0].assert_same()


def test_a_links_expected_time_follows_its_recent_hand_overs():
    sim = Simulation("prefill", "decode")
    (link,) = sim.cluster.links.by_id.values()
    assert link.transfer_s(1000) == 0
    sim.ask(sim.text(2 * B))
    assert link.transfer_s(2 * FakeLinks.block_bytes) == pytest.approx(0.001)
    for kv_bytes in [10**3, 10**6, 10**8] * 11:
        link.record(m.Arrived(0, kv_bytes, 0.002 + kv_bytes / 1e9))
    assert link.transfer_s(10**9) == pytest.approx(1.002)
    assert link.transfer_s(1) == pytest.approx(0.002)
