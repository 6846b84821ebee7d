"""How a request for a response becomes a prompt, and what it refuses."""

import json
import random
from pathlib import Path

import pytest
from openai.types.responses import Response, input_token_count_params, response_create_params

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.responses.requests import REFUSED, ResponsesRequest
from support.api.models import TAGGED_TEMPLATE
from support.api.responses import OSLO, RESPONSES, TOOLS, Responses, checked
from support.api.served import CHAT, CLOCK, HELLO, WEATHER

# It shows all that a message can carry, so that nothing can be lost unseen.
SHOWING_TEMPLATE = TAGGED_TEMPLATE.replace(
    "{{ turn.content + '' }}",
    "({{ turn.reasoning_content }}|{{ turn.tool_call_id }}"
    "|{{ turn.tool_calls | map(attribute='id') | join }}){{ turn.content }}",
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture(scope="module")
def showing(serve_fake, fake_apis):
    return serve_fake(fake_apis["tagged"].model, chat_template=SHOWING_TEMPLATE)


@pytest.fixture
def client(showing):
    showing.backend.reset()
    return Responses(showing)


def parts(kind: str, *texts: str) -> list[dict]:
    return [{"type": kind, "text": text} for text in texts]


def call(call_id: str, name: str = "clock", arguments: str = "{}") -> dict:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def result(call_id: str, output) -> dict:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def chat_call(call_id: str, name: str = "clock", arguments: str = "{}") -> dict:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


ITEMS = [
    {"role": "developer", "content": "Use tools."},
    {"type": "message", "role": "user", "content": parts("input_text", "Weather?", "Time?")},
    {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts("reasoning_text", "Hm.")},
    {"role": "assistant", "content": parts("output_text", "One ", "moment.")},
    call("a", "weather", '{"city": "Tromsø"}'),
    call("b"),
    {"role": "assistant", "content": " Asked."},
    result("a", "Cold"),
    result("b", parts("input_text", "Noon", "UTC")),
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]},
    {"role": "user", "content": '{"type": "input_image"}'},
]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "Use tools."},
    {"role": "user", "content": parts("text", "Weather?", "Time?")},
    {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "One moment. Asked.",
        "tool_calls": [chat_call("a", "weather", '{"city": "Tromsø"}'), chat_call("b")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Cold"},
    {"role": "tool", "tool_call_id": "b", "content": parts("text", "Noon", "UTC")},
    {"role": "assistant", "refusal": "I cannot."},
    {"role": "user", "content": '{"type": "input_image"}'},
]


@pytest.mark.parametrize("style", ["showing", "api", "bare"])
def test_a_conversation_has_the_prompt_that_it_has_in_chat(request, style):
    api = request.getfixturevalue(style)
    api.whole(CHAT, messages=MESSAGES, tools=[WEATHER, CLOCK])
    expected, client = api.backend.prompt.tokens, Responses(api)
    fields = {"instructions": "Be brief.", "tools": TOOLS}
    first = client.create(input=ITEMS, **fields)
    assert api.backend.prompt.tokens == expected
    client.create(input=client.input_items(first["id"], order="asc")["data"], **fields)
    assert api.backend.prompt.tokens == expected
    assert client.sdk.responses.input_tokens.count(input=ITEMS, **fields).input_tokens == len(
        expected
    )


SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "frequency_penalty": -1,
    "logit_bias": {"50": 2},
    "min_tokens": 2,
    "stop_token_ids": [7],
    "ignore_eos": True,
    "cache_salt": "mine",
    "priority": 3,
    "chat_template_kwargs": {"open_thought": True},
}
ONLY_CLOCK = {"mode": "required", "tools": [CLOCK]}


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        (SAMPLING, SAMPLING),
        ({"max_output_tokens": 7}, {"max_tokens": 7}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"structured_outputs": {"regex": "a+"}}, {"structured_outputs": {"regex": "a+"}}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        ({"tool_choice": {"type": "function", "name": "clock"}}, {"tool_choice": CLOCK}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}},
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_CLOCK}},
        ),
    ],
)
def test_a_field_does_what_its_twin_in_chat_does(tagged, fields, in_chat):
    tagged.backend.honours_priority = True
    tagged.whole(CHAT, seed=1, tools=[WEATHER, CLOCK], **in_chat)
    expected = tagged.backend.prompt
    Responses(tagged).create(seed=1, tools=TOOLS, **fields)
    assert tagged.backend.prompt == expected


def without(name: str):
    return lambda item: {key: value for key, value in item.items() if key != name}


