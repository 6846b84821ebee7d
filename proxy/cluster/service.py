"""Runs the cluster on an event loop and a ZeroMQ socket, as the HTTP routes' backend."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any, cast

import zmq
import zmq.asyncio
from zmq.auth.thread import ThreadAuthenticator

from kvrelay.common.config import ClusterConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec, Malformed
from kvrelay.common.protocol.endpoint import MAX_FRAME_BYTES, ClusterKeys, Endpoint
from kvrelay.proxy.backend import Overloaded, Prompt
from kvrelay.proxy.cluster.cluster import Cluster, Observer
from kvrelay.proxy.cluster.dispatcher import no_worker
from kvrelay.proxy.cluster.generation import ClusterGeneration

log = logging.getLogger(__name__)

TICK_S = 0.2
ANSWER_WAIT_S = 2.0  # for fresh stats; a slower worker is shown with its previous ones
MESSAGES_PER_TURN = 16


class _OnlyOurWorkers:
    """CURVE alone admits any client that knows the proxy's public key."""

    def __init__(self, keys: ClusterKeys) -> None:
        self._public = keys.worker_public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


class ClusterService:
    def __init__(
        self, config: ClusterConfig, endpoint: Endpoint, secret: str | None, observer: Observer
    ) -> None:
        self._codec = Codec()
        self._context = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None
        router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = True  # so that a closed connection shows at the next send
        router.set_hwm(0)  # admission and the silence limit bound what can pile up
        router.maxmsgsize = MAX_FRAME_BYTES
        router.linger = 0
        if secret is not None:
            self._enable_curve(router, ClusterKeys.derive(secret))
        self._socket = zmq.asyncio.Socket.from_socket(router)
        self._url = endpoint.url
        self._pings = itertools.count(1)
        self._waiting_for_workers = 0
        self._changed = asyncio.Event()
        self.cluster = Cluster(config, self._post, time.monotonic, self._defer, observer)

    @property
    def max_model_len(self) -> int:
        return self.cluster.workers.max_model_len

    @property
    def healthy(self) -> bool:
        return self.cluster.healthy

    @property
    def honours_priority(self) -> bool:
        identity = self.cluster.workers.identity
        return identity is not None and identity.scheduling_policy == "priority"

    async def wait_available(self) -> None:
        config, dispatcher = self.cluster.config, self.cluster.dispatcher
        dispatcher.check_capacity(1)
        if self.healthy:
            return
        if dispatcher.admitted + self._waiting_for_workers >= config.max_requests:
            raise Overloaded(f"the queue is full ({config.max_requests} requests)")
        self._waiting_for_workers += 1
        try:
            async with asyncio.timeout(config.no_worker_timeout_s):
                while not self.healthy:  # noqa: ASYNC110 - it is rare, and one tick is soon enough
                    await asyncio.sleep(TICK_S)
        except TimeoutError:
            raise no_worker(config) from None
        finally:
            self._waiting_for_workers -= 1

    def submit(self, prompts: list[Prompt]) -> ClusterGeneration:
        return self.cluster.dispatcher.submit(prompts)

    async def describe(self) -> dict[str, Any]:
        ping = m.Ping(next(self._pings))
        asked = [worker for worker in self.cluster.workers.all() if worker.send(ping)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_WAIT_S):
                while any(w.last_ping < ping.number and not w.unreachable for w in asked):
                    self._changed.clear()
                    await self._changed.wait()
        return {**self.cluster.describe(), "join_address": self._url}

    def bind(self) -> None:
        """Call this just before `run`: a worker that connects expects a prompt answer."""
        try:
            self._socket.bind(self._url)
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot listen for workers on {self._url}: {zmq.strerror(error.errno or 0)}"
            ) from None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            tasks.create_task(self._tick())

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy(linger=0)

    async def _listen(self) -> None:
        for count in itertools.count():
            peer, *frames = await self._socket.recv_multipart()
            try:
                if len(frames) != 1:
                    raise Malformed("a message is one frame")
                message = self._codec.for_proxy(frames[0])
            except Malformed as error:
                self.cluster.reject_frame(peer, str(error))
            else:
                try:
                    self.cluster.receive(peer, message)
                except Exception:
                    log.exception("cannot handle a worker's %s", type(message).__name__)
                    self.cluster.drop_worker(peer)
                self._changed.set()
            if not count % MESSAGES_PER_TURN:
                await asyncio.sleep(0)  # a receive that is ready does not yield to the loop

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            # A fixed step, so that a pause of the proxy does not count as the workers' silence.
            self.cluster.tick(TICK_S)
            self._changed.set()

    def _post(self, peer: bytes, message: m.Message) -> bool:
        sent = self._socket.send_multipart([peer, self._codec.encode(message)], zmq.NOBLOCK)
        return cast(asyncio.Future[None], sent).exception() is None  # NOBLOCK: it is done

    def _defer(self, call: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(call)

    def _enable_curve(self, router: zmq.Socket[bytes], keys: ClusterKeys) -> None:
        self._authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
        self._authenticator.start()
        self._authenticator.configure_curve_callback("*", _OnlyOurWorkers(keys))
        router.curve_secretkey = keys.proxy_secret
        router.curve_publickey = keys.proxy_public
        router.curve_server = True
