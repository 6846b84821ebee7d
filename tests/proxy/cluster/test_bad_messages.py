"""Control messages that are lost or malformed."""

import itertools

import pytest

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec, Malformed
from kvrelay.common.protocol.request import Token
from kvrelay.proxy.cluster.attempt import Phase
from support.simulation import Simulation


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
    sim.reach(Phase.DECODING)["decode"].device_paused = True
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
    sim.cluster.reject_frame(sim.reach(Phase.DECODING)["decode"].peer, "it lacks a field")
    sim.assert_clean()
    request.assert_same()
    assert len(sim.cluster.workers.working()) == 2
    assert sim.cluster.counters["failovers"] == 1
