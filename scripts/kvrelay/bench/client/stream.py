"""Reads a streamed answer, and works out when each of its tokens arrived."""

import contextlib
import hashlib
import re
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.bench.results import Breakdown, Counted, Record

MAX_EVENT_BYTES = 64 << 20
_LINE_END = re.compile(rb"\r\n|\n|\r")


class BadStream(Exception):
    """The server reported an error, or sent something that is not a completion."""


class _StreamedDelta(Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _StreamedChoice(Struct):
    text: str | None = None
    delta: _StreamedDelta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _StreamedUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(Struct):
    """llama.cpp's account of an answer."""

    draft_n: int = 0
    draft_n_accepted: int = 0


class _Event(Struct):
    choices: list[_StreamedChoice] | None = None
    usage: _StreamedUsage | None = None
    breakdown: Any = None  # another server may mean something else by it
    timings: Any = None  # likewise
    error: Any = None


class _Chunk(Struct, gc=False):  # there is one a token, and collecting them would pause the client
    at_s: float
    tokens: int  # 0: blank, which may turn out to be a token with no text
    characters: int
    exact: bool


def error_text(body: Any) -> str:
    """The message within the shapes that servers give their errors."""
    while isinstance(body, dict):
        inner = body.get("error") or body.get("message") or body.get("detail")
        if not inner:
            break
        body = inner
    return " ".join(str(body).split())


class AnswerReader:
    """Parses one answer's server-sent events, with the time at which each was read."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.token_ids: list[int] = []
        self.tokens = 0
        self.done = False
        self._finish: str | None = None
        self._chunks: list[_Chunk] = []
        self._exact = True
        self._usage = _StreamedUsage()
        self._breakdown: Breakdown | None = None
        self._timings = _Timings()
        self._unread = b""
        self._after_cr = False
        self._data: list[bytes] = []

    def feed(self, data: bytes, now_s: float) -> None:
        if self._after_cr:  # a CRLF may be split between two reads
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        *lines, self._unread = _LINE_END.split(self._unread + data)
        for line in lines:
            self._read_line(line.removeprefix(b"\xef\xbb\xbf"), now_s)
        if len(self._unread) > MAX_EVENT_BYTES:
            raise BadStream("the server sent a line without end")

    def end(self, now_s: float) -> None:
        """The server has closed the stream."""
        self.feed(b"\n\n", now_s)
        if not (self.done or self._finish):
            raise BadStream("the stream ended before the answer did")
        if not (self.tokens or self._chunks):
            raise BadStream("the server answered with no token")

    def fill(self, record: Record) -> None:
        total = self._usage.completion_tokens or None
        if total is None and self._finish == "length" and not (self._exact and self.tokens):
            total = record.asked_output_tokens
        if total is not None and total > self.tokens:
            _assign_missing_tokens(self._chunks, total - self.tokens)
        counted: Counted = "each" if self._exact else "total" if total else "none"
        chunks = [chunk for chunk in self._chunks if chunk.tokens]
        details = self._usage.prompt_tokens_details
        record.counted = counted
        record.chunk_s = [chunk.at_s for chunk in chunks]
        record.chunk_tokens = [chunk.tokens for chunk in chunks]
        record.output_tokens = total if total and self._finish else sum(record.chunk_tokens)
        record.input_tokens = self._usage.prompt_tokens or record.asked_input_tokens
        record.cached_tokens = (details and details.cached_tokens) or 0
        record.breakdown = self._breakdown
        record.draft_tokens = self._timings.draft_n
        record.accepted_tokens = self._timings.draft_n_accepted
        if record.entry is not None:
            record.answer_hash = hashlib.sha256("".join(self.texts).encode()).hexdigest()[:16]

    def _read_line(self, line: bytes, now_s: float) -> None:
        if line.startswith(b"error:"):
            raise BadStream(error_text(line[6:].decode(errors="replace")))
        if line.startswith(b"data:"):
            self._data.append(line[5:].strip())
        elif line:
            return
        payload = b"\n".join(self._data).strip()
        if payload == b"[DONE]":
            self.done = True
        elif payload:
            # Tried at each line, since some servers leave out the blank one between events.
            try:
                event = msgspec.json.decode(payload.decode(errors="replace"), type=_Event)
            except (msgspec.DecodeError, RecursionError) as error:
                if line and not isinstance(error, msgspec.ValidationError):
                    return
                raise BadStream(f"the server sent a malformed event: {error}") from None
            self._read_event(event, now_s)
        self._data.clear()

    def _read_event(self, event: _Event, now_s: float) -> None:
        if event.error:
            raise BadStream(error_text(event.error))
        if event.breakdown:
            self._breakdown = _read_breakdown(event.breakdown)
        if event.timings:
            with contextlib.suppress(msgspec.ValidationError):
                self._timings = msgspec.convert(event.timings, _Timings)
        self._usage = event.usage or self._usage
        choice = event.choices[0] if event.choices else _StreamedChoice()
        delta = choice.delta or _StreamedDelta()
        self._finish = choice.finish_reason or self._finish
        if self._finish in ("error", "abort"):
            raise BadStream(f"the server ended the answer with {self._finish!r}")
        text = choice.text or delta.content or ""
        shown = len(text) + len(delta.reasoning_content or delta.reasoning or "")
        self.texts.append(text)
        tokens = len(choice.token_ids or ())
        self.token_ids += choice.token_ids or ()
        # A total is this chunk's count only where every chunk before it had one too.
        if not tokens and self._exact and event.usage and (event.choices or not self._chunks):
            tokens = max(0, (event.usage.completion_tokens or 0) - self.tokens)
        if tokens:
            self._chunks.append(_Chunk(now_s, tokens, shown, exact=True))
        elif shown or delta.tool_calls:
            tokens, self._exact = 1, False
            self._chunks.append(_Chunk(now_s, 1, shown or 1, exact=False))
        elif event.choices and not (delta.role or choice.finish_reason):
            self._exact = self._exact and bool(event.usage or choice.token_ids is not None)
            self._chunks.append(_Chunk(now_s, 0, 0, exact=False))
        elif choice.finish_reason == "stop":  # EOS has no text, but took a step and may be counted
            self._chunks.append(_Chunk(now_s, 0, 0, exact=False))
        self.tokens += tokens


def _read_breakdown(given: Any) -> Breakdown | None:
    try:
        return msgspec.convert(given, list[Breakdown])[0]
    except msgspec.ValidationError:
        return None


def _assign_missing_tokens(chunks: list[_Chunk], missing: int) -> None:
    """Give out the tokens that the server's total has beyond those counted so far."""
    blanks = [chunk for chunk in chunks if not chunk.tokens]
    first = next((i for i, chunk in enumerate(chunks) if chunk.tokens), 0)
    if len(blanks) != missing:  # then a blank before the first text may be a keep-alive
        blanks = [chunk for chunk in chunks[first:] if not chunk.tokens][:missing]
    for chunk in blanks:
        chunk.tokens = 1
    missing -= len(blanks)
    guessed = [chunk for chunk in chunks if chunk.characters and not chunk.exact]
    if not guessed:
        for chunk in [chunk for chunk in chunks if chunk.tokens][-1:]:
            chunk.tokens += missing
        return
    if not missing:
        return
    # They most likely sit in the chunks with more text than one token has on average.
    per_token = sum(chunk.characters for chunk in guessed) / (len(guessed) + missing)
    weights = [max(0.0, chunk.characters - per_token) for chunk in guessed]
    total_weight, running, given = sum(weights), 0.0, 0
    for chunk, weight in zip(guessed, weights, strict=True):
        running += weight
        extra = round(missing * running / total_weight) - given
        chunk.tokens += extra
        given += extra
