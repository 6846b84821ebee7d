"""One request's size or priority against another's turn, and what its choices share."""

import tracemalloc

import pytest

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.step_times import StepTimes
from support.fake_device import BLOCK as B
from support.simulation import STEP_TIMES, Simulation

SHAPES = {"split": ("prefill", "decode"), "colocated": ("colocated",)}
any_shape = pytest.mark.parametrize("roles", SHAPES.values(), ids=SHAPES)
any_caching = pytest.mark.parametrize("caching", [True, False])


def steps(sim, count):
    for _ in range(count):
        sim.step_devices()


def steps_until_done(sim, request):
    count = 0
    while not request.read().done:
        sim.step_devices()
        count += 1
        assert count < 100
    request.assert_same()
    return count


def finish(sim):
    for node in sim.nodes:
        node.device_paused = False
    sim.assert_clean()
    for request in sim.requests:
        request.assert_same()


@any_shape
@pytest.mark.parametrize(("blocks", "length"), [(600, 4), (100, 120)], ids=["slots", "blocks"])
def test_a_better_priority_preempts_past_a_backlog(roles, blocks, length):
    sim = Simulation(*roles, node={"policy": "priority", "blocks": blocks})
    low = [sim.submit(sim.text(length), 150, priority=100) for _ in range(16)]
    steps(sim, 30)
    assert sim.cluster.dispatcher.queued
    before = sim.nodes[-1].stats.preemptions
    urgent = sim.submit(sim.text(length), 3, priority=-100)
    assert steps_until_done(sim, urgent) <= 8 + length // 13
    assert not any(request.read().done for request in low)
    assert sim.nodes[-1].stats.preemptions - before <= 1
    finish(sim)


def test_a_better_priority_takes_a_reservation():
    sim = Simulation("prefill", "decode", node={"policy": "priority", "blocks": 600})
    low = [sim.submit(sim.text(250), 2, priority=100) for _ in range(8)]
    steps(sim, 2)
    assert sim.nodes[1].stats.receiving == 8
    assert steps_until_done(sim, sim.submit(sim.text(4), 3, priority=-100)) <= 8
    assert [request.report.breakdown.attempts for request in low] == [1] * 7 + [2]
    assert not any(request.report.breakdown.failovers for request in low)
    finish(sim)


def test_nobody_is_preempted_for_a_prompt_that_would_still_not_fit():
    sim = Simulation("colocated", node={"policy": "priority", "blocks": 100})
    sim.submit(sim.text(200), 40)
    sim.submit(sim.text(4), 40, priority=1)
    steps(sim, 20)
    sim.submit(sim.text(300), 2)
    steps(sim, 10)
    assert not sim.nodes[0].stats.preemptions
    finish(sim)


@any_shape
@pytest.mark.parametrize(("prompts", "n"), [(1, 8), (8, 1)])
def test_shared_blocks_do_not_count_as_freed_by_a_preemption(roles, prompts, n):
    sim = Simulation(*roles, node={"blocks": 200, "max_num_seqs": 16, "step_times": STEP_TIMES})
    prefix = sim.text(110 * B)
    sim.ask(prefix, 2)
    big = sim.submit_batch([prefix + sim.text(4) for _ in range(prompts)], 20, n=n)
    while not all(big.read().outputs):
        sim.step_devices()
    sim.submit(sim.text(95 * B), 3)
    steps(sim, 10)
    assert not sim.nodes[-1].stats.preemptions
    finish(sim)


@any_shape
@any_caching
@pytest.mark.parametrize(("prompts", "n"), [(30, 1), (1, 30), (6, 5)])
@pytest.mark.parametrize("big_requests", [1, 3])
def test_big_requests_fill_an_idle_server_and_give_way(roles, caching, prompts, n, big_requests):
    sim = Simulation(*roles, node={"blocks": 600, "caching": caching})
    big = [
        sim.submit_batch([sim.text(6) for _ in range(prompts)], 60, n) for _ in range(big_requests)
    ]
    steps(sim, 20)
    assert sim.nodes[-1].runner.plans[-1].num_decodes == 8
    assert all(request.read().outputs[0] for request in big)
    for _ in range(2):
        assert steps_until_done(sim, sim.submit(sim.text(6), 3)) <= 8
    assert not any(any(request.read().finishes) for request in big)
    for request in big[1:]:
        request.hang_up()
        sim.requests.remove(request)
    finish(sim)


@any_shape
def test_a_few_long_answers_do_not_keep_the_pool(roles):
    sim = Simulation(*roles, node={"blocks": 100, "max_num_seqs": 16})
    big = sim.submit(sim.text(4), 300, n=4)
    steps(sim, 80)
    assert steps_until_done(sim, sim.submit(sim.text(100), 3)) <= 16
    assert not any(big.read().finishes)
    finish(sim)


@any_shape
def test_requests_within_their_share_are_served_in_order_and_never_preempted(roles):
    sim = Simulation(*roles, node={"blocks": 600})
    requests = [sim.submit(sim.text(4), 20, n=1 + place % 2) for place in range(20)]
    while not all(request.read().done for request in requests):
        sim.step_devices()
        begun = [bool(request.read().outputs[0]) for request in requests]
        assert begun == sorted(begun, reverse=True)
    assert not sim.nodes[-1].stats.preemptions


