"""Writes pieces as the events of a stream or as a whole message."""

from io import StringIO
from typing import Any

from msgspec import Struct
from msgspec.json import encode
from pydantic_core import from_json

from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.api.messages.bodies import (
    AssistantReply,
    BlockDelta,
    BlockStart,
    BlockStop,
    ContentBlock,
    Ending,
    InputJsonDelta,
    MessageDelta,
    MessageStart,
    MessageStop,
    MessageUsage,
    SignatureDelta,
    TextBlock,
    TextDelta,
    ThinkingBlock,
    ThinkingDelta,
    ThinkingTokens,
    ToolUseBlock,
)
from kvrelay.proxy.api.messages.signatures import sign
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.backend import Generation
from kvrelay.proxy.text.choices import Piece
from kvrelay.proxy.text.parts import CallDelta, Span


class MessageRenderer:
    """`most_tokens` is the server's cap on an answer's length, if it has one."""

    prompt_work = 0

    def __init__(
        self,
        request: ChatRequest,
        plan: Plan,
        generation: Generation,
        vocabulary: Vocabulary,
        *,
        omit_thinking: bool,
        most_tokens: int | None,
    ) -> None:
        self.json = LongJson()
        self._request = request
        self._generation = generation
        self._omit_thinking = omit_thinking
        (prompt,) = plan.prompts
        self._prompt_tokens = len(prompt.tokens)
        asked = request.max_tokens or 0
        self._context_is_limit = prompt.sampling.max_tokens < min(asked, most_tokens or asked)
        self._output_tokens = self._thinking_tokens = 0
        self._ending = Ending()
        self._calls_are_whole = True
        self._started = False
        # The stream's open block. Its deltas differ only in their text.
        self._index = -1
        self._kind: str | None = None
        self._around_text: list[bytes] = []
        self._kept = StringIO()  # a call's arguments, or omitted thinking

    def first_events(self) -> bytes:
        """None: `message_start` has the cache's hits, which come with the first token."""
        return b""

    def event(self, piece: Piece) -> bytes:
        events = b""
        if not self._started:
            self._started = True
            events = _event(MessageStart(self._message([])))
        self._count(piece)
        for part in piece.parts:
            if isinstance(part, Span):
                text = part.text
                if part.kind != self._kind:
                    events += self._start_block(part)
            else:
                text = part.arguments
                if part.id is not None:
                    events += self._start_block(part)
            omitted = self._omit_thinking and self._kind == "reasoning"
            if omitted or self._kind == "call":
                self._kept.write(text)
            if text and not omitted:
                events += encode(text).join(self._around_text)
        return events

    def last_events(self) -> bytes:
        stop = self._stop_block()
        return stop + _event(MessageDelta(self._reason(), self._usage())) + _event(MessageStop())

    def error_events(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error.anthropic_body(self._request.request_id)

    def whole(self, pieces: list[Piece]) -> bytes:
        (piece,) = pieces
        self._count(piece)
        return encode(self._message([self._block(part) for part in piece.parts]))

    def _count(self, piece: Piece) -> None:
        self._output_tokens += len(piece.tokens)
        self._thinking_tokens += piece.reasoning_tokens
        if piece.finish is None:
            return
        if isinstance(piece.stop_reason, str):
            self._ending = Ending("stop_sequence", piece.stop_reason)
        elif piece.finish != "length":
            self._ending = Ending("tool_use" if piece.finish == "tool_calls" else "end_turn")
        elif self._context_is_limit:
            self._ending = Ending("model_context_window_exceeded")
        else:
            self._ending = Ending("max_tokens")

    def _reason(self) -> Ending:
        """Clients run the calls on `tool_use`, and the `input` of an unfinished one looks whole."""
        if self._ending.stop_reason == "tool_use" and not self._calls_are_whole:
            return Ending("end_turn")
        return self._ending

    def _block(self, part: Span | CallDelta) -> ContentBlock:
        if isinstance(part, CallDelta):
            self._calls_are_whole &= _is_whole(part.arguments)
            return ToolUseBlock(part.id or "", part.name or "", _input(part.arguments))
        if part.kind == "text":
            return TextBlock(part.text)
        if self._omit_thinking:
            return ThinkingBlock("", sign(part.text))
        return ThinkingBlock(part.text, sign())

    def _start_block(self, part: Span | CallDelta) -> bytes:
        stop = self._stop_block()
        self._index += 1
        self._kind = part.kind if isinstance(part, Span) else "call"
        block: ContentBlock
        delta: TextDelta | ThinkingDelta | InputJsonDelta
        if isinstance(part, CallDelta):
            block, delta = ToolUseBlock(part.id or "", part.name or "", {}), InputJsonDelta("")
        elif part.kind == "text":
            block, delta = TextBlock(""), TextDelta("")
        else:
            block, delta = ThinkingBlock("", ""), ThinkingDelta("")
        self._around_text = _event(BlockDelta(self._index, delta)).split(b'""')
        return stop + _event(BlockStart(self._index, block))

    def _stop_block(self) -> bytes:
        if self._kind is None:
            return b""
        stop = _event(BlockStop(self._index))
        kept, self._kept = self._kept.getvalue(), StringIO()
        if self._kind == "reasoning":
            return _event(BlockDelta(self._index, SignatureDelta(sign(kept)))) + stop
        self._calls_are_whole &= self._kind != "call" or _is_whole(kept)
        return stop

    def _message(self, content: list[ContentBlock]) -> AssistantReply:
        ending = self._reason()
        return AssistantReply(
            id=f"msg_{self._request.request_id}",
            model=self._request.model or "",
            content=content,
            stop_reason=ending.stop_reason,
            stop_sequence=ending.stop_sequence,
            usage=self._usage(),
        )

    def _usage(self) -> MessageUsage:
        cached = self._generation.reports[0].cached_tokens
        return MessageUsage(
            input_tokens=self._prompt_tokens - cached,
            cache_read_input_tokens=cached,
            output_tokens=self._output_tokens,
            output_tokens_details=ThinkingTokens(self._thinking_tokens),
        )


def _event(event: Struct) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (str(event.__struct_config__.tag).encode(), encode(event))


def _is_whole(arguments: str) -> bool:
    try:
        from_json(arguments)
    except ValueError:
        return False
    return True


def _input(arguments: str) -> dict[str, Any]:
    """Of a call that was cut off, the values that were complete.

    The `anthropic` package joins a stream's deltas with this same parser, so the two agree.
    """
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
