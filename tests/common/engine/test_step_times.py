"""The step-time model, and its fit to a device whose true costs are known."""

import random

import msgspec
import pytest

from kvrelay.common.config import Budget
from kvrelay.common.engine.pacer import Pace, Pacer
from kvrelay.common.engine.step_fit import StepFit
from kvrelay.common.protocol.step_times import StepTimes, StepWork

TIMES = StepTimes(
    tokens=(1, 11), layers_s=(1.0, 2.0), head_s=0.5, sample_s=0.25, context_token_s=0.01,
    attention_pair_s=0.001,
)  # fmt: skip


def cpu_s(work):
    """Reading the weights and multiplying overlap in part."""
    tokens, samples = work.decodes + work.prompt_tokens, work.decodes + work.sampled_chunks
    layers_s = (0.011**2 + (0.001 * tokens) ** 2) ** 0.5
    head_s = 0.003 * bool(samples) + 2e-4 * samples
    return layers_s + head_s + 3e-6 * work.context_tokens + 5e-7 * work.attention_pairs


def gpu_s(work):
    """Flat up to 200 tokens."""
    layers_s = max(0.006, 3e-5 * (work.decodes + work.prompt_tokens))
    return layers_s + 5e-8 * work.context_tokens + 1.3e-9 * work.attention_pairs


def random_work(rng, most_decodes, most_chunk, most_context):
    decodes = rng.randint(1, most_decodes)
    work = StepWork(decodes, decodes * rng.randrange(most_context))
    if rng.random() < 0.5:
        return work
    return work.with_chunk(rng.randrange(most_context), rng.randint(1, most_chunk), False)


def test_a_steps_time_adds_its_terms_to_the_curve():
    work = StepWork(2, 100).with_chunk(10, 4, sampled=True)
    assert work == StepWork(2, 100, 4, 11 + 12 + 13 + 14, 1)
    assert TIMES.seconds(work) == pytest.approx(1.5 + 0.5 + 3 * 0.25 + 1.0 + 0.05)
    assert TIMES.seconds(StepWork(prompt_tokens=33)) == pytest.approx(6.0)
    assert TIMES.lone_decode_s == TIMES.seconds(StepWork(1))


def test_the_largest_chunk_is_the_one_that_trying_every_size_finds():
    rng = random.Random(0)
    for _ in range(200):
        work, start, within_s = StepWork(rng.randrange(4)), rng.randrange(99), rng.uniform(0, 12)
        sizes = range(1, 41)
        fitting = [n for n in sizes if TIMES.seconds(work.with_chunk(start, n, False)) <= within_s]
        assert TIMES.largest_chunk(work, start, 40, within_s) == max(fitting, default=0)


@pytest.mark.parametrize(
    "wrong",
    [{"tokens": [], "layers_s": []}, {"tokens": [2, 1]}, {"layers_s": [1.0]}, {"head_s": -1.0}],
)
def test_a_model_that_makes_no_sense_is_refused(wrong):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.to_builtins(TIMES) | wrong, StepTimes)


@pytest.mark.parametrize(
    ("true_s", "sizes"), [(cpu_s, (24, 200, 2000)), (gpu_s, (128, 2048, 8000))], ids=["cpu", "gpu"]
)
def test_the_fit_predicts_new_steps_through_noise_and_stalls(true_s, sizes):
    rng, fit = random.Random(1), StepFit(1)
    for _ in range(1500):
        work = random_work(rng, *sizes)
        stall = 10 if fit.step_times and rng.random() < 0.01 else 1
        fit.observe(work, 1, true_s(work) * rng.uniform(0.9, 1.1) * stall)
    new = [random_work(rng, *sizes) for _ in range(200)]
    errors = sorted(abs(fit.step_times.seconds(work) / true_s(work) - 1) for work in new)
    assert errors[100] < 0.04
    assert errors[-3] < 0.15


def test_a_long_spell_of_decoding_does_not_erase_the_cost_of_prefill():
    fit, chunk = StepFit(1), StepWork(1, 50).with_chunk(0, 127, False)
    fit.observe(chunk, 1, cpu_s(chunk))
    for context in range(3000):
        fit.observe(StepWork(1, context), 1, cpu_s(StepWork(1, context)))
    assert fit.step_times.seconds(chunk) == pytest.approx(cpu_s(chunk), rel=0.05)
    assert fit.step_times.lone_decode_s == pytest.approx(cpu_s(StepWork(1)), rel=0.05)


def test_a_step_larger_than_any_so_far_is_not_underestimated():
    fit = StepFit(1)
    for decodes in list(range(1, 9)) * 10:
        fit.observe(StepWork(decodes), 1, gpu_s(StepWork(decodes)))
    assert fit.step_times.seconds(large := StepWork(8, 0, 2000)) >= gpu_s(large)


def test_a_step_that_seemed_to_take_no_time_does_not_change_the_model():
    fit, chunk = StepFit(1), StepWork(prompt_tokens=400)
    for work in [StepWork(1), StepWork(prompt_tokens=1000)] * 10:
        fit.observe(work, 1, gpu_s(work))
    fit.observe(chunk, 1, 1e-4)
    assert fit.step_times.seconds(chunk) >= gpu_s(chunk)


def test_two_steps_that_are_seen_to_end_together_share_their_time():
    now_s, budget = 0.0, Budget(max_num_seqs=1, max_num_batched_tokens=99)
    pacer = Pacer(lambda: now_s, step_times=TIMES)
    pacer.launched(Pace(), StepWork(prompt_tokens=1))
    pacer.launched(Pace(), StepWork(prompt_tokens=11))
    now_s = 6.0
    assert [pacer.ended(budget, next_ended=True), pacer.ended(budget)] == pytest.approx([2, 4])


def test_the_fit_follows_a_device_that_slows_down():
    fit, work = StepFit(1), StepWork(4, 400)
    for seconds in [0.02] * 100 + [0.06] * 200:
        fit.observe(work, 1, seconds)
    assert fit.step_times.seconds(work) == pytest.approx(0.06, rel=0.02)


def test_the_fit_learns_what_fewer_threads_cost():
    rng, fit = random.Random(2), StepFit(8)
    for _ in range(1500):
        work, threads = random_work(rng, 8, 8, 100), rng.choice([2, 8])
        fit.observe(work, threads, cpu_s(work) * {2: 1.5, 8: 1}[threads])
    assert fit.step_times.slowdown(2, of=8) == pytest.approx(1.5, rel=0.05)
    assert fit.step_times.slowdown(4, of=8) == 2
    assert fit.step_times.seconds(StepWork(4, 100)) == pytest.approx(cpu_s(StepWork(4, 100)), 0.05)
