"""Checks the API keys."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.open_request import open_request

_OPEN_PATHS = ("", "/", "/health", "/health/live", "/health/ready")


class Access:
    """Which keys each path takes."""

    def __init__(self, keys: Iterable[str | None], http: HttpConfig) -> None:
        self._keys = [_digest(key.encode()) for key in keys if key]
        self._admin_keys = [_digest(http.admin_api_key.encode())] if http.admin_api_key else []
        self._open_paths = {*_OPEN_PATHS, *["/metrics"] * http.public_metrics}

    def guards(self, path: str) -> bool:
        return bool(self._keys_of(path))

    def wrap(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                await app(scope, receive, send)
                return
            request = open_request(scope)
            keys = self._keys_of(scope["path"].removeprefix(scope["root_path"]))
            if not keys or _has_key(request.headers, keys):
                await app(scope, receive, send)
                return
            which = "admin API key" if keys is self._admin_keys else "API key"
            request.error = ApiError(
                401,
                f"The {which} is missing or wrong. Send it as `Authorization: Bearer KEY` "
                "or as `x-api-key: KEY`.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
            await request.error_response(request.error)(scope, receive, send)

        return guarded

    def _keys_of(self, path: str) -> list[bytes]:
        if path in self._open_paths:
            return []
        return self._admin_keys if self._admin_keys and path.startswith("/admin") else self._keys


def _has_key(headers: Mapping[bytes, bytes], keys: list[bytes]) -> bool:
    """Either header will do: a client may send its key in one, and a placeholder in the other."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    given = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
    return any(hmac.compare_digest(_digest(one.strip()), key) for one in given for key in keys)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time that a comparison takes does not tell the key's."""
    return hashlib.sha256(key).digest()
