"""What `--disaggregate auto` chooses, where a step takes 10 ms and 1 ms for each token."""

import pytest
from msgspec.structs import replace

from kvrelay.common.protocol import messages as m
from support.scripted_drafts import ScriptedDrafts
from support.simulation import STEP_TIMES, Simulation

NODE = {
    "blocks": 2000, "max_num_batched_tokens": 256, "max_num_seqs": 32, "step_times": STEP_TIMES,
    "target_gap_s": None,
}  # fmt: skip
SPLIT, ON_DECODE, KEPT = ["prefill", "decode"], ["decode"], ["prefill"]


def cluster(*roles, streams=0, disaggregate="auto", keep_short=False, **node):
    """Its devices are paused, so that its load stays as it is."""
    short = {"local_prefill_tokens": 4, "keep_short_prompts": keep_short}
    sim = Simulation(*roles or SPLIT, node=NODE | node, disaggregate=disaggregate, **short)
    running = [sim.submit(sim.text(4), 200) for _ in range(streams)]
    sim.step_devices()
    while not all(request.read().outputs[0] for request in running):
        sim.step_devices()
    sim.wait(0.2)
    return sim


def roles_for(sim, tokens, max_tokens=8):
    request = sim.submit(tokens, max_tokens)
    roles = {node.worker.id: node.worker.role for node in sim.nodes}
    return [roles[worker] for worker in request.report.breakdown.workers]


def finish(sim):
    for node in sim.nodes:
        node.device_paused = False
    sim.assert_clean()
    for request in sim.requests:
        request.assert_same()


def test_an_idle_prefill_worker_takes_a_prompt_and_the_decode_worker_the_next():
    sim = cluster(streams=1)
    assert roles_for(sim, sim.text(600)) == SPLIT
    assert roles_for(sim, sim.text(600)) == ON_DECODE
    # Beside streams it prefills more slowly, so its queue now counts for more.
    assert roles_for(sim, sim.text(600))[0] == "prefill"
    assert sim.cluster.counters["prefilled_on_decode"] == 1 + 1
    finish(sim)


def test_by_default_every_prompt_goes_to_a_prefill_worker():
    sim = cluster(streams=20, disaggregate="always")
    assert [roles_for(sim, sim.text(600)) for _ in range(3)] == [SPLIT] * 3


@pytest.mark.parametrize(("target_s", "expected"), [(0.2, ON_DECODE), (0.02, SPLIT)])
def test_a_tight_target_keeps_prompts_off_the_decode_worker(target_s, expected):
    sim = cluster(streams=1, target_gap_s=target_s)
    assert [roles_for(sim, sim.text(600)) for _ in range(2)] == [SPLIT, expected]


def test_a_cache_hit_on_the_decode_worker_counts():
    sim = cluster()
    chat = sim.submit(sim.text(4), 300)
    finish(sim)
    assert roles_for(sim, chat.prompt.tokens + chat.outputs[0] + sim.text(50)) == ON_DECODE
    finish(sim)


@pytest.mark.parametrize(("cached", "stays"), [(400, True), (20, False)])
def test_a_long_cache_hit_is_worth_a_wait_that_spares_a_busy_worker(cached, stays):
    sim = cluster("colocated", "colocated")
    prefix = sim.text(cached)
    warm = sim.submit([*prefix, *sim.text(1500)], 1).report.breakdown.workers
    assert sim.submit(sim.text(700), 1).report.breakdown.workers != warm
    again = sim.submit([*prefix, *sim.text(20)], 1)
    assert (again.report.breakdown.workers == warm) == stays
    finish(sim)


def test_when_every_worker_is_full_a_request_goes_to_its_cache():
    sim = cluster("colocated", "colocated", max_num_seqs=1)
    prefixes = [sim.text(600), sim.text(600)]
    warm = [sim.submit(prefix).report.breakdown.workers for prefix in prefixes]
    again = [sim.submit(prefixes[1] + sim.text(20)).report.breakdown.workers for _ in range(2)]
    assert warm[0] != warm[1] and again == [warm[1]] * 2
    finish(sim)


