"""Builds a response's output items from the parts of a reply."""

from collections.abc import Iterator
from io import StringIO
from typing import Literal

import msgspec

from kvrelay.proxy.api.responses.items import (
    FunctionCallItem,
    Item,
    MessageItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    Status,
    SummaryText,
    new_id,
    pack_reasoning,
)
from kvrelay.proxy.api.responses.scoring import Scored, TextScorer
from kvrelay.proxy.api.responses.store import Scores
from kvrelay.proxy.text.choices import Piece
from kvrelay.proxy.text.parts import CallDelta, Span

# "summary" is reasoning, in the place where a client that asked for a summary looks for it.
Kind = Literal["text", "reasoning", "summary", "call"]
_ITEM_KINDS: dict[Kind, type[Item]] = {"text": MessageItem, "call": FunctionCallItem}


class Draft:
    """An output item while it is written. A message or a reasoning item has one part."""

    def __init__(self, kind: Kind, index: int, call: CallDelta | None, *, packs: bool) -> None:
        self.kind = kind
        self.index = index
        self.id = new_id(_ITEM_KINDS.get(kind, ReasoningItem))
        self.status: Status = "in_progress"
        self.text = StringIO()
        self.scores: Scores | None = None
        self._call_id, self._name = (call.id or "", call.name or "") if call else ("", "")
        self._packs = packs

    def part(self, text: str) -> OutputText | ReasoningText | SummaryText:
        if self.kind == "text":
            return OutputText(text)
        return SummaryText(text) if self.kind == "summary" else ReasoningText(text)

    def item(self, *, empty: bool = False) -> Item:
        """The item without its logprobs. If `empty`, as it was before its first part."""
        text = "" if empty else self.text.getvalue()
        status = "in_progress" if empty else self.status
        if self.kind == "call":
            return FunctionCallItem(
                id=self.id, call_id=self._call_id, name=self._name, arguments=text, status=status
            )
        if self.kind == "text":
            content = [] if empty else [OutputText(text)]
            return MessageItem(id=self.id, role="assistant", content=[*content], status=status)
        return ReasoningItem(
            id=self.id,
            summary=[SummaryText(text)] if text and self.kind == "summary" else [],
            content=[ReasoningText(text)] if text and self.kind == "reasoning" else [],
            encrypted_content=pack_reasoning(text) if text and self._packs else None,
            status=status,
        )


class Output:
    """Each run of one kind of part becomes an item, and so does each call."""

    def __init__(self, scorer: TextScorer | None, *, summarizes: bool, packs: bool) -> None:
        self.drafts: list[Draft] = []
        self.tokens = 0
        self.reasoning_tokens = 0
        self.cut_short = False
        self._scorer = scorer
        self._reasoning: Kind = "summary" if summarizes else "reasoning"
        self._packs = packs

    def add(self, piece: Piece) -> Iterator[tuple[Draft, str, Scored]]:
        """What each part adds, and to which item. The piece is added only as this is read."""
        self.tokens += len(piece.tokens)
        self.reasoning_tokens += piece.reasoning_tokens
        self.cut_short = piece.finish == "length"
        if self._scorer is None:
            for part in piece.parts:
                yield *self._write(part), []
            return
        for part, scored in self._scorer.parts(piece):
            draft, text = self._write(part)
            for token, entry in scored:
                draft.scores = draft.scores or Scores()
                draft.scores.tokens.append(token)
                draft.scores.rows.append(entry)
            yield draft, text, scored

    def end(self) -> Draft:
        """Closes and gives the last item. A reply with nothing in it is an empty message."""
        last = self.drafts[-1] if self.drafts else self._begin("text")
        _close(last, cut_short=self.cut_short)
        return last

    def _write(self, part: Span | CallDelta) -> tuple[Draft, str]:
        if isinstance(part, Span):
            kind, text = "text" if part.kind == "text" else self._reasoning, part.text
            continues = self.drafts and self.drafts[-1].kind == kind
            draft = self.drafts[-1] if continues else self._begin(kind)
        else:
            text = part.arguments
            draft = self.drafts[-1] if part.id is None else self._begin("call", part)
        draft.text.write(text)
        return draft, text

    def _begin(self, kind: Kind, call: CallDelta | None = None) -> Draft:
        if self.drafts:
            _close(self.drafts[-1], cut_short=False)
        self.drafts.append(Draft(kind, len(self.drafts), call, packs=self._packs))
        return self.drafts[-1]


def _close(draft: Draft, *, cut_short: bool) -> None:
    whole = _is_json(draft.text.getvalue()) if draft.kind == "call" else not cut_short
    draft.status = "completed" if whole else "incomplete"


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
