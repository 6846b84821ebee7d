"""The items that make up a conversation, in the one form that input, output and the store share."""

import base64
import secrets
from typing import Any, Literal, get_args

from msgspec import Struct, field

from kvrelay.proxy.api.neutral import CalledName
from kvrelay.proxy.text.invalid import InvalidRequest

Status = Literal["in_progress", "completed", "incomplete"]

_PACKED_PREFIX = "kvrelay1."


class Typed(Struct, tag_field="type", omit_defaults=True):
    """An object whose `type` says what it is."""


class InputText(Typed, tag="input_text"):
    text: str


class OutputText(Typed, tag="output_text", omit_defaults=False):
    text: str
    annotations: list[Any] | None = field(default_factory=list)
    logprobs: list[Any] | None = field(default_factory=list)  # on output, a LongJson array


class OutputRefusal(Typed, tag="refusal"):
    refusal: str


class ReasoningText(Typed, tag="reasoning_text"):
    text: str


class SummaryText(Typed, tag="summary_text"):
    text: str


Content = InputText | OutputText | OutputRefusal


class MessageItem(Typed, tag="message", kw_only=True):
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Content]
    status: Status | None = None
    phase: Literal["commentary", "final_answer"] | None = None


class ReasoningItem(Typed, tag="reasoning", kw_only=True):
    id: str | None = None
    summary: list[SummaryText] | None = None
    content: list[ReasoningText] | None = None
    encrypted_content: str | None = None
    status: Status | None = None


class FunctionCallItem(Typed, tag="function_call", kw_only=True):
    id: str | None = None
    call_id: str
    name: CalledName
    arguments: str
    namespace: None = None
    status: Status | None = None


class FunctionOutputItem(Typed, tag="function_call_output", kw_only=True):
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    output: str | list[Content]
    namespace: None = None
    status: Status | None = None


class ItemReference(Typed, tag="item_reference"):
    id: str


Item = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem
ITEM_KINDS: tuple[type[Item], ...] = get_args(Item)

_ID_PREFIXES = {
    MessageItem: "msg",
    ReasoningItem: "rs",
    FunctionCallItem: "fc",
    FunctionOutputItem: "fco",
}


def new_id(kind: type[Item] | None = None) -> str:
    """The id of an item, or of a response. Whoever knows it can read what it names."""
    return f"{_ID_PREFIXES[kind] if kind else 'resp'}_{secrets.token_hex(24)}"


def text_of(part: Content) -> str:
    return part.refusal if isinstance(part, OutputRefusal) else part.text


def reasoning_of(item: ReasoningItem) -> str:
    """A summary stands in for the reasoning only where the item has nothing else."""
    if item.content:
        return "".join(part.text for part in item.content)
    return "".join(part.text for part in item.summary or ())


def pack_reasoning(text: str) -> str:
    """An `encrypted_content`. The reasoning is no secret, so it needs no key and outlives one."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str, param: str) -> str:
    try:
        if packed.startswith(_PACKED_PREFIX):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
    except ValueError:
        pass
    raise InvalidRequest("is not one that kvrelay gave", param, "invalid_encrypted_content")
