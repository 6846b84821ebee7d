"""The gap target and the lending of cores, on one worker whose steps take virtual time."""

import math
from itertools import pairwise

import pytest
from msgspec.structs import replace

from kvrelay.common.engine.cores import Demand
from kvrelay.common.engine.pacer import Pacer
from kvrelay.common.protocol.step_times import StepWork
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from support.simulation import STEP_TIMES, Simulation

PREFILLING = Demand(prefilling=True)


class Cores:
    count = 4

    def __init__(self, *others):
        self.others, self.demand = list(others), Demand()

    def post(self, demand):
        self.demand = demand

    def neighbours(self):
        return self.others


class Timed:
    """A step takes 10 ms and 1 ms for each token, on all threads and before noise."""

    def __init__(self, noise=0.0, **node):
        node = {"blocks": 3000, "max_num_batched_tokens": 256, "max_num_seqs": 64, **node}
        self.sim = Simulation("colocated", node=node)
        self.node, self.cores, self.noise = self.sim.nodes[0], node.get("cores"), noise
        self.node.device_paused = True
        self.steps = []  # of each: when it ended, its plan, and the threads that it claimed

    def stream(self, count=1, tokens=400):
        streams = [self.sim.submit(self.sim.text(2), tokens) for _ in range(count)]
        self.run(lambda: all(len(stream.read().outputs[0]) > 2 for stream in streams))
        self.steps.clear()
        return streams

    def prefill(self, tokens):
        request = self.sim.submit(self.sim.text(tokens), 1)
        self.run(lambda: request.read().done)
        request.assert_same()

    def run(self, until):
        self.sim.run()
        while not until():
            self._sleep_until_due(math.inf if not self.node.runner.queue else -math.inf)
            plan, claimed = self.node.runner.queue[0][0], self.cores and self.cores.demand.claimed
            step_s = STEP_TIMES.seconds(plan.work) * (self.cores.count / claimed if claimed else 1)
            end_s = self.sim.now_s + step_s * (1 + self.noise * self.sim.random.random())
            self._sleep_until_due(end_s)
            self.sim.now_s = end_s
            self.steps.append((end_s, plan, claimed))
            self.sim.step_devices()

    def gaps_ms(self):
        return [1000 * (later[0] - earlier[0]) for earlier, later in pairwise(self.steps)]

    def chunks(self):
        return [plan.work.prompt_tokens for _, plan, _ in self.steps if plan.work.prompt_tokens]

    def _sleep_until_due(self, before_s):
        if (due_s := self.node.worker.engine.due_s) < before_s:
            self.sim.now_s = due_s
            self.node.worker.advance()