@pytest.mark.parametrize(("transfer_s", "expected"), [(0.01, SPLIT), (5.0, KEPT)])
def test_a_slow_link_counts(transfer_s, expected):
    sim = cluster(streams=1)
    (link,) = sim.cluster.links.by_id.values()
    link.record(m.Arrived(0, 100 * 150, transfer_s))
    assert roles_for(sim, sim.text(600)) == expected


def test_when_decode_is_scarce_a_prefill_worker_with_nothing_queued_keeps_the_request():
    sim = cluster(streams=20)
    assert roles_for(sim, sim.text(20)) == KEPT
    assert sim.cluster.counters["kept_on_prefill"] == 1
    finish(sim)


@pytest.mark.parametrize(("keep_short", "least", "most"), [(False, 0, 0), (True, 7, 10)])
def test_short_prompts_use_both_workers_unless_the_flag_is_given(keep_short, least, most):
    sim = cluster(streams=20, keep_short=keep_short)
    assert least <= sim.cluster.counters["kept_on_prefill"] <= most
    assert sim.nodes[0].stats.kv_bytes_sent == 0
    finish(sim)


@pytest.mark.parametrize(
    ("accepted", "drafter_s", "both", "expected"),
    [(3, 0.0, False, SPLIT), (0, 0.0, False, KEPT), (3, 9.0, False, KEPT), (3, 0.0, True, KEPT)],
    ids=["drafts pay", "they are rejected", "the drafter is slow", "prefill could draft too"],
)
def test_a_stream_stays_off_the_prefill_worker_if_drafts_make_decode_faster(
    accepted, drafter_s, both, expected
):
    sim = Simulation(node=NODE, disaggregate="auto", local_prefill_tokens=4)
    ScriptedDrafts(sim, "prefill", "small") if both else sim.add("prefill")
    decoder = ScriptedDrafts(sim, "decode", "small")
    decoder.decode(3000, drafted=3, accepted=3 - accepted)  # long ago
    sim.wait(0.2)
    for _ in range(30):
        decoder.decode(100, drafted=3, accepted=accepted, streams=4, drafter_s=drafter_s)
        sim.wait(0.2)
    decoder.node.handle.sequences = 4
    assert roles_for(sim, sim.text(20)) == expected


def test_a_busy_prefill_worker_keeps_nothing_while_decode_is_smoother():
    sim = cluster(streams=4, target_gap_s=0.1)
    assert roles_for(sim, sim.text(3000), 1) == KEPT  # with one token, there is nothing to decode
    assert KEPT not in [roles_for(sim, sim.text(n)) for n in (20, 3000)]


def test_while_the_decode_worker_is_full_the_prefill_worker_serves():
    sim = cluster(streams=2, max_num_seqs=2)
    assert [roles_for(sim, sim.text(20)) for _ in range(2)] == [KEPT, KEPT]
    finish(sim)


@pytest.mark.parametrize(("filled", "expected"), [(0.6, SPLIT), (0.8, KEPT)])
def test_room_is_left_in_the_decode_workers_pool_for_its_answers(filled, expected):
    sim = cluster(streams=1)
    decoder = sim.nodes[1].handle
    decoder.context_tokens = int(filled * decoder.pool_tokens)
    assert roles_for(sim, sim.text(100)) == expected


def test_a_decode_worker_that_never_prefilled_is_estimated_by_a_like_workers_model():
    sim = cluster(streams=1)
    prefiller, decoder = (node.handle for node in sim.nodes)
    prefiller.stats = replace(prefiller.stats, tokens_prefilled=1000)
    decodes_only = replace(STEP_TIMES, tokens=(1, 2), layers_s=(0.011, 0.012))
    decoder.stats = replace(decoder.stats, step_times=decodes_only, tokens_prefilled=0)
    assert [roles_for(sim, sim.text(600)) for _ in range(2)] == [SPLIT, ON_DECODE]


def test_before_any_step_is_measured_requests_are_split():
    sim = cluster(step_times=None)
    assert [roles_for(sim, sim.text(600)) for _ in range(2)] == [SPLIT] * 2