@pytest.mark.parametrize(
    ("fields", "sent_back"),
    [
        ({"store": False}, without("encrypted_content")),
        ({"store": False}, without("content")),
        ({"include": ["reasoning.encrypted_content"]}, lambda item: {**item, "summary": None}),
        ({"reasoning": {"summary": "auto"}}, without("id")),
        ({}, without("content")),
        ({}, lambda item: {"type": "item_reference", "id": item["id"]}),
        ({}, lambda item: {"id": item["id"]}),
    ],
    ids=["text", "packed", "both", "summary", "id", "reference", "untyped reference"],
)
def test_reasoning_survives_the_round_trip(client, showing, fields, sent_back):
    showing.say(f"<think>\nÀ Oslo 세계.\n</think>\n\n{OSLO}")
    thought, called = client.streamed(tools=TOOLS, **fields)["output"]
    items = [*HELLO, sent_back(thought), called, result(called["call_id"], "Cold")]
    client.create(input=items, tools=TOOLS, **fields)
    assert f"(À Oslo 세계.||{called['call_id']})" in showing.prompt_text()


def test_reasoning_can_be_limited_to_the_current_turn(client, showing):
    thought = {"type": "reasoning", "summary": parts("summary_text", "Later.")}
    items = [*ITEMS, thought, call("c"), result("c", "Noon")]
    client.create(input=items, tools=TOOLS, reasoning={"context": "current_turn"})
    assert "Later." in showing.prompt_text() and "Hm." not in showing.prompt_text()


def rounds(count: int) -> list[dict]:
    return [
        item
        for i in range(count)
        for item in ({"role": "user", "content": f"q{i}."}, {"role": "assistant", "content": "a"})
    ]


@pytest.mark.parametrize(("limit", "most_tokens"), [(None, 350), (100, 300)])
def test_truncation_drops_as_few_of_the_oldest_rounds_as_it_can(
    client, showing, limit, most_tokens
):
    showing.backend.max_model_len = 400
    items, count = [*rounds(40), *HELLO], client.sdk.responses.input_tokens.count
    fields = {"instructions": "Be brief.", "max_output_tokens": limit}
    error = client.refused(input=items, **fields)
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    response = client.create(input=items, truncation="auto", **fields)
    truncated = showing.backend.prompt.tokens
    kept = 2 * showing.prompt_text().count("q") + 1
    client.create(input=items[-kept:], **fields)
    assert truncated == showing.backend.prompt.tokens
    one_more = count(input=items[-kept - 2 :], instructions="Be brief.").input_tokens
    assert len(truncated) <= most_tokens < one_more
    assert count(input=items, truncation="auto", extra_body=fields).input_tokens == len(truncated)
    assert count(input=items).input_tokens > 400
    assert len(client.input_items(response["id"], limit=100)["data"]) == len(items)


def test_truncation_keeps_the_task_of_a_long_tool_loop(client, showing):
    showing.backend.max_model_len = 800
    steps = [item for i in range(40) for item in (call(f"c{i}."), result(f"c{i}.", "Noon"))]
    client.create(input=[*rounds(2), *HELLO, *steps], tools=TOOLS[1:], truncation="auto")
    prompt = showing.prompt_text()
    assert "Hello" in prompt and "q1." not in prompt
    mentions = [prompt.count(f"c{i}.") for i in range(40)]
    assert mentions == sorted(mentions) and set(mentions) == {0, 2}


def test_truncation_never_drops_the_last_message(client, showing):
    showing.backend.max_model_len = 400
    items = [*rounds(2), {"role": "user", "content": "so it goes " * 400}]
    assert client.refused(input=items, truncation="auto")["code"] == "context_length_exceeded"


