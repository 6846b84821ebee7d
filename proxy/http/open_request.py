"""One HTTP request while it is open: its id, its deadlines, its memory, and how it ended."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.errors import ApiError, retry_soon, speaks_anthropic
from kvrelay.proxy.backend import Generation
from kvrelay.proxy.http.budget import STALLED_WEIGHT, MemoryBudget

if TYPE_CHECKING:
    from kvrelay.proxy.http.connections import Connection

SLOWEST_BODY_BYTES_PER_S = 8 << 10  # a body gets the client timeout, and its time at this rate
NEWCOMER_WEIGHT = 2  # a request that has not begun gives way to a like one that has
_FIXED_BYTES = 16 << 10  # its tasks, scope and parser
EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")


class OpenRequest:
    """Stands between the server and the app, as `receive` and `send`."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: MemoryBudget, timeout_s: float
    ) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.given_id = self.headers.get(b"x-request-id", b"").decode("latin-1")
        self.id = self.given_id[: limits.MAX_LABEL_CHARS] or secrets.token_hex(16)
        self.anthropic = speaks_anthropic(scope["path"], self.headers)
        self.began_s = time.monotonic()
        self.status: int | None = None  # None: the client left before any answer
        self.error: ApiError | None = None
        self.answered = False  # in full
        self.last_on_connection = False
        # What a completion route adds.
        self.generation: Generation | None = None
        self.prompt_tokens = 0
        self.trace_id: str | None = None
        self.growth: Callable[[], int] | None = None  # the bytes that its answer holds now
        self.error_events: Callable[[ApiError], bytes] = ApiError.event  # ends its stream
        self._receive = receive
        self._send = send
        self._budget = budget
        self._timeout_s = timeout_s
        self._connection: Connection | None = scope.get("state", {}).get("connection")
        self._interruption = asyncio.timeout(None)
        self._interrupted = self._hung_up = self._streams = self._between_events = False
        self._declared_bytes = int(self.headers.get(b"content-length", 0))
        self._body_bytes = self._held_bytes = 0
        self._body_began_s = self._waiting_since_s = 0.0  # 0: it is not waiting for the body
        self._more_body = True

    @property
    def limit_bytes(self) -> int:
        return self._budget.limit_bytes

    @property
    def abandoned(self) -> bool:
        return self._connection is not None and self._connection.transport.is_closing()

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._interruption:
                self.hold(sum(map(len, self.headers.values())))
                await app(self.scope, self.receive, self.send)
        except TimeoutError:
            if not self._interruption.expired():
                raise
            await self._send_error()
        finally:
            self._interrupted, self.growth, self.error_events = True, None, ApiError.event
            self._budget.release(self)

    def interrupt(self, error: ApiError) -> None:
        """Cancel its route, and give its client this error in the form that is still possible."""
        if not self._interrupted and not self.answered:
            self._interrupted, self.error = True, error
            self._interruption.reschedule(0)

    def failed(self, error: ApiError) -> None:
        """Record the error that its client gets, without the traceback, which holds the body."""
        self.error = ApiError(error.status, "", code=error.code)

    def error_response(self, error: ApiError) -> Response:
        """The error in the shape that this request's client reads."""
        body = error.anthropic_body(self.id) if self.anthropic else error.body()
        return Response(body, error.status, error.headers, "application/json")

    def hold(self, held_bytes: int) -> None:
        """Record what the request holds now, apart from its answer."""
        self._held_bytes = held_bytes
        self._charge(time.monotonic())

    def check(self, now_s: float) -> None:
        if self._waiting_since_s:
            slowest_s = self._body_began_s + self._body_bytes / SLOWEST_BODY_BYTES_PER_S
            if now_s - min(self._waiting_since_s, slowest_s) > self._timeout_s:
                self.last_on_connection = True
                message = "The body stopped arriving, or came too slowly (--client-timeout)."
                self.interrupt(ApiError(408, message, code="timeout"))
        elif self.growth is not None:
            self._charge(now_s)

    def weight(self, held_bytes: int, now_s: float) -> float:
        weight = max(held_bytes, self._declared_bytes)
        if self._connection is not None and self._connection.stalled(now_s):
            return weight * STALLED_WEIGHT
        return weight * (NEWCOMER_WEIGHT if self.generation is None else 1)

    def evict(self) -> None:
        message = (
            f"Open requests have filled the {self.limit_bytes >> 20} MiB that the server has for "
            "them (--request-memory-mib), and this one held the most."
        )
        self.interrupt(retry_soon(429, message, "overloaded"))

    async def receive(self) -> Message:
        if not self._more_body:
            message = await self._receive()
        else:
            self._check_body_size(self._declared_bytes)
            self._waiting_since_s = time.monotonic()
            self._body_began_s = self._body_began_s or self._waiting_since_s
            try:
                message = await self._receive()
            finally:
                self._waiting_since_s = 0.0
            self._more_body = message.get("more_body", False)
            size = len(message.get("body", b""))
            self._body_bytes += size
            self._check_body_size(self._body_bytes)
            self.hold(self._held_bytes + size)
        self._hung_up |= message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            if self._connection is not None:
                self._connection.flush()
            await self._send(message)
            self.answered = not (message.get("more_body") or self._hung_up)
            self._between_events = self._streams and message.get("body", b"")[-2:] == b"\n\n"
            return
        headers = [*message["headers"], (b"x-request-id", self.id.encode("latin-1"))]
        headers += [(b"request-id", self.id.encode("latin-1"))] * self.anthropic
        headers += [(b"connection", b"close")] * self.last_on_connection
        await self._send({**message, "headers": headers})
        self.status = None if self._hung_up else message["status"]
        self._streams = self._between_events = EVENT_STREAM in headers

    def write_events(self, events: bytes) -> bool:
        """Each token's way out, past ASGI's layers. If this returns False, `send` them instead."""
        return self._connection is not None and self._connection.write_chunk(events)

    async def _send_error(self) -> None:
        assert self.error is not None
        self._budget.release(self)
        if self.status is None:
            await self.error_response(self.error)(self.scope, self.receive, self.send)
        elif self._between_events:
            await self.send({"type": "http.response.body", "body": self.error_events(self.error)})
        elif self._connection is not None:
            self._connection.evict()

    def _charge(self, now_s: float) -> None:
        if not self._interrupted:
            growth = self.growth() if self.growth else 0
            self._budget.charge(self, _FIXED_BYTES + self._held_bytes + growth, now_s)

    @staticmethod
    def _check_body_size(size: int) -> None:
        if size > limits.MAX_BODY_BYTES:
            message = f"The body is larger than {limits.MAX_BODY_BYTES} bytes."
            raise ApiError(413, message, code="body_too_large")


def open_request(scope: Scope) -> OpenRequest:
    request: OpenRequest = scope["kvrelay.request"]
    return request
