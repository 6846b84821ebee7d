"""/v1/completions against a scripted backend."""

import pytest
from msgspec.structs import replace

from kvrelay.common.protocol.request import Sampling
from support.api.fake_backend import Script
from support.api.served import CHAT, COMPLETIONS

KOREAN = "안녕하세요 👩‍👩‍👧 세계! 🙂"


@pytest.mark.parametrize("per_read", [1, 2, 1000])
def test_characters_split_over_tokens_come_out_whole(api, per_read):
    api.say(KOREAN, per_read=per_read)
    (choice,) = api.both(COMPLETIONS, max_tokens=200)
    assert (choice["text"], choice["finish_reason"]) == (KOREAN, "stop")


@pytest.mark.parametrize("per_read", [1, 1000])
@pytest.mark.parametrize("include", [False, True])
def test_stop_string_that_starts_inside_a_token_and_spans_three(api, per_read, include):
    assert len(api.encode(" the other worker")) == 3
    api.say("Hello the other worker writes", per_read=per_read)
    body = {"stop": ["absent", "he other wo"], "include_stop_str_in_output": include, "logprobs": 0}
    (choice,) = api.both(COMPLETIONS, **body)
    assert choice["text"] == ("Hello the other wo" if include else "Hello t")
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "he other wo")
    assert choice["logprobs"]["tokens"][-1] == " worker"
    assert [generation.stopped for generation in api.backend.generations] == [[0], [0]]
    usage = api.whole(COMPLETIONS, **body)["usage"]
    assert usage["completion_tokens"] == len(api.encode("Hello the other worker"))


def test_text_held_for_a_stop_string_is_released_at_the_end(api):
    api.say("Hello the other")
    assert api.both(COMPLETIONS, stop="the other worker")[0]["text"] == "Hello the other"


def test_stop_strings_wait_for_min_tokens(api):
    api.say(" the other the other")
    assert api.both(COMPLETIONS, stop=" the", min_tokens=1)[0]["text"] == " the other"


def test_each_eos_stops_and_is_counted_but_not_shown(api):
    assert len(api.model.eos_token_ids) == 2
    for eos in api.model.eos_token_ids:
        api.backend.script = Script([*api.encode(" the"), eos, 50, 51])
        body = api.whole(COMPLETIONS, skip_special_tokens=False)
        (choice,) = body["choices"]
        assert (choice["text"], choice["finish_reason"]) == (" the", "stop")
        assert (choice["stop_reason"], body["usage"]["completion_tokens"]) == (None, 2)


def test_stop_token_ids_and_ignore_eos(api):
    api.say("a<|im_end|> the other")
    (other,) = api.encode(" other")
    body = {"ignore_eos": True, "stop_token_ids": [other]}
    (choice,) = api.both(COMPLETIONS, **body)
    assert (choice["text"], choice["stop_reason"]) == ("a the", other)
    assert api.backend.prompt.sampling.stop_token_ids == (other,)
    body |= {"skip_special_tokens": False, "include_stop_str_in_output": True}
    assert api.both(COMPLETIONS, **body)[0]["text"] == "a<|im_end|> the other"


