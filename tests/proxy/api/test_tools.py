"""Tools in the prompt and calls in the reply, against a scripted backend."""

import json

import pytest

from support.api.served import CHAT, CLOCK, HELLO, WEATHER

TOOLS = [WEATHER, CLOCK]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def called(choice: dict) -> list[tuple[str, dict]]:
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def with_results(message: dict) -> list[dict]:
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {i}"}
        for i, call in enumerate(message["tool_calls"])
    ]
    return [*HELLO, message, *results]


def test_two_calls_after_reasoning_and_text(tagged):
    tagged.say(f"<think>\nAsk.\n</think>\n\nOne moment.\n{OSLO}\n{NOW}")
    (choice,) = tagged.both(CHAT, tools=TOOLS)
    assert called(choice) == [("weather", {"city": "Oslo"}), ("clock", {})]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("Ask.", "One moment.")
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert choice["finish_reason"] == "tool_calls"


def test_without_parallel_calls_only_the_first_is_given(tagged):
    tagged.say(f"{OSLO}\n{NOW}")
    (choice,) = tagged.both(CHAT, tools=TOOLS, parallel_tool_calls=False)
    assert called(choice) == [("weather", {"city": "Oslo"})]


def test_a_short_call_that_is_cut_is_left_out(tagged):
    tagged.say(f"{NOW}\n{OSLO}")
    length = len(tagged.encode(f"{NOW}\n{OSLO}")) - 6
    (choice,) = tagged.both(CHAT, tools=TOOLS, max_tokens=length)
    assert (choice["finish_reason"], called(choice)) == ("length", [("clock", {})])
    assert not choice["message"]["content"]


def test_a_long_call_streams_and_can_be_sent_back_when_cut(tagged):
    text = OSLO.replace("Oslo", "Oslo " * 80)
    tagged.say(text)
    body = {"tools": TOOLS, "max_tokens": len(tagged.encode(text)) - 6}
    chunks = tagged.events(CHAT, **body)[:-1]
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 10
    (choice,) = tagged.both(CHAT, **body)
    assert choice["finish_reason"] == "length"
    tagged.whole(CHAT, tools=TOOLS, messages=with_results(choice["message"]))
    assert '{"city": "Oslo Oslo' in tagged.prompt_text().partition("assistant")[2]


def test_a_call_that_ends_an_unclosed_thought_is_a_call(tagged):
    tagged.say(f"<think>\nAsk.\n{OSLO}")
    (choice,) = tagged.both(CHAT, tools=TOOLS)
    assert called(choice) == [("weather", {"city": "Oslo"})]
    assert choice["message"]["reasoning_content"] == "Ask."


@pytest.mark.parametrize(
    ("choice", "param"),
    [
        ({"type": "function"}, "tool_choice.function"),
        ({"type": "function", "function": {"name": "other"}}, "tool_choice"),
        ({"type": "allowed_tools"}, "tool_choice.allowed_tools"),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}},
            "tool_choice",
        ),
    ],
)
def test_a_choice_that_cannot_be_met(api, choice, param):
    assert api.refused(CHAT, tools=TOOLS, tool_choice=choice)["param"] == param


@pytest.mark.parametrize("place", [0, 3, 4])
@pytest.mark.parametrize("schema", [{"uniqueItems": True}, {"type": "string", "pattern": "("}])
def test_a_tool_that_cannot_be_enforced_is_named(api, place, schema):
    tools = [{"function": {"name": f"tool{i}"}} for i in range(5)]
    parameters = {"properties": {"a": schema}, "required": ["a"]}
    tools[place]["function"] |= {"strict": True, "parameters": parameters}
    error = api.refused(CHAT, tools=tools)
    assert error["message"].startswith(f"tools: the tool 'tool{place}': ")


def test_strict_changes_no_token_of_the_prompt(tagged):
    tagged.whole(CHAT, tools=TOOLS)
    tokens = tagged.backend.prompt.tokens
    tagged.whole(CHAT, tools=[{"function": {**t["function"], "strict": True}} for t in TOOLS])
    assert tagged.backend.prompt.tokens == tokens


def test_a_model_that_was_only_told_the_format_may_leave_the_tags_out(api, tagged):
    text = '{"name": "clock", "arguments": {}}'
    strict = [{"function": {"name": "clock", "strict": True}}]
    for server, tools, calls in ((api, TOOLS, 1), (api, strict, 0), (tagged, TOOLS, 0)):
        server.say(text)
        (choice,) = server.both(CHAT, tools=tools)
        assert (len(called(choice)), choice["message"]["content"]) == (
            calls,
            None if calls else text,
        )


def test_llama_calls(bare):
    bare.say('<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}')
    (choice,) = bare.both(CHAT, tools=TOOLS)
    assert called(choice) == [("weather", {"city": "Oslo"})]
    assert choice["message"]["content"] is None


def test_tool_choice_none_offers_and_finds_no_calls(api):
    api.say(NOW)
    (choice,) = api.both(CHAT, tools=TOOLS, tool_choice="none")
    assert (choice["message"]["content"], called(choice)) == (NOW, [])
    assert "clock" not in api.prompt_text()


def test_own_call_sent_back_is_rendered_as_transformers_renders_it(tagged):
    tagged.say(OSLO)
    message = tagged.whole(CHAT, tools=TOOLS)["choices"][0]["message"]
    assert message["content"] is None
    tagged.whole(CHAT, tools=TOOLS, messages=with_results(message))
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    plain = [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "result 0"},
    ]
    assert tagged.prompt_text() == tagged.tokenizer.apply_chat_template(
        plain, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )


def test_a_template_with_no_place_for_tools_gets_them_in_the_system_message(api):
    api.say(f"{OSLO}\n{NOW}")
    (choice,) = api.both(CHAT, tools=TOOLS)
    assert len(called(choice)) == 2
    messages = [{"role": "system", "content": "Be brief."}, *with_results(choice["message"])]
    api.whole(CHAT, tools=TOOLS, messages=messages)
    _, system, _, assistant, results, _ = api.prompt_text().split("<|im_start|>")
    assert system.startswith("system\nBe brief.\n\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    assert assistant == f"assistant\n{OSLO}\n{NOW}<|im_end|>\n"
    assert "result 0" in results and "result 1" in results
