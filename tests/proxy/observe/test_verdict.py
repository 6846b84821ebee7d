"""The verdict, on states that the real proxy and engine reach and on made-up ones."""

import pytest

from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.proxy.cluster.route import Route
from kvrelay.proxy.cluster.router import Router
from kvrelay.proxy.observe.load import ClusterLoad, WorkerLoad
from kvrelay.proxy.observe.report import Phases, ProxyReport
from kvrelay.proxy.observe.verdict import judge
from support.scenes import MonitoredSimulation
from support.simulation import STEP_TIMES, TICK_S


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


@pytest.mark.parametrize(("requests", "bottleneck"), [(1, "neither"), (20, "colocated")])
def test_colocated_workers_are_judged_by_their_queue(requests, bottleneck):
    sim = MonitoredSimulation("colocated", node={"blocks": 256})
    sim.submit_many(requests, 8, 60)
    sim.play(20)
    assert sim.verdict().bottleneck == bottleneck


@pytest.mark.parametrize(
    ("lends", "six_streams_s", "bottleneck"),
    [(False, 0.011, "decode"), (True, 0.011, "neither"), (True, 0.03, "decode")],
)
def test_steps_that_slow_as_streams_are_added_blame_decode(lends, six_streams_s, bottleneck):
    """A worker that lends its cores slows on purpose, so it is judged by its step-time model."""
    model = StepTimes(tokens=(1, 6), layers_s=(0.01, six_streams_s))
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512, "step_times": model})
    if lends:
        sim.lend_cores()
    sim.submit_many(1, 4, 100)
    sim.play(15, steps={"decode": 3})
    assert sim.verdict().bottleneck == "neither"
    sim.submit_many(5, 4, 100)
    sim.play(20)
    assert sim.verdict().bottleneck == bottleneck
    assert ("With 6 sequences" in sim.verdict().evidence) == (bottleneck == "decode")


def test_one_step_that_outlasts_the_window_is_busy_prefill():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256})
    sim.submit_many(4, 64, 2)
    sim.play(15, steps={"prefill": 0})
    report = sim.monitor.report(2)
    assert report.verdict.bottleneck == "prefill" and report.workers[0].busy == pytest.approx(1)


@pytest.mark.parametrize("prompt_tokens", [32, 200])
def test_prompts_that_are_held_back_for_a_slow_link_blame_it(prompt_tokens):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512})
    sender = sim.nodes[0]
    sender.links_paused = True

    def trickle():  # three blocks every other tick, where prefill could make four in each
        if round(sim.now_s / TICK_S) % 2:
            for link in sender.links.movable():
                sender.links.move(link)

    sim.submit_many(20, prompt_tokens, 4)
    sim.play(90, trickle)
    report = sim.monitor.report(10)
    assert report.phases.transfer < report.phases.prefill and report.workers[0].busy < 0.85
    assert report.verdict.bottleneck == "link" and "busy only" in report.verdict.evidence


def overloaded(**cores_used):
    """The decode workers' grants never reach the proxy, and no worker has anything to do."""
    sim = MonitoredSimulation("prefill", "prefill", "decode", "decode", node={"blocks": 256})
    sim.cores_used |= cores_used
    for node in sim.nodes[2:]:
        node.frozen = True
    sim.submit_many(40, 8, 4)
    sim.play(12)
    assert sim.monitor.report(2).phases.unrouted > 10
    return sim


@pytest.mark.parametrize(
    ("cores_used", "bottleneck"),
    [
        ({}, "neither"),
        ({"proxy": 0.95, "host": 1.2}, "proxy"),
        ({"proxy": 0.95, "host": 2.0}, "proxy"),
        ({"proxy": 0.5, "worker": 0.2, "host": 2.0}, "host"),
        ({"proxy": 0.6, "worker": 0.6}, "host"),  # a host that reports no times of its own
    ],
)
def test_late_grants_do_not_blame_a_decode_side_with_room(cores_used, bottleneck):
    verdict = overloaded(**cores_used).verdict()
    assert verdict.bottleneck == bottleneck
    assert ("would not help" in verdict.advice) == (bottleneck != "neither")
    assert "Add" not in verdict.advice


@pytest.mark.parametrize(("host", "bottleneck"), [(1.0, "proxy"), (2.5, "host")])
def test_a_late_loop_blames_the_proxy_or_its_host_and_not_the_link(host, bottleneck):
    sim = MonitoredSimulation("prefill", "decode")
    sim.cores_used |= {"proxy": 0.4, "host": host}
    sim.nodes[0].links_paused = True
    sim.submit_many(20, 32, 4)

    def stall():
        sim.now_s += 0.05

    sim.play(20, stall)
    assert sim.verdict().bottleneck == bottleneck and "50 ms late" in sim.verdict().evidence