def test_a_big_request_keeps_its_share_amid_endless_small_ones():
    sim = Simulation("colocated", node={"blocks": 600})
    big, small = sim.submit_batch([sim.text(4) for _ in range(12)], 10), []
    for _ in range(12 // 2 * 14):
        while sum(not request.read().done for request in small) < 20:
            small.append(sim.submit(sim.text(4), 10))
        sim.step_devices()
    big.assert_same()


def test_ten_big_requests_leave_a_slot_on_a_worker_of_64():
    node = {"blocks": 4000, "max_num_seqs": 64, "max_num_batched_tokens": 256}
    sim = Simulation("colocated", node=node)
    big = [sim.submit(sim.text(4), 40, n=16) for _ in range(10)]
    for _ in range(5):
        sim.step_devices()
    small = sim.submit(sim.text(4), 4)
    while not small.read().done:
        sim.step_devices()
    assert max(len(output) for request in big for output in request.read().outputs) < 40
    finish(sim)


@any_caching
@pytest.mark.parametrize("grammar", [None, "a"])
def test_choices_go_on_sharing_after_a_failover(caching, grammar):
    node = {"blocks": 400, "caching": caching, "max_num_seqs": 32, "max_num_batched_tokens": 64}
    sim = Simulation("prefill", "decode", "decode", node=node)
    request = sim.submit(sim.text(50 * B + 2), 12, n=32, grammar=grammar)
    sim.run(until=lambda: all(request.read().outputs))
    prefiller, survivor, victim = sorted(sim.nodes, key=lambda node: node.stats.kv_bytes_received)
    victim.kill()
    jobs = []
    sim.loses = lambda message: isinstance(message, m.Reserve) and jobs.append(message.job)
    sim.wait(0.4)
    finish(sim)
    assert len(jobs) == 1 and request.report.breakdown.attempts == 2
    assert survivor.stats.kv_bytes_received <= (51 + 3) * survivor.links.block_bytes
    assert prefiller.stats.tokens_prefilled <= 2 * len(request.prompt.tokens) + 12
    assert survivor.stats.tokens_prefilled <= 32 * 12


@any_caching
def test_preempted_choices_compute_their_prompt_once_more_and_share_it(caching):
    sim = Simulation("colocated", node={"policy": "priority", "blocks": 100, "caching": caching})
    node = sim.nodes[0]
    request = sim.submit(sim.text(200), 12, n=8, priority=1)
    sim.run(until=lambda: all(request.read().outputs))
    steps_until_done(sim, sim.submit(sim.text(396), 2))
    node.device_paused = False
    sim.run(until=lambda: node.stats.running == 8)  # the pool could not hold two copies
    finish(sim)
    assert node.stats.preemptions == 8
    assert node.stats.tokens_prefilled <= 2 * 200 + 396 + 8 * 12


def test_forks_copy_no_prompt_and_read_no_more_in_a_step_than_the_pool_holds():
    length, blocks = 20_000, 4 * 20_000 // B
    node = {"blocks": blocks, "max_num_seqs": 128, "max_num_batched_tokens": length}
    sim = Simulation("colocated", node=node)
    node, prompt = sim.nodes[0], sim.text(length)
    sim.ask(prompt, 1)
    request = sim.submit(prompt, 2, n=64)
    node.device_paused = True
    sim.run()
    node.runner.run_one()
    tracemalloc.start()
    node.worker.advance()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert node.stats.running == 64
    assert allocated_bytes < 64 * 8 * length / 2  # their block tables are a quarter of a copy each
    node.device_paused = False
    sim.assert_clean()
    assert all(len(output) == 2 for output in request.outputs)
    assert not any(setup.tokens for plan in node.runner.plans for setup in plan.setups)
    assert max(plan.work.context_tokens for plan in node.runner.plans) <= blocks * B + length + 2


def test_choices_that_share_a_prompt_all_decode_together_while_that_is_quick():
    sim = Simulation("colocated", node={"blocks": 100, "step_times": STEP_TIMES})
    sim.ask(sim.text(200), 12, n=8)
    assert max(plan.num_decodes for plan in sim.nodes[0].runner.plans) == 8


def test_a_big_request_makes_long_steps_only_while_it_is_alone():
    slow = StepTimes(tokens=(1, 101), layers_s=(0.021, 2.021))  # 20 ms for each token
    node = {"blocks": 600, "max_num_seqs": 128, "max_num_batched_tokens": 128, "step_times": slow}
    sim = Simulation("colocated", node=node)
    plans = sim.nodes[0].runner.plans
    big = sim.submit(sim.text(4), 40, n=31)
    sim.run(until=lambda: plans and plans[-1].num_decodes == 31)
    before, lengths = len(plans), list(map(len, big.read().outputs))
    small = sim.submit(sim.text(4), 30)
    sim.run(until=lambda: small.read().done)
    # Its 29 decodes are in steps of twice the nine sequences that are within their shares.
    assert [plan.num_decodes for plan in plans[before:]].count(18) >= 29
    assert all(len(now) > then + 5 for now, then in zip(big.read().outputs, lengths, strict=True))
    finish(sim)
