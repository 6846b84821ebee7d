"""Random schemas as a tool's parameters, in the formats that do not write them as JSON."""

import json
import random

import jsonschema
import pytest

from kvrelay.proxy.api.parsing import convert
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.api.tool_use import tool_use
from kvrelay.proxy.text.formats import registry
from kvrelay.proxy.text.grammars import compose
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.tool_calls import ToolCallParser
from support.api.served import HELLO
from support.schemas import walks
from support.schemas.random_schemas import random_schema


def random_parameters(draw):
    one, other = random_schema(draw), random_schema(draw)
    definitions = one.pop("$defs")
    del other["$defs"]
    properties = {"a": one, "b": other}
    required = draw.sample("ab", draw.randint(0, 1))
    return {"type": "object", "properties": properties, "required": required, "$defs": definitions}


def forced(parser, parameters, strict):
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    request = convert({"messages": HELLO, **fields}, ChatRequest)
    rules, calls = tool_use(request, registry.recognise_calls("", (), parser), has_format=False)
    return rules, walks.compiled(*json.loads(compose(None, calls))["grammars"])


@pytest.mark.parametrize("parser", ["qwen3_xml", "glm47", "deepseek_v32", "gemma4", "pythonic"])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.long)])
def test_what_json_can_enforce_they_can(parser, strict, count):
    draw, checked = random.Random(0), 0
    for _ in range(count):
        parameters = random_parameters(draw)
        try:
            forced("hermes", parameters, strict)
        except (InvalidRequest, walks.Refused):
            continue
        rules, matcher = forced(parser, parameters, strict)
        for text in walks.answers(matcher, 3):
            (call,) = ToolCallParser(rules).feed(text, "stop")
            arguments = json.loads(call.arguments)
            validator = jsonschema.Draft202012Validator(parameters)
            exact = strict and not walks.may_count_a_key_twice(parameters, call.arguments)
            assert not exact or validator.is_valid(arguments), (text, parameters)
            checked += 1
    assert checked > count / 4


def one_parameter(key, schema):
    return {"type": "object", "properties": {key: schema}, "required": [key]}


BARE = ["qwen3_xml", "glm47", "minimax_m2", "deepseek_v32", "gemma4", "pythonic"]
ODD_KEYS = ["a b", " a", "a>b", 'a"', "'a", "a=b", "a,b", "a\nb", "a\t", "é", ""]
ODD_VALUES = ["none", "None", "null", "", "\n", "</parameter>", "</arg_value>", '<|"|>']


@pytest.mark.parametrize("parser", BARE)
def test_odd_keys_and_values_are_read_as_written_or_refused(parser):
    refused = 0
    for key, value in [*((key, "b") for key in ODD_KEYS), *(("a", one) for one in ODD_VALUES)]:
        try:
            rules, matcher = forced(parser, one_parameter(key, {"enum": [value, None]}), True)
        except InvalidRequest as error:
            assert "cannot be written" in error.reason
            refused += 1
            continue
        texts = set(walks.answers(matcher, 12))
        calls = [ToolCallParser(rules).feed(text, "stop")[0] for text in texts]
        assert {key: value} in [json.loads(call.arguments) for call in calls], texts
    assert refused <= 6


@pytest.mark.parametrize("parser", BARE[:-1])
def test_a_string_with_a_large_max_length_can_be_closed(parser):
    parameters = one_parameter("a", {"type": "string", "maxLength": 50_000})
    rules, matcher = forced(parser, parameters, True)
    for byte in rules.format.write([("f", {"a": "Some text."})]).encode():
        matcher.compute_bitmask()
        assert matcher.consume_token(byte), matcher.get_error()
    assert matcher.is_accepting()
