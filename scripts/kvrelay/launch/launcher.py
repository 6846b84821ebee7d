"""Starts the proxy and the workers, wherever they run, and restarts those that are lost."""

import logging
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.common.config import ConfigError
from kvrelay.launch.child import Fatal, Frozen, Joined, LinkFailed, News, Started
from kvrelay.launch.supervised import Child, LocalChild, read_news
from kvrelay.process.proxy import ProxySpec
from kvrelay.worker.leader import WorkerSpec

log = logging.getLogger(__name__)

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30.0
STEADY_S = 2.0  # a process that served this long is restarted without its predecessors' back-off


def next_backoff_s(last_s: float, served_s: float) -> float:
    if served_s > STEADY_S:
        return FIRST_BACKOFF_S
    return min(max(2 * last_s, FIRST_BACKOFF_S), LONGEST_BACKOFF_S)


@dataclass(eq=False)
class _Slot:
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
        self._slots = [_Slot(f"worker-{i}", spec) for i, spec in enumerate(workers)]
        self._slots.append(_Slot("proxy", proxy))
        self._announce = announce
        self._start_worker = start_worker
        self._selector = selectors.DefaultSelector()
        self._started = False

    def run(self) -> None:
        """Until interrupted. Before the cluster is up, any failure is a ConfigError."""
        try:
            while True:
                for slot in self._slots:
                    if slot.start_at_s is not None and slot.start_at_s <= time.monotonic():
                        self._start(slot)
                due = [slot.start_at_s for slot in self._slots if slot.start_at_s is not None]
                for key, _ in self._selector.select(min(due) - time.monotonic() if due else None):
                    self._read(key.data)
        finally:
            self._stop_all()

    def _start(self, slot: _Slot) -> None:
        if isinstance(slot.spec, ProxySpec):
            slot.child = LocalChild(slot.name, msgspec.json.encode(slot.spec), (slot.spec.http_fd,))
        else:
            slot.child = self._start_worker(self._slots.index(slot), slot.spec)
        slot.start_at_s, slot.serving_since_s, slot.unread = None, None, b""
        self._selector.register(slot.child.channel, selectors.EVENT_READ, slot)

    def _read(self, slot: _Slot) -> None:
        assert slot.child is not None
        if not (data := read_news(slot.child.channel)):
            self._selector.unregister(slot.child.channel)
            slot.child.channel.close()
            self._exited(slot)
            return
        *lines, slot.unread = (slot.unread + data).split(b"\n")
        for line in lines:
            self._hear(slot, msgspec.json.decode(line, type=News))

    def _hear(self, source: _Slot, news: News) -> None:
        match news:
            case Started(cluster):
                source.serving_since_s = time.monotonic()
                if not self._started:
                    self._started = True
                    self._announce(cluster)
            case Joined(host, pid, role) if slot := self._find(host, pid):
                slot.spec = replace(slot.spec, role=role)  # a successor takes its latest role
                slot.serving_since_s = slot.serving_since_s or time.monotonic()
            case Frozen(host, pid) if (slot := self._find(host, pid)) and slot.child:
                slot.child.kill()
            case LinkFailed(error) if not self._started:
                raise ConfigError(f"a link between the workers failed: {error}")
            case Fatal(error):
                if not self._started:
                    raise ConfigError(error)
                log.error("%s: %s", source.name, error)

    def _find(self, host: str, pid: int) -> _Slot | None:
        return next((s for s in self._slots if s.child and s.child.identity == (host, pid)), None)

    def _exited(self, slot: _Slot) -> None:
        assert slot.child is not None
        (clean, how), slot.child = slot.child.wait(), None
        if not self._started:
            raise ConfigError(f"{slot.name} {how} while the cluster was starting")
        if isinstance(slot.spec, ProxySpec):
            # Workers may have left or changed role since the first start.
            slot.spec = replace(slot.spec, cluster=replace(slot.spec.cluster, expected={}))
        elif clean:
            log.info("%s has drained, and is not restarted", slot.name)
            return
        now_s = time.monotonic()
        slot.backoff_s = next_backoff_s(slot.backoff_s, now_s - (slot.serving_since_s or now_s))
        slot.start_at_s = now_s + slot.backoff_s
        log.warning("%s %s; restarting it in %g s", slot.name, how, slot.backoff_s)

    def _stop_all(self) -> None:
        # They keep nothing that a gentler end would save.
        children = [slot.child for slot in reversed(self._slots) if slot.child is not None]
        for child in children:
            child.kill()
        for child in children:
            child.wait()
