"""What the proxy reports of speculative decoding."""

import json

import pytest

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.request import Token
from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.http.stats_log import statistics
from kvrelay.proxy.observe.window import Window
from kvrelay.proxy.observe.work import Work
from support.fake_drafters import Drafts
from support.scenes import MonitoredSimulation, Scrape
from support.scripted_drafts import ScriptedDrafts
from support.simulation import MODEL, STEP_TIMES, TICK_S, recurrent_model

VLLM = "vllm:spec_decode_num_"


def logged(sim):
    sim.cluster.awaiting_workers = 1  # an idle cluster logs nothing
    return statistics(sim.monitor.report(10), MemoryBudget(1 << 20))


def totals(sim):
    value = Scrape(sim, VLLM)
    by_position = value.matching("accepted_tokens_per_pos_total")
    return (
        [value(f"{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")],
        {sample.labels["position"]: sample.value for sample in by_position},
        Scrape(sim)("stream_steps_total"),
    )


def test_nothing_is_shown_if_no_worker_speculates():
    sim = MonitoredSimulation("prefill", "decode")
    sim.submit_many(1, 4, 5)
    sim.play(8)
    names = {family.name for family in Scrape(sim).families} | logged(sim).keys()
    assert not [n for n in names for word in ("spec", "draft", "accept", "per_step") if word in n]
    report = sim.monitor.report(10)
    assert [part.speculation for part in (report, *report.workers)] == [None] * 3
    assert '"speculation"' not in json.dumps(sim.cluster.describe())


def test_vllms_series_are_there_at_zero_once_a_worker_speculates():
    sim = MonitoredSimulation(model_name="served")
    ScriptedDrafts(sim, max_drafts=2)
    families = {f.name: f for f in Scrape(sim).families if f.name.startswith(VLLM)}
    assert {family.type for family in families.values()} == {"counter"}
    labels = {"model_name": "served", "engine": "0"}
    assert {
        name.removeprefix(VLLM): [(sample.labels, sample.value) for sample in family.samples]
        for name, family in families.items()
    } == {
        **{name: [(labels, 0)] for name in ("drafts", "draft_tokens", "accepted_tokens")},
        "accepted_tokens_per_pos": [({**labels, "position": place}, 0) for place in "01"],
    }
    speculation = sim.monitor.report(10).speculation
    assert (speculation.acceptance, speculation.tokens_per_step) == (None, None)


def test_workers_that_differ_are_shown_each_and_together():
    sim = MonitoredSimulation("colocated")
    sim.submit_many(1, 4, 11)  # ten steps on the worker that does not speculate
    sim.play(12)
    ngram, model = ScriptedDrafts(sim), ScriptedDrafts(sim, drafter="small", max_drafts=4)
    sim.play(1)
    ngram.decode(4, drafted=3, accepted=1)
    ngram.decode(6)
    model.decode(10, drafted=4, accepted=3, streams=2, drafter_s=TICK_S / 4)
    sim.play(1)

    assert totals(sim) == ([24, 92, 64], {"0": 24, "1": 20, "2": 20, "3": 0}, 40)
    assert Scrape(sim, "vllm:")("iteration_tokens_total_sum") == 4 + 40 + 64
    value, worker = Scrape(sim), model.node.worker.id
    assert value("worker_speculation_info", method="draft_model", drafter="small", max_drafts="4")
    assert len(value.matching("worker_drafts_total")) == 2
    for name, count in (("stream_steps", 20), ("draft_tokens", 80), ("accepted_tokens", 60)):
        assert value(f"worker_{name}_total", worker=worker) == count

    report, described = sim.monitor.report(10), sim.cluster.describe()
    expected = [(64 / 92, 2.6), None, (1 / 3, 1.4), (3 / 4, 4.0)]
    shown = [part.speculation for part in (report, *report.workers)]
    assert [one and (one.acceptance, one.tokens_per_step) for one in shown] == expected
    assert [(one.method, one.drafter) for one in shown[2:]] == [
        ("ngram", ""),
        ("draft_model", "small"),
    ]
    assert shown[3].drafter_busy == pytest.approx(1 / 8)
    listed = [part.get("speculation") for part in (described, *described["workers"])]
    assert [one and (one["acceptance"], one["tokens_per_step"]) for one in listed] == expected
    assert logged(sim).items() >= {"draft_acceptance": 0.7, "tokens_per_step": 2.6}.items()


def test_status_covers_its_window_and_cluster_the_whole_time():
    sim = MonitoredSimulation()
    worker = ScriptedDrafts(sim)
    worker.decode(10, drafted=3, accepted=3)
    sim.play(10)
    worker.decode(10)
    sim.play(1)
    report = sim.monitor.report(1)
    for shown in (report.speculation, report.workers[0].speculation):
        assert (shown.acceptance, shown.tokens_per_step) == (None, 1.0)
    assert sim.cluster.describe()["speculation"]["tokens_per_step"] == 2.5
    assert "draft_acceptance" in logged(sim)


