"""A process that the launcher starts: `python -m kvrelay.launch.child NAME FD`.

The socket FD brings its settings, which keeps secrets off the command line, and takes its events
back. When the launcher's end closes, for whatever reason, the child exits.
"""

import ctypes
import os
import signal
import socket
import sys
import threading
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from kvrelay.common.config import Role
from kvrelay.launch.remote_worker import RemoteWorkerSpec, resolve_on_node
from kvrelay.process.imports import import_transformers_alone
from kvrelay.process.lifecycle import run_then_exit
from kvrelay.process.logs import end_quiet, start_logging
from kvrelay.process.proxy import ProxySpec, run_proxy
from kvrelay.proxy.cluster.cluster import Observer
from kvrelay.proxy.cluster.workers import WorkerHandle
from kvrelay.worker.leader import WorkerSpec, run_worker

_PR_SET_PDEATHSIG = 1


class Started(Struct, tag=True):
    cluster: dict[str, Any]


class Joined(Struct, tag=True):
    host: str
    pid: int
    role: Role


class Frozen(Struct, tag=True):
    host: str
    pid: int


class LinkFailed(Struct, tag=True):
    error: str


class Fatal(Struct, tag=True):
    error: str


ChildEvent = Started | Joined | Frozen | LinkFailed | Fatal


class _EventSender(Observer):
    def __init__(self, launcher: socket.socket) -> None:
        self._launcher = launcher

    def send(self, event: ChildEvent) -> None:
        self._launcher.sendall(msgspec.json.encode(event) + b"\n")

    def started(self, description: dict[str, Any]) -> None:
        end_quiet()  # the summary replaces the start-up log
        self.send(Started(description))

    def joined(self, worker: WorkerHandle) -> None:
        self.send(Joined(worker.hardware.host, worker.hardware.pid, worker.role))

    def frozen(self, worker: WorkerHandle) -> None:
        self.send(Frozen(worker.hardware.host, worker.hardware.pid))

    def link_failed(self, error: str) -> None:
        self.send(LinkFailed(error))


def _exit_with_launcher(from_launcher: BinaryIO) -> None:
    try:
        from_launcher.read()
    finally:
        os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # this also reaches a child that is stopped or hung
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    name, descriptor = sys.argv[1:]
    launcher = socket.socket(fileno=int(descriptor))
    from_launcher = launcher.makefile("rb")
    spec = msgspec.json.decode(
        from_launcher.readline(), type=ProxySpec | WorkerSpec | RemoteWorkerSpec
    )
    # On another host, the launcher's environment has not brought the log's settings.
    start_logging(name, spec.worker.log if isinstance(spec, RemoteWorkerSpec) else None, quiet=True)
    threading.Thread(target=_exit_with_launcher, args=[from_launcher], daemon=True).start()
    sender = _EventSender(launcher)

    def body() -> None:
        if not isinstance(spec, WorkerSpec):
            import_transformers_alone()
        if isinstance(spec, ProxySpec):
            run_proxy(spec, sender)
        else:
            run_worker(
                resolve_on_node(spec) if isinstance(spec, RemoteWorkerSpec) else spec,
                log_notices=False,
            )

    run_then_exit(body, lambda error: sender.send(Fatal(error)))


if __name__ == "__main__":
    main()
