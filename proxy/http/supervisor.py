"""Keeps track of the open requests, and refuses new ones while the server drains."""

import contextlib
from collections.abc import Callable
from typing import Literal

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.proxy.api.errors import ApiError, retry_soon
from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.open_request import OpenRequest, open_request

# "unready": readiness fails, and requests are still served.
State = Literal["serving", "unready", "draining"]


class Supervisor:
    """Call `sweep` several times a second."""

    def __init__(self, config: HttpConfig) -> None:
        self.config = config
        self.state: State = "serving"
        self.budget = MemoryBudget(config.request_memory_bytes)
        self.open: set[OpenRequest] = set()
        self.on_ended: list[Callable[[OpenRequest], None]] = []

    def stopping(self) -> bool:
        return self.state != "serving"

    def become_unready(self) -> None:
        self.state = "unready"
        for request in self.open:
            request.last_on_connection = True

    def sweep(self, now_s: float) -> None:
        for request in self.open:
            request.check(now_s)

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Plain ASGI: Starlette's BaseHTTPMiddleware would hide a hang-up from the routes."""

        async def supervised(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
                return
            if root := self.config.root_path:  # a reverse proxy may or may not have removed it
                scope["root_path"] = root
                if not f"{scope['path']}/".startswith(f"{root}/"):
                    scope["path"] = root + scope["path"]
            request = OpenRequest(scope, receive, send, self.budget, self.config.client_timeout_s)
            request.last_on_connection = self.stopping()
            scope["kvrelay.request"] = request
            refused = self.state == "draining" and scope["method"] == "POST"
            self.open.add(request)
            try:
                await request.run(_refuse if refused else app)
            finally:
                self.open.remove(request)
                for listener in self.on_ended:
                    listener(request)
                del scope["kvrelay.request"]  # a cycle would wait for the collector

        return supervised


def shutting_down() -> ApiError:
    return retry_soon(503, "The server is shutting down.", "shutting_down")


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    # Closing a socket that has unread bytes resets it, and the client could lose the answer.
    with contextlib.suppress(ApiError):
        while (await receive()).get("more_body"):
            pass
    request = open_request(scope)
    request.error = shutting_down()
    await request.error_response(request.error)(scope, receive, send)
