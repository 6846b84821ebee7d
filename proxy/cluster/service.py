"""Runs the cluster on an event loop and a ZeroMQ socket, as the HTTP routes' backend."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import zmq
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
MESSAGES_PER_TURN = 1024  # so that a flood from a worker cannot shut out the clients
TURN_S = 0.02  # the same, for when each receive must wait for a thread that has the GIL
LINGER_MS = 100  # for the last messages, which a frozen worker never takes
_MORE_FOLLOWS = zmq.NOBLOCK | zmq.SNDMORE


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
        self._socket: zmq.Socket[bytes] = router
        self._unsent: dict[bytes, list[bytes]] = {}  # for each peer written to in this turn
        self._exchange_due = False
        self._url = endpoint.url
        self._pings = itertools.count(1)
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

    async def wait_available(self, *, queues: bool) -> None:
        config, dispatcher = self.cluster.config, self.cluster.dispatcher
        if queues:
            dispatcher.check_capacity(1)
        if self.healthy:
            return
        if queues and dispatcher.unfinished + self.cluster.awaiting_workers >= config.max_requests:
            raise Overloaded(f"the queue is full ({config.max_requests} requests)")
        self.cluster.awaiting_workers += queues
        try:
            async with asyncio.timeout(config.no_worker_timeout_s):
                while not self.healthy:  # noqa: ASYNC110 - it is rare, and one tick is soon enough
                    await asyncio.sleep(TICK_S)
        except TimeoutError:
            raise no_worker(config) from None
        finally:
            self.cluster.awaiting_workers -= queues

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
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        loop.add_reader(descriptor, self._exchange)
        try:
            while True:
                self._exchange()
                await asyncio.sleep(TICK_S)
                # A fixed step, so that a pause of the proxy does not count as the workers' silence.
                self.cluster.tick(TICK_S)
                self._changed.set()
        finally:
            loop.remove_reader(descriptor)

    def say_goodbye(self) -> None:
        for worker in self.cluster.workers.all():
            worker.send(m.Goodbye())
        self._flush()

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy(linger=LINGER_MS)

    def _exchange(self) -> None:
        """Send what waits, and handle what has come, without HTTP work in between.

        ZeroMQ signals its descriptor only when it changes, and a send can use up that signal. So
        every send is followed by a call of this, which ends on a receive that finds nothing.
        """
        count, until_s = 0, time.monotonic() + TURN_S
        while not self._socket.closed:
            self._flush()
            if count >= MESSAGES_PER_TURN or (count and time.monotonic() > until_s):
                self._exchange_soon()
                return
            try:
                peer, *parts = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            count += self._handle(peer, parts)
            self._changed.set()

    def _exchange_soon(self) -> None:
        if not self._exchange_due:
            self._exchange_due = True
            self._defer(self._exchange_deferred)

    def _exchange_deferred(self) -> None:
        self._exchange_due = False
        self._exchange()

    def _handle(self, peer: bytes, parts: list[bytes]) -> int:
        """Returns the number of messages, counting a malformed frame as one."""
        try:
            if len(parts) != 1:
                raise Malformed("a message is one frame")
            messages = [self._codec.for_proxy(frame) for frame in self._codec.split(parts[0])]
        except Malformed as error:
            self.cluster.reject_frame(peer, str(error))
            return 1
        for message in messages:
            try:
                self.cluster.receive(peer, message)
            except Exception:
                log.exception("cannot handle a worker's %s", type(message).__name__)
                self.cluster.drop_worker(peer)
        return len(messages)

    def _post(self, peer: bytes, message: m.Message) -> bool:
        """A turn's first message to a peer goes at once, and shows whether the peer is there."""
        frame = self._codec.encode(message)
        if peer in self._unsent:
            self._unsent[peer].append(frame)
            return True
        self._exchange_soon()
        if sent := self._send(peer, frame):
            self._unsent[peer] = []
        return sent

    def _flush(self) -> None:
        for peer, frames in self._unsent.items():
            for batch in self._codec.join(frames):
                self._send(peer, batch)  # a failure shows again at the peer's next message
        self._unsent.clear()

    def _send(self, peer: bytes, frame: bytes) -> bool:
        try:
            self._socket.send(peer, _MORE_FOLLOWS)
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _defer(self, call: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(call)

    def _enable_curve(self, router: zmq.Socket[bytes], keys: ClusterKeys) -> None:
        self._authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
        self._authenticator.start()
        self._authenticator.configure_curve_callback("*", _OnlyOurWorkers(keys))
        router.curve_secretkey = keys.proxy_secret
        router.curve_publickey = keys.proxy_public
        router.curve_server = True
