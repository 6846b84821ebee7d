"""`LLM`, on the real engine in this process."""

import json
import re
import shutil

import numpy as np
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


@pytest.mark.parametrize(
    "options",
    [
        *({"blocks": 1}, {"dtype": "int4"}, {"max_num_seqs": np.int8(0)}, {"seed": 2**63}),
        *({"enable_lora": True}, {"pipeline_parallel_size": 2}, {"swap_space": 4}, {"port": 1}),
        *({"hf_overrides": len}, {"max_model_len": "long"}, {"quantization": "awq"}),
    ],
)
def test_a_bad_option_is_a_config_error(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        LLM(tiny_checkpoint("llama"), **options)


def test_an_overlong_prompt_in_a_batch_is_named_with_its_length(llm):
    with pytest.raises(ValueError, match=r"^prompts\[1\]: .* the prompt has 9000;"):
        llm.generate([[5], [5] * 9000])
    with pytest.raises(ValueError, match=r"^messages\[2\]: .* the prompt has \d+;"):
        llm.chat([HELLO, HELLO, [{"role": "user", "content": "word " * 9000}]])


def test_half_an_emoji_becomes_a_replacement_character(llm):
    (output,) = llm.generate("\ud83e\udd16 cut \ud83e", GREEDY)
    assert output.prompt == "🤖 cut \ufffd"
    assert "cut \ufffd" in llm.chat([{"role": "user", "content": "cut \udd16"}], GREEDY)[0].prompt


def test_numpy_values_mean_what_pythons_do(llm):
    plain = SamplingParams(max_tokens=4, seed=3, temperature=0.5, logit_bias={7: 2}, logprobs=1)
    (expected,) = llm.generate([5, 6, 7], plain)
    params = SamplingParams(
        max_tokens=np.int64(4),
        seed=np.uint8(3),
        temperature=np.float64(0.5),
        logit_bias={np.int32(7): np.float32(2)},
        logprobs=np.int64(1),
        stop_token_ids=np.array([], int),
    )
    ids = np.array([5, 6, 7])
    for prompts in (ids, list(ids), ids[None], [ids], {"prompt_token_ids": ids}, torch.tensor(ids)):
        assert llm.generate(prompts, params)[0].outputs == expected.outputs
    assert len(llm.generate(np.array(["a", "b"]), params, priority=np.zeros(2, int))) == 2
    with pytest.raises(ValueError, match="prompt"):
        llm.generate(ids / 2)


def test_reset_prefix_cache_forgets_every_prefix_and_loses_no_block(llm):
    prompt = [9] * 100
    first, hit = (llm.generate(prompt, GREEDY)[0] for _ in range(2))
    assert llm.reset_prefix_cache() is True
    miss, hit_again = (llm.generate(prompt, GREEDY)[0] for _ in range(2))
    assert [one.num_cached_tokens for one in (hit, miss, hit_again)] == [96, 0, 96]
    assert miss.outputs == first.outputs
    llm.reset_prefix_cache()
    assert (llm._engine.stats.blocks_held, llm._engine.stats.blocks_cached) == (0, 0)


def test_vllms_other_arguments_are_honoured_or_refused_by_name(llm):
    neutral = SamplingParams(detokenize=False, bad_words=[], best_of=1, ignore_eos=True)
    (output,) = llm.generate("a", neutral, lora_request=None)[0].outputs
    assert (output.text, len(output.token_ids)) == ("", 16)
    for call, cause in [
        (lambda: llm.generate("a", lora_request=object()), "lora_request.*no LoRA"),
        (lambda: llm.generate("a", SamplingParams(bad_words=["x"])), "bad_words: not supported"),
        (lambda: llm.chat(HELLO, chat_template="{{ 1 }}"), "chat_template.*give it to LLM"),
        (lambda: llm.chat(HELLO, colour=1), "unexpected keyword argument 'colour'"),
        (lambda: llm.beam_search(["a"]), "no beam search"),
    ]:
        with pytest.raises((ValueError, TypeError, AttributeError), match=cause):
            call()


def test_a_call_written_for_vllm_works_and_runs_no_remote_code(llm, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    (folder / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "remote.Config", "AutoTokenizer": ["remote.Slow", "remote.Fast"]}
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    options = {
        "model": folder,
        "tokenizer": folder,
        "trust_remote_code": True,
        "dtype": torch.float32,
        "seed": np.int64(1),
        "max_model_len": "0.2k",
        "num_gpu_blocks_override": np.int32(20),
        "swap_space": 0,
        "enable_lora": False,
        "enforce_eager": None,
        "disable_log_stats": True,
        "override_generation_config": {"max_new_tokens": 5, "top_k": np.int64(40)},
    }
    answers = []
    for _ in range(2):
        with LLM(device="cpu", threads=1, **options) as other:
            results = other.generate(["a", "a"], SamplingParams(max_tokens=999, ignore_eos=True))
            answers.append([result.outputs[0].token_ids for result in results])
    assert answers[0] == answers[1] and answers[0][0] != answers[0][1]
    assert (len(answers[0][0]), other.max_model_len) == (5, 200)
    assert other.get_default_sampling_params().top_k == 40
    assert not (tmp_path / "ran").exists()


def test_a_literal_may_spell_a_special_token(llm):
    schema = StructuredOutputsParams(json={"enum": ["<|im_end|> and <|begin|>"]})
    params = SamplingParams(structured_outputs=schema, max_tokens=60, n=2)
    for (result,) in (llm.generate("Hello", params), llm.chat(HELLO, params)):
        assert [output.text for output in result.outputs] == ['"<|im_end|> and <|begin|>"'] * 2