@pytest.mark.parametrize("target_ms", [30, 80])
@pytest.mark.parametrize("noise", [0.0, 0.4])
def test_a_worker_learns_its_steps_and_fills_them_up_to_the_target(target_ms, noise):
    timed = Timed(noise, target_gap_s=target_ms / 1000)
    timed.stream(2)
    for _ in range(8):
        timed.prefill(target_ms * 6)
    gaps_ms = sorted(timed.gaps_ms())
    assert gaps_ms[int(0.99 * len(gaps_ms))] <= target_ms
    assert gaps_ms[len(gaps_ms) // 2] >= 0.65 * target_ms


@pytest.mark.parametrize(("target_s", "chunk"), [(None, 50), (0.0, 254), (0.001, 3)])
def test_the_default_target_no_target_and_one_that_cannot_be_met(target_s, chunk):
    timed = Timed(step_times=STEP_TIMES, target_gap_s=target_s)
    timed.stream(2)
    timed.prefill(300)
    assert max(timed.chunks()) in (chunk - 1, chunk)


def test_a_long_spell_of_short_prompts_does_not_loosen_the_target():
    timed = Timed(step_times=STEP_TIMES, target_gap_s=0.06)
    pacer, budget = timed.node.scheduler.pacer, timed.node.scheduler.budget
    for _ in range(5000):
        pacer.launched(pacer.pace(budget, StepWork(1), True, False), StepWork(1, 0, 1))
        timed.sim.now_s += 0.012
        pacer.ended(budget)
    timed.stream(2)
    timed.prefill(300)
    assert 50 < max(timed.gaps_ms()) <= 60


def test_with_no_streams_the_target_does_not_apply():
    timed = Timed(step_times=STEP_TIMES, target_gap_s=0.02)
    timed.prefill(600)
    assert timed.chunks() == [256, 256, 88]


def test_a_prompt_that_arrives_during_a_long_step_is_in_the_next():
    timed = Timed(step_times=STEP_TIMES)
    timed.sim.submit(timed.sim.text(2000), 1)
    timed.run(lambda: timed.steps)
    timed.prefill(20)
    # The long prompt gets only what the step's fixed cost is worth.
    assert [plan.counts[0] for _, plan, _ in timed.steps] == [256, 256, 20]
    assert sum(timed.steps[-1][1].counts) <= 20 + 11


def test_more_forks_than_the_queue_is_searched_for_all_start_at_once():
    timed = Timed(step_times=STEP_TIMES, max_num_seqs=256)
    request = timed.sim.submit(timed.sim.text(5), 4, n=200)
    timed.run(lambda: request.read().done)
    assert len(timed.steps) <= 6


def test_a_backlog_of_short_prompts_still_shares_steps():
    timed = Timed(step_times=STEP_TIMES)
    requests = [timed.sim.submit(timed.sim.text(16), 1) for _ in range(100)]
    timed.run(lambda: all(request.read().done for request in requests))
    assert timed.chunks().count(256) >= 4


@pytest.mark.parametrize(
    ("others", "target_s", "streams", "threads", "gap_ms"),
    [
        ([], None, 1, 4, 11),  # alone, it has the whole host
        ([Demand(streaming=True)], None, 1, 2, 22),
        ([PREFILLING], None, 1, 2, 36),  # 3.25 lone steps
        ([PREFILLING], 0.13, 1, 1, 100),  # the target, less the first margin
        ([PREFILLING], None, 60, 3, 98),  # 1.4 times the step of a large batch
        ([PREFILLING], 0.001, 10, 4, 25),
        ([PREFILLING], 0.0, 1, 2, 22),  # with no target, the cores are split evenly
    ],
)
def test_streams_take_what_keeps_them_smooth(others, target_s, streams, threads, gap_ms):
    timed = Timed(step_times=STEP_TIMES, target_gap_s=target_s, cores=Cores())
    timed.stream(streams, 80)
    timed.cores.others = others
    timed.run(lambda: len(timed.steps) == 6)
    assert timed.steps[-1][2] == threads
    assert timed.gaps_ms()[-1] == pytest.approx(gap_ms, abs=1.5)


def test_a_worker_claims_cores_only_for_streams_and_none_when_idle():
    timed = Timed(step_times=STEP_TIMES, cores=Cores())
    request = timed.sim.submit(timed.sim.text(600), 3)
    timed.sim.run()
    assert timed.cores.demand == PREFILLING
    timed.run(lambda: request.read().done)
    assert [claimed for *_, claimed in timed.steps] == [0, 0, 0, 4, 4]
    assert timed.cores.demand == Demand()


def test_a_sequence_that_is_handed_over_ends_a_pause():
    sim, cores = Simulation("prefill"), Cores()
    decoder = sim.add("decode", step_times=STEP_TIMES, target_gap_s=None, cores=cores)
    sim.run()
    cores.others = [PREFILLING]
    first = sim.submit(sim.text(9), 9)
    sim.run()  # no time passes, so a pause never ends
    assert (len(first.read().outputs[0]), decoder.worker.engine.due_s > 0) == (2, True)
    second = sim.submit(sim.text(9), 9)
    sim.run()
    assert [len(request.read().outputs[0]) for request in (first, second)] == [3, 2]


@pytest.mark.parametrize(
    ("chunk", "flag", "expected"),
    [
        (None, None, [None] * 3),
        (64, None, [None, None, 0]),
        (64, 80, [0.08] * 3),
        (None, 0, [0] * 3),
    ],
)
def test_a_given_chunk_size_is_used_unless_a_target_is_given_too(chunk, flag, expected):
    options = EngineOptions(max_num_batched_tokens=chunk), WorkerOptions(target_gap_ms=flag)
    assert [b.target_gap_s for b in configs.budgets(*options, on_gpu=False).values()] == expected


@pytest.mark.parametrize(("step_s", "gap_s"), [(0.001, 0.012), (0.01, 0.0325)])
def test_the_default_gap_beside_a_prefill_worker_has_a_floor(step_s, gap_s):
    times = replace(STEP_TIMES, tokens=(1, 2), layers_s=(step_s, step_s))
    budget = configs.budgets(EngineOptions(), WorkerOptions(), on_gpu=False)["decode"]
    allowed_s = Pacer(float, step_times=times).allowed_s(budget, StepWork(1, 1), lending=True)
    assert allowed_s == pytest.approx(gap_s)
