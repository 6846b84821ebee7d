"""The verdict, on states that the real proxy and engine reach and on made-up ones."""

import pytest

from kvrelay.proxy.observe.report import Phases
from kvrelay.proxy.observe.verdict import ClusterLoad, WorkerLoad, judge
from support.scenes import MonitoredSimulation


def test_a_cluster_is_idle_before_and_after_its_work():
    sim = MonitoredSimulation("prefill", "decode")
    sim.play(3)
    assert sim.verdict().bottleneck == "idle"
    sim.submit_many(1, 8, 3)
    sim.play(6)
    assert sim.verdict().bottleneck == "neither"
    sim.play(12)
    assert sim.verdict().bottleneck == "idle"


def test_one_stream_keeps_decode_busy_and_is_no_bottleneck():
    sim = MonitoredSimulation("prefill", "decode")
    sim.submit_many(1, 8, 100)
    sim.play(20)
    assert sim.nodes[1].stats.running == 1
    assert sim.verdict().bottleneck == "neither"


def test_one_long_prompt_keeps_prefill_busy_and_is_no_bottleneck():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 128})
    sim.submit_many(1, 400, 2)
    sim.play(15)
    assert sim.nodes[0].stats.running == 1
    assert sim.verdict().bottleneck == "neither"


def test_reservations_that_fill_the_running_slots_blame_prefill():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256})
    sim.submit_many(20, 64, 2)
    sim.play(15)
    report = sim.monitor.report(2)
    assert report.phases.unrouted + report.phases.decode_wait > 5
    assert report.workers[1].blocks_reserved > 100
    assert (report.verdict.bottleneck, report.verdict.advice) == (
        "prefill",
        "Add a prefill worker.",
    )


def test_the_advised_prefill_worker_ends_the_bottleneck():
    verdicts = []
    for roles in (["prefill"], ["prefill", "prefill"]):
        sim = MonitoredSimulation(*roles, "decode", node={"blocks": 256})
        for _ in range(10):  # a prompt takes three steps, and one comes every two
            sim.submit_many(1, 48, 2)
            sim.play(2)
        verdicts.append(sim.verdict().bottleneck)
    assert verdicts == ["prefill", "neither"]


@pytest.mark.parametrize(
    ("decoder", "prompt_tokens", "flag"),
    [
        ({"max_num_seqs": 2, "blocks": 256}, 8, "--decode-max-num-seqs"),
        ({"blocks": 48}, 60, "--num-blocks"),
    ],
)
def test_streams_that_fill_decode_blame_it_and_name_the_limit(decoder, prompt_tokens, flag):
    sim = MonitoredSimulation("prefill")
    sim.add("decode", **decoder)
    sim.run()
    sim.submit_many(6, prompt_tokens, 60)
    sim.play(25)
    assert sim.verdict().bottleneck == "decode" and flag in sim.verdict().advice


def test_preemption_blames_decode_though_nothing_waits_for_a_grant():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 16})
    sim.submit_many(2, 8, 50)
    sim.play(30)
    report = sim.monitor.report(2)
    assert report.workers[1].preemptions and not report.phases.decode_wait
    assert report.verdict.bottleneck == "decode"


@pytest.mark.parametrize("requests", [1, 20])
def test_a_stalled_link_is_blamed_though_it_fills_both_pools(requests):
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[0].links_paused = True
    sim.submit_many(requests, 32, 4)
    sim.play(30)
    assert sim.verdict().headline == "The link is the bottleneck"


def test_a_link_that_is_down_is_named():
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[1].frozen = True  # so that the link cannot open again
    sim.nodes[0].links.close(next(iter(sim.nodes[0].links.open)), "cut")
    sim.run()
    sim.submit_many(1, 8, 50)
    sim.play(5)
    assert sim.verdict().headline == "The link is down"


