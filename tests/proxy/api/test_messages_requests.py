"""What a Messages request gives the model, which is what the same chat request gives it."""

from pathlib import Path
from typing import get_type_hints

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.messages.requests import REFUSED, MessagesRequest
from support.api.messages import CHAT_TOOLS, COUNT, TOOLS, MessagesClient, text
from support.api.served import CHAT, HELLO

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CHAT_FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Tromsø"}}
CALL = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
# It shows every field of every message, and the settings for thinking.
TELLING_TEMPLATE = """{{ tools | tojson if tools }} <tool_call> <think>
{% for turn in messages %}{{ turn.role }} {{ turn.reasoning_content }} {{ turn.tool_call_id }}
{{ turn.tool_calls | tojson if turn.tool_calls }} {{ turn.content }}
{% endfor %}{{ enable_thinking }} {{ reasoning_effort }}
{% if add_generation_prompt %}assistant{% endif %}"""


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content, **more):
    return {"role": "system", "content": content, **more}


def thinking(thought):
    return {"type": "thinking", "thinking": thought, "signature": "another server's"}


def result(content=None, **more):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **more}


def tool(content):
    return {"role": "tool", "tool_call_id": "toolu_1", "content": content}


def clearing(**edit):
    return {"edits": [{"type": "clear_thinking_20251015", **edit}]}


@pytest.fixture(scope="module")
def clients(serve_fake, fake_apis):
    telling = serve_fake(fake_apis["tagged"].model, chat_template=TELLING_TEMPLATE)
    return {name: MessagesClient(api) for name, api in {**fake_apis, "telling": telling}.items()}


@pytest.fixture
def client(clients):
    clients["telling"].api.backend.reset()
    return clients["telling"]


def assert_as_chat(client, body, chat):
    """The same prompt, and the same settings for sampling, which include the grammar."""
    tokens = client.prompt(seed=1, **body)
    given = client.api.backend.prompt
    client.api.whole(CHAT, **{"max_tokens": 500, "seed": 1, **chat})
    assert client.api.tokenizer.decode(tokens) == client.api.prompt_text()
    assert given == client.api.backend.prompt


@pytest.mark.parametrize("model", ["plain", "tagged", "bare", "telling"])
def test_a_whole_conversation_gives_chats_tokens(clients, model):
    clients[model].api.backend.reset()
    redacted = {"type": "redacted_thinking", "data": "abc"}
    body = {
        "system": [text("Be brief."), text("Be kind.", **CACHED)],
        "tools": [TOOLS[0], TOOLS[1] | CACHED],
        "messages": [
            user("Hello"),
            user([text("Is it"), text("cold?", citations=None, **CACHED)]),
            assistant([thinking("Ask."), redacted, text("One "), USE | CACHED]),
            assistant([text("moment."), USE | {"caller": {"type": "direct"}}]),
            user([result("3 °C", **CACHED), result([text("snow"), text("wind")])]),
            user("And now?"),
        ],
        "metadata": {"user_id": "u"},
        **CACHED,
    }
    messages = [
        system("Be brief.\nBe kind."),
        user("Hello\nIs it\ncold?"),
        assistant("One moment.", reasoning_content="Ask.", tool_calls=[CALL, CALL]),
        *(tool("3 °C"), tool("snow\nwind"), user("And now?")),
    ]
    assert_as_chat(clients[model], body, {"messages": messages, "tools": CHAT_TOOLS})


