"""Spaces out the requests that are answered on the event loop, so that a flood stalls no stream."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.proxy.http.open_request import open_request

PACED_PATHS = ("/metrics", "/status", "/cluster", "/openapi.json")
INTERVAL_S = 0.02  # a few times what one such answer takes


def paced(app: ASGIApp) -> ASGIApp:
    turns = {path: asyncio.Lock() for path in PACED_PATHS}

    async def in_turn(scope: Scope, receive: Receive, send: Send) -> None:
        if turn := turns.get(scope.get("path", "").removeprefix(scope.get("root_path", ""))):
            await turn.acquire()
            if open_request(scope).abandoned:  # it uses up no turn, or a backlog would outlast it
                turn.release()
                return
            asyncio.get_running_loop().call_later(INTERVAL_S, turn.release)
        await app(scope, receive, send)

    return in_turn