def test_every_field_of_the_package_is_honoured_or_refused():
    kinds = (
        response_create_params.ResponseCreateParamsStreaming,
        input_token_count_params.InputTokenCountParams,
    )
    names = {name for kind in kinds for name in kind.__annotations__}
    assert "input" in names and not names - {*ResponsesRequest.__struct_fields__, *REFUSED}
    page = (Path(__file__).parents[3] / "docs" / "responses.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def test_values_that_ask_for_nothing_are_accepted(client, showing):
    client.create(seed=1, tools=TOOLS)
    expected = showing.backend.prompt
    neutral = {name: values[0] if values else None for name, values in REFUSED.items()}
    tool_options = {"allowed_callers": ["direct"], "async": False, "defer_loading": False}
    client.both(
        **neutral,
        seed=1,
        tools=[tool | tool_options for tool in TOOLS],
        tool_choice="auto",
        reasoning={"context": "auto", "mode": "standard", "effort": None},
        stream_options={"include_obfuscation": False},
        include=["web_search_call.results"],
        client_metadata={"unknown": "fields are skipped"},
    )
    assert showing.backend.prompt == expected


def user(*content) -> list[dict]:
    return [{"role": "user", "content": list(content)}]


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
HOSTED = {"type": "web_search"}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [TOOLS[0], HOSTED]}, "tools[1].type", "'web_search' is not supported"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0].type", "'custom'"),
        ({"tools": [WEATHER]}, "tools[0].name", "required"),
        ({"tools": [{"name": "clock"}]}, "tools[0].type", "required"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools[0].defer_loading", "false"),
        ({"tools": [TOOLS[0] | {"async": True}]}, "tools[0].async", "false"),
        ({"tools": [TOOLS[0], TOOLS[0]]}, "tools", "same name"),
        ({"tool_choice": {"type": "mcp", "server_label": "a"}}, "tool_choice.type", "'mcp'"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name", "required"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "'x'"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.mode", "required"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [HOSTED]}},
            "tool_choice.tools[0].type",
            "'web_search'",
        ),
        ({"input": user(IMAGE)}, "input[0].content[0].type", "'input_image' is not supported"),
        ({"input": [result("a", [{"type": "input_file"}])]}, "input[0].output[0].type", "file"),
        ({"input": [{"output": {}, "type": "computer_call_output"}]}, "input[0].type", "computer"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "not supported"),
        ({"input": [{"content": "Hello"}]}, "input[0].role", "required"),
        ({"input": [{"role": "tool", "content": "Cold"}]}, "input[0].role", "'tool'"),
        ({"input": user({"type": "input_text"})}, "input[0].content[0].text", "required"),
        ({"input": [{"type": "reasoning", "summary": [{}]}]}, "input[0].summary[0].type", "req"),
        ({"tool_choice": {"type": "function", "mode": "auto"}}, "tool_choice.mode", "null"),
        ({"input": user("Hello")}, "input[0].content[0]", "object"),
        ({"input": [call("a") | {"namespace": "b"}]}, "input[0].namespace", "null"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "gAAAAB"}]},
            "input[0].encrypted_content",
            "not one that kvrelay gave",
        ),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "kvrelay1./w=="}]},
            "input[0].encrypted_content",
            "not one that kvrelay gave",
        ),
        ({"input": []}, "input", "required"),
        ({"input": None}, "input", "required"),
        ({"input": HELLO * (limits.MAX_MESSAGES + 1)}, "input", "more than 10000 messages"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "req"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "cat"}}}},
            "text.format",
            "cat",
        ),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        ({"reasoning": {"summary": "concise"}}, "reasoning.summary", "detailed"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "standard"),
        ({"reasoning": {"context": "all_turns"}}, "reasoning.context", "current_turn"),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "context length"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata", "16"),
        ({"include": ["everything"]}, "include[0]", "everything"),
        ({"background": True}, "background", "false"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(api, fields, param, named):
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        if path == RESPONSES or param != "max_output_tokens":
            error = api.refused(path, **{"input": "Hello", **fields})
            assert error["param"] == param and named in error["message"]
    assert api.backend.generations == []


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_a_body_with_any_value_replaced_is_served_or_refused(client, showing):
    showing.say(f"<think>Hm.</think>Wait.{OSLO}")
    earlier = client.create(tools=TOOLS)
    valid = json.dumps(
        {
            "input": [*ITEMS, {"id": earlier["output"][0]["id"]}, *earlier["output"]],
            "previous_response_id": earlier["id"],
            "tools": TOOLS,
            "text": {"format": {"type": "text", "name": "a"}},
            "reasoning": {"summary": "auto", "context": "current_turn"},
            "metadata": {"run": "7"},
            "truncation": "auto",
        }
    )
    rng, statuses = random.Random(0), set()
    for _ in range(100):
        body = json.loads(valid)
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice([None, "", "message", 0, True, [], [[]], [{}], {}, {"type": {}}])
        answer = showing.post(RESPONSES, **body)
        statuses.add(answer.status_code)
        if answer.is_success:
            client.input_items(checked(Response, answer.text)["id"], limit=100)
    assert statuses == {200, 400}


def test_errors_of_the_shared_path_use_this_dialects_names(api):
    client = Responses(api)
    assert client.refused(reasoning={"effort": "high"})["param"] == "reasoning.effort"
    assert client.refused(404, model="other")["code"] == "model_not_found"
