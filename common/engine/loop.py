"""A worker's main loop: its connection to the proxy, its heartbeats and its drain."""

import contextlib
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.engine.worker import Worker
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec, Malformed
from kvrelay.common.protocol.endpoint import MAX_FRAME_BYTES, ClusterKeys, Endpoint

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.25
FIRST_SILENCE_S = 10.0  # until a proxy has named its own limit
HANDSHAKE_TRIES = 3
MESSAGES_PER_TURN = 256  # so that a flood of new jobs cannot hold up a step
BYTES_PER_TURN = 4 << 20  # nor can a few with long prompts or grammars
_HANDSHAKE_FAILED = (
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
    | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
    | zmq.Event.HANDSHAKE_FAILED_AUTH
)


class StepHung(Exception):
    """The device has not finished a step in time."""


class WorkerLoop:
    """One connection is one membership: a worker that loses it joins again as a new worker."""

    def __init__(self, endpoint: Endpoint, keys: ClusterKeys | None, step_timeout_s: float) -> None:
        self.on_welcome: Callable[[float], None] = lambda silence_s: None
        self._endpoint = endpoint
        self._keys = keys
        self._step_timeout_s = step_timeout_s
        self._codec = Codec()
        self._context = zmq.Context()
        self._unsent: list[bytes] = []
        self._thread: int | None = None  # the one that runs the loop
        self._link_events: queue.SimpleQueue[LinkEvent | Callable[[], None]] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._silence_s = FIRST_SILENCE_S
        self._failed_handshakes = 0
        self._drain_wanted = self._drain_sent = self._welcomed = False
        self._unanswered_heartbeats = 0
        self._last_heartbeat_s = 0.0
        self._open()

    @property
    def serving(self) -> bool:
        """Whether it has joined a proxy, and is not draining."""
        return self._welcomed and not self._drain_wanted

    @property
    def stuck(self) -> bool:
        """Whether the loop has stopped turning, for longer than its proxy would wait."""
        return 0 < self._last_heartbeat_s < time.monotonic() - self._silence_s

    def send(self, message: m.Message) -> None:
        """Messages leave together, before the loop next launches a step or sleeps."""
        self._unsent.append(self._codec.encode(message))

    def wake(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"\0")

    def post_link_event(self, event: LinkEvent) -> None:
        """Safe from any thread."""
        self._link_events.put(event)
        if threading.get_ident() != self._thread:
            self.wake()

    def call_soon(self, call: Callable[[], None]) -> None:
        """Safe from any thread. The call runs on the loop's thread, in order with link events."""
        self._link_events.put(call)
        self.wake()

    def drain(self) -> None:
        """Safe from a signal handler."""
        self._drain_wanted = True
        self.wake()

    def run(self, worker: Worker) -> None:
        """Serve until drained. Raises ConfigError if the proxy refuses this worker."""
        self._thread = threading.get_ident()
        self._join(worker)
        while not (worker.dismissed and worker.idle):
            self._flush()
            wait_s = min(HEARTBEAT_S, worker.engine.due_s - time.monotonic())
            wait_s = wait_s if self._link_events.empty() else 0.0
            ready = dict(self._poller.poll(max(0, math.ceil(1000 * wait_s))))
            if self._wake_reader.fileno() in ready:
                self._wake_reader.recv(4096)
            while not self._link_events.empty():
                if callable(event := self._link_events.get()):
                    event()
                else:
                    worker.link_event(event)
            connected = self._socket not in ready or self._receive(worker)
            if self._monitor in ready:
                connected &= self._still_connected()
            worker.apply_ended()
            self._flush()
            worker.advance()
            if self._drain_wanted and not (connected and self._welcomed):
                break  # no proxy is waiting for anything of ours
            if not connected or not self._send_heartbeat(worker):
                self._rejoin(worker)
        self._flush()
        self._close(linger_ms=500)

    def _flush(self) -> None:
        if not self._unsent:
            return
        frames, self._unsent = self._unsent, []
        # A socket whose handshake was refused takes nothing more; the monitor reports that.
        with contextlib.suppress(zmq.Again):
            for batch in self._codec.join(frames):
                self._socket.send(batch, zmq.NOBLOCK)

    def _arrivals(self) -> Iterator[m.ToWorker]:
        count = size_bytes = 0
        while count < MESSAGES_PER_TURN and size_bytes < BYTES_PER_TURN:
            try:
                frames = self._codec.split(self._socket.recv(zmq.NOBLOCK))
            except zmq.Again:
                return
            count += len(frames)
            size_bytes += sum(map(len, frames))
            yield from map(self._codec.for_worker, frames)

    def _receive(self, worker: Worker) -> bool:
        """Handle what has come, and say whether the proxy still knows this worker."""
        try:
            return all(self._handle(worker, message) for message in self._arrivals())
        except Malformed as error:
            worker.engine.stats.malformed_messages += 1
            if not self._welcomed:
                raise ConfigError(f"cannot join {self._endpoint.url}: {error}") from None
            # A request may depend on the message. Joining again makes the proxy retry it.
            log.warning("refused a message from the proxy: %s", error)
            return False

    def _handle(self, worker: Worker, message: m.ToWorker) -> bool:
        self._unanswered_heartbeats = 0
        match message:
            case m.Welcome(silence_s):
                self._welcomed, self._silence_s = True, silence_s
                self._failed_handshakes = 0
                self.on_welcome(silence_s)
                log.info("joined %s as %s worker %s", self._endpoint.url, worker.role, worker.id)
            case m.Refused(reason):
                raise ConfigError(f"the proxy refused this worker: {reason}")
            case m.Rejoin():
                return False
            case m.Goodbye():
                log.info("the proxy has stopped")
                self._welcomed = False
                return False
            case _:
                worker.handle(message)
        return True

    def _still_connected(self) -> bool:
        event = recv_monitor_message(self._monitor)["event"]
        # A proxy with another secret just hangs up, but so does a tunnel with nothing behind it.
        unexplained = event == zmq.Event.HANDSHAKE_FAILED_NO_DETAIL and self._keys is None
        if event & _HANDSHAKE_FAILED and not unexplained:
            self._failed_handshakes += 1
            if self._failed_handshakes == HANDSHAKE_TRIES:
                raise ConfigError(
                    f"the handshake with {self._endpoint.url} failed: the cluster secret "
                    "differs from the proxy's, or no proxy is listening there"
                )
        if not self._welcomed:
            time.sleep(HEARTBEAT_S)  # so that a peer that hangs up is not redialled in a busy loop
        return False

    def _send_heartbeat(self, worker: Worker) -> bool:
        """Send a heartbeat if one is due, and say whether the proxy has been heard lately."""
        if self._drain_wanted and not self._drain_sent:
            self._drain_sent = True
            log.info("draining")
            worker.engine.send(m.Draining())
        now_s = time.monotonic()
        if now_s - self._last_heartbeat_s < HEARTBEAT_S:
            return True
        self._last_heartbeat_s = now_s
        if worker.engine.step_age_s > self._step_timeout_s:
            raise StepHung(f"a step has run for over {self._step_timeout_s:g} s (--step-timeout)")
        if self._welcomed:
            worker.engine.send(m.Heartbeat(worker.stats()))
        # Heartbeats are counted, not seconds, so a pause here is not taken for the proxy's silence.
        self._unanswered_heartbeats += 1
        return self._unanswered_heartbeats * HEARTBEAT_S < self._silence_s

    def _rejoin(self, worker: Worker) -> None:
        if self._welcomed:
            log.warning("lost touch with the proxy; joining again")
        self._unsent.clear()
        self._close(linger_ms=0)
        self._open()
        self._join(worker)

    def _join(self, worker: Worker) -> None:
        self._welcomed = self._drain_sent = False
        self._unanswered_heartbeats = 0
        self._last_heartbeat_s = time.monotonic()
        self._socket.connect(self._endpoint.url)
        worker.join()

    def _open(self) -> None:
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.DEALER)
        self._socket.set_hwm(0)  # the silence limit bounds what can pile up
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        if self._keys is not None:
            self._socket.curve_serverkey = self._keys.proxy_public
            self._socket.curve_publickey = self._keys.worker_public
            self._socket.curve_secretkey = self._keys.worker_secret
        self._monitor = self._socket.get_monitor_socket(
            _HANDSHAKE_FAILED | zmq.Event.DISCONNECTED, f"inproc://monitor-{time.monotonic_ns()}"
        )
        self._poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._wake_reader.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def _close(self, linger_ms: int) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)
