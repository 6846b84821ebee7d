"""Gathers a request's whole conversation, from its body and from the store."""

from dataclasses import dataclass

import msgspec

from kvrelay.proxy.api import footprint, limits
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.parsing import count_marks
from kvrelay.proxy.api.responses.items import (
    Content,
    FunctionOutputItem,
    InputText,
    Item,
    ItemReference,
    MessageItem,
    OutputRefusal,
    OutputText,
    ReasoningItem,
    new_id,
    text_of,
)
from kvrelay.proxy.api.responses.nested import decode_item
from kvrelay.proxy.api.responses.requests import ResponsesRequest
from kvrelay.proxy.api.responses.store import ResponseStore, Turn, encode_compactly
from kvrelay.proxy.text.invalid import InvalidRequest

_DECODER: msgspec.json.Decoder[Item] = msgspec.json.Decoder(Item)


@dataclass(slots=True, frozen=True)
class History:
    """What a request's output follows, as the store will keep it."""

    previous: Turn | None
    inputs: dict[str, bytes]


def not_stored(what: str, name: str) -> str:
    return (
        f"no {what} with the id {name[:100]!r} is stored. It was never stored, or was deleted, "
        "evicted (--response-store-mib) or lost at a restart"
    )


def decode_stored(item: bytes) -> Item:
    return _DECODER.decode(item)


class Recall:
    """Finds what a request takes from the store, so that its size is known before it is decoded."""

    def __init__(self, request: ResponsesRequest, store: ResponseStore, body_bytes: int) -> None:
        self._previous = None
        if name := request.previous_response_id:
            if (stored := store.find(name)) is None:
                message = not_stored("response", name)
                raise InvalidRequest(message, "previous_response_id", "previous_response_not_found")
            self._previous = stored.turn
        given = request.input
        raw = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        self._inputs = [
            _found(decode_item(fields, f"input[{i}]"), store, f"input[{i}].id")
            for i, fields in enumerate(raw)
        ]
        self.stored_bytes = sum(len(item) for item in self._inputs if isinstance(item, bytes))
        self.stored_bytes += self._previous.history_bytes if self._previous else 0
        if body_bytes + self.stored_bytes > limits.MAX_BODY_BYTES:
            raise _too_large(f"{limits.MAX_BODY_BYTES} bytes")

    def decode(self, body_marks: int) -> tuple[list[Item], History, int]:
        """All the items in order, and the memory that those from the store take."""
        previous = self._previous
        earlier = [*previous.context().values(), *previous.outputs.values()] if previous else []
        stored = b"".join([*earlier, *(item for item in self._inputs if isinstance(item, bytes))])
        marks = count_marks(stored)
        if body_marks + marks > limits.MAX_BODY_MARKS:
            raise _too_large(f"{limits.MAX_BODY_MARKS} brackets and quotes")
        inputs = [decode_stored(item) if isinstance(item, bytes) else item for item in self._inputs]
        encoded = {}
        for item in inputs:
            _normalize(item)
            item.id = new_id(type(item))  # a client's own id could be another client's
            encoded[item.id] = encode_compactly(item)
        items = [*map(decode_stored, earlier), *inputs]
        return items, History(previous, encoded), footprint.parsed_bytes(stored, marks)


def _found(item: Item | ItemReference, store: ResponseStore, param: str) -> Item | bytes:
    if not isinstance(item, ItemReference):
        return item
    if (stored := store.find_item(item.id)) is None:
        raise InvalidRequest(not_stored("item", item.id), param, "item_not_found")
    return stored


def _too_large(limit: str) -> ApiError:
    message = f"The body and the stored items that it names have more than {limit} together."
    return ApiError(413, message, code="body_too_large")


def _normalize(item: Item) -> None:
    """Input has many short forms, and a list of input items has only the full one."""
    item.status = item.status or "completed"
    if isinstance(item, MessageItem):
        parts = [InputText(item.content)] if isinstance(item.content, str) else item.content
        item.content = [_part(part, written=item.role == "assistant") for part in parts]
        item.phase = item.phase if item.role == "assistant" else None
    elif isinstance(item, FunctionOutputItem) and isinstance(item.output, list):
        item.output = [_part(part, written=False) for part in item.output]
    elif isinstance(item, ReasoningItem):
        item.summary = item.summary or []


def _part(part: Content, *, written: bool) -> Content:
    if not written:
        return InputText(text_of(part))
    return part if isinstance(part, OutputRefusal) else OutputText(part.text)
