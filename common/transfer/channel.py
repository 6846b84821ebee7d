"""A link's TCP control channel, which keeps its two ends in step.

Neither NCCL nor gloo checks sizes, and NCCL does not notice a dead peer. This connection does
both. It is also the process group's store, since a `TCPStore` call cannot be interrupted.
"""

import errno
import hmac
import ipaddress
import os
import re
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Protocol, TypeVar

import msgspec
from torch._C._distributed_c10d import Store

from kvrelay.common.protocol.link_messages import ChannelMessage, GroupEntry, TransferMessage

PEER_CLOSED = "the other end closed the link or died"

_TOKEN_BYTES = 16
_ADDRESS = re.compile(r"\[?(?P<host>[^\[\]/]+)\]?:(?P<port>[0-9]{1,5})/(?P<token>[0-9a-f]{32})")
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_UNREAD = 64  # messages, and store keys; an honest peer is never more than a few ahead
_MAX_CLIENTS = 16
_OPENING_POLL_S = 0.02
_UNREACHABLE_S = 8


class LinkError(Exception):
    """Ends a link. The message is for the user."""


def describe(error: Exception) -> str:
    """Why a link ended, in one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, LinkError) else f"{type(error).__name__}: {text}"


M = TypeVar("M", bound=ChannelMessage)


class Channel:
    """One thread opens the channel and then reads it. Any thread may make the other calls."""

    def __init__(self, host: str, timeout_s: float) -> None:
        self._host = host
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._changed = threading.Condition()
        self._failure: str | None = None
        self._inbox: list[ChannelMessage] = []
        self._sending = threading.Lock()
        self._entries: dict[str, bytes] = {}
        self._token = b""
        self._listener: socket.socket | None = None
        self._socket: socket.socket | None = None

    @property
    def failure(self) -> str | None:
        return self._failure

    def fail(self, reason: str) -> None:
        """Wake every wait on this end, and disconnect. The first reason is kept."""
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify_all()
            if self._socket is not None:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def restart_deadline(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def check(self) -> float:
        """Seconds until the deadline. Raises once it has passed, or the link has failed."""
        if self._failure is not None:
            raise LinkError(self._failure)
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise LinkError(f"the other end did not answer within {self._timeout_s:g} s")
        return left_s

    def listen(self) -> str:
        """Return the address. Its token keeps a stale address from reaching a later link."""
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        listener = self._bind()
        listener.listen(_MAX_CLIENTS)
        self._listener = listener
        host, port = listener.getsockname()[:2]
        return f"{f'[{host}]' if ':' in host else host}:{port}/{self._token.hex()}"

    def accept(self) -> None:
        """Wait for the client with the token. Others are dropped, and cannot delay it."""
        assert self._listener is not None
        clients: dict[socket.socket, bytes] = {}
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            try:
                while self._socket is None:
                    for key, _ in selector.select(min(self.check(), _OPENING_POLL_S)):
                        if key.fileobj is self._listener:
                            self._accept_client(selector, clients)
                        elif isinstance(key.fileobj, socket.socket) and key.fileobj in clients:
                            self._check_token(key.fileobj, selector, clients)
            finally:
                for client in clients:
                    client.close()

    def connect(self, address: str) -> None:
        host, port, token = _parse(address)
        with ExitStack() as cleanup, selectors.DefaultSelector() as selector:
            connection = cleanup.enter_context(self._bind())
            selector.register(connection, selectors.EVENT_WRITE)
            code = connection.connect_ex((host, port))
            while code == errno.EINPROGRESS:
                if selector.select(min(self.check(), _OPENING_POLL_S)):
                    code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise LinkError(f"cannot connect to {host}:{port}: {os.strerror(code)}")
            connection.sendall(token)
            self._adopt(connection)
            cleanup.pop_all()

    def read_until_closed(self) -> None:
        """Read messages into the inbox until either end disconnects."""
        assert self._socket is not None
        decoder = msgspec.msgpack.Decoder(ChannelMessage)
        with suppress(ConnectionError), self._socket.makefile("rb") as reader:
            while self._failure is None and len(prefix := reader.read(4)) == 4:
                size = int.from_bytes(prefix, "little")
                if size > _MAX_MESSAGE_BYTES or len(self._inbox) + len(self._entries) > _MAX_UNREAD:
                    raise LinkError("the other end sent more than the protocol allows")
                if len(body := reader.read(size)) < size:
                    break
                message = decoder.decode(body)
                with self._changed:
                    if isinstance(message, GroupEntry):
                        self._entries[message.key] = message.value
                    else:
                        self._inbox.append(message)
                    self._changed.notify_all()
        self.fail(PEER_CLOSED)

    def send(self, message: ChannelMessage) -> None:
        self._await(lambda: self._socket is not None)
        assert self._socket is not None
        body = msgspec.msgpack.encode(message)
        try:
            # The ends take turns, so the socket's buffer never fills and this never blocks.
            with self._sending:
                self._socket.sendall(len(body).to_bytes(4, "little") + body)
        except OSError as error:
            raise LinkError(PEER_CLOSED) from error

    def expect(self, kind: type[M], number: int | None = None) -> M:
        """The message of that kind, about that transfer. One that beat a disconnect is returned."""
        with self._changed:
            while True:
                for index, message in enumerate(self._inbox):
                    about = message.number if isinstance(message, TransferMessage) else None
                    if isinstance(message, kind) and about == number:
                        del self._inbox[index]
                        return message
                self._changed.wait(self.check())

    def publish(self, key: str, value: bytes) -> None:
        self._entries[key] = value
        self.send(GroupEntry(key, value))

    def contains(self, key: str) -> bool:
        return key in self._entries

    def look_up(self, key: str) -> bytes:
        self._await(lambda: key in self._entries)
        return self._entries[key]

    def close(self) -> None:
        with self._changed:
            for endpoint in (self._listener, self._socket):
                if endpoint is not None:
                    endpoint.close()

    def _await(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            while not ready():
                self._changed.wait(self.check())

    def _bind(self) -> socket.socket:
        try:
            family, address = resolve_host(self._host)
            with ExitStack() as cleanup:
                endpoint = cleanup.enter_context(socket.socket(family, socket.SOCK_STREAM))
                endpoint.bind((address, 0))
                endpoint.setblocking(False)
                cleanup.pop_all()
                return endpoint
        except OSError as error:
            raise LinkError(f"cannot bind to {self._host}: {error.strerror}") from error

    def _accept_client(
        self, selector: selectors.BaseSelector, clients: dict[socket.socket, bytes]
    ) -> None:
        assert self._listener is not None
        with suppress(BlockingIOError, ConnectionError):
            client, _ = self._listener.accept()
            clients[client] = b""
            selector.register(client, selectors.EVENT_READ)
        if len(clients) > _MAX_CLIENTS:
            oldest = next(iter(clients))
            del clients[oldest]
            selector.unregister(oldest)
            oldest.close()

    def _check_token(
        self,
        client: socket.socket,
        selector: selectors.BaseSelector,
        clients: dict[socket.socket, bytes],
    ) -> None:
        data = b""
        with suppress(ConnectionError):
            data = client.recv(_TOKEN_BYTES - len(clients[client]))
        clients[client] += data
        if data and len(clients[client]) < _TOKEN_BYTES:
            return
        selector.unregister(client)
        if hmac.compare_digest(clients.pop(client), self._token) and self._socket is None:
            self._adopt(client)
        else:
            client.close()

    def _adopt(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _enable_keepalive(connection)
        with self._changed:
            self._socket = connection
            self._changed.notify_all()


def _enable_keepalive(connection: socket.socket) -> None:
    """Detect network partitions. The OS answers keepalives, even for a busy or frozen peer."""
    if sys.platform == "linux":
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_S)


class KeyValueStore(Protocol):
    """Values that all ranks of a group can read."""

    def publish(self, key: str, value: bytes) -> None: ...

    def contains(self, key: str) -> bool: ...

    def look_up(self, key: str) -> bytes:
        """Wait until some rank has published the key, and return its value."""


class ChannelStore(Store):
    """A torch `Store` for gloo and NCCL. Torch does not keep it alive, so the caller must."""

    def __init__(self, channel: KeyValueStore) -> None:
        super().__init__()
        self._channel = channel

    def set(self, key: str, value: str | bytes) -> None:
        self._channel.publish(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._channel.look_up(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._channel.look_up(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._channel.contains(key) for key in keys)


def resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    """The one numeric address that every socket of a link binds to. IPv4 is preferred."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise LinkError(f"cannot resolve the host {host!r}") from error
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if ipaddress.ip_address(address[0]).is_unspecified:
        raise LinkError(f"{host} is not an address that another worker can connect to")
    return family, str(address[0])


def _parse(address: str) -> tuple[str, int, bytes]:
    match = _ADDRESS.fullmatch(address)
    if match and 0 < int(match["port"]) < 1 << 16:
        with suppress(ValueError):
            host = str(ipaddress.ip_address(match["host"]))
            return host, int(match["port"]), bytes.fromhex(match["token"])
    raise LinkError(f"{address!r} is not the address of a link")
