"""Errors, in OpenAI's shape or Anthropic's. A route raises ApiError, and the app renders it."""

import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from starlette.exceptions import HTTPException

from kvrelay.proxy.api.bodies import ErrorBody, ErrorDetail
from kvrelay.proxy.backend import Overloaded, Rejected, Unavailable
from kvrelay.proxy.text.invalid import InvalidRequest

_MAX_MESSAGE_CHARS = 1000  # a message may quote the request
_MESSAGES_PATH = re.compile(r"/v1/messages(/|$)")  # under any root path
# On this code, Anthropic's tool runner sends its request again with no `thread`.
THREAD_UNSUPPORTED = "thread_unsupported_request"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicErrorBody(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None


def speaks_anthropic(path: str, headers: Mapping[bytes, bytes]) -> bool:
    """Both APIs have `/v1/models`, so there a header that Anthropic's clients send decides."""
    if "/v1/models" in path:
        return b"anthropic-version" in headers
    return _MESSAGES_PATH.search(path) is not None


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @property
    def kind(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)

    def body(self) -> bytes:
        detail = ErrorDetail(self._message(), self.kind, self.param, self.code)
        return msgspec.json.encode(ErrorBody(detail))

    def anthropic_body(self, request_id: str | None) -> bytes:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        details = {"error_code": THREAD_UNSUPPORTED} if self.code == THREAD_UNSUPPORTED else None
        detail = AnthropicErrorDetail(kind, self._message(), details)
        return msgspec.json.encode(AnthropicErrorBody("error", detail, request_id))

    def event(self) -> bytes:
        """The end of a stream that has failed."""
        return b"data: %b\n\n" % self.body()

    def _message(self) -> str:
        message = str(self)
        if len(message) > _MAX_MESSAGE_CHARS:
            message = message[:_MAX_MESSAGE_CHARS] + "..."
        return message.encode(errors="replace").decode()


def retry_soon(status: int, message: str, code: str) -> ApiError:
    return ApiError(status, message, code=code, headers={"Retry-After": "1"})


EXPECTED_ERRORS = (ApiError, InvalidRequest, Rejected, Overloaded, Unavailable, HTTPException)


def as_api_error(error: Exception) -> ApiError:
    """Anything but the expected errors is a 500 that gives nothing away."""
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error), param=error.param, code=error.code)
        case Rejected():
            return ApiError(400, str(error) or "A worker refused the request.")
        case Overloaded():
            return retry_soon(429, str(error) or "The queue is full.", "overloaded")
        case Unavailable():
            return retry_soon(503, str(error) or "No worker is available.", "unavailable")
        case HTTPException() if isinstance(error.__cause__, ApiError):
            return error.__cause__  # FastAPI wraps what is raised while it reads a body
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
    return ApiError(500, "The server failed. Its log has the cause.")
