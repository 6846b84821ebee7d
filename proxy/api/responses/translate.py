"""Translates a request and its conversation into the neutral request."""

import itertools
from typing import Any

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.neutral import AssistantParts
from kvrelay.proxy.api.parsing import refuse
from kvrelay.proxy.api.requests import (
    AllowedTools,
    ChatRequest,
    Function,
    FunctionName,
    Message,
    NamedSchema,
    NamedTool,
    RefusalPart,
    ResponseFormat,
    SamplingFields,
    TextPart,
    Tool,
    ToolChoice,
)
from kvrelay.proxy.api.responses.items import (
    Content,
    FunctionCallItem,
    FunctionOutputItem,
    Item,
    MessageItem,
    ReasoningItem,
    reasoning_of,
    text_of,
)
from kvrelay.proxy.api.responses.nested import check_type, decode_tool
from kvrelay.proxy.api.responses.requests import (
    LOGPROBS,
    ResponsesRequest,
    ResponsesToolChoice,
    TextFormat,
    ToolSelector,
)
from kvrelay.proxy.api.unsupported import Neutral
from kvrelay.proxy.text.invalid import InvalidRequest

# The dialect's names for neutral fields. A tool has no `function` level here, so its path is cut.
FIELD_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "tool_choice": "tool_choice",
    "tools": "tools",
}
_SAME_FIELDS = (
    *(name for name in SamplingFields.__struct_fields__ if name != "max_tokens"),
    *("cache_salt", "chat_template_kwargs", "include_reasoning", "model", "parallel_tool_calls"),
    *("priority", "request_id", "stream", "top_logprobs"),
)
# Fields inside others, each with the only values that it may have beside null.
_OPTIONS: dict[str, Neutral] = {
    "reasoning": {
        "context": ("auto", "current_turn"),
        "experimental": ({},),
        "generate_summary": ("auto", "detailed"),
        "mode": ("standard",),
        "summary": ("auto", "detailed"),
    },
    "stream_options": {"continuous_usage_stats": (False,), "include_obfuscation": (False,)},
    "text": {"verbosity": ("medium",)},
}
_TOOL_OPTIONS: Neutral = {
    "allowed_callers": (["direct"],),
    "async": (False,),
    "defer_loading": (False,),
    "output_schema": (),
}


def to_chat(request: ResponsesRequest, items: list[Item]) -> ChatRequest:
    for outer, options in _OPTIONS.items():
        for name, allowed in options.items():
            _only(getattr(getattr(request, outer), name, None), allowed, f"{outer}.{name}")
    return ChatRequest(
        **{name: getattr(request, name) for name in _SAME_FIELDS},
        messages=_messages(request, items),
        max_tokens=request.max_output_tokens,
        logprobs=bool(request.top_logprobs) or LOGPROBS in (request.include or ()),
        tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(request.tools or ())] or None,
        tool_choice=(
            _tool_choice(request.tool_choice)
            if isinstance(request.tool_choice, ResponsesToolChoice)
            else request.tool_choice
        ),
        response_format=_response_format(request.text.format if request.text else None),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
    )


def _only(value: object, allowed: tuple[object, ...], param: str) -> None:
    refuse({param: value}, {param: allowed})


def _messages(request: ResponsesRequest, items: list[Item]) -> list[Message]:
    messages = []
    if request.instructions:
        messages.append(Message(role="system", content=request.instructions))
    for written, group in itertools.groupby(items, _is_the_assistants):
        run = list(group)
        messages += [_assistant_turn(run)] if written else map(_message, run)
    if not messages:
        raise InvalidRequest("is required", "input")
    if len(messages) > limits.MAX_MESSAGES:
        message = f"the conversation has more than {limits.MAX_MESSAGES} messages"
        raise InvalidRequest(message, "input")
    if request.reasoning and request.reasoning.context == "current_turn":
        asked = max((i for i, one in enumerate(messages) if one.role == "user"), default=0)
        for earlier in messages[:asked]:
            earlier.reasoning_content = None
    return messages


def _is_the_assistants(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, FunctionOutputItem)


def _assistant_turn(items: list[Item]) -> Message:
    parts = AssistantParts()
    for item in items:
        if isinstance(item, MessageItem):
            content = item.content
            parts.texts += [content] if isinstance(content, str) else map(text_of, content)
        elif isinstance(item, ReasoningItem):
            parts.thoughts.append(reasoning_of(item))
        elif isinstance(item, FunctionCallItem):
            parts.add_call(item.call_id, item.name, item.arguments)
    return parts.message()


def _message(item: Item) -> Message:
    if isinstance(item, MessageItem):
        return Message(role=item.role, content=_content(item.content))
    assert isinstance(item, FunctionOutputItem)
    content = _content(item.output)
    return Message(role="tool", content=content, tool_call_id=item.call_id, name=item.name)


def _content(content: str | list[Content]) -> str | list[TextPart | RefusalPart]:
    return content if isinstance(content, str) else [TextPart(text_of(part)) for part in content]


def _tool(fields: dict[str, Any], param: str) -> Tool:
    tool = decode_tool(fields, param)
    for name, allowed in _TOOL_OPTIONS.items():
        _only(fields.get(name), allowed, f"{param}.{name}")
    function = Function(
        name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict
    )
    return Tool(type="function", function=function)


def _tool_choice(choice: ResponsesToolChoice) -> ToolChoice:
    check_type(choice.type, ("function", "allowed_tools"), "tool_choice")
    for name in ("mode", "tools") if choice.type == "function" else ("name",):
        _only(getattr(choice, name), (), f"tool_choice.{name}")
    if choice.type == "function":
        return ToolChoice(type="function", function=_function_name(choice, "tool_choice"))
    if choice.mode is None or choice.tools is None:
        raise InvalidRequest("is required", f"tool_choice.{'tools' if choice.mode else 'mode'}")
    tools = [
        NamedTool(type="function", function=_function_name(tool, f"tool_choice.tools[{i}]"))
        for i, tool in enumerate(choice.tools)
    ]
    allowed = AllowedTools(mode=choice.mode, tools=tools)
    return ToolChoice(type="allowed_tools", allowed_tools=allowed)


def _function_name(selector: ToolSelector, param: str) -> FunctionName:
    check_type(selector.type, ("function",), param)
    if selector.name is None:
        raise InvalidRequest("is required", f"{param}.name")
    return FunctionName(selector.name)


def _response_format(wanted: TextFormat | None) -> ResponseFormat | None:
    if wanted is None:
        return None
    if wanted.type != "json_schema":
        _only(wanted.schema, (), "text.format.schema")
        return ResponseFormat(type=wanted.type)
    for name in ("name", "schema"):
        if getattr(wanted, name) is None:
            raise InvalidRequest("is required", f"text.format.{name}")
    return ResponseFormat(type="json_schema", json_schema=NamedSchema(schema=wanted.schema))
