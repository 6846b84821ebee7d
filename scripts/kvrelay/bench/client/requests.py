"""Sends requests to an OpenAI-compatible server, and times what comes back."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from kvrelay.bench.client.stream import AnswerReader, BadStream, error_text
from kvrelay.bench.report.terminal import printable
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import DEFAULT_URL

CONNECT_TIMEOUT_S = 20.0
_ERROR_CHARS = 300


class RequestFailed(Exception):
    def __init__(self, cause: str, *, status: int | None = None, silent: bool = False) -> None:
        super().__init__(cause)
        self.status = status
        self.silent = silent  # the server could not be reached, or said nothing


@dataclass(frozen=True)
class Address:
    url: str  # without /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, flag: str, url: str, model: str | None, api_key: str | None) -> "Address":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError(f"{flag} takes an address such as {DEFAULT_URL}")
        if parts.username or parts.password or parts.query:
            raise ConfigError(
                f"{flag} is saved with the results, so it may hold no password or query: "
                "give a key with --api-key"
            )
        if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable()):
            raise ConfigError(f"the API key for {flag} is empty, or is not printable ASCII")
        path = parts.path.rstrip("/")
        for suffix in ("/v1/chat/completions", "/v1/completions", "/v1"):
            path = path.removesuffix(suffix)
        return cls(f"{parts.scheme}://{parts.netloc}{path}", model, api_key)


class Client:
    """An HTTP client for one server. Make it and close it within the event loop."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address = address
        self._timeout_s = timeout_s
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if address.api_key is not None:
            headers["Authorization"] = f"Bearer {address.api_key}"
        # A reused connection may be one that the server is just closing, which would count as
        # its failure. Only where TLS makes a new one costly are they kept, and briefly.
        connector = (
            aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            if address.url.startswith("https:")
            else aiohttp.TCPConnector(limit=0, force_close=True)
        )
        timeout = aiohttp.ClientTimeout(
            sock_connect=min(timeout_s, CONNECT_TIMEOUT_S), sock_read=timeout_s
        )
        self._http = aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)

    async def aclose(self) -> None:
        await self._http.close()

    async def get(self, path: str) -> Any:
        """The JSON at a path, or None if the answer is not JSON."""
        return _json_or_none(await self.read(path))

    async def read(self, path: str) -> bytes:
        try:
            async with self._http.get(self.address.url + path, allow_redirects=False) as response:
                await self._check(response)
                return await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self._explain(error) from None

    async def stream(
        self, path: str, body: bytes, answer: AnswerReader, now: Callable[[], float]
    ) -> None:
        url = self.address.url + path
        try:
            async with self._http.post(url, data=body, allow_redirects=False) as response:
                await self._check(response)
                async for data in response.content.iter_any():
                    answer.feed(data, now())
                    if answer.done:
                        break
                if not answer.texts and response.content_type != "text/event-stream":
                    raise BadStream(f"the server sent {response.content_type}, not a stream")
                answer.end(now())
        except BadStream as error:
            raise RequestFailed(self._sanitize(str(error))) from None
        except (aiohttp.ClientError, OSError) as error:
            raise self._explain(error) from None

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            body = await response.read()
            said = error_text(_json_or_none(body) or body.decode(errors="replace"))
            cause = f"HTTP {response.status}: {said or response.reason}"
            raise RequestFailed(self._sanitize(cause), status=response.status)

    def _explain(self, error: Exception) -> RequestFailed:
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return RequestFailed("cannot connect: no answer", silent=True)
        if isinstance(error, TimeoutError):
            return RequestFailed(f"the server was silent for {self._timeout_s:g} s", silent=True)
        if isinstance(error, aiohttp.ClientConnectorError):
            return RequestFailed(f"cannot connect: {connect_failure(error)}", silent=True)
        if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
            return RequestFailed(self._sanitize(f"no HTTP answer: {error}"), silent=True)
        return RequestFailed("the connection broke before the answer ended")

    def _sanitize(self, text: str) -> str:
        """Hides the API key, which servers quote in their errors, since errors are saved."""
        if self.address.api_key is not None:
            text = text.replace(self.address.api_key, "(the API key)")
        return printable(text[:_ERROR_CHARS])


def connect_failure(error: aiohttp.ClientConnectorError) -> str:
    """The system's reason, such as "Connection refused", which aiohttp's own text leaves out."""
    plain = type(error) is aiohttp.ClientConnectorError and error.errno
    return os.strerror(error.errno or 0) if plain else error.strerror or str(error)


def _json_or_none(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
