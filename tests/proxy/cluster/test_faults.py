"""Workers that die or freeze, and links that break, against fakes."""

import pytest

from kvrelay.proxy.backend import Unavailable
from kvrelay.proxy.cluster.attempt import Phase
from support.fake_device import undisturbed
from support.simulation import TWO_OF_EACH, Simulation


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("phase", Phase)
def test_a_stream_resumes_with_the_same_tokens(phase, role, fault, seed):
    sim = Simulation(*TWO_OF_EACH, seed=seed)
    request = sim.submit(sim.text(70), 40, n=1 + seed % 2)
    victim = sim.reach(phase)[role]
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
    victim = sim.reach(Phase.DECODING)["decode"]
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
    sim.reach(Phase.DECODING)["decode"].kill()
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
    sim.reach(Phase.DECODING)["decode"].kill()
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


def test_the_breakdown_ends_on_the_worker_that_finished():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    request = sim.submit(sim.text(9), 100)
    sim.reach(Phase.DECODING)["decode"].kill()
    sim.wait(0.4)
    request.assert_same()
    breakdown = request.report.breakdown
    assert breakdown.workers == [d.worker.id, p.worker.id]
    assert (breakdown.attempts, breakdown.failovers) == (2, 1)
