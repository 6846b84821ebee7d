"""The one pipeline from a choice's tokens to its text, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import StringIO

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.backend import Delta
from kvrelay.proxy.logprob_rows import LogprobRows
from kvrelay.proxy.text.detokenizer import Detokenizer, StopStrings
from kvrelay.proxy.text.formats.reasoning import ReasoningFormat
from kvrelay.proxy.text.parts import CallDelta, Part, Span, append
from kvrelay.proxy.text.reasoning import ReasoningSplitter
from kvrelay.proxy.text.tool_calls import CallRules, ToolCallParser


@dataclass(slots=True, frozen=True, kw_only=True)
class TextRules:
    """How a request wants its tokens read."""

    hidden: frozenset[int] = frozenset()  # tokens that give no text
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # the client's own
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    strip_space: bool = False  # SentencePiece puts one before a text's first word
    reasoning: ReasoningFormat | None = None  # None: the reply has none
    reasoning_opened: bool = False  # by the prompt
    think_token: int | None = None  # if set, a reply has reasoning only if it starts with this
    include_reasoning: bool = True
    has_grammar: bool = False
    calls: CallRules | None = None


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
    calls: list[CallDelta] = field(default_factory=list)
    reasoning_tokens: int = 0  # of `tokens`
    _ordered: list[Part] | None = None  # None while there is only text

    @property
    def parts(self) -> Sequence[Part]:
        """The reasoning, text and calls, in the order in which the model wrote them."""
        if self._ordered is None:
            return [Span("text", self.text)] if self.text else []
        return self._ordered

    def add(self, part: Part) -> None:
        ordered = self._ordered = list(self.parts) if self._ordered is None else self._ordered
        append(ordered, part)
        if isinstance(part, CallDelta):
            if ordered[-1] is part:
                self.calls.append(part)
        elif part.kind == "text":
            self.text += part.text
        else:
            self.reasoning += part.text


class ChoiceReader:
    """Detokenises, takes out reasoning, applies stop strings, and then takes out tool calls."""

    __slots__ = (
        *("_answering", "_calls", "_chars", "_count", "_detokenizer"),
        *("_reasoning", "_rules", "_stops", "_strip_space", "_think_token"),
    )

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._rules = rules
        self._detokenizer = Detokenizer(vocabulary, rules.hidden)
        self._stops = StopStrings(rules.stop, include=rules.include_stop) if rules.stop else None
        self._reasoning = None
        if rules.reasoning is not None:
            self._reasoning = ReasoningSplitter(
                rules.reasoning,
                rules.calls,
                opened=rules.reasoning_opened,
                has_grammar=rules.has_grammar,
            )
        self._answering = False  # the splitter's last span was of the answer
        self._calls = ToolCallParser(rules.calls) if rules.calls else None
        self._strip_space = rules.strip_space
        self._think_token = rules.think_token
        self._count = 0
        self._chars = 0

    @property
    def length(self) -> int:
        """The tokens read so far, without any after a stop string."""
        return self._count

    def read(self, delta: Delta) -> Piece:
        piece = Piece(
            delta.index, not self._count, "", delta.tokens, delta.logprobs, [], delta.finish
        )
        self._decode(piece)
        if self._calls is not None and piece.finish is not None:
            for part in self._calls.feed("", piece.finish):
                piece.add(part)
            if piece.finish == "stop" and self._calls.made_calls:
                piece.finish = "tool_calls"
        return piece

    def _decode(self, piece: Piece) -> None:
        rules, stops = self._rules, self._stops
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
            if self._strip_space and new:
                new, self._strip_space = new.removeprefix(" "), False
            if self._reasoning is None:
                self._add_answer(piece, new)
            else:
                self._split(piece, self._reasoning, token, new)
            if stops is not None and stops.matched is not None:
                piece.tokens = piece.tokens[:used]
                piece.logprobs = piece.logprobs and piece.logprobs[:used]
                return
        if piece.finish is not None:
            self._end(piece)

    def _end(self, piece: Piece) -> None:
        rest = self._detokenizer.flush()
        if self._reasoning is None:
            self._add_answer(piece, rest)
        else:
            self._add_spans(piece, self._reasoning.feed(rest, piece.finish))
        if self._stops is not None:
            self._parse_answer(piece, self._stops.flush())

    def _split(self, piece: Piece, splitter: ReasoningSplitter, token: int, text: str) -> None:
        """The markers around reasoning count among its tokens."""
        was_inside = splitter.inside
        if self._think_token is not None and text.strip():
            expected, self._think_token = self._think_token, None
            if token != expected:
                self._reasoning = None
                self._add_spans(piece, [*splitter.feed("", "stop"), Span("text", text)])
                return
        self._add_spans(piece, splitter.feed(text))
        piece.reasoning_tokens += was_inside or splitter.inside
        if splitter.done:
            self._reasoning = None

    def _add_spans(self, piece: Piece, spans: list[Part]) -> None:
        for span in spans:
            assert isinstance(span, Span)
            if span.kind == "text":
                self._add_answer(piece, span.text)
            else:
                if self._answering:
                    self._end_message(piece)
                if self._rules.include_reasoning:
                    piece.add(span)
            self._answering = span.kind == "text"

    def _end_message(self, piece: Piece) -> None:
        """In Harmony, reasoning may follow text or a call. No part of those may come after it."""
        if self._stops is not None:
            self._parse_answer(piece, self._stops.flush())
        if self._calls is not None:
            for part in self._calls.feed("", "stop"):
                piece.add(part)

    def _add_answer(self, piece: Piece, text: str) -> None:
        if (stops := self._stops) is not None:
            if stops.matched is not None:
                return
            text = stops.feed(text, enabled=self._count > self._rules.min_tokens)
            if stops.matched is not None:
                piece.finish, piece.stop_reason = "stop", stops.matched
        self._parse_answer(piece, text)

    def _parse_answer(self, piece: Piece, text: str) -> None:
        if self._calls is not None:
            for part in self._calls.feed(text):
                piece.add(part)
        elif piece._ordered is None:
            piece.text += text
        else:
            piece.add(Span("text", text))


class Transcript:
    """Joins one choice's pieces, as a client of the stream would."""

    def __init__(self, index: int) -> None:
        self._whole = Piece(index, True, "", [], None, [])
        self._logprobs = LogprobRows()
        self._parts: list[tuple[Part, StringIO]] = []
        self._last: str | int | None = None  # the last part's kind, or its call's index

    def add(self, piece: Piece) -> None:
        whole = self._whole
        for part in piece.parts:
            which, text = (
                (part.kind, part.text) if isinstance(part, Span) else (part.index, part.arguments)
            )
            if which != self._last:
                self._parts.append((part, StringIO()))
                self._last = which
            self._parts[-1][1].write(text)
        whole.tokens += piece.tokens
        whole.reasoning_tokens += piece.reasoning_tokens
        if piece.logprobs is not None:
            self._logprobs.extend(piece.logprobs)
            whole.logprobs = self._logprobs
            whole.offsets += piece.offsets
        whole.finish, whole.stop_reason = piece.finish, piece.stop_reason

    def joined(self) -> Piece:
        whole = replace(self._whole, calls=[])
        for part, written in self._parts:
            if isinstance(part, Span):
                whole.add(Span(part.kind, written.getvalue()))
            else:
                whole.add(replace(part, arguments=written.getvalue()))
        return whole
