"""Budgets, order and preemption, against fakes."""

import pytest

from kvrelay.common.engine.step import FED_FORWARD
from support.fake_device import BLOCK as B
from support.simulation import Simulation

SHAPES = {"split": ("prefill", "decode"), "colocated": ("colocated",)}
any_shape = pytest.mark.parametrize("roles", SHAPES.values(), ids=SHAPES)


def finishing_order(sim, requests):
    order = []

    def all_done():
        order.extend(r for r in requests if r not in order and r.read().done)
        return len(order) == len(requests)

    sim.run(until=all_done)
    for request in requests:
        request.assert_same()
    return [requests.index(request) for request in order]


def test_decodes_come_first_and_chunks_fill_the_budget():
    sim = Simulation("colocated", node={"blocks": 200})
    stream = sim.submit(sim.text(3), 100)
    sim.run(until=lambda: stream.read().outputs[0])
    sim.ask(sim.text(150))
    plans = sim.nodes[0].runner.plans
    assert max(len(plan.tokens) for plan in plans) == 16
    assert [plan.counts for plan in plans].count([1, 15]) == 10
    assert all(plan.num_decodes for plan in plans[1:])


def test_the_next_step_is_launched_before_the_last_is_read():
    sim = Simulation("colocated")
    sim.ask(sim.text(3), 20)
    assert [plan.tokens for plan in sim.nodes[0].runner.plans[1:]] == [[FED_FORWARD]] * 19


def test_the_long_prefill_threshold_caps_a_prompts_chunks():
    sim = Simulation("colocated", node={"long_prefill_token_threshold": 8})
    finishing_order(sim, [sim.submit(sim.text(100), 1), sim.submit(sim.text(100), 1)])
    counts = [plan.counts for plan in sim.nodes[0].runner.plans]
    assert max(map(max, counts)) == 8
    assert [8, 8] in counts


@any_shape
def test_a_short_prompt_does_not_wait_behind_long_ones(roles):
    sim = Simulation(*roles, node={"blocks": 600})
    prefiller = sim.nodes[0]
    long = [sim.submit(sim.text(800), 2), sim.submit(sim.text(800), 2)]
    sim.run(until=lambda: prefiller.stats.tokens_prefilled > 100)
    prefiller.device_paused = True
    short = sim.submit(sim.text(20), 2)
    sim.run()
    before, prefiller.device_paused = prefiller.stats.steps, False
    sim.run(until=lambda: short.read().outputs[0])
    assert [plan.counts[0] for plan in prefiller.runner.plans[before : before + 2]] == [16, 4]
    assert finishing_order(sim, [*long, short]) == [2, 0, 1]


def test_a_prompt_that_is_nearly_all_cached_counts_as_short():
    sim = Simulation("colocated", node={"blocks": 600})
    chat = sim.text(800)
    sim.ask(chat, 1)
    requests = [sim.submit(sim.text(400), 1), sim.submit(chat + sim.text(20), 1)]
    assert finishing_order(sim, requests) == [1, 0]


@any_shape
@pytest.mark.parametrize("begun", [True, False])
def test_a_long_prompt_gets_its_share_amid_endless_short_ones(roles, begun):
    sim = Simulation(*roles, node={"blocks": 600})
    short = [] if begun else [sim.submit(sim.text(16), 2) for _ in range(4)]
    long = sim.submit(sim.text(480), 2)

    while not long.read().outputs[0]:
        while sum(not request.read().done for request in short) < 6:
            short.append(sim.submit(sim.text(16), 2))
        sim.step_devices()
    # It waits for its own length, and then has every other token.
    assert 480 < 16 * len(short) <= 2 * 480 + 12 * 16


def test_prompts_of_about_one_length_compute_their_shared_prefix_once():
    sim = Simulation("colocated", node={"blocks": 600})
    prefix = sim.text(400)
    finishing_order(sim, [sim.submit(prefix + sim.text(n), 1) for n in (120, 8)])
    assert sim.nodes[0].stats.tokens_prefilled == 400 + 120 + 8


