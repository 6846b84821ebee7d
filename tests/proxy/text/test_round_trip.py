"""Each format against a chat template of its models: parsing, sending back, and forced calls."""

import json
import random
from dataclasses import dataclass, field

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from kvrelay.common.protocol.grammar import load_grammar_vocabulary
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.parts import Span, append
from kvrelay.proxy.text.reasoning import ReasoningSplitter
from kvrelay.proxy.text.tool_calls import ToolCallParser
from support.api.templates import as_message, chat_for, with_results


@dataclass
class Family:
    template: str
    formats: str
    end: str  # of the model's turn; empty for the tokenizer's EOS
    fields: dict = field(default_factory=dict)  # of the request
    reasons: bool = True  # whether the template writes each of these in a message with calls
    text: bool = True
    parallel: bool = True
    arguments_as_text: bool = False


THINK = {"chat_template_kwargs": {"enable_thinking": True}}
HIGH = {"reasoning_effort": "high"}
IM, DEEPSEEK, GLM = "<|im_end|>", "<｜end▁of▁sentence｜>", "<|observation|>"
PLAIN = {"reasons": False}
SINGLE = {"text": False, "parallel": False}
FAMILIES = [
    Family("qwen2_5", "hermes none", IM, **PLAIN),
    Family("qwen3", "hermes qwen3", IM),
    Family("qwen3_thinking_2507", "hermes qwen3", IM),
    Family("qwen3_coder", "qwen3_coder none", IM, **PLAIN),
    Family("qwen3_coder_v2", "qwen3_coder none", IM, **PLAIN),
    Family("qwen3_5_think", "qwen3_coder qwen3", IM),
    Family("qwen3_8", "qwen3_coder qwen3", IM),
    Family("llama3_1", "llama3_json none", "<|eot_id|>", **PLAIN, **SINGLE),
    Family("llama3_2", "llama3_json none", "<|eot_id|>", **PLAIN, **SINGLE),
    Family("python_list", "pythonic qwen3", "<|end|>", text=False),
    Family("lfm2_2_5_v4", "lfm2 qwen3", IM),
    Family("mistral_medium_3_5", "mistral mistral", "</s>", HIGH),
    Family("mistral_list", "mistral qwen3", "<|end|>"),
    Family("mistral_ids", "mistral qwen3", "<|end|>"),
    Family("gemma4_v10", "gemma4 gemma4", "<|tool_response>", THINK, text=False),
    Family("gemma4_v3", "gemma4 gemma4", "<|tool_response>", THINK, text=False),
    Family("gptoss", "openai openai_gptoss", "<|call|>", **SINGLE),
    Family("glm4moe", "glm45 qwen3", GLM),
    Family("glm4_7", "glm47 qwen3", GLM),
    Family("minimax", "minimax_m2 qwen3", "<|end|>"),
    Family("deepseekv3_v4", "deepseek_v3 none", DEEPSEEK, **PLAIN, arguments_as_text=True),
    Family("deepseekv3_v5", "deepseek_v31 qwen3", DEEPSEEK, **PLAIN, arguments_as_text=True),
    Family("deepseekv4_1_flash", "deepseek_v41 qwen3", DEEPSEEK),
    Family("kimi", "kimi_k2 qwen3", "<|end|>"),
]
each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.template)

ASK = [{"role": "user", "content": "Do it."}]
STRINGS = [
    "Oslo",
    "",
    "42",
    "true",
    "  padded  ",
    "    if a < b:\n        print(\"x\\n\", 'y')\n\n",
    "Zürich 세계 🦊",
    '{"a": [1, 2]} <b>c</b>',
    "a long line of text, " * 20,
]
NODE = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "nodes": {"type": "array", "items": {"$ref": "#/$defs/node"}},
    },
    "required": ["label"],
    "additionalProperties": False,
}
PARAMETERS = {  # in the order of their names, as Gemma's template sorts them
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "ratio": {"type": "number"},
    "tree": {"$ref": "#/$defs/node"},
    "words": {"type": "array", "items": {"type": "string"}},
}


