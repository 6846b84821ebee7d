"""One end of one link, from its opening to its last event."""

import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.engine.links import LinkClosed, LinkEvent, LinkReady, TransferDone
from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.transfer.channel import (
    Begin,
    Channel,
    Checksum,
    Confirmed,
    Hello,
    LinkError,
    Received,
)
from kvrelay.common.transfer.staging import Staging

_PROBE_BYTES = 1 << 20
_GRACE_S = 1.0


class Wire(Protocol):
    """A two-rank group that carries one tensor at a time, always in one direction."""

    def open(self) -> None: ...

    def post(self, data: Tensor) -> None:
        """Start to send or receive [N] uint8."""

    def finish(self) -> None:
        """Wait for the end of what was posted, and raise unless it went well."""

    def abort(self) -> None:
        """End what is posted. Another thread may be in any of the calls above."""

    def close(self) -> None:
        """Abort, and free the group. No other thread is using it."""


class Supplier(Protocol):
    """Where a link gets what its transport and device call for."""

    def take_staging(
        self, channel: Channel, transport: str, part: BlockStore | None = None
    ) -> Staging: ...

    def return_staging(self, staging: Staging) -> None: ...

    def make_wire(
        self, channel: Channel, transport: str, sends: bool, staging: Staging
    ) -> Wire: ...


@dataclass(frozen=True, slots=True)
class Transfer:
    number: int
    count: int
    blocks: list[int] | None  # None: received into staging and left there


