"""A link's communicator over NCCL: its settings, the thread that makes its calls, and its abort."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import psutil
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.common.transfer.channel import Channel, ChannelStore, LinkError, resolve_host
from kvrelay.common.transfer.device import Device, DeviceStream, PairGroup, nccl_version
from kvrelay.common.transfer.multicast import prepare_multicast
from kvrelay.common.transfer.staging import LinkStaging

# For checks only. NCCL refuses two ranks on one GPU unless it takes them to be on different hosts,
# and then it sends through sockets.
SHARE_GPU_VARIABLE = "KVRELAY_NCCL_SHARE_GPU"

# Below a transfer's default deadline, so that links which wait behind a failed opening survive it.
_CONNECT_TIMEOUT_S = 25
# Time for `NcclThread` to leave a link's set-up, in which each of a few calls may time out.
_CALL_EXIT_TIMEOUT_S = 4 * _CONNECT_TIMEOUT_S
_FIRST_POLL_S, _LONGEST_POLL_S = 50e-6, 1e-3
_CHECK_S = 0.02

T = TypeVar("T")


def configure_nccl(host: str) -> None:
    """Set defaults in the environment. Call it before using CUDA. `host` picks the interface."""
    settings = {
        # Torch's watchdog and monitor would kill the survivor of a dead peer.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        # A watchdog that sees an error sleeps for four times this, a minute by default, even with
        # dumps off. Freeing the group waits for it, which would count as an abort that hangs.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(_CONNECT_TIMEOUT_S),
        # It warns that a group's sends run in order, which is what a link wants.
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
        # NCCL's health service listens on a fixed port, and ties all processes into one job.
        "NCCL_RAS_ENABLE": "0",
        # Ranks launch their collectives and their links' kernels in no agreed order, so the one
        # must never be made to wait for the other.
        "NCCL_LAUNCH_ORDER_IMPLICIT": "0",
        # Streams that share a hardware queue can wait for one another. The default is 8 queues.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    }
    if "NCCL_SOCKET_IFNAME" not in os.environ:
        settings |= _interface_settings(host)
    if os.environ.get(SHARE_GPU_VARIABLE) == "1":
        os.environ["NCCL_HOSTID"] = f"kvrelay-{os.getpid()}"  # overrides what a follower inherits
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    prepare_multicast(nccl_version())


def _interface_settings(host: str) -> dict[str, str]:
    try:
        family, address = resolve_host(host)
    except LinkError as error:
        raise ConfigError(f"KV links cannot use {host}: {error}.") from error
    wanted = ipaddress.ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family != family:
                continue
            own = ipaddress.ip_address(entry.address.partition("%")[0])
            if own == wanted or (own.is_loopback and wanted.is_loopback):
                return {
                    "NCCL_SOCKET_IFNAME": f"={name}",  # without "=", it is a prefix
                    "NCCL_SOCKET_FAMILY": "AF_INET" if family == socket.AF_INET else "AF_INET6",
                    **({"NCCL_IB_DISABLE": "1"} if wanted.is_loopback else {}),
                }
    raise ConfigError(f"KV links cannot use {host}: no network interface here has that address.")


class NcclThread:
    """The one thread that opens and posts on a process's NCCL links. It starts on first use."""

    def __init__(self) -> None:
        self.streams: set[DeviceStream] = set()  # the open communicators' streams
        self.aborting: set[DeviceStream] = set()
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            future.set_running_or_notify_cancel()
            try:
                future.set_result(call())
            except Exception as error:
                # Without the traceback, whose frames would keep a group alive past its link.
                future.set_exception(LinkError(str(error) or type(error).__name__))

        with self._starting:
            if self._thread is None:
                # Not an executor: the interpreter waits for those at exit, and NCCL can hang.
                self._thread = threading.Thread(target=self._serve, name="kv-nccl", daemon=True)
                self._thread.start()
        self._calls.put(run)
        return future

    def run(self, call: Callable[[], T], channel: Channel) -> T:
        """Wait for a call for as long as the link lives. NCCL may hold the thread for longer."""
        future = self.submit(call)
        while not wait([future], _CHECK_S).done:
            channel.check()
        return future.result()

    def run_when_idle(self, call: Callable[[], T], channel: Channel) -> T:
        """Run a call that allocates or loads kernels, which a pending NCCL kernel could block.

        The thread keeps serving the other links until none of them has a kernel pending.
        """

        def attempt() -> list[T]:
            channel.check()
            idle = all(stream.query() for stream in self.streams.copy())
            return [call()] if idle and not self.aborting else []

        while not (result := self.run(attempt, channel)):
            time.sleep(_LONGEST_POLL_S)
        return result[0]

    def stop(self, timeout_s: float) -> None:
        if self._thread is not None:
            self._calls.put(None)
            self._thread.join(timeout_s)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # an idle thread should not hold the last link's buffers


