"""Rewrites a conversation so that a template shows all of it to the model.

Templates differ in what they refuse or silently drop. `Abilities.of` finds that by rendering small
conversations, and `fit` then changes only what this template would not take.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from kvrelay.proxy.text.formats.call_format import CallFormat
from kvrelay.proxy.text.formats.json_calls import dumps

Json = dict[str, Any]
Render = Callable[..., str]  # messages, and variables; gives nothing where the template refuses

# Templates look for reasoning under any of these.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# A small model copies a result that stands in tags, and without the last line it calls again.
_RESULT = "The function {} returned: {}"
_AFTER_RESULTS = "If that is enough, now answer in plain text."
_MAX_REPAIRED_CHARS = 1 << 20  # the parser holds the GIL
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOL = {"name": "offered", "description": "Does nothing.", "parameters": _PARAMETERS}


@dataclass(slots=True, frozen=True)
class Arguments:
    """A call's arguments that came as JSON text. Some templates take the one, some the other."""

    parsed: Json
    text: str


@dataclass(slots=True, frozen=True, kw_only=True)
class Abilities:
    """What a template shows to the model."""

    tools: bool
    bare_tools: bool  # with no description or parameters
    calls: bool  # and their results
    arguments_as_text: bool  # it takes them only as a string
    parallel_calls: bool
    text_beside_reasoning: bool  # in a message with calls
    user_after_result: bool
    system: bool
    second_system: bool
    late_system: bool
    repeated_role: bool
    empty_reply: bool
    written_call: str  # its rendering of a call to `probe`, with tools

    @staticmethod
    def of(render: Render) -> "Abilities":
        def shows(*messages: Json, **variables: Any) -> bool:
            text = render(list(messages), **variables)
            return all(one["content"] in text for one in messages) and bool(text)

        def say(role: str, number: int = 0) -> Json:
            return {"role": role, "content": f"kvrelay {role} {number}"}

        def use_tools(count: int, arguments: Any, **fields: str) -> list[Json]:
            ids = [f"probe000{number}" for number in range(count)]
            function = {"name": "probe", "arguments": arguments}
            calls = [{"id": one, "type": "function", "function": function} for one in ids]
            results = [
                {**say("tool", number), "tool_call_id": one, "name": "probe"}
                for number, one in enumerate(ids)
            ]
            reply = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
            return [user, reply, *results]

        user, reply, system = say("user"), say("assistant"), say("system")
        offer = {"tools": [{"type": "function", "function": _TOOL}]}
        takes_tools = "offered" in render([user], **offer)
        offer = offer if takes_tools else {}
        arguments: Any = {"key": "kvrelay value"}
        written = render(use_tools(1, arguments), **offer)
        if as_text := ("kvrelay value" not in written or repr(arguments) in written):
            arguments = json.dumps(arguments)
            written = render(use_tools(1, arguments), **offer) or written
        with_calls = (written, render(use_tools(1, arguments, content="So."), **offer))
        both = dict.fromkeys((*REASONING_KEYS, "content"), "So.")
        bare = [{"type": "function", "function": {"name": "offered"}}]
        return Abilities(
            tools=takes_tools,
            bare_tools=bool(render([user], tools=bare)),
            calls=all("kvrelay value" in text and "kvrelay tool" in text for text in with_calls),
            arguments_as_text=as_text,
            parallel_calls=render(use_tools(2, arguments), **offer).count("kvrelay value") == 2,
            text_beside_reasoning=bool(render(use_tools(1, arguments, **both), **offer)),
            user_after_result=shows(*use_tools(1, arguments), say("user", 1), **offer),
            system=shows(system, user),
            second_system=shows(system, say("system", 1), user),
            late_system=shows(system, user, reply, say("system", 1), say("user", 1)),
            repeated_role=shows(user, say("user", 1)),
            empty_reply=shows(user, {**reply, "content": ""}, say("user", 1)),
            written_call=written,
        )