@any_shape
@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [2, 3, 1, 0])])
def test_queue_order(roles, policy, order):
    sim = Simulation(*roles, node={"policy": policy, "max_num_seqs": 1})
    sim.nodes[-1].device_paused = True
    requests = []
    for priority in (9, 5, -1, 0):
        requests.append(sim.submit(sim.text(5), priority=priority))
        sim.run()
    sim.nodes[-1].device_paused = False
    assert finishing_order(sim, requests) == order


def test_an_urgent_prompt_passes_a_prefill_under_way():
    sim = Simulation("colocated", node={"policy": "priority"})
    requests = [sim.submit(sim.text(200), 1, priority=1)]
    sim.run(until=lambda: sim.nodes[0].stats.tokens_prefilled)
    requests.append(sim.submit(sim.text(30), 1))
    assert finishing_order(sim, requests) == [1, 0]


@any_shape
@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1]), ("priority", [1, 0])])
def test_the_last_in_sort_order_is_preempted(roles, policy, order):
    sim = Simulation(*roles, node={"policy": policy, "blocks": 24})
    requests = [sim.submit(sim.text(4), 90, priority=priority) for priority in (1, 0)]
    assert finishing_order(sim, requests) == order
    assert sim.nodes[-1].stats.preemptions > 0


@any_shape
def test_twelve_requests_in_a_pool_that_fits_three(roles):
    sim = Simulation(*roles, node={"blocks": 3 * 10})
    finishing_order(sim, [sim.submit(sim.text(2 * B), 8 * B) for _ in range(12)])
    assert sim.nodes[-1].stats.preemptions > 0
    sim.assert_clean()


@any_shape
def test_two_prompts_of_most_of_the_pool(roles):
    sim = Simulation(*roles, node={"blocks": 20})
    assert finishing_order(sim, [sim.submit(sim.text(12 * B)) for _ in range(2)]) == [0, 1]


@any_shape
def test_a_big_prompt_does_not_starve_amid_small_ones(roles):
    sim = Simulation(*roles, node={"blocks": 20})
    small = [sim.submit(sim.text(B), 3 * B) for _ in range(4)]
    big = sim.submit(sim.text(19 * B), B)

    def keep_up_the_flow():
        while sum(not request.read().done for request in small) < 4:
            small.append(sim.submit(sim.text(B), 3 * B))
        return big.read().done

    sim.run(until=keep_up_the_flow)
    big.assert_same()
    assert len(small) <= 9 + 19  # those that pass it have no more tokens than it has


@any_shape
def test_choices_of_a_prompt_that_fills_the_pool(roles):
    sim = Simulation(*roles, node={"blocks": 6})
    sim.ask(sim.text(6 * B - 2), 2, n=4)
    sim.assert_clean()


def test_a_reservation_is_revoked_for_an_older_stream():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    stream = sim.submit(sim.text(8), 100)
    sim.run(until=lambda: len(stream.read().outputs[0]) > 2)
    p.device_paused = True
    long = sim.submit(sim.text(220))
    sim.run()
    stream.assert_same()
    p.device_paused = False
    sim.assert_clean()
    long.assert_same()
    assert (d.stats.preemptions, d.stats.tokens_prefilled) == (1, 0)


def test_a_prompt_that_does_not_fit_is_not_matched_again_at_every_step(monkeypatch):
    sim = Simulation("colocated", node={"blocks": 100})
    stream, pool, matches = sim.submit(sim.text(8), 200), sim.nodes[0].scheduler.pool, []
    sim.run(until=lambda: stream.read().outputs[0])
    match = pool.match
    monkeypatch.setattr(pool, "match", lambda keys: matches.append(keys) or match(keys))
    sim.ask(sim.text(392))
    assert len(matches) <= 3


def test_a_prompt_that_fits_only_by_sharing_starts_once_its_prefix_is_there():
    sim = Simulation("colocated", node={"blocks": 100})
    prefix = sim.text(280)
    assert finishing_order(sim, [sim.submit(prefix, 100), sim.submit([*prefix, 1], 2)]) == [1, 0]


@any_shape
def test_a_disconnect_while_the_grammar_compiles_stalls_nobody(roles):
    sim = Simulation(*roles)
    sim.nodes[-1].grammars.compilers.paused = True
    request = sim.submit(sim.text(9), grammar="a slow one")
    sim.ask(sim.text(9))
    assert sim.nodes[-1].stats.waiting == 1
    request.hang_up()
    sim.assert_clean()
