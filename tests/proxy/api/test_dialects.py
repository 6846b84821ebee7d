"""Chat, Responses and Messages on real templates: each takes back its replies, as one prompt."""

import functools
import json

import pytest
from msgspec.structs import replace

from support.api.fake_backend import Script
from support.api.messages import BASE, MESSAGES, MessagesClient
from support.api.models import plain_model
from support.api.responses import RESPONSES, Responses
from support.api.served import CHAT, HELLO, WEATHER
from support.api.templates import chat_for

FUNCTION = WEATHER["function"]
SYSTEM, THOUGHT, LONG = "Be brief.", "Ask twice, 세계.", "near " * 60 + "Bergen"
# By template: what its model writes before calls, as a call, and after calls.
WRITING = {
    "gptoss": (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|>",
        "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
        '<|message|>{"city": "CITY"}<|end|>',
        "",
    ),
    "mistral_medium_3_5": (
        f"[THINK]{THOUGHT}[/THINK]One moment. ",
        '[TOOL_CALLS]weather[ARGS]{"city": "CITY"}',
        "",
    ),
    "qwen3_5_think": (
        f"{THOUGHT}\n</think>\n\nOne moment.\n",
        "\n<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n</function>\n"
        "</tool_call>",
        "",
    ),
    "gemma4_v10": (
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>CITY<|"|>}<tool_call|>',
        "",
    ),
    "kimi": (
        f"<think>{THOUGHT}</think>One moment.<|tool_calls_section_begin|>",
        '<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "CITY"}'
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
}
each_template = pytest.mark.parametrize("name", WRITING)

CHAT_FIELDS = {"tools": [WEATHER], "reasoning_effort": "high"}
RESPONSES_FIELDS = {
    "instructions": SYSTEM,
    "tools": [{"type": "function", **FUNCTION}],
    "reasoning": {"effort": "high"},
}
MESSAGES_FIELDS = {
    "system": SYSTEM,
    "tools": [{key.replace("parameters", "input_schema"): FUNCTION[key] for key in FUNCTION}],
    "output_config": {"effort": "high"},
}


@pytest.fixture(scope="module")
def serve(serve_fake):
    @functools.cache
    def start(name):
        api = serve_fake(chat_for(name).model)
        api.backend.max_model_len = 1 << 14
        return api

    return start


def say(api, name, *cities) -> int:
    before, call, after = WRITING[name]
    api.say(before + "".join(call.replace("CITY", city) for city in cities) + after)
    return len(api.backend.script.tokens)


def again_in_chat(api, limit, stop) -> list[str]:
    """Each of these three sends a reply back, with results or a question. It gives the call ids."""
    messages = [{"role": "system", "content": SYSTEM}, *HELLO]
    answer = api.whole(CHAT, messages=messages, max_tokens=limit, stop=stop, **CHAT_FIELDS)
    reply = answer["choices"][0]["message"]
    ids = [call["id"] for call in reply.get("tool_calls") or ()]
    after = [{"role": "tool", "tool_call_id": one, "content": f"°{i}"} for i, one in enumerate(ids)]
    api.whole(CHAT, messages=[*messages, reply, *(after or HELLO)], max_tokens=1, **CHAT_FIELDS)
    return ids


def again_in_responses(api, limit, stop, *, stored: bool) -> list[str]:
    fields = {"max_output_tokens": limit, "stop": stop, "store": stored, **RESPONSES_FIELDS}
    reply = api.whole(RESPONSES, input=HELLO, **fields)
    ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
    after = [
        {"type": "function_call_output", "call_id": one, "output": f"°{i}"}
        for i, one in enumerate(ids)
    ]
    fields |= {"previous_response_id": reply["id"] if stored else None, "max_output_tokens": 1}
    earlier = [] if stored else [*HELLO, *reply["output"]]
    api.whole(RESPONSES, input=[*earlier, *(after or HELLO)], **fields)
    return ids


def again_in_messages(api, limit, stop) -> list[str]:
    fields = {"max_tokens": limit, "stop_sequences": stop, **MESSAGES_FIELDS}
    content = api.whole(MESSAGES, messages=HELLO, **fields)["content"]
    ids = [block["id"] for block in content if block["type"] == "tool_use"]
    after = [
        {"type": "tool_result", "tool_use_id": one, "content": f"°{i}"} for i, one in enumerate(ids)
    ]
    turns = [
        {"role": "assistant", "content": content},
        {"role": "user", "content": after or "Hello"},
    ]
    api.whole(MESSAGES, messages=[*HELLO, *turns], **fields | {"max_tokens": 1})
    return ids


def next_prompt(api, limit=999, stop=None) -> tuple[str, int]:
    """The prompt that follows a reply in every dialect, and the number of that reply's calls."""
    stored, unstored = (functools.partial(again_in_responses, stored=one) for one in (True, False))
    prompts = []
    for again in (again_in_chat, stored, unstored, again_in_messages):
        ids = again(api, limit, stop)
        assert len(set(ids)) == len(ids)
        text = api.prompt_text()
        assert api.encode(text) == api.backend.prompt.tokens
        for number, one in enumerate(ids):  # most ids are random
            text = text.replace(one, f"id{number}")
        prompts.append((text, len(ids)))
    assert prompts == prompts[:1] * 4
    return prompts[0]


@each_template
def test_reasoning_and_parallel_calls_come_back_as_one_prompt(serve, name):
    say(api := serve(name), name, "Tromsø", LONG)
    prompt, calls = next_prompt(api)
    assert calls == 2
    assert all(part in prompt for part in (SYSTEM, THOUGHT, "Tromsø", LONG, "°0", "°1"))
    Responses(api).both(**RESPONSES_FIELDS)
    assert MessagesClient(api).both(**MESSAGES_FIELDS).stop_reason == "tool_use"


@each_template
def test_a_reply_with_a_short_call_cut_off_comes_back_as_one_prompt(serve, name):
    length = say(api := serve(name), name, "Tromsø in the far north")
    for limit in (1, 5, length - 18):
        prompt, calls = next_prompt(api, limit)
        assert not calls and "Tromsø" not in prompt
    prompt, calls = next_prompt(api, stop=["far"])
    assert not calls and "Tromsø" in prompt


@each_template
def test_a_long_call_that_is_cut_off_is_taken_back(serve, name):
    length = say(api := serve(name), name, LONG * 2)
    for again in (functools.partial(again_in_responses, stored=True), again_in_messages):
        assert len(again(api, length - 30, None)) == 1 and "°0" in api.prompt_text()


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "qwen3_5_think", "kimi"])
@pytest.mark.parametrize("cut", [0, 12])
def test_a_held_calls_tokens_are_not_among_the_texts_logprobs(serve, name, cut):
    length = say(api := serve(name), name, "Tromsø in the far north")
    fields = {"top_logprobs": 1, "max_output_tokens": length - cut, **RESPONSES_FIELDS}
    (part,) = Responses(api).both(**fields)["output"][1]["content"]
    assert "".join(row["token"] for row in part["logprobs"]) == part["text"]


