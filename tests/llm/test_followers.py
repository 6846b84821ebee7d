"""`LLM` with followers."""

import gc

import psutil
import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.common.parallel.rendezvous import RankLost
from kvrelay.llm import LLM, SamplingParams
from kvrelay.settings.placement import Place
from support.models.checkpoints import tiny_checkpoint
from support.models.driving import prompt_of

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)


def followers():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and "-rank-" in " ".join(c.cmdline())]


def answer(llm):
    (output,) = llm.generate(prompt_of(30, seed=1), GREEDY, use_tqdm=False)[0].outputs
    return output.token_ids, output.cumulative_logprob


def test_two_ranks_in_8_bits_answer_as_one_does_and_a_lost_one_raises():
    options = {"device": "cpu", "quantization": "int8", "kv_cache_dtype": "fp8"}
    with LLM(tiny_checkpoint("mixtral"), **options) as llm:
        tokens, logprob = answer(llm)
        assert not followers()
    with LLM(tiny_checkpoint("mixtral"), tensor_parallel_size=2, **options) as llm:
        assert answer(llm) == (tokens, pytest.approx(logprob, abs=0.01))
        (follower,) = followers()
        follower.kill()
        with pytest.raises(RankLost, match=rf"rank 1 \(pid {follower.pid}\) was ended by signal 9"):
            answer(llm)


def test_followers_end_with_an_llm_that_is_dropped():
    llm = LLM(tiny_checkpoint("llama"), device="cpu", tensor_parallel_size=2)
    assert len(followers()) == 1
    del llm
    gc.collect()
    assert not followers()


def test_a_size_that_does_not_divide_the_model_is_refused():
    with pytest.raises(ConfigError, match="Sizes that do: 1, 2, 4"):
        LLM(tiny_checkpoint("llama"), device="cpu", tensor_parallel_size=3)


def test_a_followers_refusal_reaches_a_leader_that_waits_for_it(monkeypatch):
    place = Place("cpu", followers=("cuda:99",))
    monkeypatch.setattr("kvrelay.llm.in_process.place_workers", lambda *_: [place])
    with pytest.raises(ConfigError, match=r"^There is no cuda:99: torch sees \d+ CUDA devices\.$"):
        LLM(tiny_checkpoint("llama"), device="cpu", tensor_parallel_size=2)
    assert not followers()
