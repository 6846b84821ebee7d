"""Runs the app under uvicorn, and stops it: by draining, or at once."""

import asyncio
import contextlib
import functools
import logging
import resource
import socket
import time
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from kvrelay.proxy.http.connections import KEEP_ALIVE_S, Connection, Connections
from kvrelay.proxy.http.supervisor import Supervisor, shutting_down

log = logging.getLogger(__name__)

BACKLOG = 4096
# libuv accepts one connection from a descriptor in each turn of the event loop, and a busy turn is
# long. With one descriptor, requests would wait unseen in the backlog while the workers idle.
ACCEPTS_PER_TURN = 16
SWEEP_S = 0.25
LAST_WORDS_S = 1.0  # for the errors of interrupted requests to reach their clients
_POLL_S = 0.02
_OTHER_DESCRIPTORS = 256  # for workers, the grammar checker and files


class _Uvicorn(uvicorn.Server):
    handshake_timeout_s: float | None = None

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """It listens here, since uvicorn has no setting for the time of a TLS handshake."""
        await super().startup([])
        connection = functools.partial(
            cast(Any, self.config.http_protocol_class),
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        for listener in sockets or []:
            server = await asyncio.get_running_loop().create_server(
                connection,
                sock=listener,
                backlog=BACKLOG,
                ssl=self.config.ssl,
                ssl_handshake_timeout=self.handshake_timeout_s,
            )
            self.servers.append(server)


class HttpServer:
    """All of its methods run on the event loop."""

    def __init__(self, app: ASGIApp, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        config = self._config = supervisor.config
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = min(config.max_connections, max(descriptors - _OTHER_DESCRIPTORS, descriptors // 2))
        self.connections = Connections(limit, config.client_timeout_s, supervisor.budget)
        settings = uvicorn.Config(
            app,
            http=cast(type[Connection], functools.partial(Connection, self.connections)),
            ws="none",
            log_config=None,
            log_level="error",  # its warnings are about clients' mistakes
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(LAST_WORDS_S),
        )
        settings.load()
        settings.ssl = config.tls.context() if config.tls else None
        self._uvicorn = _Uvicorn(settings)
        self._uvicorn.handshake_timeout_s = config.client_timeout_s if config.tls else None
        self._stop_wanted = asyncio.Event()
        self._at_once = False

    def drain(self) -> None:
        self._stop_wanted.set()

    def stop(self) -> None:
        self._at_once = True
        self._stop_wanted.set()

    async def serve(self, listener: socket.socket) -> None:
        """Until it has drained or been stopped."""
        listeners = [listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._uvicorn.serve(listeners))
            sweeping = tasks.create_task(self._sweep())
            await self._stop_wanted.wait()
            await self._drain()
            await self._end_requests()
            sweeping.cancel()
            self._uvicorn.should_exit = True

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            now_s = time.monotonic()
            self.connections.sweep(now_s)
            self._supervisor.sweep(now_s)

    async def _drain(self) -> None:
        supervisor, config = self._supervisor, self._config
        supervisor.become_unready()
        if config.shutdown_delay_s and not self._at_once:
            log.info("not ready; draining in %g s", config.shutdown_delay_s)
            await _until(lambda: self._at_once, config.shutdown_delay_s)
        supervisor.state = "draining"
        earlier = set(supervisor.open)
        # A balancer of connections, not of requests, sends a client elsewhere only on a new one.
        for connection in list(self.connections.open):
            connection.close_after_answer()
        if not self._at_once:
            log.info(
                "draining %d requests, for up to %g s", len(earlier), config.shutdown_timeout_s
            )

        def drained() -> bool:
            return self._at_once or (earlier.isdisjoint(supervisor.open) and self._all_sent())

        await _until(drained, config.shutdown_timeout_s)

    async def _end_requests(self) -> None:
        requests = self._supervisor.open
        if begun := sum(request.generation is not None for request in requests):
            log.warning("stopping, with %d requests unfinished", begun)
        for request in requests:
            request.interrupt(shutting_down())
        await _until(lambda: not requests and self._all_sent(), LAST_WORDS_S)
        for connection in list(self.connections.open):
            connection.evict()

    def _all_sent(self) -> bool:
        return not any(one.unsent_bytes() for one in self.connections.open)


async def _until(reached: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not reached() and time.monotonic() < deadline_s:  # noqa: ASYNC110 - only while it stops
        await asyncio.sleep(_POLL_S)
