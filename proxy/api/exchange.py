"""Carries one generation to one client, for as long as that client listens."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.errors import EXPECTED_ERRORS, as_api_error
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.render import Renderer
from kvrelay.proxy.backend import Delta, Generation
from kvrelay.proxy.text.choices import ChoiceReader, Piece, Transcript

logger = logging.getLogger(__name__)

# Tokens and alternatives that the event loop handles at once; more go to a thread.
_INLINE_WORK = 512
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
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
        self, plan: Plan, generation: Generation, renderer: Renderer, vocabulary: Vocabulary
    ) -> None:
        self._generation = generation
        self._renderer = renderer
        self._vocabulary = vocabulary
        self._rules = plan.rules
        self._readers: dict[int, ChoiceReader] = {}
        self._choices = len(plan.prompts) * plan.prompts[0].n
        self._token_work = 1 + (plan.prompts[0].sampling.logprobs or 0)
        self._prompt_work = renderer.prompt_work

    async def stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while deltas := await self._generation.read():
                if self._is_light(deltas):
                    events = self._events(self._end_stopped(self._read(deltas)))
                else:
                    pieces = self._end_stopped(await asyncio.to_thread(self._read, deltas))
                    events = await asyncio.to_thread(self._events, pieces)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            events = self._renderer.last_events()
        except Exception as error:
            if not isinstance(error, EXPECTED_ERRORS):
                logger.exception("A stream failed")
            events = b"data: %b\n\n" % as_api_error(error).body()
        self._generation.close()  # a client that has stopped reading can block the last send
        await send({"type": "http.response.body", "body": events})

    async def whole(self, send: Send) -> None:
        transcripts = [Transcript(index) for index in range(self._choices)]
        work = self._choices * self._prompt_work
        while deltas := await self._generation.read():
            if self._is_light(deltas):
                pieces = self._read(deltas)
            else:
                pieces = await asyncio.to_thread(self._read, deltas)
            for piece in self._end_stopped(pieces):
                transcripts[piece.index].add(piece)
                work += len(piece.tokens) * self._token_work
        self._generation.close()

        def render() -> bytes:
            return self._renderer.whole([transcript.joined() for transcript in transcripts])

        await send_json(send, render() if work <= _INLINE_WORK else await asyncio.to_thread(render))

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
                self._generation.stop(piece.index)
        return pieces

    def _events(self, pieces: list[Piece]) -> bytes:
        return b"".join(map(self._renderer.event, pieces))


async def send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
