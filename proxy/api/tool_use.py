"""Reads which calls a request allows, and which it demands."""

from dataclasses import replace

from kvrelay.proxy.api.parsing import check_nesting
from kvrelay.proxy.api.requests import ChatRequest, Function, ToolChoice
from kvrelay.proxy.text.formats.call_format import USUAL_NAME, CallFormat
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.grammars import CallGrammar
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.parts import CallDelta
from kvrelay.proxy.text.schemas import Budget, exact_schema
from kvrelay.proxy.text.tool_calls import CallRules, ToolCallParser


def tool_use(
    request: ChatRequest, call_format: CallFormat, *, has_format: bool
) -> tuple[CallRules | None, CallGrammar | None]:
    """How to find calls in the reply, if it may have any, and the grammar that they must follow."""
    offered = {}
    for i, one in enumerate(request.tools or ()):
        check_nesting(one.function.parameters, f"tools[{i}].function.parameters")
        if one.function.name in offered:
            raise InvalidRequest(f"two tools have the same name, {one.function.name!r}", "tools")
        offered[one.function.name] = _tool(one.function)
    mode, names, parallel = _choice(request, list(offered))
    if unknown := [name for name in names if name not in offered]:
        raise InvalidRequest(f"there is no tool named {unknown[0]!r} in tools", "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequest("needs at least one tool that may be called", "tool_choice")
    if mode == "none" or not names:
        return None, None
    tools = {name: offered[name] for name in names}
    earlier = sum(len(message.tool_calls or ()) for message in request.messages)
    # An answer in a format may spell out a call's marker in one of its strings.
    rules = CallRules(call_format, tools, parallel, earlier, after_text=not has_format)
    for name in tools:
        _check_name(name, rules)
    restricted = len(tools) < len(offered) or any(tool.strict for tool in tools.values())
    if not (mode == "required" or restricted or has_format):
        return rules, None
    if call_format.call[0]:  # the grammar binds only calls that have their marker
        rules = replace(rules, format=replace(call_format, bare_starts=()))
    budget = Budget()
    tools = {name: _exact(tool, budget) for name, tool in tools.items()}
    grammar = CallGrammar(call_format, list(tools.values()), mode == "required", parallel)
    return replace(rules, tools=tools), grammar


def _choice(request: ChatRequest, offered: list[str]) -> tuple[str, list[str], bool]:
    """The mode, the tools that may be called, and whether more than one call may be made."""
    choice, parallel = request.tool_choice or "auto", request.parallel_tool_calls is not False
    if not isinstance(choice, ToolChoice):
        return choice, offered, parallel
    if choice.type == "allowed_tools":
        if (allowed := choice.allowed_tools) is None:
            raise InvalidRequest("is required", "tool_choice.allowed_tools")
        return allowed.mode, [tool.function.name for tool in allowed.tools], parallel
    if choice.function is None:
        raise InvalidRequest("is required", "tool_choice.function")
    return "required", [choice.function.name], False


def _tool(function: Function) -> Tool:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        # A function takes the parameters that it lists, unless its schema says otherwise.
        schema.setdefault("additionalProperties", False)
    return Tool(function.name, schema, bool(function.strict))


def _exact(tool: Tool, budget: Budget) -> Tool:
    if tool.schema["type"] != "object":
        raise InvalidRequest(f"the parameters of {tool.name!r} must be an object", "tools")
    try:
        return replace(
            tool, schema=exact_schema(tool.schema, lenient=not tool.strict, budget=budget)
        )
    except InvalidRequest as error:
        raise InvalidRequest(f"the tool {tool.name!r}: {error.reason}", "tools") from None


def _check_name(name: str, rules: CallRules) -> None:
    """Most formats write a name with no quotes, so some characters would end it."""
    if USUAL_NAME.fullmatch(name):
        return
    parts = ToolCallParser(rules).feed(rules.format.write([(name, {})]), "stop")
    if [part.name for part in parts if isinstance(part, CallDelta)] != [name]:
        raise InvalidRequest(
            f"the name {name!r} cannot be written in this model's format of calls. "
            "Use letters, digits, `_`, `-` and `.`",
            "tools",
        )
