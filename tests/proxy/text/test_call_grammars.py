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
            assert not strict or validator.is_valid(arguments), (text, parameters)
            checked += 1
    assert checked > count / 4
