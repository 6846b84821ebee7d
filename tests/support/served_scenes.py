"""A simulated cluster served on loopback."""

import socket
import threading

import pytest
import uvicorn
from fastapi import Request, Response

from kvrelay.proxy.http.access import Access
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.proxy.http.supervisor import Supervisor
from support.scenes import MonitoredSimulation


class Served:
    """A simulation's routes on loopback. Hold `lock` to change the simulation."""

    def __init__(self, sim, key, prefix):
        self.sim, self.lock, self.paths = sim, threading.Lock(), []
        self.reply = None  # set, it answers every request in the routes' place
        self._prefix = prefix  # taken off each path, as a gateway would
        self._app = Supervisor(HttpConfig()).wrap(Access([key], HttpConfig()).wrap(sim.app))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}{prefix}"
        config = uvicorn.Config(self._handle, interface="asgi3", lifespan="off", log_config=None)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._listener]])
        self._thread.start()

    async def _handle(self, scope, receive, send):
        self.paths.append(Request(scope).url.path)
        reply = self.reply if scope["path"].startswith(self._prefix) else ("", 404)
        scope["path"] = scope["path"].removeprefix(self._prefix) or "/"
        with self.lock:
            app = self._app if reply is None else Response(*reply)
            await app(scope, receive, send)

    def stop(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()
        self._listener.close()


@pytest.fixture
def serve():
    servers = []

    def start(*roles, key=None, prefix="", **options):
        servers.append(Served(MonitoredSimulation(*roles, **options), key, prefix))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
