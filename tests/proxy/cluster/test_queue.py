"""The queue at the proxy: its bound, and its order while workers come and go."""

import pytest

from kvrelay.proxy.backend import Overloaded
from kvrelay.proxy.cluster.attempt import Phase
from support.simulation import Simulation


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
    victim = sim.reach(Phase.DECODING)["decode"]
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
