"""Finds which of a reply's tokens, and so which logprobs, belong to its text."""

from collections.abc import Iterator

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.backend import Delta
from kvrelay.proxy.text.choices import ChoiceReader, Piece, TextRules
from kvrelay.proxy.text.parts import CallDelta, Span

Scored = list[tuple[int, Logprobs]]


class TextScorer:
    """A piece does not say which token gave which part, so this reads its tokens again, singly."""

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._reader = ChoiceReader(vocabulary, rules)
        self._token_bytes = vocabulary.token_bytes
        self._silent = rules.hidden | (
            set() if rules.include_stop else rules.eos_ids | rules.stop_ids
        )
        self._waiting: Scored = []  # tokens whose text the reader still holds back, or has dropped
        self._in_text = False

    def parts(self, piece: Piece) -> Iterator[tuple[Span | CallDelta, Scored]]:
        """Stands in for `piece.parts`. Only text comes with tokens."""
        last = Delta(piece.index, piece.tokens[-1:], None, None)
        if piece.finish:
            last.finish = "length" if piece.finish == "length" else "stop"
        for count, (token, entry) in enumerate(
            zip(piece.tokens, piece.logprobs or (), strict=True)
        ):
            if token not in self._silent:
                self._waiting.append((token, entry))
            if count < len(piece.tokens) - 1:
                yield from self._read(Delta(piece.index, [token], None, None))
        yield from self._read(last)

    def _read(self, delta: Delta) -> Iterator[tuple[Span | CallDelta, Scored]]:
        for part in self._reader.read(delta).parts:
            if isinstance(part, Span) and part.kind == "text":
                if not self._in_text:
                    scored, self._waiting = self._spelling(part.text), []
                else:
                    scored = self._following(part.text)
                    self._waiting = self._waiting[len(scored) :]
                self._in_text = True
                yield part, scored
            else:
                self._waiting, self._in_text = self._waiting[-1:], False  # it may begin a text too
                yield part, []

    def _following(self, text: str) -> Scored:
        """Space before a call is held for as long as the call is, so its tokens are waiting too."""
        if not text.isascii() or not text.isspace():
            return self._waiting
        end = 0
        while end < len(self._waiting) and self._token_bytes[self._waiting[end][0]][:1].isspace():
            end += 1
        return self._waiting[:end]

    def _spelling(self, text: str) -> Scored:
        """The last waiting tokens, as many as the text needs. Those before them were markers."""
        start, missing = len(self._waiting), len(text.encode())
        while start and missing > 0:
            start -= 1
            missing -= len(self._token_bytes[self._waiting[start][0]])
        return self._waiting[start:]
