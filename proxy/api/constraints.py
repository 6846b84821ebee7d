"""Reads what a request demands of the output's form: a schema or a pattern."""

import re
from dataclasses import dataclass
from typing import Any

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.parsing import check_nesting, parse_embedded
from kvrelay.proxy.api.requests import (
    ChatRequest,
    GenerationRequest,
    ResponseFormat,
    StructuredOutputs,
)
from kvrelay.proxy.text import grammars
from kvrelay.proxy.text.formats.lark import Part
from kvrelay.proxy.text.grammar_check import BadGrammar, GrammarChecker
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas import schema_part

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
