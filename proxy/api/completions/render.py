"""Writes pieces as the chunks of a stream or as a whole response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import UNSET

from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.bodies import CompletionLogprobs
from kvrelay.proxy.api.completions.bodies import (
    ChatChoice,
    ChatCompletion,
    Completion,
    CompletionChoice,
    Envelope,
    FunctionDelta,
    PromptTokensDetails,
    Reply,
    ToolCall,
    Usage,
)
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.logprobs import LogprobWriter, prompt_offsets
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    StreamOptions,
)
from kvrelay.proxy.backend import Generation
from kvrelay.proxy.text.choices import Piece
from kvrelay.proxy.text.parts import CallDelta


class ChoicesRenderer(ABC):
    """What the two routes share: usage, events and the end of a response."""

    def __init__(
        self, request: GenerationRequest, plan: Plan, generation: Generation, vocabulary: Vocabulary
    ) -> None:
        self._request = request
        self._plan = plan
        self._generation = generation
        self._vocabulary = vocabulary
        self._options = request.stream_options or StreamOptions()
        as_token_ids = bool(request.return_tokens_as_token_ids)
        self.json = LongJson()
        self._logprobs = LogprobWriter(vocabulary, self.json, as_token_ids=as_token_ids)
        self._id = request.request_id
        self._model = request.model or ""
        self._created = int(time.time())
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in plan.prompts)
        self._completion_tokens = 0
        # Most events differ from their choice's last one only in their text.
        self._varies = bool(request.return_token_ids or self._options.continuous_usage_stats)
        self._around_text: dict[int, list[bytes]] = {}

    @property
    def prompt_work(self) -> int:
        """A bound on the prompt entries that the first piece of one choice brings with it."""
        prompts = self._plan.prompts
        alternatives = prompts[0].sampling.prompt_logprobs
        repeats = self._request.return_token_ids or getattr(self._request, "echo", False)
        if alternatives is None and not repeats:
            return 0
        return max(len(prompt.tokens) for prompt in prompts) * (1 + (alternatives or 0))

    def first_events(self) -> bytes:
        """None: load testers take any first chunk for the first token."""
        return b""

    def event(self, piece: Piece) -> bytes:
        self._completion_tokens += len(piece.tokens)
        more = piece.first or piece.finish or piece.reasoning or piece.calls or piece.logprobs
        if not (piece.text or more or self._request.return_token_ids):
            return b""
        if more or self._varies:
            return self._event(piece)
        if (around := self._around_text.get(piece.index)) is None:
            mark = secrets.token_hex(16)
            around = self._event(replace(piece, text=mark)).split(msgspec.json.encode(mark))
            self._around_text[piece.index] = around
        return msgspec.json.encode(piece.text).join(around)

    def _event(self, piece: Piece) -> bytes:
        chunk = self._envelope([piece])
        if self._options.continuous_usage_stats:
            chunk.usage = self._usage()
        elif self._options.include_usage:
            chunk.usage = None
        return b"data: %b\n\n" % msgspec.json.encode(chunk)

    def last_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not (self._options.include_usage or self._request.return_breakdown):
            return done
        chunk = self._closing([], with_usage=bool(self._options.include_usage))
        return b"data: %b\n\n%b" % (chunk, done)

    def error_events(self, error: ApiError) -> bytes:
        return error.event()

    def whole(self, pieces: list[Piece]) -> bytes:
        self._completion_tokens = sum(len(piece.tokens) for piece in pieces)
        return self._closing(pieces, with_usage=True)

    @abstractmethod
    def _envelope(self, pieces: list[Piece]) -> Envelope: ...

    def _choices(self, render: Callable[[Piece], object], pieces: list[Piece]) -> Any:
        if len(pieces) == 1:
            return [render(pieces[0])]
        return self.json.array(map(render, pieces), len(pieces), step=1)

    def _closing(self, pieces: list[Piece], *, with_usage: bool) -> bytes:
        body = self._envelope(pieces)
        if with_usage:
            body.usage = self._usage()
        if self._request.return_breakdown:
            body.breakdown = [report.breakdown for report in self._generation.reports]
        return msgspec.json.encode(body)

    def _usage(self) -> Usage:
        cached = sum(report.cached_tokens for report in self._generation.reports)
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return Usage(prompt, completion, prompt + completion, PromptTokensDetails(cached))

    def _prompt_logprobs(self, number: int) -> msgspec.Raw | msgspec.UnsetType:
        count = self._request.prompt_logprobs
        if count is None:
            return UNSET
        entries = self._generation.reports[number].logprobs or []
        return self._logprobs.for_prompt(self._plan.prompts[number].tokens, entries, count)


class CompletionRenderer(ChoicesRenderer):
    _request: CompletionRequest

    def _envelope(self, pieces: list[Piece]) -> Envelope:
        choices = self._choices(self._choice, pieces)
        return Completion(
            f"cmpl-{self._id}", "text_completion", self._created, self._model, choices
        )

    def _choice(self, piece: Piece) -> CompletionChoice:
        request = self._request
        number = piece.index // (request.n or 1)
        choice = CompletionChoice(piece.index, piece.text, None, piece.finish)
        if piece.finish:
            choice.stop_reason = piece.stop_reason
        if request.return_token_ids:
            choice.token_ids = piece.tokens
        if piece.first:
            choice.prompt_logprobs = self._prompt_logprobs(number)
            if request.return_token_ids:
                choice.prompt_token_ids = self._plan.prompts[number].tokens
            if request.echo:
                choice.text = self._echo(number) + piece.text
        if request.logprobs is not None:
            choice.logprobs = self._choice_logprobs(piece, number, request.logprobs)
        return choice

    def _echo(self, number: int) -> str:
        text = self._plan.texts[number]
        if text is None:
            text = self._vocabulary.decode(self._plan.prompts[number].tokens)
            self._plan.texts[number] = text
        return text

    def _choice_logprobs(self, piece: Piece, number: int, count: int) -> CompletionLogprobs:
        tokens, offsets = piece.tokens, piece.offsets
        entries: list[Sequence[Logprobs | None]] = [piece.logprobs or ()]
        if self._request.echo:
            echo, prompt = self._echo(number), self._plan.prompts[number].tokens
            offsets = [len(echo) + offset for offset in offsets]
            if piece.first:
                tokens = prompt + tokens
                entries = [[None], self._generation.reports[number].logprobs or (), *entries]
                offsets = prompt_offsets(self._vocabulary, prompt, echo) + offsets
        return self._logprobs.for_completion(tokens, entries, offsets, count)


class ChatRenderer(ChoicesRenderer):
    _request: ChatRequest
    _prompt_sent = False

    def _envelope(self, pieces: list[Piece]) -> Envelope:
        kind = "chat.completion.chunk" if self._request.stream else "chat.completion"
        choices = self._choices(self._choice, pieces)
        body = ChatCompletion(f"chatcmpl-{self._id}", kind, self._created, self._model, choices)
        if not self._prompt_sent:
            self._prompt_sent = True
            body.prompt_logprobs = self._prompt_logprobs(0)
            if self._request.return_token_ids:
                body.prompt_token_ids = self._plan.prompts[0].tokens
        return body

    def _choice(self, piece: Piece) -> ChatChoice:
        streamed = bool(self._request.stream)
        # The role goes with the first token: load testers take any first chunk for that token.
        reply = Reply("assistant" if piece.first else UNSET)
        if piece.text or piece.first:
            reply.content = piece.text or (None if piece.reasoning or piece.calls else "")
        if piece.reasoning:
            reply.reasoning_content = piece.reasoning
        if piece.calls:
            reply.tool_calls = [_tool_call(call, streamed) for call in piece.calls]
        choice = ChatChoice(piece.index, finish_reason=piece.finish)
        if streamed:
            choice.delta = reply
        else:
            choice.message = reply
        if piece.finish:
            choice.stop_reason = piece.stop_reason
        if piece.logprobs is not None:
            choice.logprobs = self._logprobs.for_chat(piece.tokens, piece.logprobs)
        if self._request.return_token_ids:
            choice.token_ids = piece.tokens
        return choice


def _tool_call(call: CallDelta, streamed: bool) -> ToolCall:
    return ToolCall(
        index=call.index if streamed else UNSET,
        id=call.id or UNSET,
        type="function" if call.id else UNSET,
        function=FunctionDelta(name=call.name or UNSET, arguments=call.arguments),
    )
