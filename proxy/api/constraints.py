"""Reads what a request demands of the output's form: a schema, a pattern or tool calls."""

import re
from dataclasses import dataclass
from typing import Any

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.parsing import check_nesting, parse_embedded
from kvrelay.proxy.api.requests import (
    ChatRequest,
    Function,
    GenerationRequest,
    ResponseFormat,
    StructuredOutputs,
    ToolChoice,
)
from kvrelay.proxy.text import grammars
from kvrelay.proxy.text.grammar_check import BadGrammar, GrammarChecker
from kvrelay.proxy.text.grammars import CallGrammar, Part
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas import Budget, schema_part
from kvrelay.proxy.text.tool_calls import CallFormat, CallRules

_KINDS = ("json", "regex", "choice", "grammar")
_TOKEN_RANGE = re.compile(r"<\[([\^\d,\s-]+)\]>")


@dataclass(slots=True, frozen=True)
class AnswerFormat:
    param: str  # the field that asked for it
    part: Part


def may_need_grammar(request: GenerationRequest) -> bool:
    if isinstance(request, ChatRequest) and request.tools:
        strict = any(tool.function.strict for tool in request.tools)
        if strict or request.tool_choice not in (None, "auto", "none"):
            return True
    return bool(
        (request.response_format and request.response_format.type != "text")
        or request.structured_outputs
        or any(getattr(request, f"guided_{kind}") is not None for kind in _KINDS)
    )


def answer_format(
    request: GenerationRequest, checker: GrammarChecker, token_limit: int
) -> AnswerFormat | None:
    options = request.structured_outputs or StructuredOutputs()
    asked: list[tuple[str, str, Any]] = []  # field, kind, value
    if request.response_format and request.response_format.type != "text":
        asked.append(("response_format", "json", _response_schema(request.response_format)))
    if options.json_object:
        asked.append(("structured_outputs.json_object", "json", {"type": "object"}))
    for kind in _KINDS:
        asked.append((f"structured_outputs.{kind}", kind, getattr(options, kind)))
        asked.append((f"guided_{kind}", kind, getattr(request, f"guided_{kind}")))
    asked = [entry for entry in asked if entry[2] is not None]
    if len(asked) > 1:
        raise InvalidRequest(f"cannot be used together with {asked[0][0]}", asked[1][0])
    if options.disable_additional_properties:
        raise InvalidRequest(
            "not supported; set additionalProperties in the schema",
            "structured_outputs.disable_additional_properties",
        )
    if not asked:
        if request.structured_outputs is not None:
            raise InvalidRequest(f"needs one of {', '.join(_KINDS)}", "structured_outputs")
        return None
    param, kind, value = asked[0]
    if isinstance(value, str | list):
        check_grammar_size(len(value) + sum(map(len, value if kind == "choice" else ())), param)
    match kind:
        case "json":
            part = _json_part(value, options, param)
        case "regex":
            part = grammars.regex_part(value)
        case "choice":
            part = grammars.choice_part(value)
        case _:
            part = _source_part(value, checker, token_limit, param)
    return AnswerFormat(param, part)


def check_grammar_size(chars: int, param: str) -> None:
    if chars > limits.MAX_GRAMMAR_CHARS:
        raise InvalidRequest(f"is longer than {limits.MAX_GRAMMAR_CHARS} characters", param)


def tool_use(
    request: ChatRequest, call_format: CallFormat, *, has_format: bool
) -> tuple[CallRules | None, CallGrammar | None]:
    """How to find calls in the reply, if it may have any, and the grammar that they must follow."""
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    if len(functions) < len(request.tools or ()):
        raise InvalidRequest("two tools have the same name", "tools")
    choice = request.tool_choice or "auto"
    parallel = request.parallel_tool_calls is not False
    if isinstance(choice, ToolChoice):
        if choice.function is None:
            raise InvalidRequest("is required", "tool_choice.function")
        name = choice.function.name
        if name not in functions:
            raise InvalidRequest(f"there is no tool named {name!r} in tools", "tool_choice")
        functions, parallel = {name: functions[name]}, False
    elif choice == "required" and not functions:
        raise InvalidRequest("needs at least one entry in tools", "tool_choice")
    if choice == "none" or not functions:
        return None, None
    rules = CallRules(call_format, frozenset(functions), parallel)
    required = choice != "auto"
    if not (required or has_format or any(function.strict for function in functions.values())):
        return rules, None
    budget = Budget()
    arguments = {name: _arguments_part(one, budget) for name, one in functions.items()}
    return rules, CallGrammar(call_format, arguments, required, parallel)


def _response_schema(response_format: ResponseFormat) -> dict[str, Any]:
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None or response_format.json_schema.schema is None:
        raise InvalidRequest("is required", "response_format.json_schema.schema")
    return response_format.json_schema.schema


def _json_part(schema: Any, options: StructuredOutputs, param: str) -> Part:
    if isinstance(schema, str):
        schema = parse_embedded(schema, param)
    if not isinstance(schema, dict):
        raise InvalidRequest("must be a JSON schema, which is an object", param)
    check_nesting(schema, param)
    whitespace = None if options.disable_any_whitespace else options.whitespace_pattern
    try:
        return schema_part(schema, whitespace=whitespace)
    except InvalidRequest as error:
        raise InvalidRequest(error.reason, param) from None


def _source_part(source: str, checker: GrammarChecker, token_limit: int, param: str) -> Part:
    try:
        lark = checker.to_lark(source)
    except BadGrammar as error:
        raise InvalidRequest(str(error), param) from None
    # A rule that allows only padding ids would leave a worker nothing to sample.
    for ranges in _TOKEN_RANGE.findall(lark):
        if "^" in ranges or any(float(n) >= token_limit for n in re.findall(r"\d+", ranges)):
            raise InvalidRequest(f"token ranges must list ids below {token_limit}", param)
    return grammars.lark_part(lark)


def _arguments_part(function: Function, budget: Budget) -> Part:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidRequest(f"the parameters of {function.name!r} must be an object", "tools")
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        # A function takes the parameters that it lists, unless its schema says otherwise.
        schema.setdefault("additionalProperties", False)
    try:
        return schema_part(schema, lenient=not function.strict, budget=budget)
    except InvalidRequest as error:
        raise InvalidRequest(f"in {function.name!r}, {error.reason}", "tools") from None
