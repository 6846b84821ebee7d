"""Turns a chat request into the text of its prompt."""

import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.proxy.api.parsing import check_nesting, parse_embedded
from kvrelay.proxy.api.requests import ChatRequest, EarlierCall, Message, TextPart
from kvrelay.proxy.text import effort
from kvrelay.proxy.text.formats.reasoning import Thinking
from kvrelay.proxy.text.history import REASONING_KEYS, Arguments, Json
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.template import ChatTemplate


@dataclass(slots=True, frozen=True)
class ChatPrompt:
    text: str
    thinking: Thinking


def chat_prompt(request: ChatRequest, template: ChatTemplate, *, constrained: bool) -> ChatPrompt:
    """When a grammar has `constrained` the reply, the model thinks only if asked to."""
    continuing = bool(request.continue_final_message)
    if continuing and request.add_generation_prompt:
        raise InvalidRequest("cannot be used with add_generation_prompt", "continue_final_message")
    variables = _variables(request, template)
    skip_thinking = request.reasoning_effort == "none" or constrained
    skip_thinking &= not effort.is_on(variables)
    if skip_thinking:
        variables |= effort.switch(False)
    for i, tool in enumerate(request.tools or ()):
        check_nesting(tool.function.parameters, f"tools[{i}].function.parameters")
    # `strict` is for the server. Left out, a tool has the same tokens in every dialect.
    tools = [
        msgspec.to_builtins(replace(tool.function, strict=None))
        for tool in request.tools or ()
        if request.tool_choice != "none"
    ]
    messages = [_plain(message, f"messages[{i}]") for i, message in enumerate(request.messages)]
    variables["add_generation_prompt"] = (
        not continuing and request.add_generation_prompt is not False
    )
    variables["continue_final_message"] = continuing
    text = template.render(messages, tools, variables)
    thinking = template.thinking(text, messages[-1]["content"] if continuing else None)
    if (
        skip_thinking
        and thinking == "possible"
        and not (template.reasoning and template.reasoning.always)
    ):
        thinking = "off"
    return ChatPrompt(text, thinking)


def _variables(request: ChatRequest, template: ChatTemplate) -> Json:
    variables = dict(request.chat_template_kwargs or {})
    check_nesting(variables, "chat_template_kwargs")
    if reserved := sorted(template.reserved & variables.keys()):
        raise InvalidRequest(f"{reserved[0]!r} is not a template's to set", "chat_template_kwargs")
    if request.reasoning_effort:
        variables = template.effort.variables(request.reasoning_effort) | variables
    return template.defaults | variables


def _plain(message: Message, param: str) -> Json:
    """The message as chat templates expect it."""
    content = message.content
    if content is None and message.role not in ("assistant", "tool"):
        raise InvalidRequest("is required", f"{param}.content")
    if isinstance(content, list):
        content = "\n".join(p.text if isinstance(p, TextPart) else p.refusal for p in content)
    calls = [_plain_call(call, f"{param}.tool_calls") for call in message.tool_calls or ()]
    optional = {
        "name": message.name,
        REASONING_KEYS[0]: message.reasoning_content or message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or message.refusal or "",
        **{key: value for key, value in optional.items() if value},
    }


def _plain_call(call: EarlierCall, param: str) -> Json:
    arguments: Any = call.function.arguments or {}
    check_nesting(arguments, param)
    if isinstance(arguments, str):
        with contextlib.suppress(InvalidRequest):  # a call that was cut short is not JSON
            if isinstance(parsed := parse_embedded(arguments, param), dict):
                arguments = Arguments(parsed, arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}
