"""Drafts in the simulation: what is accepted, what it saves, and when there are none."""

import pytest

from kvrelay.common.engine.speculation.costs import TRUSTED_FOR_STEPS, Trials, step_seconds
from kvrelay.common.protocol.step_times import StepTimes, StepWork
from support.fake_device import BLOCK
from support.fake_drafters import Drafts
from support.simulation import MODEL, Simulation, recurrent_model, windowed_model

MODELS = {"paged": MODEL, "windowed": windowed_model(6), "recurrent": recurrent_model()}
# As on a CPU: six tokens cost little more than one, and from there on time is in proportion.
KNEE = StepTimes(tokens=(1, 6, 64), layers_s=(0.1, 0.105, 1.12))


def worker(drafts, model=MODEL, **node):
    node = {"blocks": 400, "max_num_seqs": 32, "max_num_batched_tokens": 64} | node
    sim = Simulation("colocated", model=model, node={"drafts": drafts, **node})
    return sim, sim.nodes[0]


def timed(sim, node, draft_token_s):
    """Make the clock follow the steps: the model's by KNEE, the drafter's at a flat rate."""

    def taking(runner, seconds):
        def run_one(run=runner.run_one):
            sim.now_s += seconds(runner.queue[0][0])
            run()

        runner.run_one = run_one

    taking(node.runner, lambda plan: KNEE.seconds(plan.work))
    taking(node.draft_runner, lambda plan: draft_token_s * (0.9 + 0.1 * len(plan.tokens)))


def verified(node):
    return [plan.counts[plan.num_decodes :] for plan in node.runner.plans if plan.num_verifies]


@pytest.mark.parametrize("cache", MODELS)
def test_a_drafter_that_is_the_model_is_always_right(cache):
    sim, node = worker(Drafts(), MODELS[cache])
    stem = sim.text(21)
    for seed in range(3):  # the later ones hit the drafter's prefix cache
        sim.ask(stem + sim.text(seed), 41, n=2, seed=seed)
    stats = node.stats
    assert sum(stats.accepted_tokens) == stats.draft_tokens > 150
    assert stats.tokens_decoded - stats.draft_tokens < 0.35 * stats.tokens_decoded
    sim.assert_clean()


@pytest.mark.parametrize("cache", MODELS)
def test_a_drafter_recovers_from_each_rejected_draft(cache):
    sim, node = worker(Drafts(wrong=0.25), MODELS[cache])
    sim.ask(sim.text(9), 400)
    first, second, third = node.stats.accepted_tokens
    assert 0.6 < first / node.stats.drafts < 0.9 and first > second > third > 0
    sim.assert_clean()


@pytest.mark.parametrize("cache", MODELS)
def test_drafts_are_accepted_under_a_grammar(cache):
    sim, node = worker(Drafts("oracle", wrong=0.2), MODELS[cache])
    for seed in range(12):
        sim.ask(sim.text(5), 40, seed=seed, grammar="a")
    assert node.stats.draft_tokens > sum(node.stats.accepted_tokens) > 100
    sim.assert_clean()


@pytest.mark.parametrize("cache", MODELS)
def test_a_verify_whose_masks_are_late_is_taken_back(cache):
    sim, node = worker(Drafts("oracle"), MODELS[cache])
    request = sim.submit(sim.text(5), 20, seed=3, grammar="a")
    in_flight = node.scheduler.in_flight
    sim.run(until=lambda: in_flight and any(s.matcher.drafts for s in in_flight[-1].verifies))
    step, node.grammars.maskers.paused = in_flight[-1], True
    sim.now_s += 1
    node.worker.advance()
    assert step.unmasked == set(step.verifies)
    node.grammars.maskers.paused = False
    sim.run()
    request.assert_same()
    sim.assert_clean()


def test_the_drafter_starts_after_the_first_token_and_prefills_between_the_streams_steps():
    sim, node = worker(Drafts(step_tokens=16))
    request = sim.submit(sim.text(100), 30)
    sim.run(until=lambda: node.draft_runner.plans)
    (sequence,) = node.scheduler.running
    assert sequence.output
    sim.run(until=lambda: verified(node))
    chunks = [plan for plan in node.draft_runner.plans if not plan.work.decodes]
    assert len(chunks) >= 7 and len(sequence.output) >= 7
    sim.run()
    request.assert_same()


