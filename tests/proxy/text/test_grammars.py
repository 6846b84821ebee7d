"""The grammars that requests become, judged by what llguidance lets through."""

import json

import pytest
from llguidance import LLMatcher

from kvrelay.common.protocol.grammar import load_grammar_vocabulary
from support.api.fake_backend import Script
from support.api.served import CHAT, CLOCK, COMPLETIONS, WEATHER

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"$ref": "#/$defs/flag"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
BY_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
FITS = '{"a": 1, "b":true}'
TOOLS = [WEATHER, CLOCK]


def allowed(api, texts: list[str], path: str = CHAT, **body) -> list[bool]:
    api.whole(path, **body)
    vocabulary = load_grammar_vocabulary(api.model)
    verdicts = []
    for text in texts:
        matcher = LLMatcher(vocabulary, api.backend.prompt.sampling.grammar, log_level=0)
        tokens = api.encode(text)
        verdicts.append(
            matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        )
    return verdicts


def call(name: str, arguments: dict) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OSLO, NOW, NO_CITY = call("weather", {"city": "Oslo"}), call("clock", {}), call("weather", {})


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"x": [1, {}]}', "[1]"),
        (BY_SCHEMA, FITS, '{"a": 1}'),
        (BY_SCHEMA, FITS, '{"a":  1, "b": true}'),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, FITS, "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}", "1"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": r"\n"}}, "[\n1]", "[ 1]"),
        ({"structured_outputs": {"regex": r"\d+/\d+"}}, "12/3", "12/"),
        ({"structured_outputs": {"choice": ["a", 'a"b\x7f', "세"]}}, 'a"b\x7f', "b"),
        ({"structured_outputs": {"choice": list(map(str, range(5000)))}}, "4999", "5000"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, "((x))", "((x)"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]+'}}, "a12", "a"),
        ({"guided_choice": ["yes", "no"]}, "no", "maybe"),
    ],
)
def test_formats(api, path, body, good, bad):
    assert allowed(api, [good, bad], path, **body) == [True, False]


@pytest.mark.parametrize("style", ["api", "tagged"])
def test_required_and_named_calls(request, style):
    api = request.getfixturevalue(style)
    texts = [OSLO, NOW, f"{OSLO}\n{NOW}", NO_CITY, call("clock", {"a": 1}), "Hello", ""]
    body = {"tools": TOOLS, "tool_choice": "required"}
    assert allowed(api, texts, **body) == [True, True, True] + [False] * 4
    assert allowed(api, texts, **body, parallel_tool_calls=False) == [True, True] + [False] * 5
    body["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    assert allowed(api, texts, **body) == [True] + [False] * 6


@pytest.mark.parametrize("style", ["api", "tagged"])
def test_strict_tools_bind_calls_and_leave_text_free(request, style):
    api = request.getfixturevalue(style)
    api.whole(CHAT, tools=TOOLS)
    assert api.backend.prompt.sampling.grammar is None
    strict = [{**WEATHER, "function": {**WEATHER["function"], "strict": True}}]
    texts = ["Hello <b>", OSLO, f"So:\n{OSLO}\n{OSLO}", f"So: {NO_CITY}"]
    assert allowed(api, texts, tools=strict) == [True, True, True, False]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_calls_and_keep_the_prompt(tagged, mode):
    tagged.whole(CHAT, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
    tokens = tagged.backend.prompt.tokens
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [CLOCK]}}
    body = {"tools": TOOLS, "tool_choice": choice, "reasoning_effort": "none"}
    assert allowed(tagged, [NOW, OSLO, "Hello"], **body) == [True, False, mode == "auto"]
    assert tagged.backend.prompt.tokens == tokens


def test_tools_beside_a_format_allow_either(tagged):
    assert allowed(tagged, [OSLO, FITS, "Hello"], tools=TOOLS, **BY_SCHEMA) == [True, True, False]


def test_llama_calls_are_bare_json(bare):
    good = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    texts = [good, f"<|python_tag|>{good}", "Hello", '{"name": "weather", "parameters": {}}']
    assert allowed(bare, texts, tools=TOOLS, tool_choice="required") == [True, True, False, False]
    strict = [{**WEATHER, "function": {**WEATHER["function"], "strict": True}}]
    assert allowed(bare, texts, tools=strict) == [True, True, True, False]


def test_a_grammar_binds_from_the_first_token_unless_thinking_is_asked_for(tagged):
    texts = [FITS, f"<think>\nSo.\n</think>\n\n{FITS}", f"So.</think>{FITS}"]
    assert allowed(tagged, texts, **BY_SCHEMA) == [True, False, False]
    assert tagged.prompt_text().endswith("<think></think>")
    body = {**BY_SCHEMA, "chat_template_kwargs": {"enable_thinking": True}}
    assert allowed(tagged, texts, **body) == [True, True, False]
    body["chat_template_kwargs"]["open_thought"] = True
    assert allowed(tagged, texts, **body) == [False, False, True]


def test_an_answer_that_spells_the_think_tag_is_no_reasoning(tagged):
    body = {"guided_choice": ["<think>"], "chat_template_kwargs": {"enable_thinking": True}}
    spelled = [*tagged.encode("<think"), *tagged.encode(">")]
    for tokens, reasoning in (([], None), (tagged.encode("<think>So.</think>"), "So.")):
        tagged.backend.script = Script([*tokens, *spelled])
        message = tagged.both(CHAT, **body)[0]["message"]
        assert (message.get("reasoning_content"), message["content"]) == (reasoning, "<think>")


def test_thinking_under_a_grammar_where_the_tags_are_ordinary_text(api, serve_fake):
    thinker = serve_fake(api.model, chat_template="{{ messages[0].content }}{{ enable_thinking }}")
    texts = [f"<think>a < b</think>\n\n{FITS}", f"<think></think>so</think>{FITS}"]
    assert allowed(thinker, texts, **BY_SCHEMA, reasoning_effort="low") == [True, False]


def test_a_large_ordinary_schema_compiles(api):
    properties = {f"field{i}": {"type": "string"} for i in range(300)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    texts = ['{"field7": "x", "field299": ""}', '{"field300": ""}']
    assert allowed(api, texts, structured_outputs={"json": schema}) == [True, False]


def test_a_grammar_that_overflows_the_compilers_stack_is_refused_and_harms_nothing(api):
    chain = "".join(f'A{i}: "a" A{i + 1}\n' for i in range(12_000))
    grammar = f'start: A0\n{chain}A12000: "b"'
    error = api.refused(COMPLETIONS, structured_outputs={"grammar": grammar})
    assert error["message"].endswith("too complex to compile")
    assert allowed(api, ["again"], structured_outputs={"regex": "again"}) == [True]