@pytest.mark.parametrize(
    ("gpu", "worker", "bottleneck", "advice"),
    [
        ("cpu", 0.9, "prefill", "Add a prefill worker on another host"),
        ("cpu", 0.4, "host", "Another worker on this host would not help."),
        ("GPU-1", 0.4, "prefill", "Add a prefill worker."),
    ],
)
def test_no_cpu_worker_is_advised_for_a_host_with_no_core_left(gpu, worker, bottleneck, advice):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256, "gpu": gpu})
    sim.cores_used |= {"host": 2.0, "worker": worker}
    sim.submit_many(20, 64, 2)
    sim.play(15)
    assert sim.verdict().bottleneck == bottleneck and sim.verdict().advice.startswith(advice)


def test_one_stream_on_all_the_cores_is_no_bottleneck():
    sim = MonitoredSimulation("prefill", "decode")
    sim.lend_cores()
    sim.cores_used |= {"host": 2.0, "worker": 1.0}
    sim.submit_many(1, 8, 100)
    sim.play(20)
    assert sim.verdict().advice == "Nothing to add at this load."


@pytest.mark.parametrize("ticks", [1, 12])
def test_a_burst_is_admitted_while_it_lasts_and_after(ticks):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256})
    sim.play(30)
    sim.submit_many(5, 32, 2)
    sim.play(ticks)
    report = sim.monitor.report(10)
    assert report.workers[0].busy < 0.85
    assert report.verdict.headline == "Requests queue at times"
    assert "The queue reached 4" in report.verdict.evidence
    assert "Add a prefill worker" in report.verdict.advice


def test_a_slow_first_token_is_admitted():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 128})
    sim.submit_many(1, 400, 8)
    sim.play(27)
    verdict = sim.verdict()
    assert "The slowest first tokens took" in verdict.evidence and "Nothing" not in verdict.advice


def test_slow_first_tokens_and_queues_are_never_green():
    workers = made_up().workers
    for figures, headline in (
        ({"slowest_ttft_s": 14}, "First tokens are slow"),
        ({"slowest_ttft_s": 14, "longest_queue": 1}, "Requests queue at times"),
        ({"longest_queue": 5}, "Requests queue at times"),
    ):
        verdict = judge(ClusterLoad(workers=workers, served=True, **figures))
        assert (verdict.headline, verdict.severity) == (headline, "warning")
        assert "Nothing to add" not in verdict.advice


def test_choices_that_wait_on_a_decode_worker_are_a_queue():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512})
    sim.submit(sim.text(4), 100, n=12)
    sim.play(20)
    report = sim.monitor.report(2)
    assert report.requests_waiting == report.workers[1].waiting == 4
    assert "4.0 requests waited for room" in report.verdict.evidence
    assert "--decode-max-num-seqs" in report.verdict.advice


def test_an_idle_verdict_admits_to_a_response_that_is_not_read():
    sim = MonitoredSimulation("colocated")
    sim.submit_many(1, 4, 2)
    sim.requests.clear()  # so that nobody reads it
    sim.play(20)
    report = sim.monitor.report(2)
    assert report.requests_open == 1 and "wait for their clients" in report.verdict.evidence


def keep_on(monkeypatch, node):
    """Route as `auto` does when it keeps requests on one worker."""
    monkeypatch.setattr(Router, "choose", lambda *_, **__: Route(node.handle, node.handle))


def test_streams_kept_on_a_prefill_worker_are_no_queue_of_prompts(monkeypatch):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512}, disaggregate="auto")
    keep_on(monkeypatch, sim.nodes[0])
    sim.submit_many(3, 4, 100)
    sim.play(20)
    assert sim.nodes[0].stats.running == 3
    assert sim.verdict().headline == "Neither side is the bottleneck"
    sim.submit_many(7, 4, 100)  # two more than its slots hold
    sim.play(20)
    assert sim.verdict().bottleneck == "decode"


def test_prompts_that_queue_on_a_decode_worker_are_seen(monkeypatch):
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 512}, disaggregate="auto")
    keep_on(monkeypatch, sim.nodes[1])
    sim.submit_many(5, 200, 2)
    sim.play(15)
    assert "prompts queued on decode workers" in sim.verdict().evidence


