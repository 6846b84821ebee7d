"""A worker's liveness and readiness probes, served by a thread so that they answer as it loads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from kvrelay.common.errors import ConfigError
from kvrelay.process.proxy import bind_http
from kvrelay.settings.operation import ProbeOptions
from kvrelay.settings.options import DEFAULT_HOST

if TYPE_CHECKING:
    import socket

    from kvrelay.common.engine.loop import WorkerLoop

_IDLE_S = 10.0  # after which a connection that asks nothing is closed


class Probes:
    loop: "WorkerLoop | None" = None  # None while the model loads

    def live(self) -> bool:
        return self.loop is None or not self.loop.stuck

    def ready(self) -> bool:
        return self.loop is not None and self.loop.serving and self.live()


def serve_probes(options: ProbeOptions) -> Probes:
    probes = Probes()
    if options.probe_port is not None:
        listener = bind_http(options.probe_host or DEFAULT_HOST, options.probe_port, "--probe-")
        serving = _serve(listener, probes)
        threading.Thread(target=asyncio.run, args=[serving], name="probes", daemon=True).start()
    elif options.probe_host is not None:
        raise ConfigError("--probe-host needs --probe-port")
    return probes


async def _serve(listener: "socket.socket", probes: Probes) -> None:
    from aiohttp import web

    def route(passes: Callable[[], bool]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def answer(_: web.Request) -> web.Response:
            status, word = (200, "ok") if passes() else (503, "unavailable")
            return web.json_response({"status": word}, status=status)

        return answer

    app = web.Application()
    app.router.add_get("/health/live", route(probes.live))
    for path in ("/health", "/health/ready"):
        app.router.add_get(path, route(probes.ready))
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=_IDLE_S)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await asyncio.Future()
