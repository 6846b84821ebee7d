"""Writes llguidance grammars for structured answers and for tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay.proxy.text.formats.call_format import CallFormat
from kvrelay.proxy.text.formats.lark import Lark, Part, literal, regex, serialise
from kvrelay.proxy.text.formats.reasoning import ReasoningFormat, Thinking
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.invalid import InvalidRequest


@dataclass(slots=True, frozen=True)
class CallGrammar:
    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool


def regex_part(pattern: str) -> Part:
    return {"lark_grammar": f"start: {regex(pattern)}"}


def choice_part(choices: list[str]) -> Part:
    # One terminal, not a rule for each: the parser allows only so many rules at one position.
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"}


def lark_part(source: str) -> Part:
    return {"lark_grammar": source}


def compose(
    answer: Part | None,
    calls: CallGrammar | None = None,
    reasoning: ReasoningFormat | None = None,
    thinking: Thinking = "off",
    control_tokens: Mapping[str, int] | None = None,
) -> str:
    """The grammar of a whole reply: any reasoning, then an answer or calls.

    A marker that is one of `control_tokens` is matched by its id.
    """
    reasoning = None if thinking == "off" else reasoning
    if answer is not None and calls is None and reasoning is None:
        return serialise([answer])
    lark, replies = Lark(control_tokens or {}), []
    if answer is not None:
        rule = lark.part(answer)
        replies.append(reasoning.answer_grammar(lark, rule) if reasoning else rule)
    if calls is not None:
        call = lark.either([_call_rule(lark, calls.format, tool) for tool in calls.tools])
        free_text = answer is None and not calls.required
        replies.append(
            calls.format.grammar(lark, call, parallel=calls.parallel, free_text=free_text)
        )
    opening = reasoning.grammar(lark, thinking) if reasoning else ""
    return lark.serialised(f"{opening} {lark.either(replies)}")


def _call_rule(lark: Lark, call_format: CallFormat, tool: Tool) -> str:
    try:
        return call_format.call_grammar(lark, tool)
    except InvalidRequest as error:
        raise InvalidRequest(f"the tool {tool.name!r}: {error.reason}", "tools") from None
    except RecursionError:
        raise InvalidRequest(f"the tool {tool.name!r} is too complex to compile", "tools") from None
