"""Replies that no template writes: broken, cut off, or with markers as text."""

import json
import random

import pytest

from kvrelay.proxy.backend import Delta
from kvrelay.proxy.text.choices import ChoiceReader, TextRules, Transcript
from kvrelay.proxy.text.formats import registry
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.formats.values import as_json
from kvrelay.proxy.text.parts import Span
from kvrelay.proxy.text.tool_calls import HELD_CHARS, CallRules, ToolCallParser

TYPES = {"s": "string", "n": "integer", "b": "boolean", "o": "object", "u": ["string", "null"]}
SCHEMA = {"properties": {key: {"type": name} for key, name in TYPES.items()}}
TOOLS = {name: Tool(name, SCHEMA) for name in "fg"}


class Pieces:
    """A vocabulary whose tokens are these pieces of text."""

    def __init__(self, pieces):
        self.texts, self.token_bytes = pieces, [piece.encode() for piece in pieces]


def call_rules(parser):
    return CallRules(registry.recognise_calls("", (), parser), TOOLS)


def whole_piece(pieces, finish, rules):
    reader, transcript = ChoiceReader(Pieces(pieces), rules), Transcript(0)
    for token in range(len(pieces)):
        transcript.add(reader.read(Delta(0, [token], None, None)))
    transcript.add(reader.read(Delta(0, [], None, finish)))
    return transcript.joined()


def read(pieces, finish, rules):
    return [
        (part.kind, part.text) if isinstance(part, Span) else (part.name, part.arguments)
        for part in whole_piece(pieces, finish, rules).parts
    ]


def read_at_every_split(text, finish, **rules):
    rules = TextRules(**rules)
    whole = read([text], finish, rules)
    for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert read(pieces, finish, rules) == whole, pieces
    return whole


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(*values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    return tagged(f"<function=f>\n{inner}</function>")


NESTED = json.dumps({"a": {"b": [1, {"c": '}"\\ </tool_call> 세'}]}, "d": []}, ensure_ascii=False)
F, G = tagged('{"name": "f", "arguments": {}}'), tagged(f'{{"name": "g", "arguments": {NESTED}}}')
A1, EMPTY = ("f", '{"a": 1}'), ("f", "{}")
MINIMAX = '<minimax:tool_call>\n<invoke name="f">\n</invoke>\n'
TEXT = None  # the whole reply comes back as text
CALLS = [
    ("hermes", f"{F}\n{G}\n", [EMPTY, ("g", NESTED)]),
    ("hermes", f"If a <b, <{F}", [("text", "If a <b, <"), EMPTY]),
    ("hermes", f"Wait.\n\n{F} Done. ", [("text", "Wait."), EMPTY, ("text", " Done. ")]),
    ("hermes", tagged('{"arguments": {"a": 1}, "name": "f"}'), [A1]),
    ("hermes", tagged('{"name": "f"}'), [EMPTY]),
    ("hermes", tagged('{"name": "other", "arguments": null}'), [("other", "{}")]),
    ("hermes", tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), [A1]),
    ("hermes", tagged('{"name": "f", "arguments": {"a": 1}'), [A1]),
    ("hermes", tagged("{'name': 'f', 'arguments': {'a': 1,}}"), [A1]),
    ("hermes", tagged('[{"name": "f", "arguments": {"a": 1}}, {"name": "f"}]'), [A1, EMPTY]),
    ("hermes", F.removesuffix("call>"), [EMPTY]),
    ("hermes", tagged("{broken") + F, [("text", tagged("{broken")), EMPTY]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1', TEXT),
    ("hermes", tagged("no JSON") + tagged('{"name": 1}') + tagged('{"name": "\\ud83e"}'), TEXT),
    ("hermes", tagged('{"name": "f", "arguments": [1]}'), TEXT),
    ("hermes", tagged('{"name": "f", "arguments": {"a": ' + "[" * 80), TEXT),
    pytest.param("hermes", tagged(f'{{"name": "{"n" * 1025}"}}'), TEXT, id="long name"),
    ("hermes", "Only text <tool \n", TEXT),
    ("llama3_json", f' {{"name": "g", "parameters": {NESTED}}}', [("g", NESTED)]),
    ("llama3_json", '{"name": "f"}; {"type": "function", "name": "f"}\n', [EMPTY, EMPTY]),
    ("llama3_json", "[f(a=1), f()]", [A1, EMPTY]),
    ("llama3_json", '\x1c{"name": "f"}', TEXT),  # a strict tool's grammar allows it as text
    ("llama3_json", '{"name": "Ada", "parameters": {}}', TEXT),
    ("llama3_json", '{"name": "f", "age": 3}', TEXT),
    ("llama3_json", '{"age": 3} and {"name": "f", "parameters": {}}', TEXT),
    ("pythonic", '<|python_tag|>{"name": "f", "parameters": {"a": 1}}', [A1]),
    ("pythonic", "[f(a=__import__('os'))]", TEXT),
    ("pythonic", "[a link](there) and [f(a=1)]", TEXT),
    ("pythonic", "[f(1)]", TEXT),
    ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]', [A1]),
    ("mistral", 'So [TOOL_CALLS]f{"a": 1}', [("text", "So "), A1]),
    ("mistral", "[TOOL_CALLS] nothing to do", TEXT),
    ("qwen3_xml", xml(("s", 1), ("n", 1), ("b", True)), [("f", '{"s": "1", "n": 1, "b": true}')]),
    (
        "qwen3_xml",
        xml(("u", None), ("n", "one"), ("a", 1)),
        [("f", '{"u": null, "n": "one", "a": 1}')],
    ),
    (
        "qwen3_xml",
        xml(("o", {"a": None}), ("s", '"a"')),
        [("f", '{"o": {"a": null}, "s": "\\"a\\""}')],
    ),
    ("qwen3_xml", xml(("s", "a </parameter>")), [("f", '{"s": "a </parameter>"}')]),
    ("qwen3_xml", xml(("s", "a\n<parameter=z>")), [("f", '{"s": "a\\n<parameter=z>"}')]),
    (
        "qwen3_xml",
        xml(("s", "a"), ("n", 1)).replace("</parameter>\n", ""),
        [("f", '{"s": "a", "n": 1}')],
    ),
    ("qwen3_xml", xml(("a", 1)).removeprefix("<tool_call>\n"), [A1]),
    ("qwen3_xml", "Write <function=name> and then its body.", TEXT),
    ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call>", [A1]),
    ("glm47", "It starts with <tool_call> tags", TEXT),
    ("gemma4", "<|tool_call>call:f{a b:None}<tool_call|>", [("f", '{"a b":null}')]),
    ("qwen3_xml", xml(("u", "none")), [("f", '{"u": "none"}')]),
    ("minimax_m2", f"{MINIMAX}Done.", [EMPTY, ("text", "\nDone.")]),
    ("minimax_m2", f"{MINIMAX}</minimax:", [EMPTY]),
    ("kimi_k2", "<|tool_calls_section_begin|>nothing<|tool_calls_section_end|>", TEXT),
]


