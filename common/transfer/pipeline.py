"""The transfers of an open link, two at a time: one is copied while the other is on the wire."""

import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.protocol.link_messages import Begin, Checksum, Confirmed, Received
from kvrelay.common.transfer.channel import Channel, LinkError, describe
from kvrelay.common.transfer.staging import LinkParts, LinkStaging, StagingBuffer

_PROBE_BYTES = 1 << 20
_PROBE_NUMBER = -1


class Communicator(Protocol):
    """A two-rank process group that carries one tensor at a time, always in one direction."""

    def open(self) -> None: ...

    def post(self, data: Tensor) -> None:
        """Start to send or receive [N] uint8."""

    def finish(self) -> None:
        """Wait for the posted operation to end, and raise if it failed."""

    def abort(self) -> None:
        """Abort the posted operation. Another thread may be in any of the calls above."""

    def close(self) -> None:
        """Abort, and free the group. No other thread is using it."""


@dataclass(frozen=True, slots=True)
class Transfer:
    number: int
    count: int
    blocks: list[int] | None  # None: received into staging and left there
    bounded: bool = False


class Pipeline:
    """Each staging buffer has a thread, which takes one transfer at a time from start to end.

    Transfers go on the wire one at a time and in order, and are reported in order. A thread's
    gather, announcement, confirmation and scatter overlap the other thread's turn on the wire.
    """

    def __init__(
        self,
        channel: Channel,
        communicator: Communicator | None,
        staging: LinkStaging,
        sends: bool,
        parts: LinkParts,
        lock_pool: Callable[[], AbstractContextManager[None]],
        on_done: Callable[[int, float], None],
    ) -> None:
        """`lock_pool` raises once the link is closed. `on_done` takes a number and a busy time.

        Only a subclass that moves the bytes by other means has no communicator.
        """
        self._channel = channel
        self._communicator = communicator
        self._buffers = staging.buffers
        self._sends = sends
        self._parts = parts
        self._lock_pool = lock_pool
        self._on_done = on_done
        self._wire = _Turns(first=_PROBE_NUMBER)
        self._reports = _Turns(first=0)
        self._taking = threading.Lock()
        self._last_done_s = 0.0

    def probe(self) -> None:
        """Test the link with fresh random bytes, so that stale staging contents cannot pass."""
        size, buffer = min(_PROBE_BYTES, self._parts.buffer_bytes), self._buffers[0]
        if self._sends:
            probe = torch.from_numpy(np.random.default_rng().integers(256, size=size, dtype="u1"))
            buffer.write(probe)
        self._exchange(Begin(_PROBE_NUMBER, size), buffer.wire_bytes(size))
        if not self._sends:
            probe = buffer.read(size)
        ours = Checksum(zlib.crc32(probe.numpy().data))
        self._channel.send(ours)
        if self._channel.expect(Checksum) != ours:
            raise LinkError("a test transfer arrived with the wrong checksum")

    def run(self, queue: SimpleQueue[Transfer | None]) -> None:
        """Return when all threads have ended. The queue must give None once the channel fails."""
        own, other = self._buffers
        name = f"{threading.current_thread().name}-b"
        thread = threading.Thread(target=self._serve, args=(queue, other), name=name, daemon=True)
        thread.start()
        self._serve(queue, own)
        thread.join()

    def _serve(self, queue: SimpleQueue[Transfer | None], buffer: StagingBuffer) -> None:
        try:
            while (transfer := self._take(queue)) is not None:
                self._move(transfer, buffer)
            queue.put(None)  # for the other thread
        except Exception as error:
            self._channel.fail(describe(error))
            self._wire.abandon()
            self._reports.abandon()

    def _take(self, queue: SimpleQueue[Transfer | None]) -> Transfer | None:
        """The first transfer after an idle time restarts the deadline before a second is taken."""
        with self._taking:
            transfer = queue.get()
            # A transfer that has to wait gets its deadline when the one before it leaves the wire.
            if transfer is not None and self._wire.next == transfer.number:
                self._channel.restart_deadline()
            return transfer

    def _move(self, transfer: Transfer, buffer: StagingBuffer) -> None:
        started_s = time.perf_counter()
        part = self._parts[transfer.bounded]
        assert part is not None
        if self._sends and transfer.blocks:
            with self._lock_pool():
                buffer.gather(part.store, transfer.blocks)
        data = buffer.wire_bytes(transfer.count * part.store.block_bytes)
        self._exchange(Begin(transfer.number, transfer.count, transfer.bounded), data)
        with self._reports.take(transfer.number), self._lock_pool():
            if not self._sends:
                buffer.scatter(part.store, transfer.blocks or [])
                self._scattered(transfer.number)
            since_s = max(started_s, self._last_done_s)  # so that no time is counted twice
            self._last_done_s = time.perf_counter()
            self._on_done(transfer.number, self._last_done_s - since_s)

    def _scattered(self, number: int) -> None:
        """The receiver has no more use for the transfer's buffer."""

    def _expect_same(self, begin: Begin) -> None:
        if (theirs := self._channel.expect(Begin, begin.number)) != begin:
            raise LinkError(
                f"the ends are out of step: transfer {begin.number} has {_cargo(begin)} here, "
                f"and {_cargo(theirs)} there"
            )

    def _exchange(self, begin: Begin, data: Tensor) -> None:
        # Nothing is posted until both ends are here and agree: a pending NCCL operation is a
        # running kernel, and sizes that differ would hang it or pass unnoticed.
        channel, number = self._channel, begin.number
        assert self._communicator is not None
        channel.send(begin)
        self._expect_same(begin)
        with self._wire.take(number):
            if len(data):
                self._communicator.post(data)
                if self._sends:
                    channel.expect(Received, number)
                self._communicator.finish()
                channel.send(Confirmed(number) if self._sends else Received(number))
            channel.restart_deadline()
        if len(data) and not self._sends:
            # A sender's abort can let the receive end on bytes that were never sent.
            channel.expect(Confirmed, number)


def _cargo(begin: Begin) -> str:
    return f"{begin.count} {'bounded' if begin.bounded else 'paged'} blocks"


class _Turns:
    """Admits transfers one at a time, in the order of their numbers."""

    def __init__(self, first: int) -> None:
        self.next = first
        self._abandoned = False
        self._changed = threading.Condition()

    @contextmanager
    def take(self, number: int) -> Iterator[None]:
        """A turn that raises is not passed on."""
        with self._changed:
            self._changed.wait_for(lambda: self.next == number or self._abandoned)
            if self.next != number:
                raise LinkError("an earlier transfer failed")
        yield
        with self._changed:
            self.next += 1
            self._changed.notify_all()

    def abandon(self) -> None:
        """Fail the transfers that wait. One whose turn it is goes on: it may be confirmed."""
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()