def fit(messages: list[Json], can: Abilities, call_format: CallFormat) -> list[Json]:
    """Each call's arguments come as an object, as `Arguments`, or as text that is no object."""
    messages = _with_fitting_calls(messages, can, call_format)
    if not can.calls:
        messages = _calls_as_text(messages, call_format)
    elif not can.parallel_calls:
        messages = _one_call_a_turn(messages)
    turns: list[tuple[Json, list[str]]] = []
    for place, message in enumerate(messages):
        last = turns[-1][0] if turns else {"role": None}
        joins = False
        if message["role"] == "system":
            leading = last["role"] in (None, "system") and len(turns) <= place
            if not (can.system if leading else can.late_system):
                message, joins = {**message, "role": "user"}, last["role"] == "user"
            else:
                joins = last["role"] == "system" and not can.second_system
        if message["role"] == "user" and last["role"] == "tool":
            joins = can.calls and not can.user_after_result
        elif message["role"] == last["role"] in ("user", "assistant") and not can.repeated_role:
            joins = "tool_calls" not in last
        if joins:
            turns[-1] = {**message, **last}, turns[-1][1]
            turns[-1][1].append(message["content"])
        else:
            turns.append((message, [message["content"]]))
    return [_finished(turn, "\n\n".join(filter(None, texts)), can) for turn, texts in turns]


def with_instructions(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _finished(message: Json, text: str, can: Abilities) -> Json:
    reasoning = message.get(REASONING_KEYS[0])
    if "tool_calls" in message:
        if reasoning and text and not can.text_beside_reasoning:
            text, reasoning = "", f"{reasoning}\n\n{text}"
    elif message["role"] == "assistant" and not (text or can.empty_reply):
        text = " "
    return {
        **message,
        "content": text,
        **dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning),
    }


def _with_fitting_calls(messages: list[Json], can: Abilities, kind: CallFormat) -> list[Json]:
    """Ids and arguments in the template's form, and each result with its call's id and name."""
    fitted, number = [], 0
    unanswered: dict[str, list[Json]] = {}  # by the id that the client gave, last first
    for message in messages:
        if calls := message.get("tool_calls"):
            message, unanswered = {**message, "tool_calls": []}, {}
            for call in calls:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                if not (can.calls and can.arguments_as_text):
                    arguments = _as_object(arguments)
                elif isinstance(arguments, Arguments):
                    arguments = arguments.text
                elif not isinstance(arguments, str):
                    arguments = dumps(arguments)
                function = {"name": name, "arguments": arguments}
                call_id = kind.fit_id(call["id"], name, number)
                message["tool_calls"].append({**call, "id": call_id, "function": function})
                number += 1
            for call, own in zip(calls[::-1], message["tool_calls"][::-1], strict=True):
                unanswered.setdefault(call["id"], []).append(own)
        elif message["role"] == "tool":
            given = message.get("tool_call_id", "")
            if waiting := unanswered.get(given):
                call = waiting.pop()
                message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
            else:
                call_id = kind.fit_id(given, message.get("name", ""), number)
                message = {**message, "tool_call_id": call_id}
        fitted.append(message)
    return fitted


def _as_object(arguments: Json | Arguments | str) -> Json:
    """A call that was cut short keeps as much as it had."""
    if not isinstance(arguments, str):
        return arguments.parsed if isinstance(arguments, Arguments) else arguments
    try:
        parsed = len(arguments) <= _MAX_REPAIRED_CHARS and from_json(
            arguments, allow_partial="trailing-strings"
        )
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call of a message, followed by its own result."""
    fitted: list[Json] = []
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            fitted.append(message)
            continue
        results: dict[str, list[Json]] = {}
        while place < len(messages) and messages[place]["role"] == "tool":
            results.setdefault(messages[place]["tool_call_id"], []).append(messages[place])
            place += 1
        for call in calls:
            fitted.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if own := results.get(call["id"]):
                fitted.append(own.pop(0))
        fitted += [result for rest in results.values() for result in rest]
    return fitted


def _calls_as_text(messages: list[Json], call_format: CallFormat) -> list[Json]:
    """Earlier calls and their results, for a template that would drop them."""
    turns = []
    for are_results, some in itertools.groupby(messages, lambda one: one["role"] == "tool"):
        if are_results:
            results = [_RESULT.format(one.get("name", "call"), one["content"]) for one in some]
            turns.append({"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])})
            continue
        for turn in map(dict, some):
            functions = [call["function"] for call in turn.pop("tool_calls", ())]
            calls = [(function["name"], function["arguments"]) for function in functions]
            texts = (turn["content"], call_format.write(calls) if calls else "")
            turns.append({**turn, "content": call_format.lead.join(filter(None, texts))})
    return turns
