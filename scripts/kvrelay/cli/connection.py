"""How `kvrelay chat` and `kvrelay status` send requests to a running server."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from kvrelay.bench.client.requests import connect_failure
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import DEFAULT_URL

TIMEOUT_S = 10.0


class ServerUnreachable(Exception):
    """The server gave no HTTP answer, or the connection broke in the middle of one."""


class Connection:
    """Each request has its own socket, so that it can run in an event loop of its own."""

    def __init__(self, url: str, api_key: str | None, read_timeout_s: float | None) -> None:
        """`read_timeout_s` is the longest silence that an answer may hold; None: any."""
        self._base = _with_scheme(url).rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self._base)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise ConfigError(f"--url {url!r} is not an address: {error}") from None
        if not valid:
            raise ConfigError(f"--url takes an address such as {DEFAULT_URL}, not {url!r}")
        if api_key and not api_key.isprintable():
            raise ConfigError("--api-key holds a character that no header can carry")
        login, _, host = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=host).geturl()  # for messages, so without a password
        # A login in the URL takes the Authorization header.
        bearer = api_key and not login
        self._headers = {"Authorization": f"Bearer {api_key}".strip()} if bearer else {}
        self._proxy = _http_proxy(parts.scheme, host)
        self._timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=read_timeout_s)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises ServerUnreachable, also while the answer is being read."""
        try:
            async with aiohttp.request(
                method,
                self._base + path,
                headers=self._headers,
                proxy=self._proxy,
                timeout=self._timeout,
                allow_redirects=False,
                **options,
            ) as response:
                yield response
        except TimeoutError:
            raise ServerUnreachable("timed out") from None
        except aiohttp.ClientConnectorError as error:
            raise ServerUnreachable(connect_failure(error)) from None
        except aiohttp.ClientResponseError as error:  # its text quotes URLs with their passwords
            raise ServerUnreachable(f"no HTTP answer: {error.message}") from None
        except aiohttp.InvalidURL:
            raise ServerUnreachable("its address, or its HTTP proxy's, is not valid") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise ServerUnreachable(str(error)) from None


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def _http_proxy(scheme: str, host: str) -> str | None:
    """The HTTP proxy that the environment names for a host.

    aiohttp's `trust_env` ignores ALL_PROXY, and fails on an API key if .netrc has a login.
    """
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    return _with_scheme(proxy) if proxy and not proxy_bypass(host) else None
