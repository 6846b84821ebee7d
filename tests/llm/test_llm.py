"""`LLM`, on the real engine in this process."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.common.errors import ConfigError
from kvrelay.llm import LLM, SamplingParams, StructuredOutputsParams
from support.api.served import HELLO, WEATHER
from support.models.checkpoints import tiny_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def llm():
    threads = torch.get_num_threads()
    with LLM(tiny_checkpoint("llama"), device="cpu", max_model_len=512, threads=1) as llm:
        yield llm
    torch.set_num_threads(threads)


def test_greedy_text_and_logprobs_equal_transformers(llm):
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=2, prompt_logprobs=0)
    (result,) = llm.generate("Hello world", params)
    (output,) = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"))
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    assert output.token_ids == logprobs[-12:].argmax(-1).tolist()
    assert output.text == llm.get_tokenizer().decode(output.token_ids)
    expected = logprobs[torch.arange(len(tokens) - 1), tokens[1:]].tolist()
    first, *tables = result.prompt_logprobs + output.logprobs
    found = [table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)]
    assert (first, found) == (None, pytest.approx(expected, abs=1e-3))
    assert output.cumulative_logprob == pytest.approx(sum(expected[-12:]), abs=1e-2)


def test_every_form_of_prompt(llm):
    tokens = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", tokens, {"prompt": "Hello"}, {"prompt_token_ids": tokens, "cache_salt": "s"}]
    results = llm.generate(forms, GREEDY) + [llm.generate(form, GREEDY)[0] for form in forms]
    assert len({result.outputs[0].text for result in results}) == 1
    assert [result.prompt for result in results] == ["Hello", None] * 4
    assert llm.generate([]) == []


def test_each_prompt_has_its_own_settings(llm):
    digits = StructuredOutputsParams(regex=r"\d{5}")
    letters = StructuredOutputsParams(choice=["abcdef"])
    params = [
        SamplingParams(n=3, seed=1, structured_outputs=digits),
        SamplingParams(stop="de", structured_outputs=letters),
        SamplingParams(n=2, max_tokens=None, ignore_eos=True),
        SamplingParams(max_tokens=10_000, ignore_eos=True, logit_bias={7: 100}),
    ]
    numbers, cut, unlimited, too_long = llm.generate(["a", "b", [5] * 500, [5] * 510], params)
    assert [bool(re.fullmatch(r"\d{5}", one.text)) for one in numbers.outputs] == [True] * 3
    assert (cut.outputs[0].text, cut.outputs[0].stop_reason) == ("abc", "de")
    assert [(one.index, len(one.token_ids)) for one in unlimited.outputs] == [(0, 12), (1, 12)]
    assert (too_long.outputs[0].token_ids, too_long.outputs[0].finish_reason) == ([7, 7], "length")


def test_chat(llm):
    prompt = llm.get_tokenizer().apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=False
    )
    expected = llm.generate(prompt, GREEDY)[0].outputs
    results = llm.chat(HELLO, GREEDY) + llm.chat([HELLO, HELLO], GREEDY)
    assert [(result.prompt, result.outputs) for result in results] == [(prompt, expected)] * 3
    named = {"function": {"name": "weather"}}
    (result,) = llm.chat(HELLO, SamplingParams(max_tokens=None), tools=[WEATHER], tool_choice=named)
    assert [call.name for call in result.outputs[0].tool_calls] == ["weather"]


def test_progress_goes_to_stderr_unless_turned_off(llm, capsys):
    llm.generate(["a", "b"], use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"])
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", ""], GREEDY, "prompt"),
        ([[1, 999]], GREEDY, "out of range"),
        ([["a", "b"]], GREEDY, "one text"),
        ("\ud800", GREEDY, "surrogate"),
        ({"prompt_embeds": 1}, GREEDY, "prompt_embeds"),
        ("a", SamplingParams(temperature=float("nan")), "temperature"),
        ("a", SamplingParams(logit_bias={1: float("inf")}), "logit_bias"),
        ("a", [GREEDY, GREEDY], "sampling_params"),
    ],
    ids=ascii,
)
def test_bad_input_is_a_value_error(llm, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)


@pytest.mark.parametrize("options", [{"blocks": 1}, {"dtype": "int4"}, {"max_num_seqs": 0}])
def test_a_bad_option_is_a_config_error(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        LLM(tiny_checkpoint("llama"), **options)


def test_a_literal_may_spell_a_special_token(llm):
    schema = StructuredOutputsParams(json={"enum": ["<|im_end|> and <|begin|>"]})
    params = SamplingParams(structured_outputs=schema, max_tokens=60, n=2)
    for (result,) in (llm.generate("Hello", params), llm.chat(HELLO, params)):
        assert [output.text for output in result.outputs] == ['"<|im_end|> and <|begin|>"'] * 2