def test_choices_and_later_turns_share_the_drafters_prefill():
    sim, node = worker(Drafts(step_tokens=256, blocks=200))
    prompt = sim.text(20 * BLOCK)
    sim.ask(prompt, 20, n=4)
    sim.ask(prompt + sim.text(3), 20)
    starts = [start for plan in node.draft_runner.plans for start in plan.starts]
    assert starts.count(0) == 1 and sum(start < 19 * BLOCK for start in starts) < 8


def test_a_sequence_past_the_drafters_context_goes_on_without_drafts():
    sim, node = worker(Drafts(blocks=8))
    sim.ask(sim.text(5), 80)
    starts = [plan.starts[0] for plan in node.runner.plans if plan.num_verifies]
    assert 5 * BLOCK < max(starts) < 8 * BLOCK
    sim.assert_clean()


def test_no_step_has_both_a_prompt_and_drafts():
    sim, node = worker(Drafts("oracle"), max_num_batched_tokens=16)
    sim.submit(sim.text(5), 100)
    sim.run(until=lambda: verified(node))
    sim.ask(sim.text(100), 5)
    mixed = [plan for plan in node.runner.plans if plan.work.prompt_tokens and plan.work.decodes]
    assert mixed and not any(plan.num_verifies for plan in mixed)


def test_a_prompt_that_waits_for_blocks_does_not_keep_drafts_out():
    sim, node = worker(Drafts("oracle"), blocks=40)
    first = sim.submit(sim.text(80), 60)
    sim.run(until=lambda: verified(node))
    sim.ask(sim.text(100), 2)
    first.assert_same()
    assert node.stats.steps < 30


def test_drafts_take_no_block_that_a_decode_needs():
    sim, node = worker(Drafts("oracle", most=9, wrong=1.0), blocks=12)
    requests = [sim.submit(sim.text(4), 12, seed=seed) for seed in range(3)]
    sim.run()
    for request in requests:
        request.assert_same()
    assert node.stats.draft_tokens and not node.stats.preemptions


def test_a_batch_past_the_given_size_has_no_drafts():
    sim, node = worker(Drafts("oracle", max_streams=2))
    sim.submit_batch([sim.text(5) for _ in range(3)], 20)
    sim.ask(sim.text(5), 60)
    assert {len(plan.rows) for plan in node.runner.plans if plan.num_verifies} <= {1, 2}
    assert verified(node) and any(plan.num_decodes > 2 for plan in node.runner.plans)