class NcclCommunicator:
    """The link's wire stream waits for each operation, so an idle stream means that it has ended.

    An abort also leaves the stream idle, but the channel fails first, which tells the two apart.
    """

    def __init__(
        self,
        channel: Channel,
        sends: bool,
        device: Device,
        staging: LinkStaging,
        nccl_thread: NcclThread,
        timeout_s: float,
    ) -> None:
        self._channel = channel
        self._sends = sends
        self._peer = int(sends)
        self._device = device
        self._stream = staging.wire_stream
        self._first_byte = staging.buffers[0].wire_bytes(1)
        self._nccl_thread = nccl_thread
        self._timeout_s = timeout_s
        self._store = ChannelStore(channel)
        self._group: PairGroup | None = None
        self._in_call = threading.RLock()  # `NcclThread` holds it while it uses the group
        self._aborted = False

    def open(self) -> None:
        def connect() -> None:
            with self._in_call, self._device.use(self._stream):
                self._channel.check()
                self._group = self._device.nccl_group(self._store, 1 - self._peer, self._timeout_s)
                self._nccl_thread.streams.add(self._stream)
                # The first operation is the one that connects, allocates and loads NCCL's kernel.
                self._issue(self._first_byte)

        self._nccl_thread.run_when_idle(connect, self._channel)
        self.finish()

    def post(self, data: Tensor) -> None:
        self._nccl_thread.run(lambda: self._issue(data), self._channel)

    def finish(self) -> None:
        pause_s = _FIRST_POLL_S
        while not self._stream.query():
            self._channel.check()
            time.sleep(pause_s)
            pause_s = min(1.2 * pause_s, _LONGEST_POLL_S)
        self._channel.check()

    def abort(self) -> None:
        """Stop the group's kernels and drain the stream, or else end the process.

        Each abort has a thread of its own. An abort frees memory, which waits for all of the GPU's
        kernels, and when a peer dies, its other rank links' kernels end only by their own aborts.
        """
        assert self._channel.failure is not None
        if self._aborted:
            return
        self._aborted = True
        aborter = threading.Thread(target=self._abort_and_drain, name="kv-abort", daemon=True)
        if out_of_call := self._in_call.acquire(timeout=_CALL_EXIT_TIMEOUT_S):
            self._in_call.release()  # any later call finds that the channel has failed
            self._nccl_thread.aborting.add(self._stream)
            aborter.start()
            aborter.join(self._timeout_s)
            self._nccl_thread.aborting.discard(self._stream)
        if not out_of_call or aborter.is_alive():
            logging.getLogger(__name__).critical(
                "NCCL did not abort a failed KV link within %g s. The GPU may be stuck on it, "
                "so this worker exits to be restarted.",
                self._timeout_s,
            )
            os._exit(os.EX_SOFTWARE)

    def close(self) -> None:
        self.abort()

    def _issue(self, data: Tensor) -> None:
        with self._in_call, self._device.use(self._stream):
            self._channel.check()
            assert self._group is not None
            post = self._group.send if self._sends else self._group.recv
            post([data], self._peer, 0).wait()  # the stream waits; the host does not

    def _abort_and_drain(self) -> None:
        with suppress(RuntimeError), self._device.use(self._stream):
            try:
                if self._group is not None:
                    self._group.abort()
            finally:
                self._group = None
                self._nccl_thread.streams.discard(self._stream)
                self._stream.synchronize()