class Link:
    """Two threads: the mover does the work, and the watcher reads the channel and ends the link.

    The mover can be stuck inside gloo or NCCL, so the last event does not depend on it. Instead it
    touches the pool and gives events only under a lock, which the watcher takes for that event.
    """

    def __init__(
        self,
        link: int,
        hello: Hello,
        channel: Channel,
        address: str | None,
        supplier: Supplier,
        on_event: Callable[[LinkEvent], None],
        part: BlockStore | None = None,
    ) -> None:
        """address: where to connect and send. None: receive, on the listening channel."""
        self.sends = address is not None
        self._id = link
        self._part = part
        self._hello = hello
        self._channel = channel
        self._address = address
        self._supplier = supplier
        self._on_event = on_event
        self._queue: SimpleQueue[Transfer | None] = SimpleQueue()
        self._next_number = 0
        self._staging: Staging | None = None
        self._wire: Wire | None = None
        self._pool_lock = threading.Lock()
        self._greeted = self._ready = self._given_up = self._reported = False
        self._mover = threading.Thread(target=self._move, name=f"kv-link-{link}", daemon=True)
        self._hooks = threading.Thread(target=self._watch, name=f"kv-watch-{link}", daemon=True)

    @property
    def is_open(self) -> bool:
        return not self._reported

    def start(self) -> None:
        self._hooks.start()

    def enqueue(self, transfer: Transfer) -> None:
        """A peer's announcement decides these values, so bad ones end the link and do not raise."""
        number, count, blocks = transfer.number, transfer.count, transfer.blocks
        if number != self._next_number:
            self.fail(f"transfer {number} came where {self._next_number} was due")
        elif not 0 <= count <= self._hello.max_blocks:
            self.fail(f"transfer {number} has {count} blocks; the most is {self._hello.max_blocks}")
        elif blocks is not None and len(blocks) != count:
            self.fail(f"transfer {number} has {count} blocks, and places for {len(blocks)}")
        else:
            self._next_number += 1
            self._queue.put(transfer)

    def renew(self) -> None:
        """Give an opening its whole deadline again."""
        if not self._ready:
            self._channel.restart_deadline()

    def fail(self, reason: str) -> None:
        self._channel.fail(reason)

    def close(self) -> None:
        self._given_up = True
        if not self._ready:
            with self._pool_lock:
                lingers = self._greeted and not self._ready and self._hello.transport == "gloo"
            if lingers:
                # Walking out of gloo's set-up leaves the peer stuck in it, or printing errors. It
                # touches no block, so it may run to its end after the last event.
                self._report_closed()
                return
        self.fail("the link was closed")

    def join(self, timeout_s: float) -> bool:
        """Whether all that the link held has been freed."""
        if self._hooks is not threading.current_thread():
            self._hooks.join(timeout_s)
        return not self._hooks.is_alive()

    def _watch(self) -> None:
        try:
            if self._address is None:
                self._channel.accept()
            else:
                self._channel.connect(self._address)
            self._mover.start()
            self._channel.pump()
        except Exception as error:
            self.fail(_describe(error))
        self._queue.put(None)
        try:
            # A link that is still opening has touched no block, and its abort may have to wait.
            if self._ready:
                assert self._wire is not None
                self._wire.abort()
                self._mover.join(_GRACE_S)
                if not self._mover.is_alive():
                    self._release()  # first, so that a link opened in reply reuses the staging
        finally:
            try:
                self._report_closed()
            finally:
                self._release()

    def _report_closed(self) -> None:
        error = self._channel.failure
        if self._greeted and not self._ready and self._hello.transport == "nccl":
            error = f"the NCCL link failed its first transfer: {error}. Try `--kv-transport gloo`"
        with self._pool_lock:
            repeated, self._reported = self._reported, True
        if not repeated:
            self._on_event(LinkClosed(self._id, None if self._given_up else error))

    def _release(self) -> None:
        if self._mover.is_alive():
            if self._wire is not None:
                self._wire.abort()
            self._mover.join()
        if self._wire is not None:
            self._wire.close()
            self._wire = None
        if self._staging is not None:
            self._supplier.return_staging(self._staging)
            self._staging = None
        self._channel.close()

    def _move(self) -> None:
        try:
            staging, wire = self._open()
            while (transfer := self._queue.get()) is not None:
                self._run(transfer, staging, wire)
        except Exception as error:
            self.fail(_describe(error))

    def _open(self) -> tuple[Staging, Wire]:
        channel, transport = self._channel, self._hello.transport
        staging = self._staging = self._supplier.take_staging(channel, transport, self._part)
        channel.send(self._hello)
        if (theirs := channel.expect(Hello)) != self._hello:
            raise LinkError(f"the ends differ: this one has {self._hello}, the other {theirs}")
        with self._unless_closed():
            self._greeted = True
        wire = self._wire = self._supplier.make_wire(channel, transport, self.sends, staging)
        wire.open()
        self._probe(staging, wire)
        with self._unless_closed():
            self._ready = True
            self._on_event(LinkReady(self._id))
        return staging, wire

    def _probe(self, staging: Staging, wire: Wire) -> None:
        """Fresh random bytes, so that what an earlier link left in the staging cannot pass."""
        size = min(_PROBE_BYTES, self._hello.block_bytes * self._hello.max_blocks)
        if self.sends:
            probe = torch.from_numpy(np.random.default_rng().integers(256, size=size, dtype="u1"))
            staging.write(probe)
        self._carry(Begin(-1, size), staging.wire_bytes(size), wire)
        if not self.sends:
            probe = staging.read(size)
        ours = Checksum(zlib.crc32(probe.numpy().data))
        self._channel.send(ours)
        if self._channel.expect(Checksum) != ours:
            raise LinkError("a test transfer arrived with the wrong checksum")

    def _run(self, transfer: Transfer, staging: Staging, wire: Wire) -> None:
        started = time.perf_counter()
        self._channel.restart_deadline()
        if self.sends and transfer.blocks:
            with self._unless_closed():
                staging.gather(transfer.blocks)
        data = staging.wire_bytes(transfer.count * self._hello.block_bytes)
        self._carry(Begin(transfer.number, transfer.count), data, wire)
        # The sender is free by now, so its next gather runs beside this scatter.
        with self._unless_closed():
            if not self.sends and transfer.blocks:
                staging.scatter(transfer.blocks)
            self._on_event(TransferDone(self._id, transfer.number, time.perf_counter() - started))

    def _carry(self, begin: Begin, data: Tensor, wire: Wire) -> None:
        # Nothing is posted until both ends are here and agree: a pending NCCL operation is a
        # running kernel, and sizes that differ would hang it or pass unnoticed.
        channel = self._channel
        channel.send(begin)
        if (theirs := channel.expect(Begin)) != begin:
            raise LinkError(
                f"the ends are out of step: transfer {begin.number} of {begin.count} blocks here, "
                f"transfer {theirs.number} of {theirs.count} there"
            )
        if not len(data):
            return
        wire.post(data)
        if self.sends:
            channel.expect(Received)
            wire.finish()
            channel.send(Confirmed())
        else:
            wire.finish()
            channel.send(Received())
            # A sender's abort can let the receive end on bytes that were never sent.
            channel.expect(Confirmed)

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """A peer's hang-up alone does not stop this: a transfer that it confirmed still lands."""
        with self._pool_lock:
            if self._given_up or self._reported:
                raise LinkError("the link was closed")
            yield


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, LinkError) else f"{type(error).__name__}: {text}"
