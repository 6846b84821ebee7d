"""Writes llguidance grammars for structured answers and for tool calls."""

import json
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from kvrelay.proxy.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from kvrelay.proxy.text.tool_calls import CALL_CLOSE, CALL_OPEN, CallFormat

Part = dict[str, Any]  # one entry of llguidance's list of grammars

MAX_FORCED_CALLS = 16

_ANY_TEXT = "/(?s:.*)/"
_LLAMA_CALL_TOKEN = "<|python_tag|>"


@dataclass(slots=True, frozen=True)
class CallGrammar:
    format: CallFormat
    arguments: dict[str, Part]  # by the tool's name
    required: bool
    parallel: bool


def regex_part(pattern: str) -> Part:
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"}


def choice_part(choices: list[str]) -> Part:
    # One terminal, not a rule for each: the parser allows only so many rules at one position.
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, choices))}"}


def lark_part(source: str) -> Part:
    return {"lark_grammar": source}


def compose(
    answer: Part | None, calls: CallGrammar | None, thinking: Thinking, added: dict[str, int]
) -> str:
    """The grammar of a whole reply: any reasoning, then an answer or calls.

    `added` is the tokenizer's added tokens. A tag that is one of them is matched by its id.
    """
    if answer is not None and calls is None and thinking == "off":
        return _serialise([answer])
    parts, rules, replies = [], [], []
    if answer is not None:
        parts.append({**answer, "name": "answer"})
        replies.append("@answer")
    if calls is not None:
        parts += [{**part, "name": f"tool{i}"} for i, part in enumerate(calls.arguments.values())]
        write = _hermes_rules if calls.format == "hermes" else _llama_rules
        rules += write(calls, added, free_text=answer is None and not calls.required)
        replies.append("calls")
    opening = ""
    if thinking != "off":
        rules.append(_text_through("thought", THINK_CLOSE, added))
        opening = r"thought /\n\n?/?"
        if thinking == "possible":
            opening = f"({_marker(THINK_OPEN, added)} {opening})?"
    start = f"start: {opening} ({' | '.join(replies)})"
    return _serialise([{"lark_grammar": "\n".join([start, *rules])}, *parts])


def _hermes_rules(calls: CallGrammar, added: dict[str, int], *, free_text: bool) -> list[str]:
    rules = [_call_rule(calls, "arguments"), rf'rest: "\n" call "\n" {_marker(CALL_CLOSE, added)}']
    if free_text:
        lead = _text_through("lead", CALL_OPEN, added)
        return [*rules, lead, f"calls: (lead rest)* {_ANY_TEXT}"]
    tagged = f"{_marker(CALL_OPEN, added)} rest"
    more = rf' ("\n" {tagged}){{0,{MAX_FORCED_CALLS - 1}}}' if calls.parallel else ""
    return [*rules, f"calls: {tagged}{more}"]


def _llama_rules(calls: CallGrammar, added: dict[str, int], *, free_text: bool) -> list[str]:
    # One call only: Llama 3's templates refuse a message that holds more when it is sent back.
    tag = f"{_marker(_LLAMA_CALL_TOKEN, added)}? " if _LLAMA_CALL_TOKEN in added else ""
    text = r" | /\s*[^{\s](?s:.*)/" if free_text else ""
    return [_call_rule(calls, "parameters"), f"calls: {tag}call{text}"]


def _call_rule(calls: CallGrammar, key: str) -> str:
    heads = [f'{{"name": {_literal(name)}, "{key}": ' for name in calls.arguments]
    return "call: " + " | ".join(f'{_literal(head)} @tool{i} "}}"' for i, head in enumerate(heads))


def _text_through(rule: str, marker: str, added: dict[str, int]) -> str:
    lazy = "" if marker in added else "[lazy]"
    return f"{rule}{lazy}: {_ANY_TEXT} {_marker(marker, added)}"


def _marker(text: str, added: dict[str, int]) -> str:
    return f"<[{added[text]}]>" if text in added else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _serialise(parts: list[Part]) -> str:
    return json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))
