"""Every field and value in the `openai` package's request types is taken, or refused by name."""

import types
from collections.abc import Iterator
from typing import Any, Literal, Required, Union, get_args, get_origin

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from typing_extensions import get_type_hints, is_typeddict

from kvrelay.proxy.api.requests import ChatRequest, CompletionRequest
from kvrelay.proxy.api.unsupported import UNSUPPORTED
from support.api.served import CHAT, COMPLETIONS

LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Text is "1", which is also a token id, JSON, and the name of the tool here.
TOOL = {"type": "function", "function": {"name": "1"}}
SAMPLES = {str: ["1"], int: [1], float: [1.0], bool: [True, False], type(None): [None]}
BESIDE = {"tool_choice": {"tools": [TOOL]}, "top_logprobs": {"logprobs": True}}
# Objects whose content the types leave open, and a field that they leave optional.
CONTENT = {
    "schema": [{"type": "object"}],
    "parameters": [{"type": "object"}],
    "tools": [TOOL, {"type": "custom", "custom": {"name": "1"}}],
}


def values(kind: Any, name: str) -> Iterator[Any]:
    """Between them, the values use each field, each literal and each member of a union."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        yield from arguments
    elif origin in (Union, types.UnionType, Required):
        yield from (value for argument in arguments for value in values(argument, name))
    elif is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        fields = {key: list(values(hint, key)) for key, hint in hints.items()}
        base = {
            key: fields[key][0]
            for key, hint in hints.items()
            if get_origin(hint) is Required or key in CONTENT
        }
        yield base
        yield from ({**base, key: one} for key in fields for one in fields[key][key in base :])
    elif origin is dict:
        yield from CONTENT.get(name) or [{"1": one} for one in values(arguments[1], name)]
    elif origin is not None:
        yield from ([one] for one in values(arguments[0], name))
    else:
        yield from SAMPLES[kind]


@pytest.mark.parametrize(
    ("path", "theirs", "ours"),
    [(CHAT, Chat, ChatRequest), (COMPLETIONS, Completion, CompletionRequest)],
)
def test_each_value_is_taken_or_said_not_to_be_supported(tagged, path, theirs, ours):
    fields = get_type_hints(theirs)
    assert fields.keys() <= {*ours.__struct_fields__, *UNSUPPORTED[ours], *LABELS}
    del fields["model"]
    wrong, statuses = [], set()
    for name, kind in fields.items():
        for value in values(kind, name):
            body = {"stream": name == "stream_options", **BESIDE.get(name, {}), name: value}
            response = tagged.post(path, **body)
            statuses.add(response.status_code)
            if response.status_code != 200:
                error = response.json()["error"]
                if "not supported" not in error["message"] or not error["param"].startswith(name):
                    wrong.append((body, error["message"]))
    assert (wrong, statuses) == ([], {200, 400})
