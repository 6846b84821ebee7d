"""Starts the proxy and the workers, wherever they run, and restarts those that are lost."""

import logging
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.launch.child import ChildEvent, Fatal, Frozen, Joined, LinkFailed, Started
from kvrelay.launch.supervised import Child, LocalChild, read_events
from kvrelay.process.proxy import DRAIN_SIGNAL, STOP_SIGNAL, ProxySpec, stopping_signals
from kvrelay.worker.leader import WorkerSpec

log = logging.getLogger(__name__)

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30.0
STEADY_S = 2.0  # a process that served this long is restarted without its predecessors' back-off
EXIT_S = 8.0  # for the proxy's last errors, log lines and spans, before it is killed


def next_backoff_s(last_s: float, served_s: float) -> float:
    if served_s > STEADY_S:
        return FIRST_BACKOFF_S
    return min(max(2 * last_s, FIRST_BACKOFF_S), LONGEST_BACKOFF_S)


@dataclass(eq=False)
class _Supervised:
    name: str
    spec: ProxySpec | WorkerSpec
    child: Child | None = None
    unread: bytes = b""
    serving_since_s: float | None = None
    backoff_s: float = 0.0
    start_at_s: float | None = 0.0  # None: running, or gone for good


class Launcher:
    def __init__(
        self,
        proxy: ProxySpec,
        workers: list[WorkerSpec],
        announce: Callable[[dict[str, Any]], None],
        start_worker: Callable[[int, WorkerSpec], Child],
    ) -> None:
        self._processes = [_Supervised(f"worker-{i}", spec) for i, spec in enumerate(workers)]
        self._processes.append(_Supervised("proxy", proxy))
        self._announce = announce
        self._start_worker = start_worker
        self._selector = selectors.DefaultSelector()
        self._started = self._stopping = self._stopped = False
        self._drain_s = proxy.http.shutdown_delay_s + proxy.http.shutdown_timeout_s

    def run(self) -> None:
        """Until a signal has stopped the proxy. Before the cluster is up, any failure is fatal."""
        signals = [*stopping_signals(), signal.SIGALRM]
        # Handlers run on this thread, which would sleep through a signal that lands on another.
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        self._selector.register(woken, selectors.EVENT_READ)
        try:
            for number in signals:
                signal.signal(number, lambda number, _: self._signalled(number))
            while not self._stopped:
                for process in self._processes:
                    if process.start_at_s is not None and process.start_at_s <= time.monotonic():
                        self._start(process)
                due = [p.start_at_s for p in self._processes if p.start_at_s is not None]
                for key, _ in self._selector.select(min(due) - time.monotonic() if due else None):
                    if key.fileobj is woken:
                        woken.recv(4096)
                    else:
                        self._read(key.data)
        finally:
            for number in signals:
                signal.signal(number, signal.SIG_IGN)
            signal.set_wakeup_fd(-1)
            woken.close()
            waker.close()
            self._stop_all()

    def _signalled(self, number: int) -> None:
        """The first SIGTERM drains the proxy, and lost workers are still replaced meanwhile."""
        proxy = self._processes[-1].child
        if number == signal.SIGALRM or not isinstance(proxy, LocalChild):
            raise KeyboardInterrupt
        drains = number == signal.SIGTERM and self._started and not self._stopping
        self._stopping = True
        proxy.send_signal(DRAIN_SIGNAL if drains else STOP_SIGNAL)
        signal.setitimer(signal.ITIMER_REAL, EXIT_S + self._drain_s * drains)

    def _start(self, process: _Supervised) -> None:
        if isinstance(process.spec, ProxySpec):
            process.child = LocalChild(
                process.name, msgspec.json.encode(process.spec), (process.spec.http_fd,)
            )
        else:
            process.child = self._start_worker(self._processes.index(process), process.spec)
        process.start_at_s, process.serving_since_s, process.unread = None, None, b""
        self._selector.register(process.child.channel, selectors.EVENT_READ, process)

    def _read(self, process: _Supervised) -> None:
        assert process.child is not None
        if not (data := read_events(process.child.channel)):
            self._selector.unregister(process.child.channel)
            process.child.channel.close()
            self._exited(process)
            return
        *lines, process.unread = (process.unread + data).split(b"\n")
        for line in lines:
            self._handle(process, msgspec.json.decode(line, type=ChildEvent))

    def _handle(self, source: _Supervised, event: ChildEvent) -> None:
        match event:
            case Started(cluster):
                source.serving_since_s = time.monotonic()
                if not self._started:
                    self._started = True
                    self._announce(cluster)
            case Joined(host, pid, role) if process := self._find(host, pid):
                process.spec = replace(process.spec, role=role)  # a successor takes its latest role
                process.serving_since_s = process.serving_since_s or time.monotonic()
            case Frozen(host, pid) if (process := self._find(host, pid)) and process.child:
                process.child.kill()
            case LinkFailed(error) if not self._started:
                raise ConfigError(f"a link between the workers failed: {error}")
            case Fatal(error):
                if not self._started:
                    raise ConfigError(error)
                log.error("%s: %s", source.name, error)

    def _find(self, host: str, pid: int) -> _Supervised | None:
        return next(
            (p for p in self._processes if p.child and p.child.identity == (host, pid)), None
        )

    def _exited(self, process: _Supervised) -> None:
        assert process.child is not None
        (clean, how), process.child = process.child.wait(), None
        if self._stopping and (isinstance(process.spec, ProxySpec) or not self._started):
            self._stopped = True
            if not clean and process.serving_since_s is not None:
                raise ConfigError(f"{process.name} {how} while the server was stopping")
            return
        if not self._started:
            raise ConfigError(f"{process.name} {how} while the cluster was starting")
        if isinstance(process.spec, ProxySpec):
            # Workers may have left or changed role since the first start.
            process.spec = replace(process.spec, cluster=replace(process.spec.cluster, expected={}))
        elif clean:
            log.info("%s has drained, and is not restarted", process.name)
            return
        now_s = time.monotonic()
        process.backoff_s = next_backoff_s(
            process.backoff_s, now_s - (process.serving_since_s or now_s)
        )
        process.start_at_s = now_s + process.backoff_s
        log.warning("%s %s; restarting it in %g s", process.name, how, process.backoff_s)

    def _stop_all(self) -> None:
        # The children have no state to save, so SIGKILL loses nothing.
        children = [p.child for p in reversed(self._processes) if p.child is not None]
        for child in children:
            child.kill()
        for child in children:
            child.wait()
