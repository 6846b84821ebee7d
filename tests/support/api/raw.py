"""A client that speaks HTTP over a bare socket, so that it can stop half-way."""

import contextlib
import http.client
import json
import socket

import httpx

from support.api.served import COMPLETIONS


def connect(url: str) -> socket.socket:
    address, connection = httpx.URL(url), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((address.host, address.port))
    return connection


def head(length: int, path: str = COMPLETIONS) -> bytes:
    return f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {length}\r\n\r\n".encode()


def send(url: str, data: bytes) -> socket.socket:
    connection = connect(url)
    connection.sendall(data)
    return connection


def post(url: str, **body) -> socket.socket:
    data = json.dumps({"prompt": "Hello", **body}).encode()
    return send(url, head(len(data)) + data)


def response(connection: socket.socket) -> http.client.HTTPResponse:
    answer = http.client.HTTPResponse(connection)
    answer.begin()
    return answer


def error(connection: socket.socket) -> tuple[int, str | None]:
    """The status and the code of an error in the API's shape."""
    answer = response(connection)
    return answer.status, json.loads(answer.read())["error"]["code"]


def until_closed(connection: socket.socket) -> bytes:
    data = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1 << 20):
            data += part
    return data
