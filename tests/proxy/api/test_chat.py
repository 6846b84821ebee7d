"""Messages, templates and reasoning, against a scripted backend."""

import shutil

import pytest
from msgspec.structs import replace

from kvrelay.common.checkpoint.fingerprint import tokenizer_digest
from kvrelay.common.errors import ConfigError
from support.api.served import CHAT, COMPLETIONS, HELLO
from support.models.checkpoints import BOS_ID


def test_prompt_is_what_transformers_renders(api):
    api.say("Hello there")
    (choice,) = api.both(CHAT)
    assert choice["message"] == {"role": "assistant", "content": "Hello there"}
    expected = api.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert api.backend.prompt.tokens == expected
    assert api.whole("/tokenize", messages=HELLO)["tokens"] == expected


def test_parts_and_the_developer_role_are_the_plain_form(api):
    api.whole(CHAT, messages=[{"role": "system", "content": "Be\nbrief"}, *HELLO])
    plain = api.backend.prompt.tokens
    parts = [{"type": "text", "text": text} for text in ("Be", "brief")]
    api.whole(CHAT, messages=[{"role": "developer", "content": parts, "name": None}, *HELLO])
    assert api.backend.prompt.tokens == plain


@pytest.mark.parametrize(
    ("path", "name"), [(CHAT, "ChatRequest"), (COMPLETIONS, "CompletionRequest")]
)
def test_any_optional_field_may_be_null(api, path, name):
    schema = api.http.get("/openapi.json").json()["components"]["schemas"][name]
    nulls = dict.fromkeys(schema["properties"].keys() - schema["required"])
    assert len(nulls) > 50
    plain = api.whole(path, seed=1)
    expected = api.backend.prompt
    assert api.whole(path, **nulls)["choices"] == plain["choices"]
    api.whole(path, **{**nulls, "seed": 1})
    assert api.backend.prompt == expected


def test_limits_on_the_reply(api):
    (choice,) = api.both(CHAT, max_completion_tokens=3, max_tokens=9)
    assert (choice["finish_reason"], api.backend.prompt.sampling.max_tokens) == ("length", 3)
    api.whole(CHAT)
    prompt = api.backend.prompt
    assert len(prompt.tokens) + prompt.sampling.max_tokens == api.backend.max_model_len


@pytest.mark.parametrize("add_special_tokens", [None, True])
def test_one_bos_when_tokenizer_and_template_both_add_it(bare, add_special_tokens):
    for path in (CHAT, COMPLETIONS):
        bare.whole(path, add_special_tokens=add_special_tokens)
        tokens = bare.backend.prompt.tokens
        assert (tokens[0], tokens.count(BOS_ID)) == (BOS_ID, 1)
    bare.whole(COMPLETIONS, add_special_tokens=False)
    assert BOS_ID not in bare.backend.prompt.tokens


def test_generation_prompt_and_continuing(api):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    api.whole(CHAT, messages=messages, continue_final_message=True)
    assert api.prompt_text().endswith("assistant\nIt is")
    api.whole(CHAT, messages=messages, add_generation_prompt=False)
    assert api.prompt_text().endswith("It is<|im_end|>\n")


def test_logprobs_carry_bytes_that_join_to_the_text(api):
    api.say("세 the")
    (choice,) = api.both(CHAT, logprobs=True, top_logprobs=2, n=1)
    *entries, _ = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "세 the"
    assert entries[0]["token"] == r"bytes:\xec"
    assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.1, -0.11]


def test_first_chunk_has_the_role_and_the_prompts_ids(api):
    api.say(" the other")
    first, second, *_ = api.events(CHAT, return_token_ids=True, request_id="r\n1", model="alias")
    assert (first["id"], first["model"]) == ("chatcmpl-r\n1", "tiny")
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": " the"}
    assert first["prompt_token_ids"] == api.backend.prompt.tokens
    assert "prompt_token_ids" not in second
    assert second["choices"][0]["token_ids"] == api.encode(" other")


@pytest.mark.parametrize(
    ("variables", "output", "reasoning", "content"),
    [
        ({}, "<think>\nOne < two.\n</think>\n\nYes.", "One < two.", "Yes."),
        ({}, "<think>\nOne, and then", "One, and then", None),
        ({}, "No <think> here", None, "No <think> here"),
        ({"open_thought": True}, "So\n</think>\n\nYes.", "So", "Yes."),
        ({"open_thought": True}, "So far", "So far", None),
        ({"enable_thinking": False}, "Yes.", None, "Yes."),
    ],
)
def test_reasoning(tagged, variables, output, reasoning, content):
    tagged.say(output)
    message = tagged.both(CHAT, chat_template_kwargs=variables)[0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def test_reasoning_can_be_hidden_or_turned_off(tagged):
    tagged.say("<think>So</think>Yes.")
    message = tagged.both(CHAT, include_reasoning=False, reasoning_effort="low")[0]["message"]
    assert message == {"role": "assistant", "content": "Yes."}
    tagged.whole(CHAT, reasoning_effort="none")
    assert tagged.prompt_text().endswith("<think></think>")


def test_a_continued_thought_stays_reasoning(tagged):
    tagged.say(" so</think>Yes.")
    messages = [*HELLO, {"role": "assistant", "content": "<think>One, and"}]
    message = tagged.both(CHAT, messages=messages, continue_final_message=True)[0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" so", "Yes.")


def test_a_model_that_does_not_think_keeps_the_tags(api):
    api.say("<think>So</think>")
    assert api.both(CHAT)[0]["message"]["content"] == "<think>So</think>"


@pytest.mark.parametrize("source", ["{% for", "{{ missing.field }}", "templates/chat.jinja"])
def test_a_bad_template_is_a_config_error(api, serve_fake, source):
    with pytest.raises(ConfigError, match="chat template"):
        serve_fake(api.model, chat_template=source)


def test_a_given_template_replaces_the_checkpoints_and_may_refuse(api, serve_fake):
    source = "{{ raise_exception('one only') if messages[1:] else messages[0].content + mark | d }}"
    custom = serve_fake(api.model, chat_template=source)
    custom.whole(CHAT, chat_template_kwargs={"mark": "!"})
    assert custom.prompt_text() == "Hello!"
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    assert "one only" in custom.refused(CHAT, messages=messages)["message"]


def test_without_a_template_only_chat_is_refused(api, serve_fake, tmp_path):
    folder = shutil.copytree(api.model.tokenizer_dir, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    base = serve_fake(
        replace(api.model, tokenizer_dir=str(folder), tokenizer_digest=tokenizer_digest(folder))
    )
    assert "--chat-template" in base.refused(CHAT)["message"]
    assert base.post(COMPLETIONS).status_code == 200
