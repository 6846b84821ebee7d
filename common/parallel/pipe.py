"""Messages over the socket pair between a leader and one follower."""

import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_PREFIX_BYTES = 4


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_PREFIX_BYTES, "little") + body


class Pipe(Generic[T]):
    """One thread reads. Any thread may send without blocking, even if the other end is frozen."""

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        """incoming: the type T."""
        self._socket = end
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming)
        self._sent = threading.Condition()
        self._backlog: deque[bytes] = deque()

    def __iter__(self) -> Iterator[T]:
        """Yield messages until the other end closes."""
        with suppress(ConnectionError), self._socket.makefile("rb") as reader:
            while len(prefix := reader.read(_PREFIX_BYTES)) == _PREFIX_BYTES:
                size = int.from_bytes(prefix, "little")
                if len(body := reader.read(size)) < size:
                    return
                yield self._decoder.decode(body)

    def send(self, message: msgspec.Struct) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        """Data for a closed peer is dropped silently, because the reader reports the lost peer."""
        with self._sent:
            if not self._backlog:
                with suppress(OSError):
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._send_backlog, name="rank-send", daemon=True).start()
            self._backlog.append(data)

    def flush(self) -> None:
        with self._sent:
            self._sent.wait_for(lambda: not self._backlog)

    def close(self) -> None:
        self._socket.close()

    def _send_backlog(self) -> None:
        with self._sent:
            data = self._backlog[0]
        while True:
            with suppress(OSError):
                self._socket.sendall(data)
            with self._sent:
                self._backlog.popleft()
                if not self._backlog:
                    self._sent.notify_all()
                    return
                data = self._backlog[0]