@pytest.mark.parametrize(("lost", "missing"), [(0, "prefill"), (1, "decode")])
def test_a_side_that_is_gone_is_named(lost, missing):
    sim = MonitoredSimulation("prefill", "decode")
    sim.nodes[lost].kill()
    sim.play(2)
    sim.submit_many(1, 8, 50)
    sim.play(5)
    assert (sim.verdict().bottleneck, sim.verdict().advice) == (missing, f"Add a {missing} worker.")
    sim.nodes[0].kill()
    sim.play(2)
    assert sim.verdict().bottleneck == "no workers"


@pytest.mark.parametrize(("requests", "bottleneck"), [(1, "neither"), (20, "colocated")])
def test_colocated_workers_are_judged_by_their_queue(requests, bottleneck):
    sim = MonitoredSimulation("colocated", node={"blocks": 256})
    sim.submit_many(requests, 8, 60)
    sim.play(20)
    assert sim.verdict().bottleneck == bottleneck


def test_steps_that_slow_as_streams_are_added_blame_decode(monkeypatch):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512})
    decoder, busy_s = sim.nodes[1], [0.0]

    def charge():  # the simulation's steps take no time of their own
        busy_s[0] += 0.01 * decoder.stats.running

    real = decoder.worker.stats

    def stats():
        figures = real()
        figures.busy_s = busy_s[0]
        return figures

    monkeypatch.setattr(decoder.worker, "stats", stats)
    sim.submit_many(1, 4, 100)
    sim.play(15, charge)
    assert sim.verdict().bottleneck == "neither"
    sim.submit_many(5, 4, 100)
    sim.play(20, charge)
    assert sim.verdict().bottleneck == "decode"
    assert "With 6 sequences" in sim.verdict().evidence


def test_a_worker_that_changed_its_role_is_judged_in_the_new_one():
    sim = MonitoredSimulation("decode", "decode", node={"blocks": 256})
    sim.submit_many(2, 4, 5)
    sim.play(7)
    sim.cluster.set_role(sim.nodes[0].handle, "prefill")
    sim.run()
    sim.submit_many(12, 64, 2)
    sim.play(14)
    assert sim.monitor.report(60).verdict.bottleneck == "prefill"


def made_up(prefiller=None, decoder=None, ungranted=0.0, **phases):
    workers = [
        WorkerLoad(role="prefill", **(prefiller or {})),
        WorkerLoad(role="decode", **{"busy": 1.0, **(decoder or {})}),
    ]
    return ClusterLoad(workers=workers, phases=Phases(**phases), ungranted=ungranted)


@pytest.mark.parametrize(
    ("load", "bottleneck"),
    [
        # Bursts queue at a prefill worker that has time to spare.
        (made_up({"busy": 0.5, "waiting": 1}, prefill=2), "neither"),
        # So many requests a second that some are always in a round trip for their reservation.
        (made_up({"busy": 0.6}, {"running": 100}, decode_wait=2, prefill=3), "neither"),
        # A link that is seldom busy, among many streams.
        (made_up({"busy": 0.6, "transferring": 0.4}, transfer=1.2, prefill=9), "neither"),
        # Prefill and the link are both saturated: the longer queue decides.
        (made_up({"busy": 1, "waiting": 8, "transferring": 1}, prefill=9, transfer=2), "prefill"),
        (made_up({"busy": 1, "waiting": 1, "transferring": 1}, prefill=2, transfer=9), "link"),
        # Slow steps with few streams are not caused by the batch size.
        (made_up(decoder={"running": 2, "slowdown": 3}, prefill=1), "neither"),
        # Prompts that all fit one step never show as waiting.
        (made_up({"busy": 1, "running": 4}, prefill=4), "prefill"),
        # A pool that holds one prompt at a time, while prefill is saturated.
        (made_up({"busy": 0.95}, ungranted=5, decode_wait=5, prefill=1), "prefill"),
    ],
)
def test_made_up_loads(load, bottleneck):
    assert judge(load).bottleneck == bottleneck


def test_both_sides_at_their_limit_are_both_named():
    verdict = judge(made_up({"busy": 1, "waiting": 4}, {"pool_used": 0.9}, prefill=5))
    assert verdict.bottleneck == "prefill" and "decode side is nearly full too" in verdict.advice