@pytest.mark.parametrize("as_tokens", [False, True])
def test_batch_with_n(api, as_tokens):
    texts = ["Hello", "the other worker"]
    tokens = [api.encode(text) for text in texts]
    api.backend.script = Script(by_index={i: api.encode(str(i) * (i + 1)) for i in range(4)})
    body = {"prompt": tokens if as_tokens else texts, "n": 2, "echo": True}
    choices = api.both(COMPLETIONS, **body)
    assert [c["text"] for c in choices] == [texts[i // 2] + str(i) * (i + 1) for i in range(4)]
    usage = api.whole(COMPLETIONS, **body)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sum(map(len, tokens)), 10)


def test_seeds_are_drawn_for_each_prompt_unless_given(api):
    for seed, distinct in ((None, 3), (-5, 1)):
        api.whole(COMPLETIONS, prompt=["a", "a", "a"], seed=seed)
        seeds = {prompt.sampling.seed for prompt in api.backend.generations[-1].prompts}
        assert len(seeds) == distinct
    assert seeds == {-5}


def test_every_sampling_field_reaches_the_backend(api):
    api.backend.honours_priority = True
    fields = {
        "max_tokens": 9,
        "min_tokens": 2,
        "seed": 2**63 - 1,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "presence_penalty": -1.0,
        "frequency_penalty": 2.0,
        "logit_bias": {5: -100.0},
        "logprobs": 3,
        "prompt_logprobs": 2,
    }
    api.whole(COMPLETIONS, **fields, stop_token_ids=[9], priority=-3, cache_salt="s", n=2)
    prompt = api.backend.prompt
    assert prompt.sampling == Sampling(**fields, stop_token_ids=(0, 2, 9))
    assert (prompt.priority, prompt.cache_salt, prompt.n) == (-3, "s", 2)


def test_the_checkpoint_gives_the_defaults(api, serve_fake):
    api.whole(COMPLETIONS, seed=0)
    neutral = Sampling(max_tokens=16, temperature=1.0, stop_token_ids=(0, 2))
    assert api.backend.prompt.sampling == neutral
    defaults = {"temperature": 0.6, "top_k": 20.0, "top_p": 0.95, "max_new_tokens": 30.0}
    tuned = serve_fake(replace(api.model, sampling_defaults=defaults))
    for path in (COMPLETIONS, CHAT):
        tuned.whole(path, seed=0, top_p=1)
        expected = replace(neutral, temperature=0.6, top_k=20, max_tokens=30)
        assert tuned.backend.prompt.sampling == expected


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        ({"temperature": 1e-30}, 0),
        ({"top_p": 1e-30}, 0),
        ({"top_p": 0}, 0),
        ({"top_k": -1}, 1),
        ({"top_k": 0}, 1),
        ({"top_k": 384}, 1),
        ({"top_k": 10**30}, 1),
    ],
)
def test_vanishing_values_are_greedy_and_wide_top_k_is_off(api, fields, temperature):
    api.whole(COMPLETIONS, **fields)
    sampling = api.backend.prompt.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (temperature, 0, 1)


def test_usage_comes_in_one_last_chunk(api):
    api.backend.script.cached_tokens = 1
    body = {"prompt": [5, 6, 7], "max_tokens": 4}
    *chunks, last, done = api.events(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert [chunk["usage"] for chunk in chunks] == [None] * 4
    assert (last["choices"], done) == ([], "[DONE]")
    assert last["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 4,
        "total_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
    *chunks, _ = api.events(COMPLETIONS, **body, stream_options={"continuous_usage_stats": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4]


def test_breakdown_has_an_entry_for_each_prompt(api):
    body = {"prompt": [[5], [5, 6]], "return_breakdown": True}
    for answer in (api.whole(COMPLETIONS, **body), api.events(COMPLETIONS, **body)[-2]):
        assert [entry["kv_bytes"] for entry in answer["breakdown"]] == [1, 2]
    assert "breakdown" not in api.whole(COMPLETIONS)


def test_token_ids_are_returned_even_where_there_is_no_text_yet(api):
    api.say("세계")
    (choice,) = api.both(COMPLETIONS, prompt=[5, 6], return_token_ids=True)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([5, 6], api.backend.script.tokens)


def test_echo_with_logprobs(bare):
    bare.say(" the other")
    (choice,) = bare.both(COMPLETIONS, prompt="Hello world", echo=True, logprobs=2)
    logprobs = choice["logprobs"]
    assert choice["text"] == "Hello world the other"
    assert logprobs["tokens"][0] == "<|begin|>"
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:-1]:
        assert choice["text"].startswith(token, offset)
    tokens = bare.backend.prompt.tokens + bare.backend.script.tokens
    assert logprobs["token_logprobs"] == [None] + [-token / 100 for token in tokens[1:]]
    assert logprobs["top_logprobs"][0] is None
    assert list(logprobs["top_logprobs"][1].values()) == [-0.1, -0.11, -tokens[1] / 100]


def test_a_prompt_that_fills_the_context_can_be_scored(api):
    prompt = [7] * api.backend.max_model_len
    (choice,) = api.both(COMPLETIONS, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    assert choice["logprobs"]["token_logprobs"] == [None] + [-0.07] * (len(prompt) - 1)
    assert choice["finish_reason"] == "length"


def test_prompt_logprobs_in_vllms_shape(api):
    body = {"prompt": [5, 10, 30], "prompt_logprobs": 1, "return_tokens_as_token_ids": True}
    top = {"10": {"logprob": -0.1, "rank": 1, "decoded_token": "token_id:10"}}
    other = {"30": {"logprob": -0.3, "rank": None, "decoded_token": "token_id:30"}}
    assert api.both(COMPLETIONS, **body)[0]["prompt_logprobs"] == [None, top, top | other]


def test_a_default_limit_shrinks_to_fit_the_context(api):
    api.whole(COMPLETIONS, prompt=[7] * (api.backend.max_model_len - 3))
    assert api.backend.prompt.sampling.max_tokens == 3
