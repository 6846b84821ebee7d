"""Bounds what a connection can cost outside any request: its time, its head and its descriptor."""

import asyncio
import contextlib
import fcntl
import sys
import termios
import time
from collections import deque
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvrelay.proxy.api.errors import ApiError, speaks_anthropic
from kvrelay.proxy.http.budget import STALLED_S, STALLED_WEIGHT, MemoryBudget

KEEP_ALIVE_S = 75  # above clients' own limits, so that they close an idle connection first
MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 64
_HEADER_BYTES = 160  # the objects of one parsed header, without its text


class Connections:
    """The open connections. Call `sweep` several times a second."""

    def __init__(self, limit: int, timeout_s: float, budget: MemoryBudget) -> None:
        self.timeout_s = timeout_s
        self.budget = budget
        self.open: dict[Connection, None] = {}
        self.idle: dict[Connection, None] = {}  # those with no request, the longest idle first
        self._limit = limit
        self._to_flush: list[Connection] = []

    def add(self, connection: "Connection") -> None:
        if len(self.open) >= self._limit:
            now_s = time.monotonic()
            stalled = (other for other in self.open if other.stalled(now_s))
            done = (other for other in self.idle if not other.unsent_bytes())
            if (victim := next(done, None) or next(stalled, None)) is None:
                message = f"All {self._limit} connections are in use (--max-connections)."
                connection.refuse(ApiError(503, message, code="overloaded"))
                return
            victim.evict()
        self.open[connection] = self.idle[connection] = None

    def remove(self, connection: "Connection") -> None:
        self.open.pop(connection, None)
        self.idle.pop(connection, None)
        self.budget.release(connection)

    def sweep(self, now_s: float) -> None:
        for connection in list(self.open):
            connection.check(now_s)

    def flush_soon(self, connection: "Connection") -> None:
        """A step's writes go together: a system call between two streams would cool the caches."""
        if not self._to_flush:
            connection.loop.call_soon(self._flush)
        self._to_flush.append(connection)

    def _flush(self) -> None:
        due, self._to_flush = self._to_flush, []
        for connection in due:
            connection.flush()


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, which by itself limits neither the head of a request nor any wait."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = connections
        self._cycles: deque[RequestResponseCycle] = deque()  # not yet answered, oldest first
        self._heard_s = self._flowed_s = time.monotonic()
        self._idle_until_s = self._heard_s + connections.timeout_s
        self._in_head = self._in_body = False
        self._head_bytes = self._parsed_bytes = self._unsent_bytes = 0
        self._answered = self._charged = False
        self._refusal: ApiError | None = None
        self._chunk = b""

    def stalled(self, now_s: float) -> bool:
        """Whether its client has stopped reading, or stopped in the middle of a request."""
        if self._unsent_bytes and now_s - self._flowed_s > STALLED_S:
            return True
        return (self._in_head or self._in_body) and now_s - self._heard_s > STALLED_S

    def unsent_bytes(self) -> int:
        """With those in the system's queue, which is megabytes long, and hides a slow reader."""
        unsent = self.transport.get_write_buffer_size()
        if (connected := self.transport.get_extra_info("socket")) is not None:
            with contextlib.suppress(OSError, ValueError):  # it has closed, or this is not Linux
                queued = fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4))
                unsent += int.from_bytes(queued, sys.byteorder)
        return unsent

    def write_chunk(self, body: bytes) -> bool:
        """Add to the chunked response that is under way, unless that would have to wait.

        The chunk leaves in the loop's next turn, so `flush` before writing in any other way.
        """
        if self._chunk or self.flow.write_paused:
            return False
        self._chunk = b"%x\r\n%b\r\n" % (len(body), body)
        self._all.flush_soon(self)
        return True

    def flush(self) -> None:
        chunk, self._chunk = self._chunk, b""
        if chunk and not self.transport.is_closing():
            self.transport.write(chunk)

    def close_after_answer(self) -> None:
        """A connection that has asked nothing yet may still ask once."""
        if self._cycles:
            self._cycles[-1].keep_alive = False
        elif self._answered and not self._in_head:
            self.transport.close()

    def weight(self, held_bytes: int, now_s: float) -> float:
        return held_bytes * (STALLED_WEIGHT if self.stalled(now_s) else 1)

    def evict(self) -> None:
        self._let_go()
        self.transport.abort()

    def refuse(self, error: ApiError) -> None:
        """Answer and close. Behind a response that is under way, only close."""
        if self._cycles or self.transport.is_closing():
            self.evict()
            return
        path = self.url.partition(b"?")[0].decode("latin-1") if self._in_head else ""
        anthropic = speaks_anthropic(path, dict(self.headers or ()))
        body = error.anthropic_body(None) if anthropic else error.body()
        status = HTTPStatus(error.status)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
        head += f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.close()

    def check(self, now_s: float) -> None:
        if self not in self._all.open:
            return  # evicted earlier in this sweep
        unsent = self.transport.get_write_buffer_size() and self.unsent_bytes()
        if not unsent or unsent < self._unsent_bytes:
            self._flowed_s = now_s
        if unsent != self._unsent_bytes or self._charged:
            self._unsent_bytes = unsent
            self._charge(now_s)
        if now_s - self._flowed_s > self._all.timeout_s:
            self.evict()
        elif not self._cycles and not unsent and now_s > self._idle_until_s:
            if self._in_head:
                self.refuse(ApiError(408, "The request's headers did not arrive in time."))
            else:
                self.evict()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._let_go()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_s = now_s = time.monotonic()
        self._head_bytes += len(data)  # since the last part of a body, so a trailer counts too
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.refuse(_head_too_large())
        elif self._in_head or self._in_body or self.pipeline:
            self._charge(now_s)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self
        self._in_head, self._parsed_bytes = True, 0
        self._idle_until_s = self._heard_s + self._all.timeout_s

    def on_header(self, name: bytes, value: bytes) -> None:
        self._parsed_bytes += len(name) + len(value)
        if len(self.headers) >= MAX_HEADERS or self._parsed_bytes + len(self.url) > MAX_HEAD_BYTES:
            self._refusal = _head_too_large()
            raise self._refusal  # the parser stops, and raises an error of its own
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            self._refusal = ApiError(400, "This server opens no tunnels.")
            raise self._refusal
        if self.parser.should_upgrade():
            return
        if len(self._cycles) > MAX_PIPELINED:
            raise ApiError(400, "Too many requests are pipelined.")
        super().on_headers_complete()
        self._in_head, self._in_body, self._head_bytes = False, True, 0
        self._cycles.append(self.cycle)
        self._all.idle.pop(self, None)
        self._all.budget.release(self)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._in_body, self._head_bytes = False, 0
        self._idle_until_s = self._heard_s + KEEP_ALIVE_S

    def on_response_complete(self) -> None:
        self._cycles.popleft().body = bytearray()  # what was not read would wait for the collector
        self._answered = True
        if not self._cycles and self in self._all.open:
            sending = self._in_head or self._in_body
            wait_s = self._all.timeout_s if sending else KEEP_ALIVE_S
            self._idle_until_s = time.monotonic() + wait_s
            self._all.idle[self] = None
            self._all.budget.release(self)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._flowed_s = time.monotonic()
        super().resume_writing()

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.refuse(self._refusal or ApiError(400, "The request is not valid HTTP."))
        except httptools.HttpParserUpgrade as offer:
            self._decline_upgrade(data[offer.args[0] :])

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser skips the body after an `Upgrade`, so a new one gets the head without it."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _let_go(self) -> None:
        self._all.remove(self)
        for cycle in self._cycles:  # uvicorn would tell only the last of a pipeline
            cycle.body, cycle.disconnected = bytearray(), True
            cycle.message_event.set()

    def _charge(self, now_s: float) -> None:
        if self in self._all.open:
            held = self.transport.get_write_buffer_size() + self._head_bytes
            held += self._in_head and _HEADER_BYTES * len(self.headers)
            held += MAX_HEAD_BYTES * len(self.pipeline)
            held += sum(len(cycle.body) for cycle in self._cycles)  # not yet read by the app
            self._charged = held > 0
            self._all.budget.charge(self, held, now_s)


def _head_too_large() -> ApiError:
    message = f"A request's head may have {MAX_HEAD_BYTES} bytes and {MAX_HEADERS} headers."
    return ApiError(431, message)