CALLED, CHAT_CALLED = [*HELLO, assistant([USE])], [*HELLO, assistant(None, tool_calls=[CALL])]
BILLING = "x-anthropic-billing-header: cc_version=2.1.1; cch=1a2b3;"
BRIEFLY = {"messages": [system("Be brief."), *HELLO]}
TURNS = {
    "system": ({"system": "Be brief."}, BRIEFLY),
    "no system": ({"system": []}, {}),
    "billing block": ({"system": [text(BILLING), text("Be brief.")]}, BRIEFLY),
    "billing line": ({"system": f"{BILLING}\n\nBe brief."}, BRIEFLY),
    "billing alone": ({"system": BILLING}, {}),
    "a user's text stays": ({"messages": [user(BILLING)]}, {"messages": [user(BILLING)]}),
    "system turns": (
        {"system": "a", "messages": [system("b"), *HELLO, system([text("c")])]},
        {"messages": [system("a\nb"), *HELLO, system("c")]},
    ),
    "cleared system turn": (
        {"messages": [user("a"), system("b", clear_at="next_user_message")] * 2},
        {"messages": [user("a\na"), system("b")]},
    ),
    "results go first": (
        {"messages": [*CALLED, user([text("a"), result()])]},
        {"messages": [*CHAT_CALLED, tool(""), user("a")]},
    ),
    "errors": (
        {"messages": [*CALLED, user([result("no", is_error=True), result([], status="failed")])]},
        {"messages": [*CHAT_CALLED, tool("Error: no"), tool("Error")]},
    ),
    "an error that says so": (
        {"messages": [*CALLED, user([result("Error 7", is_error=True)])]},
        {"messages": [*CHAT_CALLED, tool("Error 7")]},
    ),
    "prefill": (
        {"messages": [*HELLO, assistant("It "), assistant([text("is")])]},
        {"messages": [*HELLO, assistant("It is")], "continue_final_message": True},
    ),
    "empty prefill": ({"messages": [*HELLO, assistant("")]}, {}),
}
NAMED = {"type": "function", "function": {"name": "clock"}}
STRICT = {"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": True}}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "cache_salt": "s", "max_tokens": 9}
SETTINGS = {
    "sampling": (SAMPLING, SAMPLING),
    "template": ({"chat_template_kwargs": {"enable_thinking": False}},) * 2,
    "format": ({"output_config": {"format": FORMAT}}, {"response_format": CHAT_FORMAT}),
    "older format": ({"output_format": FORMAT}, {"response_format": CHAT_FORMAT}),
    "strict": ({"tools": [TOOLS[0] | {"strict": True}]}, {"tools": [STRICT]}),
    **{
        f"tool_choice {i}": ({"tools": TOOLS, "tool_choice": choice}, {"tools": CHAT_TOOLS, **chat})
        for i, (choice, chat) in enumerate(
            [
                ({"type": "auto"}, {}),
                ({"type": "none"}, {"tool_choice": "none"}),
                ({"type": "any"}, {"tool_choice": "required"}),
                (
                    {"type": "any", "disable_parallel_tool_use": True},
                    {"tool_choice": "required", "parallel_tool_calls": False},
                ),
                ({"type": "tool", "name": "clock"}, {"tool_choice": NAMED}),
            ]
        )
    },
}


@pytest.mark.parametrize("case", TURNS | SETTINGS)
def test_a_field_means_what_chats_does(client, case):
    assert_as_chat(client, *(TURNS | SETTINGS)[case])


@pytest.mark.parametrize(
    ("config", "effort", "chat_effort"),
    [
        ({"type": "disabled"}, "high", "none"),
        ({"type": "between_tools"}, None, "none"),
        ({"type": "adaptive"}, None, "medium"),
        ({"type": "enabled", "budget_tokens": 4095}, None, "low"),
        ({"type": "enabled", "budget_tokens": 4096}, None, "medium"),
        ({"type": "enabled", "budget_tokens": 16384}, None, "high"),
        ({"type": "enabled", "budget_tokens": 16384}, "low", "low"),
        (None, "max", "max"),
    ],
)
def test_thinking_is_an_effort(client, config, effort, chat_effort):
    body = {"thinking": config, "output_config": {"effort": effort}}
    assert_as_chat(client, body, {"reasoning_effort": chat_effort})


def test_a_late_system_turn_keeps_its_place_where_the_template_refuses_it(serve_fake, api):
    template = """{% for turn in messages %}{{ turn.role }}: {{ turn.content }}|
    {%- if turn.role == "system" and not loop.first %}{{ raise_exception("No") }}{% endif %}
    {%- endfor %}"""
    strict = MessagesClient(serve_fake(api.model, chat_template=template))
    strict.prompt(system="a", messages=[user("b"), system("c"), assistant("d"), system("e")])
    assert strict.api.prompt_text() == "system: a|user: b\n\nc|assistant: d|user: e|"


def test_a_system_turn_can_change_the_effort(client):
    turns = [*HELLO, system([], output_config={"effort": "low"})]
    body = {"messages": turns, "output_config": {"effort": "high"}}
    assert_as_chat(client, body, {"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ({"keep": "all"}, "1234"),
        ({"keep": {"type": "all"}}, "1234"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "234"),
        ({}, "34"),
    ],
)
def test_earlier_thinking_can_be_cleared(client, edit, kept):
    turns = [*HELLO, assistant([thinking("#1")]), *HELLO, assistant([thinking("#2")]), *HELLO]
    for thought in ("#3", "#4"):
        turns += [assistant([thinking(thought), USE]), user([result()])]
    client.prompt(messages=turns, context_management=clearing(**edit))
    assert "".join(n for n in "1234" if f"#{n}" in client.api.prompt_text()) == kept


def test_a_tools_examples_reach_the_model(client):
    client.prompt(tools=[TOOLS[0] | {"input_examples": [{"city": "Bergen"}]}])
    assert "Bergen" in client.api.prompt_text()


