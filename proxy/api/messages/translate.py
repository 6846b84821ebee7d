"""Parses a body, and translates it to the neutral request."""

import re
from typing import TypeVar

import msgspec

from kvrelay.proxy.api.errors import THREAD_UNSUPPORTED
from kvrelay.proxy.api.messages.requests import (
    ClientTool,
    CountTokensRequest,
    MessagesRequest,
    OutputConfig,
    SystemTurn,
    ToolUseChoice,
)
from kvrelay.proxy.api.messages.turns import neutral_messages
from kvrelay.proxy.api.parsing import BodyParser, check_nesting
from kvrelay.proxy.api.requests import (
    ChatRequest,
    Effort,
    Function,
    FunctionName,
    NamedSchema,
    ResponseFormat,
    Tool,
    ToolChoice,
)
from kvrelay.proxy.text.invalid import InvalidRequest

Body = TypeVar("Body", bound=CountTokensRequest)

# What to add when a `type` is refused, by the list or the field that it is in.
_TYPE_HINTS = {
    "content": "Blocks may be text, a user's tool_result, and an assistant's tool_use, thinking "
    "and redacted_thinking. A tool_result holds only text",
    "system": "System blocks are text",
    "tools": "A tool must be the client's own, with an input_schema",
    "edits": "The only edit is clear_thinking_20251015",
}
_MEDIUM_BUDGET_TOKENS, _HIGH_BUDGET_TOKENS = 4096, 16384


def parse(parser: BodyParser[Body], data: bytes) -> tuple[Body, ChatRequest]:
    try:
        request = parser.parse(data)
    except InvalidRequest as error:
        raise _as_refusal(error) from None
    chat = _prompt_fields(request)
    if isinstance(request, MessagesRequest):
        chat.max_tokens, chat.stream = request.max_tokens, request.stream
        chat.temperature, chat.top_p, chat.top_k = request.temperature, request.top_p, request.top_k
        chat.seed, chat.priority = request.seed, request.priority
        chat.stop, chat.cache_salt = request.stop_sequences, request.cache_salt
    return request, chat


def _as_refusal(error: InvalidRequest) -> InvalidRequest:
    """The error, with what a client may send instead."""
    param = error.param or ""
    if param == "thread":
        reason = "not supported; send the whole conversation in each request"
        return InvalidRequest(reason, param, THREAD_UNSUPPORTED)
    if error.code != "unsupported_parameter":
        return error
    holder = re.search(r"(\w+)\[\d+\]\.type$", param)
    hint = holder and _TYPE_HINTS.get(holder[1])
    return InvalidRequest(f"{error.reason}. {hint}", param, error.code) if hint else error


def _prompt_fields(request: CountTokensRequest) -> ChatRequest:
    chat = ChatRequest(
        model=request.model,
        messages=neutral_messages(request),
        tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(request.tools or ())] or None,
        response_format=_response_format(request),
        reasoning_effort=_effort(request),
        chat_template_kwargs=request.chat_template_kwargs,
    )
    if request.tool_choice is not None:
        _choose_tools(chat, request.tool_choice)
    if chat.messages and chat.messages[-1].role == "assistant":
        _prefill(chat)
    if not chat.messages:
        raise InvalidRequest("has no content", "messages")
    return chat


def _prefill(chat: ChatRequest) -> None:
    """The model continues a last turn that is the assistant's."""
    last = chat.messages[-1]
    if last.tool_calls:
        raise InvalidRequest("ends with a tool_use that has no tool_result", "messages")
    if last.content and chat.response_format:
        raise InvalidRequest(
            "cannot end with the assistant's turn when the output has a format", "messages"
        )
    if last.content:
        chat.continue_final_message = True
    elif last.reasoning_content:
        raise InvalidRequest(
            "ends with the assistant's turn, which has thinking but no text to continue", "messages"
        )
    else:
        chat.messages.pop()


def _tool(tool: ClientTool, param: str) -> Tool:
    if tool.defer_loading:
        raise InvalidRequest(
            "not supported, as there is no tool search; it may only be false or null",
            f"{param}.defer_loading",
            "unsupported_parameter",
        )
    description = tool.description
    if tool.input_examples:
        check_nesting(tool.input_examples, f"{param}.input_examples")
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\nExample inputs: {examples}".lstrip("\n")
    function = Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
    return Tool(type="function", function=function)


def _choose_tools(chat: ChatRequest, choice: ToolUseChoice) -> None:
    if choice.disable_parallel_tool_use:
        chat.parallel_tool_calls = False
    if choice.type != "tool":
        chat.tool_choice = "required" if choice.type == "any" else choice.type
    elif choice.name is None:
        raise InvalidRequest("is required", "tool_choice.name")
    else:
        chat.tool_choice = ToolChoice(type="function", function=FunctionName(choice.name))


def _response_format(request: CountTokensRequest) -> ResponseFormat | None:
    current = (request.output_config or OutputConfig()).format
    if current and request.output_format:
        raise InvalidRequest("cannot be used together with output_config.format", "output_format")
    if (given := current or request.output_format) is None:
        return None
    return ResponseFormat(type="json_schema", json_schema=NamedSchema(schema=given.schema))


def _effort(request: CountTokensRequest) -> Effort | None:
    """The last effort that is named wins. Without one, a budget picks the level."""
    thinking = request.thinking
    if thinking and thinking.type in ("disabled", "between_tools"):
        return "none"
    turns = (turn for turn in request.messages if isinstance(turn, SystemTurn))
    configs = [request.output_config, *(turn.output_config for turn in turns)]
    if named := [config.effort for config in configs if config and config.effort]:
        return named[-1]
    if thinking is None:
        return None
    budget = thinking.budget_tokens or _MEDIUM_BUDGET_TOKENS
    if budget < _MEDIUM_BUDGET_TOKENS:
        return "low"
    return "medium" if budget < _HIGH_BUDGET_TOKENS else "high"
