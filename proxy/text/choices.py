"""The one pipeline from a choice's tokens to its text, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import StringIO
from typing import Literal

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.backend import Delta
from kvrelay.proxy.logprob_rows import LogprobRows
from kvrelay.proxy.text.detokenizer import Detokenizer, StopStrings
from kvrelay.proxy.text.reasoning import ReasoningSplitter, Thinking
from kvrelay.proxy.text.tool_calls import CallDelta, CallRules, ToolCallParser


@dataclass(slots=True, frozen=True, kw_only=True)
class TextRules:
    """How a request wants its tokens read."""

    hidden: frozenset[int] = frozenset()  # tokens that give no text
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # the client's own
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    thinking: Thinking = "off"
    think_token: int | None = None  # if set, a reply has reasoning only if it starts with this
    include_reasoning: bool = True
    calls: CallRules | None = None


@dataclass(slots=True)
class Span:
    kind: Literal["reasoning", "text"]
    text: str


@dataclass(slots=True)
class Piece:
    """What is new in one choice. A whole answer is a single piece."""

    index: int
    first: bool
    text: str
    tokens: list[int]
    logprobs: Sequence[Logprobs] | None
    offsets: list[int]  # with logprobs: where each token starts in the choice's raw text
    finish: str | None = None
    stop_reason: str | int | None = None  # a string means that the backend must be told to stop
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    reasoning_tokens: int = 0  # of `tokens`

    @property
    def parts(self) -> Sequence[Span | CallDelta]:
        """The reasoning, text and calls, in the order in which the model wrote them."""
        spans = [Span("reasoning", self.reasoning), Span("text", self.text)]
        return [*(span for span in spans if span.text), *self.calls]


class ChoiceReader:
    """Detokenises, takes out reasoning, applies stop strings, and then takes out tool calls."""

    __slots__ = ("_calls", "_chars", "_count", "_detokenizer", "_reasoning", "_rules", "_stops")

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._rules = rules
        self._detokenizer = Detokenizer(vocabulary, rules.hidden)
        self._stops = StopStrings(rules.stop, include=rules.include_stop) if rules.stop else None
        self._reasoning = None
        if rules.thinking != "off":
            self._reasoning = ReasoningSplitter(opened=rules.thinking == "open")
        self._calls = ToolCallParser(rules.calls) if rules.calls else None
        self._count = 0
        self._chars = 0

    def read(self, delta: Delta) -> Piece:
        piece = Piece(
            delta.index, not self._count, "", delta.tokens, delta.logprobs, [], delta.finish
        )
        self._decode(piece)
        if self._calls is not None:
            piece.text, piece.calls = self._calls.feed(piece.text, final=piece.finish is not None)
            if piece.finish == "stop" and self._calls.calls:
                piece.finish = "tool_calls"
        return piece

    def _decode(self, piece: Piece) -> None:
        rules, stops, text = self._rules, self._stops, ""
        if piece.first and piece.tokens and rules.think_token not in (None, piece.tokens[0]):
            self._reasoning = None
        ending = len(piece.tokens) if piece.finish == "stop" else 0
        for used, token in enumerate(piece.tokens, 1):
            self._count += 1
            if piece.logprobs is not None:
                piece.offsets.append(self._chars)
            if used == ending and (token in rules.eos_ids or token in rules.stop_ids):
                piece.stop_reason = None if token in rules.eos_ids else token
                if not rules.include_stop:
                    break
            new = self._detokenizer.add(token)
            self._chars += len(new)
            if stops is None:
                text += new
                continue
            self._add_text(piece, new, final=False)
            if stops.matched is not None:
                piece.tokens = piece.tokens[:used]
                piece.logprobs = piece.logprobs and piece.logprobs[:used]
                return
        final = piece.finish is not None
        self._add_text(piece, text + self._detokenizer.flush() if final else text, final=final)

    def _add_text(self, piece: Piece, text: str, *, final: bool) -> None:
        """Split new text into reasoning and answer, and end the answer at a stop string."""
        if self._reasoning is not None:
            reasoning, text = self._reasoning.feed(text, final=final)
            piece.reasoning_tokens = len(piece.tokens) if reasoning else piece.reasoning_tokens
            if self._rules.include_reasoning:
                piece.reasoning += reasoning
        if self._stops is not None:
            text = self._stops.feed(text, enabled=self._count > self._rules.min_tokens)
            if self._stops.matched is not None:
                piece.finish, piece.stop_reason = "stop", self._stops.matched
            elif final:
                text += self._stops.flush()
        piece.text += text


class Transcript:
    """Joins one choice's pieces, as a client of the stream would."""

    def __init__(self, index: int) -> None:
        self._whole = Piece(index, True, "", [], None, [])
        self._logprobs = LogprobRows()
        self._text, self._reasoning = StringIO(), StringIO()
        self._calls: list[tuple[CallDelta, StringIO]] = []

    def add(self, piece: Piece) -> None:
        whole = self._whole
        self._text.write(piece.text)
        if piece.reasoning:
            self._reasoning.write(piece.reasoning)
        whole.tokens += piece.tokens
        whole.reasoning_tokens += piece.reasoning_tokens
        if piece.logprobs is not None:
            self._logprobs.extend(piece.logprobs)
            whole.logprobs = self._logprobs
            whole.offsets += piece.offsets
        for call in piece.calls:
            if call.id is not None:
                self._calls.append((call, StringIO()))
            self._calls[call.index][1].write(call.arguments)
        whole.finish, whole.stop_reason = piece.finish, piece.stop_reason

    def joined(self) -> Piece:
        calls = [replace(call, arguments=written.getvalue()) for call, written in self._calls]
        text, reasoning = self._text.getvalue(), self._reasoning.getvalue()
        return replace(self._whole, text=text, reasoning=reasoning, calls=calls)