def test_an_agents_defaults_work_on_a_model_that_cannot_think(clients, api):
    defaults = {
        "max_tokens": 32_000,
        "output_config": {"effort": "high"},
        "context_management": clearing(keep="all"),
    }
    plain = clients["plain"]
    for config in ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": 31_999}):
        assert plain.prompt(thinking=config, **defaults) == plain.prompt()


def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(client):
    count = len(client.prompt())
    client.api.backend.max_model_len = count
    assert client.refused() == f"prompt is too long: {count} tokens > {count - 1} maximum"
    assert client.api.whole(COUNT, messages=HELLO) == {"input_tokens": count}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
DEEP = {}
for _ in range(limits.MAX_NESTING + 1):
    DEEP = {"a": DEEP}
REFUSALS = {
    "messages[0].content[0].type: 'image' is not supported": {"messages": [user([IMAGE])]},
    "content[0].type: 'document' is not": {"messages": [user([{"type": "document"}])]},
    "content[0].content[0].type: 'image' is not": {"messages": [user([result([IMAGE])])]},
    "system[0].type: is required": {"system": [{"text": "a"}]},
    "system[0].type: 'image' is not": {"system": [IMAGE]},
    "'tool_use' is not supported. Blocks may be": {"messages": [user([USE])]},
    "content[0].citations: not": {"messages": [user([text("a", citations=[{}])])]},
    "content[0].status: 'running' is not": {"messages": [user([result(status="running")])]},
    "messages[0].role: 'tool' is not": {"messages": [tool("a")]},
    "messages: has no content": {"messages": [system(None)]},
    "messages: has over 10000": {"messages": [user([result()] * (limits.MAX_MESSAGES + 1))]},
    "messages: ends with a tool_use": {"messages": CALLED},
    "no text to continue": {"messages": [*HELLO, assistant([thinking("a")])]},
    "messages: cannot end": {"messages": [*HELLO, assistant("{")], "output_format": FORMAT},
    "messages: is nested": {"messages": [assistant([USE | {"input": DEEP}]), *HELLO]},
    "tools[0].type: 'web_search_20250305' is not supported": {
        "tools": [{"name": "web_search", "type": "web_search_20250305"}]
    },
    "tools[0].input_schema: is required": {"tools": [{"name": "a"}]},
    "tools[0].input_schema: is nested": {"tools": [{"name": "a", "input_schema": DEEP}]},
    "tools[0].input_examples: is nested": {"tools": [TOOLS[0] | {"input_examples": [DEEP]}]},
    "tools[0].defer_loading: not": {"tools": [TOOLS[0] | {"defer_loading": True}]},
    "tools[0].allowed_callers[0]: 'x' is not": {"tools": [TOOLS[0] | {"allowed_callers": ["x"]}]},
    "tool_choice.name: is required": {"tools": TOOLS, "tool_choice": {"type": "tool"}},
    "no tool named 'a'": {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "a"}},
    "tool_choice: needs": {"tool_choice": {"type": "any"}},
    "output_config.format: ": {"output_config": {"format": FORMAT | {"schema": {"type": "x"}}}},
    "output_format: cannot": {"output_config": {"format": FORMAT}, "output_format": FORMAT},
    "output_config.task_budget: not supported": {"output_config": {"task_budget": {}}},
    "thinking.display: 'titles' is not": {"thinking": {"type": "adaptive", "display": "titles"}},
    "'compact_20260112' is not": {"context_management": clearing(type="compact_20260112")},
    "max_tokens: ": {"max_tokens": -1},
    "stop_sequences[0]: ": {"stop_sequences": [""]},
    "priority: needs": {"priority": 1},
    "stop: not supported": {"stop": ["a"]},
    "reasoning_effort: not supported": {"reasoning_effort": "low"},
    **{f"{name}: not supported": {name: "other"} for name in REFUSED.keys() - {"thread"}},
}


@pytest.mark.parametrize("cause", sorted(REFUSALS))
def test_a_refusal_names_its_cause(client, cause):
    assert cause in client.refused(**REFUSALS[cause])
    assert not client.api.backend.generations


def test_values_that_ask_for_nothing_are_accepted(client):
    neutral = {name: values[-1] if values else None for name, values in REFUSED.items()}
    assert client.prompt(**neutral) == client.prompt()


def test_every_field_of_the_package_is_honoured_or_refused_and_documented():
    kinds = (message_create_params.MessageCreateParamsBase, beta_params.MessageCreateParamsBase)
    fields = {name for kind in kinds for name in get_type_hints(kind)}
    no_effect = {"cache_control", "metadata", "betas", "user_profile_id", "workspace_id"}
    assert fields - {*MessagesRequest.__struct_fields__, *REFUSED} == no_effect
    page = (Path(__file__).parents[3] / "docs" / "messages.md").read_text()
    assert [name for name in fields if f"`{name}`" not in page] == []
