"""Writes the numbered events of a stream."""

import itertools
from typing import Any

from msgspec.json import encode

from kvrelay.proxy.api.logprobs import LogprobWriter
from kvrelay.proxy.api.responses.items import Item, MessageItem, OutputText
from kvrelay.proxy.api.responses.output import Draft, Kind
from kvrelay.proxy.api.responses.scoring import Scored
from kvrelay.proxy.api.responses.store import Scores

# For each kind of item: the name of its text's events, of its part's, and of its part's index.
_NAMES: dict[Kind, tuple[str, str | None, str | None]] = {
    "text": ("output_text", "content_part", "content_index"),
    "reasoning": ("reasoning_text", "content_part", "content_index"),
    "summary": ("reasoning_summary_text", "reasoning_summary_part", "summary_index"),
    "call": ("function_call_arguments", None, None),
}


def with_logprobs(item: Item, scores: Scores | None, logprobs: LogprobWriter) -> Item:
    """The result can be encoded once, since its logprobs are made as they are sent."""
    if scores and isinstance(item, MessageItem) and isinstance(item.content[0], OutputText):
        item.content[0].logprobs = logprobs.for_chat(list(scores.tokens), scores.rows).content
    return item


class EventWriter:
    """One item is open at a time."""

    def __init__(self, logprobs: LogprobWriter) -> None:
        self._logprobs = logprobs
        self._numbers = itertools.count()
        self._open: Draft | None = None
        self._place: dict[str, Any] = {}  # the fields that say where the open item's text is
        self._delta_head = b""  # all that its deltas have in common

    def event(self, name: str, **fields: object) -> bytes:
        return b'%b"sequence_number":%d}\n\n' % (_head(name, fields), next(self._numbers))

    def delta(self, draft: Draft, text: str, scored: Scored) -> bytes:
        before = b"" if draft is self._open else self.close() + self._begin(draft)
        if scored:
            rows = self._logprobs.for_chat([t for t, _ in scored], [e for _, e in scored]).content
            name = "response.output_text.delta"
            return before + self.event(name, **self._place, delta=text, logprobs=rows)
        if not text:
            return before
        values = before, self._delta_head, encode(text), next(self._numbers)
        return b'%b%b"delta":%b,"sequence_number":%d}\n\n' % values

    def close(self) -> bytes:
        if (draft := self._open) is None:
            return b""
        self._open = None
        text_name, part_name, _ = _NAMES[draft.kind]
        text = draft.text.getvalue()
        fields: dict[str, Any] = {"arguments" if draft.kind == "call" else "text": text}
        part = draft.part(text)
        if isinstance(part, OutputText):
            fields["logprobs"], part.logprobs = self._rows(draft), self._rows(draft)
        events = self.event(f"response.{text_name}.done", **self._place, **fields)
        if part_name:
            events += self.event(f"response.{part_name}.done", **self._place, part=part)
        item = with_logprobs(draft.item(), draft.scores, self._logprobs)
        return events + self.event("response.output_item.done", output_index=draft.index, item=item)

    def _begin(self, draft: Draft) -> bytes:
        text_name, part_name, index_name = _NAMES[draft.kind]
        self._open = draft
        self._place = {"item_id": draft.id, "output_index": draft.index}
        if index_name:
            self._place[index_name] = 0
        no_logprobs: dict[str, Any] = {"logprobs": []} if draft.kind == "text" else {}
        self._delta_head = _head(f"response.{text_name}.delta", self._place | no_logprobs)
        item = draft.item(empty=True)
        events = self.event("response.output_item.added", output_index=draft.index, item=item)
        if part_name:
            events += self.event(f"response.{part_name}.added", **self._place, part=draft.part(""))
        return events

    def _rows(self, draft: Draft) -> Any:
        scores = draft.scores or Scores()
        return self._logprobs.for_chat(list(scores.tokens), scores.rows).content


def _head(name: str, fields: dict[str, Any]) -> bytes:
    """An event, up to the comma after these fields."""
    return b"event: %b\ndata: %b," % (name.encode(), encode({"type": name, **fields})[:-1])
