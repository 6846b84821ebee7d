"""On the CPU core, every logprob is the same to the bit however the request was served."""

import contextlib
import random
import time

import pytest

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.engine.matcher import Matcher
from kvrelay.common.engine.scheduler import Scheduler
from kvrelay.common.protocol.request import Sampling
from kvrelay.llm.in_process import InProcessEngine
from kvrelay.proxy.backend import Prompt
from kvrelay.settings.options import EngineOptions
from support.models.checkpoints import TOKENIZER_SIZE, tiny_checkpoint

SAMPLING = {"max_tokens": 90, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3}
_dice = random.Random(0)
PROMPTS = [[_dice.randrange(4, TOKENIZER_SIZE) for _ in range(n)] for n in (1, 15, 16, 33, 70, 129)]


def engine(family="llama", **options):
    model = resolve_model(str(tiny_checkpoint(family)))
    return contextlib.closing(InProcessEngine(model, EngineOptions(device="cpu", **options)))


def answers(local, prompts, n=1, **options):
    """For each choice, every token with the logprobs of the whole vocabulary beside it."""
    sampling = Sampling(**SAMPLING, seed=7, logprobs=TOKENIZER_SIZE, **options)
    run = local.run([Prompt(prompt, sampling, n) for prompt in prompts])
    found = [[] for _ in range(n * len(prompts))]
    while deltas := run.read():
        for delta in deltas:
            found[delta.index] += zip(delta.tokens, delta.logprobs, strict=True)
    run.close()
    return found, [report.cached_tokens for report in run.reports]


@pytest.fixture(scope="module")
def alone():
    with engine(threads=1, enable_prefix_caching=False) as local:
        return [answers(local, [prompt])[0][0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [{"threads": 1}, {"threads": 3}, {"max_num_batched_tokens": 7}, {"block_size": 2}],
    ids=str,
)
def test_batch_threads_chunks_and_cache_hits(alone, options):
    with engine(**options) as local:
        cold, cold_hits = answers(local, PROMPTS)
        warm, warm_hits = answers(local, PROMPTS)
    assert (cold_hits[-1], warm_hits[-1]) == (0, 128)
    assert cold == warm == alone


def test_preemption(alone):
    with engine(num_blocks=16, threads=1) as local:
        assert answers(local, PROMPTS)[0] == alone
        assert local.stats.preemptions > 0


def test_preempted_choices_that_share_their_prompt_again():
    with engine(threads=1) as local:
        roomy, _ = answers(local, PROMPTS[-2:], n=4)
    with engine(num_blocks=20, threads=1, enable_prefix_caching=False) as local:
        assert answers(local, PROMPTS[-2:], n=4)[0] == roomy
        assert local.stats.preemptions > 0


def test_samples_that_are_discarded_for_a_late_mask(monkeypatch):
    work, void_sample, voided = Matcher.work, Scheduler.void_sample, []

    def sometimes_late(matcher, consume):
        time.sleep(0.25 * (len(matcher._output) == 40))
        return work(matcher, consume)

    with engine(threads=1) as local:
        in_time, _ = answers(local, PROMPTS[:2], grammar="start: /[a-z ]{900}/")
        monkeypatch.setattr(Matcher, "work", sometimes_late)
        monkeypatch.setattr(Scheduler, "void_sample", lambda *a: voided.append(void_sample(*a)))
        assert answers(local, PROMPTS[:2], grammar="start: /[a-z ]{900}/")[0] == in_time
    assert voided


@pytest.mark.parametrize("fixture", ["tiny_cluster", "tight"])
def test_disaggregation(alone, fixture, request):
    answer = request.getfixturevalue(fixture).complete(PROMPTS, **SAMPLING, seed=7, logprobs=5)
    for choice, expected in zip(answer["choices"], alone, strict=True):
        assert choice["token_ids"] == [token for token, _ in expected]
        assert choice["logprobs"]["token_logprobs"] == [scores.logprob for _, scores in expected]
