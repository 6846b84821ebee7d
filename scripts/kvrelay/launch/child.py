"""A process that the launcher starts: `python -m kvrelay.launch.child NAME FD`.

The socket FD brings its settings, which keeps secrets off the command line, and takes its news
back. When the launcher's end closes, for whatever reason, the child exits.
"""

import ctypes
import logging
import os
import signal
import socket
import sys
import threading
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from kvrelay.common.config import Role
from kvrelay.launch.remote_worker import RemoteWorkerSpec, settle
from kvrelay.process.imports import import_transformers_alone
from kvrelay.process.lifecycle import run_then_exit, start_logging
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


News = Started | Joined | Frozen | LinkFailed | Fatal


class _Reporter(Observer):
    def __init__(self, launcher: socket.socket) -> None:
        self._launcher = launcher

    def tell(self, news: News) -> None:
        self._launcher.sendall(msgspec.json.encode(news) + b"\n")

    def started(self, description: dict[str, Any]) -> None:
        logging.getLogger("kvrelay").setLevel(logging.INFO)  # the summary covers all up to here
        self.tell(Started(description))

    def joined(self, member: WorkerHandle) -> None:
        self.tell(Joined(member.hardware.host, member.hardware.pid, member.role))

    def frozen(self, member: WorkerHandle) -> None:
        self.tell(Frozen(member.hardware.host, member.hardware.pid))

    def link_failed(self, error: str) -> None:
        self.tell(LinkFailed(error))


def _exit_with_launcher(orders: BinaryIO) -> None:
    try:
        orders.read()
    finally:
        os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # this also reaches a child that is stopped or hung
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    name, descriptor = sys.argv[1:]
    start_logging(name, logging.WARNING)
    launcher = socket.socket(fileno=int(descriptor))
    orders = launcher.makefile("rb")
    spec = msgspec.json.decode(orders.readline(), type=ProxySpec | WorkerSpec | RemoteWorkerSpec)
    threading.Thread(target=_exit_with_launcher, args=[orders], daemon=True).start()
    reporter = _Reporter(launcher)

    def body() -> None:
        if not isinstance(spec, WorkerSpec):
            import_transformers_alone()
        if isinstance(spec, ProxySpec):
            run_proxy(spec, reporter)
        else:
            run_worker(
                settle(spec) if isinstance(spec, RemoteWorkerSpec) else spec, log_notices=False
            )

    run_then_exit(body, lambda error: reporter.tell(Fatal(error)))


if __name__ == "__main__":
    main()