def tool(name, properties, strict=None, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


TOOLS = [tool("edit-file", PARAMETERS, **{"$defs": {"node": NODE}}), tool("clock", {})]


def random_message(rng, family):
    def node(depth):
        nodes = [node(depth + 1) for _ in range(rng.randrange(3 - depth))]
        return {"label": rng.choice(STRINGS), "nodes": nodes}

    def call():
        values = {
            "code": rng.choice(STRINGS),
            "count": rng.randint(-9, 10**12),
            "flag": rng.random() < 0.5,
            "note": rng.choice(STRINGS),
            "ratio": rng.choice([0.25, -1.5, 3]),
            "tree": node(0),
            "words": rng.sample(STRINGS, rng.randrange(3)),
        }
        chosen = {key: value for key, value in values.items() if rng.random() < 0.5}
        return ("edit-file", chosen) if rng.random() < 0.8 else ("clock", {})

    reasoning = rng.choice(["Plan: a < b.\n\n  Then [c] 세계.", "So."]) if family.reasons else ""
    text = rng.choice(["", "One moment.", "If a <b,\n\n  then é {c}."]) if family.text else ""
    return reasoning, text, [call() for _ in range(rng.randint(1, 3 if family.parallel else 1))]


def written(chat, family, reasoning, text, calls, ids=None):
    """The prompt, and the reply that the template makes of a message. No code of ours runs."""
    encode = (
        (lambda value: json.dumps(value, ensure_ascii=False))
        if family.arguments_as_text
        else (lambda value: value)
    )
    ids = ids or [
        f"functions.{name}:{i}" if family.template == "kimi" else f"abcdefgh{i}"
        for i, (name, _) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text}
    message["tool_calls"] = [
        {"id": one, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
        for one, (name, arguments) in zip(ids, calls, strict=True)
    ]
    message |= dict.fromkeys(("reasoning_content", "thinking") if reasoning else (), reasoning)
    variables = {**family.fields, **family.fields.get("chat_template_kwargs", {})}
    options = {"tools": TOOLS, "tokenize": False, **variables}
    prompt = chat.tokenizer.apply_chat_template(ASK, add_generation_prompt=True, **options)
    whole = chat.tokenizer.apply_chat_template(ASK + with_results(message)[:2], **options)
    assert whole.startswith(prompt)
    reply = whole[len(prompt) :]
    return reply[: reply.index(family.end if family.end in reply else chat.tokenizer.eos_token)]


def summary(reply):
    return reply.reasoning, reply.text, [(c.name, json.loads(c.arguments)) for c in reply.calls]


def parts_of(rules, pieces):
    """With the text split at any character, even inside a marker. Ids are random, and left out."""
    parts, parser = [], ToolCallParser(rules.calls)
    splitter = rules.reasoning and ReasoningSplitter(
        rules.reasoning, rules.calls, opened=rules.reasoning_opened
    )
    for text, finish in [*((piece, None) for piece in pieces), ("", "stop")]:
        for span in splitter.feed(text, finish) if splitter else [Span("text", text)]:
            for part in parser.feed(span.text) if span.kind == "text" else [span]:
                append(parts, part)
    for part in parser.feed("", "stop"):
        append(parts, part)
    return [part if isinstance(part, Span) else (part.name, part.arguments) for part in parts]


@each_family
def test_the_template_chooses_the_formats(family):
    template = chat_for(family.template).planner.template
    assert list(template.formats.values()) == family.formats.split()
    assert template.warning is None


@each_family
@pytest.mark.parametrize("count", [6, pytest.param(100, marks=pytest.mark.long)])
def test_a_message_comes_back_as_it_was_written(family, count):
    chat, rng = chat_for(family.template), random.Random(family.template)
    plan = chat.plan(ASK, tools=TOOLS, **family.fields)
    for number in range(count):
        message = random_message(rng, family)
        text = written(chat, family, *message)
        tokens = chat.encode(text)
        reply = chat.read(plan, [tokens])
        assert (summary(reply), reply.finish) == (message, "tool_calls"), text
        assert summary(chat.read(plan, [[token] for token in tokens])) == message
        whole = parts_of(plan.rules, [text])
        assert parts_of(plan.rules, text) == whole
        places = range(len(text)) if number % 10 == 0 and len(text) < 900 else ()
        for cut in (*places, *rng.sample(range(len(text)), 10)):
            assert parts_of(plan.rules, [text[:cut], text[cut:]]) == whole

        again = chat.prompt(ASK + with_results(as_message(reply)), tools=TOOLS, **family.fields)
        own = written(chat, family, *message, ids=[call.id for call in reply.calls])
        assert again.startswith(plan.texts[0] + own)
        assert all(f"result {place}" in again for place in range(len(reply.calls)))


@each_family
def test_a_reply_that_max_tokens_cuts_anywhere_is_taken_back(family):
    chat = chat_for(family.template)
    plan = chat.plan(ASK, tools=TOOLS, **family.fields)
    calls = [("edit-file", {"code": "é\n" * 99, "tree": {"label": "a"}}), ("clock", {})]
    calls = calls[: 2 if family.parallel else 1]
    tokens = chat.encode(written(chat, family, "So." * family.reasons, "", calls))
    unfinished = 0
    for length in sorted({*range(1, 40), *range(40, len(tokens), 13), *range(len(tokens))[-50:]}):
        reply = chat.read(plan, [tokens[:length]], "length")
        assert reply.finish == "length"
        for call, (name, arguments) in zip(reply.calls, calls, strict=False):
            assert call.name == name
            try:
                assert json.loads(call.arguments) == arguments
            except json.JSONDecodeError:
                unfinished += 1
                assert len(call.arguments) > 256
        again = chat.prompt(ASK + with_results(as_message(reply)), tools=TOOLS, **family.fields)
        assert not reply.calls or "é" in again
    assert unfinished


def matcher_for(chat, plan):
    if not hasattr(chat, "grammar_vocabulary"):
        chat.grammar_vocabulary = load_grammar_vocabulary(chat.model)
    return LLMatcher(chat.grammar_vocabulary, plan.prompts[0].sampling.grammar, log_level=0)


STRICT = [
    tool(
        "book",
        {
            "city": {"type": "string", "minLength": 1, "maxLength": 5},
            "day": {"type": "string", "format": "date"},
            "either": {"type": ["string", "integer"], "minimum": 10, "maxLength": 2},
            "gate": {"type": "string", "pattern": "^[A-C][0-9]$"},
            "kind": {"enum": ["a", "a b", "1", None]},
            "pair": {"type": "array", "prefixItems": [{"type": "boolean"}], "items": False},
            "seats": {"type": "array", "items": {"$ref": "#/$defs/seat"}, "maxItems": 2},
            "tags": {"type": "object", "additionalProperties": {"const": 1}},
        },
        strict=True,
        required=["city", "kind"],
        **{
            "$defs": {
                "seat": {
                    "type": "object",
                    "properties": {
                        "free": {"type": "boolean"},
                        "row": {
                            "anyOf": [
                                {"type": "integer", "minimum": 1, "maximum": 9},
                                {"type": "null"},
                            ]
                        },
                        "side": {"const": "left"},
                    },
                    "required": ["row"],
                    "additionalProperties": False,
                }
            }
        },
    ),
    tool("book_all", {}, strict=True),
]


def random_walk(chat, matcher, rng, start=""):
    """Tokens that the masks allow, or None if the reply does not end soon."""
    tokens, texts = list(chat.encode(start)), chat.planner.vocabulary.token_bytes
    assert matcher.consume_tokens(tokens)
    while not matcher.is_stopped() and len(tokens) < 400:
        if matcher.is_accepting() and rng.random() < 0.5:
            break
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        allowed = [token for token in allowed if token not in chat.model.eos_token_ids]
        if not allowed:
            break
        marks = [token for token in allowed if not texts[token][-1:].isalnum()]
        control = [token for token in allowed if token in chat.planner.vocabulary.special]
        tokens.append(rng.choice(rng.choice([allowed, marks or allowed, control or allowed])))
        matcher.consume_token(tokens[-1])
        assert not matcher.is_error(), matcher.get_error()
    return tokens if matcher.is_accepting() else None


@each_family
@pytest.mark.parametrize(
    ("count", "spelled"),
    [(4, False), *(pytest.param(30, one, marks=pytest.mark.long) for one in (False, True))],
)
def test_grammars_take_the_models_own_syntax_and_give_only_valid_calls(family, count, spelled):
    chat, rng = chat_for(family.template, spelled=spelled), random.Random(family.template)
    strict = [{**one, "function": {**one["function"], "strict": True}} for one in TOOLS]
    fields = family.fields or (THINK if family.reasons else {})
    forced = matcher_for(chat, chat.plan(ASK, tools=TOOLS, tool_choice="required", **fields))
    free = matcher_for(chat, chat.plan(ASK, tools=strict, **fields))
    # This template shows earlier lists as Python prints them, while the model writes JSON.
    for _ in range(0 if family.template == "qwen3_coder_v2" else count):
        reasoning, text, calls = random_message(rng, family)
        for matcher, lead in ((forced.deep_copy(), ""), (free.deep_copy(), text)):
            tokens = chat.encode(written(chat, family, reasoning, lead, calls))
            taken = sum(matcher.consume_token(token) for token in tokens)
            assert matcher.is_accepting(), (chat.tokenizer.decode(tokens), taken)

    plan = chat.plan(ASK, tools=STRICT, tool_choice="required")
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in STRICT}
    # Chance would never spell the end of reasoning that cannot be turned off.
    start = "</think>" if spelled and family.template == "qwen3_thinking_2507" else ""
    walks = (random_walk(chat, matcher_for(chat, plan), rng, start) for _ in range(3 * count))
    replies = [(chat.read(plan, [tokens]), tokens) for tokens in walks if tokens]
    assert len(replies) >= count
    for reply, tokens in replies:
        assert reply.calls and not reply.text, chat.tokenizer.decode(tokens)
        for name, arguments in summary(reply)[2]:
            jsonschema.validate(arguments, schemas[name])
    chat.planner.close()


@pytest.mark.parametrize(
    ("template", "header", "string"),
    [
        ("qwen2_5", "", "<tool_call>{'name': 'clock'}</tool_call>"),
        ("qwen3_coder", "", "<function=clock></function>"),
        ("llama3_1", "", "<|python_tag|>"),
        ("gptoss", "<|channel|>final<|message|>", "<|end|> to=functions.clock<|message|>{}"),
    ],
)
def test_markers_in_an_answer_in_a_format_are_text(template, header, string):
    chat = chat_for(template, spelled=True)
    plan = chat.plan(ASK, tools=TOOLS, response_format={"type": "json_object"})
    answer = json.dumps({"a": string})
    tokens, matcher = chat.encode(header + answer), matcher_for(chat, plan)
    assert matcher.consume_tokens(tokens) and matcher.is_accepting()
    assert summary(chat.read(plan, [tokens])) == ("", answer, [])
    chat.planner.close()


def test_harmony_refuses_a_name_that_its_header_would_cut():
    with pytest.raises(InvalidRequest, match="cannot be written"):
        chat_for("gptoss").plan(ASK, tools=[tool("a b", {})])


@pytest.mark.parametrize("key", ["age", "name", "named"])
def test_a_format_beside_calls_with_no_marker_allows_both(key):
    chat = chat_for("llama3_1")
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    plan = chat.plan(ASK, tools=TOOLS, guided_json=schema)
    answer, call = json.dumps({key: "Ada"}), '{"name": "clock", "parameters": {}}'
    for text, expected in ((answer, ("", answer, [])), (call, ("", "", [("clock", {})]))):
        tokens, matcher = chat.encode(text), matcher_for(chat, plan)
        assert matcher.consume_tokens(tokens) and matcher.is_accepting()
        assert summary(chat.read(plan, [tokens])) == expected
    chat.planner.close()
