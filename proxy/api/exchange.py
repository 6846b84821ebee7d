"""Carries one generation to one client, for as long as that client listens."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api import footprint
from kvrelay.proxy.api.dialect import Renderer
from kvrelay.proxy.api.errors import EXPECTED_ERRORS, as_api_error
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.threads import Threads
from kvrelay.proxy.backend import Delta, Generation
from kvrelay.proxy.http.open_request import EVENT_STREAM, OpenRequest
from kvrelay.proxy.text.choices import ChoiceReader, Piece, Transcript

logger = logging.getLogger(__name__)

# Tokens and alternatives that the event loop handles at once; more go to a thread.
_INLINE_WORK = 512
# That thread serves all requests in turn, with at most this much work or output for each.
_TURN_WORK = 4096
_TURN_BYTES = 128 << 10
_JSON = (b"content-type", b"application/json")
_STREAM_HEADERS = (
    EVENT_STREAM,
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


class WhileConnected(Response):
    """Runs `respond`, which sends the response itself, and cancels it if the client hangs up."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.ensure_future(self._respond(send))
        listening = asyncio.ensure_future(_hang_up(receive))
        try:
            await asyncio.wait((responding, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            if responding.cancel():
                await asyncio.wait((responding,))
        if not responding.cancelled():
            responding.result()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Exchange:
    """Reads a generation through the text pipeline. The caller closes the generation."""

    def __init__(
        self,
        plan: Plan,
        generation: Generation,
        renderer: Renderer,
        vocabulary: Vocabulary,
        threads: Threads,
        request: OpenRequest,
        *,
        keeps_answer: bool = False,
    ) -> None:
        self._generation = generation
        self._renderer = renderer
        self._vocabulary = vocabulary
        self._threads = threads
        self._in_thread = threads.render
        self._keeps_answer = keeps_answer
        self._request = request
        self._rules = plan.rules
        self._readers: dict[int, ChoiceReader] = {}
        self._stopped: set[int] = set()
        self._choices = len(plan.prompts) * plan.prompts[0].n
        self._token_work = 1 + (plan.prompts[0].sampling.logprobs or 0)
        self._prompt_work = renderer.prompt_work
        self._unsent_token_bytes = footprint.unsent_token_bytes(plan)
        self._sent_tokens = 0

    def held_bytes(self) -> int:
        generated = self._generation.generated
        unsent = generated if self._keeps_answer else max(0, generated - self._sent_tokens)
        return generated * footprint.TOKEN_BYTES + unsent * self._unsent_token_bytes

    async def stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        generation, event, json = self._generation, self._renderer.event, self._renderer.json
        try:
            if body := await self._frame(self._renderer.first_events):
                await send({"type": "http.response.body", "body": body, "more_body": True})
            while deltas := await generation.read():
                generated = generation.generated
                if self._is_light(deltas):
                    body = b"".join(map(event, self._end_stopped(self._read(deltas))))
                    if json.pending:
                        await _send_in_turns(send, json.parts(body), self._threads)
                    elif body and not self._request.write_events(body):
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                else:
                    async for pieces in self._read_in_turns(deltas):
                        parts = (part for piece in pieces for part in json.parts(event(piece)))
                        await _send_in_turns(send, parts, self._threads)
                self._sent_tokens = generated
            body = await self._frame(self._renderer.last_events)
        except Exception as error:
            if not isinstance(error, EXPECTED_ERRORS):
                logger.exception("A stream failed")
            self._request.failed(answer := as_api_error(error))
            body = self._renderer.error_events(answer)
        self._generation.close()  # a client that has stopped reading can block the last send
        if json.pending:
            await _send_in_turns(send, json.parts(body), self._threads)
            body = b""
        await send({"type": "http.response.body", "body": body})

    async def whole(self, send: Send) -> None:
        transcripts = [Transcript(index) for index in range(self._choices)]

        def add(pieces: list[Piece]) -> None:
            for piece in pieces:
                transcripts[piece.index].add(piece)

        while deltas := await self._generation.read():
            if self._is_light(deltas):
                add(self._end_stopped(self._read(deltas)))
            else:
                async for pieces in self._read_in_turns(deltas):
                    add(pieces)
        self._generation.close()

        def parts() -> Iterator[bytes]:
            body = self._renderer.whole([transcript.joined() for transcript in transcripts])
            yield from self._renderer.json.parts(body)

        work = self._choices * self._prompt_work + self._generation.generated * self._token_work
        if work <= _INLINE_WORK:
            await send_json(send, b"".join(parts()))
        else:
            await send_parts(send, parts(), self._threads)

    async def _frame(self, events: Callable[[], bytes]) -> bytes:
        """A stream's first or last events, which may repeat a large request."""
        return events() if self._prompt_work <= _INLINE_WORK else await self._in_thread(events)

    async def _read_in_turns(self, deltas: list[Delta]) -> AsyncIterator[list[Piece]]:
        for some in _in_turns(deltas, max(1, _TURN_WORK // self._token_work)):
            unstopped = [delta for delta in some if delta.index not in self._stopped]
            yield self._end_stopped(await self._in_thread(partial(self._read, unstopped)))

    def _is_light(self, deltas: list[Delta]) -> bool:
        work = 0
        for delta in deltas:
            work += len(delta.tokens) * self._token_work
            if delta.index not in self._readers:
                work += self._prompt_work
        return work <= _INLINE_WORK

    def _read(self, deltas: list[Delta]) -> list[Piece]:
        pieces = []
        for delta in deltas:
            reader = self._readers.get(delta.index)
            if reader is None:
                reader = self._readers[delta.index] = ChoiceReader(self._vocabulary, self._rules)
            pieces.append(reader.read(delta))
        return pieces

    def _end_stopped(self, pieces: list[Piece]) -> list[Piece]:
        """End the choices that met a stop string. Only the event loop may call the backend."""
        for piece in pieces:
            if isinstance(piece.stop_reason, str):
                self._generation.stop(piece.index, self._readers[piece.index].length)
                self._stopped.add(piece.index)
        return pieces


async def send_json(send: Send, body: bytes) -> None:
    headers = [_JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_parts(send: Send, parts: Iterator[bytes], threads: Threads) -> None:
    """A JSON answer that may be long. Its parts are made in a thread, as they are sent."""
    body = await threads.render(partial(_some, parts))
    if len(body) < _TURN_BYTES:
        await send_json(send, body)
        return
    await send({"type": "http.response.start", "status": 200, "headers": [_JSON]})
    await send({"type": "http.response.body", "body": body, "more_body": True})
    await _send_in_turns(send, parts, threads)
    await send({"type": "http.response.body", "body": b""})


async def _send_in_turns(send: Send, parts: Iterator[bytes], threads: Threads) -> None:
    more = True
    while more and (body := await threads.render(partial(_some, parts))):
        await send({"type": "http.response.body", "body": body, "more_body": True})
        more = len(body) >= _TURN_BYTES


def _in_turns(deltas: list[Delta], most_tokens: int) -> Iterator[list[Delta]]:
    """The same tokens, in groups of at most so many. A choice is in a group at most once."""
    group: list[Delta] = []
    room = most_tokens
    for delta in deltas:
        start = 0
        while len(delta.tokens) - start > room:
            part = slice(start, start := start + room)
            if room:
                logprobs = delta.logprobs and delta.logprobs[part]
                group.append(Delta(delta.index, delta.tokens[part], logprobs, None))
            yield group
            group, room = [], most_tokens
        logprobs = delta.logprobs and delta.logprobs[start:]
        group.append(Delta(delta.index, delta.tokens[start:], logprobs, delta.finish))
        room -= len(delta.tokens) - start
    yield group


def _some(parts: Iterator[bytes]) -> bytes:
    """Fewer than `_TURN_BYTES` only at the end."""
    taken = bytearray()
    while len(taken) < _TURN_BYTES and (part := next(parts, None)) is not None:
        taken += part
    return bytes(taken)
