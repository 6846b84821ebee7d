"""Starts the proxy and the workers as processes, and restarts those that are lost."""

import contextlib
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.child import Fatal, Frozen, Joined, LinkFailed, News, Started
from kvrelay.common.config import ConfigError
from kvrelay.proxy_process import ProxySpec
from kvrelay.worker_process import WorkerSpec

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
    process: subprocess.Popen[bytes] | None = None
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
    ) -> None:
        self._slots = [_Slot(f"worker-{i}", spec) for i, spec in enumerate(workers)]
        self._slots.append(_Slot("proxy", proxy))
        self._announce = announce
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
                    assert isinstance(key.fileobj, socket.socket)
                    self._read(key.data, key.fileobj)
        finally:
            self._stop_all()

    def _start(self, slot: _Slot) -> None:
        ours, theirs = socket.socketpair()
        shared = [slot.spec.http_fd] if isinstance(slot.spec, ProxySpec) else []
        with theirs:
            slot.process = subprocess.Popen(
                # -P keeps the current folder, which may hold any module, off the import path.
                [sys.executable, "-P", "-m", "kvrelay.child", slot.name, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *shared],
                process_group=0,  # Ctrl-C reaches only the launcher
            )
        slot.start_at_s, slot.serving_since_s, slot.unread = None, None, b""
        self._selector.register(ours, selectors.EVENT_READ, slot)
        try:
            ours.sendall(msgspec.json.encode(slot.spec) + b"\n")
        except OSError:
            slot.process.kill()  # it died at once, which the next read reports

    def _read(self, slot: _Slot, channel: socket.socket) -> None:
        try:
            data = channel.recv(1 << 16)
        except ConnectionResetError:
            data = b""
        if not data:
            self._selector.unregister(channel)
            channel.close()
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
            case Frozen(host, pid) if (slot := self._find(host, pid)) and slot.process:
                slot.process.kill()
            case LinkFailed(error) if not self._started:
                raise ConfigError(f"a link between the workers failed: {error}")
            case Fatal(error):
                if not self._started:
                    raise ConfigError(error)
                log.error("%s: %s", source.name, error)

    def _find(self, host: str, pid: int) -> _Slot | None:
        if host != socket.gethostname():
            return None
        return next((s for s in self._slots if s.process and s.process.pid == pid), None)

    def _exited(self, slot: _Slot) -> None:
        assert slot.process is not None
        status, slot.process = slot.process.wait(), None
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if not self._started:
            raise ConfigError(f"{slot.name} {how} while the cluster was starting")
        if isinstance(slot.spec, ProxySpec):
            # Workers may have left or changed role since the first start.
            slot.spec = replace(slot.spec, cluster=replace(slot.spec.cluster, expected={}))
        elif status == 0:
            log.info("%s has drained, and is not restarted", slot.name)
            return
        now_s = time.monotonic()
        slot.backoff_s = next_backoff_s(slot.backoff_s, now_s - (slot.serving_since_s or now_s))
        slot.start_at_s = now_s + slot.backoff_s
        log.warning("%s %s; restarting it in %g s", slot.name, how, slot.backoff_s)

    def _stop_all(self) -> None:
        # They keep nothing that a gentler end would save.
        processes = [slot.process for slot in reversed(self._slots) if slot.process is not None]
        for process in processes:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # the group may hold a compiler too
        for process in processes:
            process.wait()