def test_no_counter_falls_or_doubles_when_workers_rejoin_and_leave():
    sim = MonitoredSimulation("colocated")
    worker = ScriptedDrafts(sim, max_drafts=2)
    worker.decode(5, drafted=2, accepted=1)
    sim.play(1)
    before = totals(sim)
    assert before == ([5, 10, 5], {"0": 5, "1": 0}, 5)
    worker.node.join()  # with a new connection, and its old counters
    sim.play(2)
    assert totals(sim) == before
    worker.node.kill()
    sim.play(2)
    assert totals(sim) == before and not Scrape(sim).matching("worker_drafts_total")
    assert sim.cluster.describe()["speculation"]["draft_tokens"] == 10
    assert sim.monitor.report(10).speculation is None


def test_the_engines_counters_agree_with_the_tokens_that_reach_the_proxy():
    sim = MonitoredSimulation("prefill")
    ScriptedDrafts(sim, "decode", drafts=Drafts("oracle", wrong=0.3))
    requests = sim.submit_many(2, 9, 40)
    sim.play(45)
    for request in requests:
        request.assert_same()
    (drafts, drafted, accepted), by_position, stream_steps = totals(sim)
    assert drafts > by_position["0"] > by_position["2"] > 0 and drafted > accepted
    value = Scrape(sim)
    assert stream_steps == value("inter_token_latency_seconds_count")
    assert 2 + stream_steps + accepted == value("output_tokens_total") == 2 * 40


def step(sim, request, count, finish=None):
    """Deliver one step, in which the request's one choice gains `count` tokens."""
    sim.now_s += 0.25
    (choice,) = request.generation.choices
    tokens = [
        Token(job=choice.job, choice=0, position=len(choice.tokens) + place, token=7)
        for place in range(count)
    ]
    tokens[-1].finish = finish
    sim.cluster.receive(sim.nodes[0].peer, m.Tokens(tokens))


def test_a_steps_tokens_are_one_gap_and_each_counts_for_the_time_per_token():
    sim = MonitoredSimulation("colocated")
    (request,) = sim.submit_many(1, 4, 9)
    sim.play(1)
    step(sim, request, 5)
    step(sim, request, 3, "length")
    assert len(request.read().outputs[0]) == 9
    value = Scrape(sim, "vllm:")
    assert value("generation_tokens_total") == 9
    assert value("inter_token_latency_seconds_count") == 2
    assert value("inter_token_latency_seconds_bucket", le="0.2") == 0
    assert value("request_time_per_output_token_seconds_sum") == pytest.approx(0.5 / 8)
    assert Scrape(sim)("second_token_gap_seconds_count") == 1


@pytest.mark.parametrize("finish", [None, "length"])
def test_tokens_after_a_stop_string_are_no_part_of_the_request(finish):
    sim = MonitoredSimulation("colocated")
    (request,) = sim.submit_many(1, 4, 6 if finish else 20)
    sim.play(1)
    step(sim, request, 5, finish)
    request.generation.take()
    request.generation.stop(0, 3)
    assert request.generation.generated == 3
    request.hang_up()
    value = Scrape(sim, "vllm:")
    assert value("request_generation_tokens_sum") == 3
    assert value("request_success_total", finished_reason="stop") == 1


@pytest.mark.parametrize("model", [MODEL, recurrent_model()], ids=["paged", "recurrent"])
def test_a_draft_is_as_much_work_as_a_prompt_token_whether_or_not_it_is_accepted(model):
    handle = MonitoredSimulation("colocated").nodes[0].handle

    def work(**counts):
        handle.stats = m.Stats(steps=1, **counts)
        return Work.since(m.Stats(), handle, model.spec)

    verify = {"drafts": 1, "draft_tokens": 4, "tokens_sampled": 5}
    rejected = work(tokens_decoded=1, **verify)
    assert rejected == work(tokens_decoded=4, accepted_tokens=(1, 1, 1), **verify)
    assert rejected.flops == work(tokens_prefilled=5, tokens_sampled=5).flops
    assert rejected.memory_bytes == work(tokens_prefilled=5, tokens_sampled=1).memory_bytes


@pytest.mark.parametrize(("streams", "slowdown"), [(4, 14 / 11), (20, 30 / 11)])
def test_steps_that_drafts_lengthen_are_not_blamed_on_the_batch(streams, slowdown):
    sim = MonitoredSimulation()
    worker = ScriptedDrafts(sim, drafter="small", step_times=STEP_TIMES)
    for _ in range(12):
        worker.decode(18, busy_s=TICK_S)
        sim.play(1)
    for _ in range(12):
        worker.decode(3, drafted=3, accepted=3, streams=streams, busy_s=TICK_S, drafter_s=0.1)
        sim.play(1)
    monitor = sim.monitor
    window = Window(sim.cluster, list(monitor._snapshots)[-10:])
    (load,) = window.load(monitor._best_steps_s, monitor.roster.absences(sim.now_s)).workers
    assert load.slowdown == pytest.approx(slowdown)
