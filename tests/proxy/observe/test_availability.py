"""The verdict while workers start, after some are lost, and with no link."""

import pytest

from support.scenes import MonitoredSimulation
from support.simulation import TICK_S


def launched(*roles, supervised=True):
    expected = {role: roles.count(role) for role in roles}
    sim = MonitoredSimulation(*roles, expected=expected, supervised=supervised)
    sim.play(2)
    return sim


def lose(sim, index):
    sim.nodes[index].kill()
    sim.play(2)
    return sim.monitor.report(2)


@pytest.mark.parametrize("supervised", [True, False])
def test_a_cluster_is_starting_until_its_workers_are_linked(supervised):
    sim = MonitoredSimulation(expected={"prefill": 1, "decode": 2}, supervised=supervised)
    for role, awaited in (("prefill", "1 prefill worker and 2 decode"), ("decode", "2 decode")):
        report = sim.monitor.report(2)
        assert report.starting and awaited in report.verdict.evidence
        assert (report.verdict.headline, report.verdict.severity) == ("Starting", "neutral")
        assert ("kvrelay worker" in report.verdict.advice) != supervised
        sim.add(role)
        sim.play(1)
    assert sim.monitor.report(2).workers_coming == {"decode": 1}
    sim.add("decode").frozen = True
    sim.play(1)
    assert "opening their links" in sim.verdict().evidence
    sim.nodes[-1].frozen = False
    sim.play(1)
    assert not sim.monitor.report(2).starting and sim.verdict().headline == "Idle"


def test_a_proxy_that_expects_no_role_waits_for_its_first_worker():
    verdict = MonitoredSimulation(expected={"prefill": 0}).verdict()
    assert (verdict.bottleneck, verdict.headline) == ("no workers", "Starting")
    assert "first worker" in verdict.evidence


@pytest.mark.parametrize("requests", [0, 1])
@pytest.mark.parametrize(("lost", "missing"), [(0, "prefill"), (1, "decode")])
def test_a_side_that_is_gone_is_named(lost, missing, requests):
    sim = launched("prefill", "decode", supervised=False)
    sim.submit_many(requests, 8, 50)
    report = lose(sim, lost)
    assert (report.verdict.bottleneck, report.verdict.severity) == (missing, "fault")
    assert report.verdict.advice == f"Add a {missing} worker." and not report.workers_coming
    verdict = lose(sim, 0).verdict
    assert verdict.headline == "There are no workers" and "kvrelay worker" in verdict.advice


def test_a_replacement_is_on_its_way_however_long_it_loads():
    sim = launched("prefill", "decode")
    lose(sim, 1)
    sim.play(round(70 / TICK_S))
    report = sim.monitor.report(2)
    assert len(report.workers) == 1 and report.workers_coming == {"decode": 1}
    assert report.verdict.headline == "There is no decode worker"
    assert "A replacement is on its way" in report.verdict.advice
    sim.add("decode").frozen = True
    sim.play(1)
    assert "has joined" in sim.verdict().advice and not sim.monitor.report(2).workers_coming
    sim.nodes[1].frozen = False
    sim.play(1)
    assert sim.verdict().headline == "Idle"
    lose(sim, 0)
    assert "A replacement is on its way" in lose(sim, 0).verdict.advice


def test_one_lost_worker_of_several_is_named_idle_or_busy():
    sim = launched("colocated", "colocated")
    verdict = lose(sim, 0).verdict
    assert (verdict.headline, verdict.severity) == ("1 colocated worker was lost", "warning")
    sim.submit_many(20, 4, 60)
    sim.play(15)
    assert sim.verdict().bottleneck == "colocated"
    assert sim.verdict().advice.startswith("1 colocated worker was lost. A replacement")


def test_no_replacement_is_promised_for_a_worker_that_was_drained():
    sim = launched("prefill", "decode")
    sim.nodes[1].drain()
    sim.play(2)
    report = sim.monitor.report(2)
    assert report.verdict.advice == "Add a decode worker." and not report.workers_coming


def test_a_worker_that_was_added_by_hand_is_not_replaced_and_is_soon_forgotten():
    sim = launched("prefill", "decode")
    sim.add("decode")
    sim.play(2)
    assert lose(sim, 2).verdict.advice == "Start another with `kvrelay worker`."
    sim.play(round(60 / TICK_S))
    assert sim.verdict().headline == "Idle"


@pytest.mark.parametrize("requests", [0, 1])
def test_a_link_that_is_down_is_named(requests):
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[1].frozen = True  # so that the link cannot open again
    sim.nodes[0].links.close(next(iter(sim.nodes[0].links.open)), "cut")
    sim.run()
    sim.submit_many(requests, 8, 50)
    sim.play(5)
    assert sim.verdict().headline == "The link is down"