@pytest.mark.parametrize(("parser", "text", "parts"), CALLS)
def test_calls(parser, text, parts):
    assert read_at_every_split(text, "stop", calls=call_rules(parser)) == (
        parts or [("text", text)]
    )


THOUGHTS = [
    ("<think>\nA <b>\n\nc\n</think>\n\nD\n</think>", ["A <b>\n\nc", "D\n</think>"]),
    ("\n<think>\n\n</think>\n\nD", [None, "D"]),
    ("<think>A\n</thin", ["A\n</thin"]),
    (" <thing>", [None, " <thing>"]),
    ("<thi", [None, "<thi"]),
    (f"<think>A\n{F}\n{F}\n", ["A", None, EMPTY, EMPTY]),
    (f"<think>A\n{F}\n</think>B", [f"A\n{F}", "B"]),
    (f"<think>{F} or not. <tool_call> tags\n{F}", [f"{F} or not. <tool_call> tags", None, EMPTY]),
    ('<think><tool_call>{"name": "</think>B', ['<tool_call>{"name": "', "B"]),
    ('<think><tool_call>{"name": "g", "a": "</think>"}', ['<tool_call>{"name": "g", "a": "', '"}']),
]


@pytest.mark.parametrize(("text", "expected"), THOUGHTS)
def test_reasoning(text, expected):
    spans = [span for span in zip(("reasoning", "text"), expected, strict=False) if span[1]]
    rules = {"reasoning": registry.THINK, "calls": call_rules("hermes")}
    assert read_at_every_split(text, "stop", **rules) == spans + expected[2:]


def test_a_call_in_a_thought_that_is_cut_off_is_only_a_thought():
    rules = {"reasoning": registry.THINK, "calls": call_rules("hermes")}
    assert read_at_every_split(f"<think>{F}", "length", **rules) == [("reasoning", F)]


def test_harmony_keeps_the_order_of_its_messages():
    messages = [
        "<|channel|>analysis<|message|>A",
        "<|channel|>commentary<|message|>B",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "\\"<|end|>"}',
        "<|channel|>analysis to=python code<|message|>C",
        "<|channel|>final D",
    ]
    rules = {"reasoning": registry.HARMONY, "calls": call_rules("openai")}
    assert read_at_every_split("<|end|><|start|>assistant".join(messages), "stop", **rules) == [
        *(("reasoning", "A"), ("text", "B"), ("f", '{"s": "\\"<|end|>"}')),
        *(("reasoning", "C"), ("text", "D")),
    ]


