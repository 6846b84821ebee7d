"""Decodes a request's items and tools, and refuses by name the types that are not served."""

from collections.abc import Collection
from typing import Any, TypeVar, get_args

from kvrelay.proxy.api.parsing import convert
from kvrelay.proxy.api.responses.items import (
    ITEM_KINDS,
    Content,
    FunctionOutputItem,
    Item,
    ItemReference,
    MessageItem,
    ReasoningItem,
    ReasoningText,
    unpack_reasoning,
)
from kvrelay.proxy.api.responses.requests import FunctionTool
from kvrelay.proxy.text.invalid import InvalidRequest

Kind = TypeVar("Kind")

_ITEMS: dict[str, Any] = {
    str(kind.__struct_config__.tag): kind for kind in (*ITEM_KINDS, ItemReference)
}
_TEXTS = [kind.__struct_config__.tag for kind in get_args(Content)]
_PART_TYPES: dict[type, dict[str, list[str]]] = {
    MessageItem: {"content": _TEXTS},
    FunctionOutputItem: {"output": _TEXTS},
    ReasoningItem: {"content": ["reasoning_text"], "summary": ["summary_text"]},
}


def check_type(given: object, served: Collection[str], param: str) -> None:
    if given is None:
        raise InvalidRequest("is required", f"{param}.type")
    if not isinstance(given, str) or given not in served:
        name = repr(given[:100]) if isinstance(given, str) else "this value"
        raise InvalidRequest(
            f"{name} is not supported; it may only be {' or '.join(served)}",
            f"{param}.type",
            "unsupported_parameter",
        )


def decode_tool(fields: dict[str, Any], param: str) -> FunctionTool:
    check_type(fields.get("type"), ("function",), param)
    return _convert(fields, FunctionTool, param)


def decode_item(fields: dict[str, Any], param: str) -> Item | ItemReference:
    if fields.get("type") is None:
        refers = "id" in fields and not fields.keys() & {"role", "content"}
        fields = {**fields, "type": "item_reference" if refers else "message"}
    check_type(fields["type"], _ITEMS, param)
    kind = _ITEMS[fields["type"]]
    for name, served in _PART_TYPES.get(kind, {}).items():
        parts = fields.get(name)
        for i, part in enumerate(parts if isinstance(parts, list) else ()):
            if isinstance(part, dict):
                check_type(part.get("type"), served, f"{param}.{name}[{i}]")
    item: Item | ItemReference = _convert(fields, kind, param)
    return _with_its_text(item, param) if isinstance(item, ReasoningItem) else item


def _with_its_text(item: ReasoningItem, param: str) -> ReasoningItem | ItemReference:
    """Clients send reasoning back as its text, as its `encrypted_content`, or as its id alone."""
    if item.encrypted_content and not item.content:
        text = unpack_reasoning(item.encrypted_content, f"{param}.encrypted_content")
        item.content = [ReasoningText(text)]
    item.encrypted_content = None
    return ItemReference(item.id) if item.id and not (item.content or item.summary) else item


def _convert(fields: dict[str, Any], kind: type[Kind], param: str) -> Kind:
    try:
        return convert(fields, kind)
    except InvalidRequest as error:
        path = f"{param}.{error.param}" if error.param else param
        raise InvalidRequest(error.reason, path, error.code) from None