def test_draft_lengths_follow_the_load():
    def last_steps(streams):
        sim, node = worker(Drafts("oracle", most=12, adaptive=True, wrong=0.15), step_times=KNEE)
        sim.ask(sim.text(2), 3)
        sim.submit_batch([sim.text(2) for _ in range(streams)], 1200 // streams)
        sim.run(until=lambda: len(node.runner.plans) > 40)  # by then it has tried each size
        return {(len(plan.rows), len(plan.tokens)) for plan in node.runner.plans[-3:]}

    assert [last_steps(streams) for streams in (1, 2, 12)] == [{(1, 6)}, {(2, 6)}, {(12, 12)}]


@pytest.mark.parametrize(
    ("wrong", "draft_token_s", "least", "most"),
    [(0.2, 0.01, 2.2, 6), (1.0, 0.01, 0.96, 1), (0.0, 0.15, 0.96, 1)],
    ids=["good", "always wrong", "slower than the model"],
)
def test_a_draft_model_is_used_as_far_as_it_pays(wrong, draft_token_s, least, most):
    sim, node = worker(Drafts(most=5, adaptive=True, wrong=wrong, blocks=200))
    timed(sim, node, draft_token_s)
    sim.ask(sim.text(8), 500)
    assert least < 500 * KNEE.lone_decode_s / sim.now_s < most
    assert node.stats.busy_s == pytest.approx(sim.now_s) and node.stats.drafter_s > 0


def test_a_drafter_that_was_given_up_is_tried_again():
    sim, node = worker(Drafts(most=5, adaptive=True, wrong=1.0, blocks=400))
    timed(sim, node, 0.03)
    sim.submit(sim.text(8), 1000)
    sim.run(until=lambda: node.stats.tokens_decoded > 200)
    assert node.stats.drafts < 30
    node.draft_runner._wrong = 0.0
    sim.run()
    assert sum(node.stats.accepted_tokens) > 300


def test_a_long_prompt_with_a_short_answer_is_not_worth_the_drafters_prefill():
    sim, node = worker(Drafts(most=5, adaptive=True, blocks=400, step_tokens=64))
    timed(sim, node, 0.02)
    sim.ask(sim.text(100), 60)
    before = len(node.draft_runner.plans)
    sim.ask(sim.text(1000), 8)
    assert len(node.draft_runner.plans) == before > 0


def test_a_size_of_step_that_has_not_run_lately_is_taken_to_be_cheap():
    trials = Trials()
    for tokens in (1, 1, 8, 8):
        trials.note(tokens, 0)
    known = step_seconds(KNEE, trials, 0, StepWork(1), 64)
    assert len(known) == 16  # up to twice the largest
    assert known[5] == known[0] and known[7] == pytest.approx(KNEE.seconds(StepWork(8)))
    stale = step_seconds(KNEE, trials, TRUSTED_FOR_STEPS + 1, StepWork(1), 64)
    assert stale[7] == stale[0]
    busy = step_seconds(KNEE, trials, 0, StepWork(32), 64)
    assert busy[1] - busy[0] == pytest.approx((busy[0] - known[0]) / 31)


def test_a_batch_that_is_the_largest_step_so_far_still_tries_drafts():
    trials, times = Trials(), StepTimes(tokens=(1, 5), layers_s=(0.005, 0.005))
    for tokens in (1, 1, 5, 5):
        trials.note(tokens, 0)
    assert set(step_seconds(times, trials, 0, StepWork(5), 64)) == {0.005}


def test_a_drafter_with_few_rows_does_not_prefill_for_drafts_that_it_would_not_make():
    sim, node = worker(Drafts(most=5, adaptive=True, rows=1, blocks=200))
    timed(sim, node, 0.06)
    sim.ask(sim.text(8), 10)
    before_s = node.stats.drafter_s
    sim.submit_batch([sim.text(8) for _ in range(3)], 150)
    sim.run()
    assert node.stats.drafter_s - before_s < 0.03 * sim.now_s


def test_the_drafter_rests_while_no_state_is_left_for_a_snapshot():
    sim, node = worker(Drafts(), recurrent_model(), bounded_blocks=5, caching=False)
    sim.submit_batch([sim.text(3) for _ in range(5)], 60)
    sim.run(until=lambda: node.runner.plans and node.runner.plans[-1].num_decodes == 5)
    steps, draft_steps = node.stats.steps, len(node.draft_runner.plans)
    sim.run(until=lambda: node.stats.steps == steps + 20)
    assert len(node.draft_runner.plans) == draft_steps


def test_drafting_and_the_verify_together_keep_to_the_gap_target():
    drafts = Drafts(most=12, adaptive=True, blocks=400, step_tokens=64)
    sim, node = worker(drafts, target_gap_s=0.25, step_times=KNEE)
    timed(sim, node, 0.015)
    sim.ask(sim.text(60), 300)  # to learn the times of all sizes
    sim.submit(sim.text(300), 200)
    sim.run(until=lambda: any(sequence.output for sequence in node.scheduler.running))
    (sequence,), gaps_s = node.scheduler.running, []
    while (length := sequence.length) < 490:
        began_s = sim.now_s
        sim.run(until=lambda: sequence.length > length)
        gaps_s.append(sim.now_s - began_s)
    assert len(gaps_s) < 60 and max(gaps_s) < 0.25


def test_a_forks_first_token_waits_for_no_drafts():
    sim, node = worker(Drafts())
    sim.submit(sim.text(5), 200)
    sim.run(until=lambda: verified(node))
    sim.ask(sim.text(9), 5, n=3)
    assert not any(plan.setups and plan.num_verifies for plan in node.runner.plans)
