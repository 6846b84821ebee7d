"""`LLM` with `speculative_config`."""

import threading

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.llm import LLM, SamplingParams
from support.models.checkpoints import tiny_checkpoint
from support.models.driving import prompt_of

PARAMS = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)
ALWAYS = {"num_speculative_tokens": 3, "adaptive": False}
PROMPT = prompt_of(20, seed=1) * 3


def llm_with(speculation, **options):
    model = tiny_checkpoint("llama")
    return LLM(model, device="cpu", threads=1, speculative_config=speculation, **options)


def answer(llm):
    (output,) = llm.generate(PROMPT, PARAMS, use_tqdm=False)[0].outputs
    return output.token_ids, output.cumulative_logprob


def runner_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("runner")}


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        (None, {}),
        ("some_windows", {"num_blocks": 7}),
        ("qwen3_5", {"quantization": "int8"}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.long),
    ],
)
def test_drafts_are_made_and_change_nothing(drafter, options):
    with llm_with(None, **options) as llm:
        expected = answer(llm)
        assert llm._engine.stats.draft_tokens == 0
    before = runner_threads()
    keys = {"model": tiny_checkpoint(drafter)} if drafter else {"method": "ngram"}
    with llm_with(ALWAYS | keys, **options) as llm:
        assert answer(llm) == expected and llm._engine.stats.draft_tokens > 0
        runners = llm._engine  # so that only `close` can end their threads
    assert runners and runner_threads() <= before


def test_a_reset_reaches_the_draft_models_prefix_cache(monkeypatch):
    with llm_with(ALWAYS | {"model": tiny_checkpoint("llama")}) as llm:
        runner, starts = llm._engine._drafter.runner, []
        forward = runner.forward
        monkeypatch.setattr(runner, "forward", lambda p: (starts.extend(p.starts), forward(p)))

        def first_start():
            starts.clear()
            answer(llm)
            return starts[0]

        assert first_start() == 0 < first_start()
        llm.reset_prefix_cache()
        assert first_start() == 0


def test_a_bad_key_is_refused_before_the_model_is_looked_for():
    with pytest.raises(ConfigError, match="the method medusa is not supported"):
        LLM("/no/such/model", device="cpu", speculative_config=ALWAYS | {"method": "medusa"})