def scarce(side, decoder=None, **config):
    sim = MonitoredSimulation("prefill", node={"blocks": 512}, **config)
    sim.add("decode", **(decoder or {}))
    sim.run()
    sim.nodes[0].links_paused = side == "link"
    sim.submit_many(*{"prefill": (20, 200, 2), "decode": (40, 4, 60), "link": (20, 32, 4)}[side])
    sim.play(25)
    return sim


@pytest.mark.parametrize("side", ["prefill", "decode", "link"])
def test_auto_is_suggested_unless_the_cores_are_lent(side):
    sim = scarce(side)
    assert sim.verdict().bottleneck == side
    assert "`--disaggregate auto` would help" in sim.suggestions()
    sim.lend_cores()
    assert not sim.suggestions()


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_under_auto_the_scarce_side_is_named_and_auto_is_not_suggested(side):
    sim = scarce(side, disaggregate="auto")
    assert sim.verdict().bottleneck == side and not sim.suggestions()


@pytest.mark.parametrize(("target_gap_s", "met"), [(0.005, False), (0.1, True), (None, True)])
def test_a_target_that_cannot_be_met_is_named_and_leaves_auto_no_room(target_gap_s, met):
    sim = scarce("prefill", {"step_times": STEP_TIMES, "target_gap_s": target_gap_s})
    assert ("`--target-gap-ms 5` cannot be met on 1 of 2" in sim.suggestions()) != met
    assert ("auto" in sim.suggestions()) == met


def test_a_worker_that_changed_its_role_is_judged_in_the_new_one():
    sim = MonitoredSimulation("decode", "decode", node={"blocks": 256})
    sim.submit_many(2, 4, 5)
    sim.play(7)
    sim.cluster.set_role(sim.nodes[0].handle, "prefill")
    sim.run()
    sim.submit_many(12, 64, 2)
    sim.play(14)
    assert sim.monitor.report(60).verdict.bottleneck == "prefill"


def made_up(prefiller=None, decoder=None, ungranted=0.0, proxy=0.0, **phases):
    workers = [
        WorkerLoad(role="prefill", **(prefiller or {})),
        WorkerLoad(role="decode", **{"busy": 1.0, **(decoder or {})}),
    ]
    return ClusterLoad(
        workers=workers, phases=Phases(**phases), ungranted=ungranted, proxy=ProxyReport(busy=proxy)
    )


@pytest.mark.parametrize(
    ("load", "bottleneck"),
    [
        # Bursts queue at a prefill worker that has time to spare.
        (made_up({"busy": 0.5, "queued": 1}, prefill=2), "neither"),
        # So many requests a second that some are always in a round trip for their reservation.
        (made_up({"busy": 0.6}, {"running": 100}, decode_wait=2, prefill=3), "neither"),
        # A link that is seldom busy, among many streams.
        (made_up({"busy": 0.6, "transferring": 0.4}, transfer=1.2, prefill=9), "neither"),
        # Prefill and the link are both saturated: the longer queue decides.
        (made_up({"busy": 1, "queued": 8, "transferring": 1}, prefill=9, transfer=2), "prefill"),
        (made_up({"busy": 1, "queued": 1, "transferring": 1}, prefill=2, transfer=9), "link"),
        # Slow steps with few streams are not caused by the batch size.
        (made_up(decoder={"running": 2, "slowdown": 3}, prefill=1), "neither"),
        # A decode worker that pauses between steps has time to spare.
        (made_up(decoder={"busy": 0.5, "running": 8, "slowdown": 3}, decode=8), "neither"),
        # Reservations that give way to a stream, in a pool that reservations fill.
        (
            made_up({}, {"preemptions": 3, "pool_used": 0.1, "pool_reserved": 0.9}, prefill=1),
            "neither",
        ),
        # A saturated side is not kept waiting by the proxy, however busy that is.
        (made_up({"busy": 1, "queued": 8}, proxy=0.9, prefill=9), "prefill"),
        # A pool that holds one prompt at a time, while prefill is saturated.
        (made_up({"busy": 0.95}, ungranted=5, decode_wait=5, prefill=1), "prefill"),
    ],
)
def test_made_up_loads(load, bottleneck):
    assert judge(load).bottleneck == bottleneck


def test_prompts_that_share_a_step_are_a_queue():
    sim = MonitoredSimulation("prefill", "decode", node={"blocks": 256})
    sim.play(15, lambda: sim.submit_many(4, 4, 1))
    assert sim.verdict().bottleneck == "prefill"


def test_both_sides_at_their_limit_are_both_named():
    verdict = judge(made_up({"busy": 1, "queued": 4}, {"pool_used": 0.9}, prefill=5))
    assert verdict.bottleneck == "prefill" and "decode side is nearly full too" in verdict.advice