def test_truncation_does_not_repeat_an_id_that_counts_calls(serve, monkeypatch):
    say(api := serve("kimi"), "kimi", "Oslo")
    monkeypatch.setattr(api.backend, "max_model_len", 700)
    items, ids = list(HELLO), set()
    for _ in range(8):
        output = api.whole(RESPONSES, input=items, truncation="auto", **RESPONSES_FIELDS)["output"]
        ids.add(call_id := output[-1]["call_id"])
        items += [*output, {"type": "function_call_output", "call_id": call_id, "output": "Cold"}]
    assert api.prompt_text().count("Cold") < 6 and len(ids) == 8


@pytest.mark.parametrize("name", ["gptoss", "qwen3_thinking_2507", "qwen2_5"])
def test_what_clients_send_to_every_model_works_whether_it_always_thinks_or_never(serve, name):
    api = serve(name)
    api.backend.script = Script()
    api.whole(CHAT)
    default = api.backend.prompt.tokens
    summary = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    for path, body in ((RESPONSES, {"input": HELLO, **summary}), (MESSAGES, BASE)):
        api.whole(path, **body)
        assert api.backend.prompt.tokens == default
    for kind in ("adaptive", "enabled"):
        api.whole(MESSAGES, **BASE, thinking={"type": kind}, output_config={"effort": "max"})
    off = api.post(MESSAGES, **BASE, thinking={"type": "disabled"})
    assert off.is_success if name == "qwen2_5" else "thinking: this model always" in off.text


def test_a_long_call_that_the_model_spoils_is_not_reported_as_whole(tagged):
    call = json.dumps({"name": "weather", "arguments": {"note": LONG, "city": "Oslo"}})
    for spoiled in (call[: call.index("Oslo")], call.replace('"Oslo"', "</tool_call>Sorry.")):
        tagged.say(f"<tool_call>{spoiled}")
        first, *_ = Responses(tagged).both(tools=RESPONSES_FIELDS["tools"])["output"]
        assert (first["type"], first["status"]) == ("function_call", "incomplete")
        message = MessagesClient(tagged).both(tools=MESSAGES_FIELDS["tools"])
        assert (message.content[0].type, message.stop_reason) == ("tool_use", "end_turn")


def test_a_call_with_a_name_that_no_tool_could_have_is_taken_back(tagged):
    tagged.backend.max_model_len = 1 << 14
    tagged.say(
        '<tool_call>{"name": "NAME", "arguments": {}}</tool_call>'.replace("NAME", "in" * 520)
    )
    again_in_responses(tagged, 2000, None, stored=True)
    again_in_responses(tagged, 2000, None, stored=False)
    again_in_messages(tagged, 2000, None)
    assert "in" * 520 in tagged.prompt_text()


def test_counting_tokens_uses_up_no_seed(serve_fake):
    api = serve_fake(replace(plain_model(), seed=1))
    twin = serve_fake(api.model)
    api.whole(f"{RESPONSES}/input_tokens", input=HELLO)
    api.whole(f"{RESPONSES}/input_tokens", input=HELLO, truncation="auto")
    api.whole(f"{MESSAGES}/count_tokens", messages=HELLO)
    for one in (api, twin):
        one.whole(CHAT)
    assert api.backend.prompt.sampling.seed == twin.backend.prompt.sampling.seed