@pytest.mark.parametrize("kind", registry.CALL_FORMATS, ids=lambda kind: kind.names[0])
def test_a_long_string_streams_before_it_ends(kind):
    text = kind.write([("f", {"s": "x" * 2 * HELD_CHARS + "END"})])
    parser = ToolCallParser(CallRules(kind, TOOLS))
    early = text.index("x" * 9) + HELD_CHARS // 2
    assert parser.feed(text[:early]) == []
    (delta,) = parser.feed(text[early : text.index("END")])
    assert (delta.name, delta.arguments.count("x")) == ("f", 2 * HELD_CHARS)


def test_an_answer_in_json_does_not_wait_for_its_end():
    parts = ToolCallParser(call_rules("llama3_json")).feed('{"age": 3')
    assert parts == [Span("text", '{"age": 3')]


@pytest.mark.parametrize("kind", registry.CALL_FORMATS, ids=lambda kind: kind.names[0])
def test_damaged_replies_parse_the_same_however_they_are_split(kind):
    rng = random.Random(kind.sign)
    reasoning = registry.HARMONY if kind is registry.HARMONY_CALLS else registry.THINK
    good = kind.write([("f", {"s": "a\n'\\ é", "o": {"a": [1.5, None]}}), ("g", {"n": 1})])
    scraps = [*kind.markers, *reasoning.markers, *"\"'\\\n {}[],:", "\\u", good]
    rules = TextRules(reasoning=reasoning, calls=CallRules(kind, TOOLS))
    for _ in range(150):
        text = rng.choice(["", reasoning.opener]) + good
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *scraps]) + text[at + rng.choice([0, 1, 9]) :]
        finish = rng.choice(["stop", "length"])
        whole = read([text], finish, rules)
        assert read(list(text), finish, rules) == whole, text
        for name, arguments in whole:
            if name not in ("text", "reasoning") and len(arguments) <= HELD_CHARS:
                assert isinstance(json.loads(arguments), dict), text


@pytest.mark.parametrize(
    "value",
    ["a'b\"c", "\x00\x7f\n\t\\d", "\U0001f98a\xa0", [(1, -2.5e-7), None, True], {"a": {}}, 10**30],
)
def test_python_and_json_literals(value):
    expected = json.loads(json.dumps(value))
    assert json.loads(as_json(repr(value))) == json.loads(as_json(ascii(value))) == expected
    for text in (json.dumps(value), json.dumps(value, indent=2, ensure_ascii=False)):
        assert as_json(text) == text


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"\ud83e", "\ufffd"),
        (r"\udd8a\ud83e\n", "\ufffd\ufffd\n"),
        (r"\ud83e\ud83e\udd8a", "\ufffd\U0001f98a"),
        (r"\ud83e\u0041\U0000d83e", "\ufffdA\ufffd"),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced(written, meant):
    text = tagged(f'{{"name": "f", "arguments": {{"s": "{written}"}}}}')
    ((_, arguments),) = read_at_every_split(text, "stop", calls=call_rules("hermes"))
    assert json.loads(arguments) == {"s": meant}


@pytest.mark.parametrize("kind", registry.CALL_FORMATS, ids=lambda kind: kind.names[0])
@pytest.mark.parametrize("stop", [(), ("END",)])
def test_a_long_call_that_is_not_finished_does_not_end_in_tool_calls(kind, stop):
    text = kind.write([("f", {"s": "x" * 2 * HELD_CHARS + "END"})])
    rules = TextRules(calls=CallRules(kind, TOOLS), stop=stop)
    piece = whole_piece([text if stop else text.partition("END")[0]], "stop", rules)
    assert (len(piece.calls), piece.finish) == (1, "stop")


@pytest.mark.parametrize(("ending", "stop"), [('"}', ("}!",)), ('", "n": [', ())])
def test_harmony_puts_no_reasoning_inside_a_call(ending, stop):
    arguments = '{"s": "' + "x" * HELD_CHARS + ending
    messages = [
        f"<|channel|>commentary to=functions.f<|message|>{arguments}",
        "<|channel|>analysis<|message|>A",
        "<|channel|>final<|message|>1",
    ]
    rules = TextRules(reasoning=registry.HARMONY, calls=call_rules("openai"), stop=stop)
    parts = read(list("<|end|><|start|>assistant".join(messages)), "stop", rules)
    assert parts == [("f", arguments), ("reasoning", "A"), ("text", "1")]


class CountedList(list):
    reads = 0

    def __iter__(self):
        CountedList.reads += len(self)
        return super().__iter__()


def test_a_huge_schema_is_not_read_over_and_over_for_one_argument():
    schema = {
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/big"}] * 100}},
        "$defs": {"big": {"type": "string", "enum": CountedList(map(str, range(10_000)))}},
    }
    rules = CallRules(call_rules("qwen3_xml").format, {"f": Tool("f", schema)})
    (call,) = ToolCallParser(rules).feed(xml(("a", "b")), "stop")
    assert json.loads(call.arguments) == {"a": "b"}
    assert CountedList.reads <= 30_000


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_long_value_is_read_as_a_short_one_is(write):
    value = [{"a": None}] * 1000
    assert as_json(f" {write(value)}\n") == json.dumps(value)
