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
from kvrelay.common.protocol.link_messages import Begin, Checksum, Confirmed, LinkHello, Received
from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.transfer.channel import PEER_CLOSED, Channel, LinkError
from kvrelay.common.transfer.staging import LinkStaging

_PROBE_BYTES = 1 << 20
_GRACE_S = 1.0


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


class LinkResources(Protocol):
    """Provides the staging buffers and the communicator for a link's transport and device."""

    def take_staging(self, channel: Channel, transport: str, store: BlockStore) -> LinkStaging: ...

    def return_staging(self, staging: LinkStaging) -> None: ...

    def make_communicator(
        self, channel: Channel, transport: str, sends: bool, staging: LinkStaging
    ) -> Communicator: ...


@dataclass(frozen=True, slots=True)
class Transfer:
    number: int
    count: int
    blocks: list[int] | None  # None: received into staging and left there


class LinkEnd:
    """The transfer thread moves blocks. The reader thread reads the channel and closes the link.

    The transfer thread can get stuck in gloo or NCCL, so `LinkClosed` does not wait for it. Instead
    it touches the pool and emits events only under a lock, which the reader takes for `LinkClosed`.
    """

    def __init__(
        self,
        link: int,
        hello: LinkHello,
        channel: Channel,
        address: str | None,
        resources: LinkResources,
        on_event: Callable[[LinkEvent], None],
        store: BlockStore,
    ) -> None:
        """address: where to connect and send. None: receive, on the listening channel."""
        self.sends = address is not None
        self._id = link
        self._store = store
        self._hello = hello
        self._channel = channel
        self._address = address
        self._resources = resources
        self._on_event = on_event
        self._queue: SimpleQueue[Transfer | None] = SimpleQueue()
        self._next_number = 0
        self._staging: LinkStaging | None = None
        self._communicator: Communicator | None = None
        self._pool_lock = threading.Lock()
        self._failed_before_close = False
        self._hello_matched = self._ready = self._close_requested = self._close_reported = False
        self._transfer_thread = threading.Thread(
            target=self._run_transfers, name=f"kv-link-{link}", daemon=True
        )
        self._reader = threading.Thread(
            target=self._read_channel, name=f"kv-read-{link}", daemon=True
        )

    @property
    def is_open(self) -> bool:
        return not self._close_reported

    def start(self) -> None:
        self._reader.start()

    def enqueue(self, transfer: Transfer) -> None:
        """Queue a transfer. Its values come from a peer, so bad ones fail only the link."""
        number, count, blocks = transfer.number, transfer.count, transfer.blocks
        if number != self._next_number:
            self.fail(f"transfer {number} came where {self._next_number} was expected")
        elif not 0 <= count <= self._hello.max_blocks:
            self.fail(
                f"transfer {number} has {count} blocks; the limit is {self._hello.max_blocks}"
            )
        elif blocks is not None and len(blocks) != count:
            self.fail(f"transfer {number} has {count} blocks, but {len(blocks)} destinations")
        else:
            self._next_number += 1
            self._queue.put(transfer)

    def renew(self) -> None:
        """Restart the deadline of a link that is still opening."""
        if not self._ready:
            self._channel.restart_deadline()

    def fail(self, reason: str) -> None:
        self._channel.fail(reason)

    def close(self) -> None:
        # This end's own fault may be why the peer closed, and so why it is now told to close.
        if not self._close_requested:
            self._failed_before_close = self._channel.failure not in (None, PEER_CLOSED)
        self._close_requested = True
        if not self._ready:
            with self._pool_lock:
                lingers = (
                    self._hello_matched and not self._ready and self._hello.transport == "gloo"
                )
            if lingers:
                # Abandoning gloo's set-up leaves the peer stuck in it, or printing errors. The
                # set-up touches no block, so it may finish after `LinkClosed`.
                self._report_closed()
                return
        self.fail("the link was closed")

    def join(self, timeout_s: float) -> bool:
        """Wait for the link to free its resources, and return whether it has."""
        if self._reader is not threading.current_thread():
            self._reader.join(timeout_s)
        return not self._reader.is_alive()

    def _read_channel(self) -> None:
        try:
            if self._address is None:
                self._channel.accept()
            else:
                self._channel.connect(self._address)
            self._transfer_thread.start()
            self._channel.read_until_closed()
        except Exception as error:
            self.fail(_describe(error))
        self._queue.put(None)
        try:
            # A link that is still opening has touched no block, and its abort may have to wait.
            if self._ready:
                assert self._communicator is not None
                self._communicator.abort()
                self._transfer_thread.join(_GRACE_S)
                if not self._transfer_thread.is_alive():
                    self._release()  # first, so that a link opened in reply reuses the staging
        finally:
            try:
                self._report_closed()
            finally:
                self._release()

    def _report_closed(self) -> None:
        error = self._channel.failure
        if self._hello_matched and not self._ready and self._hello.transport == "nccl":
            error = f"the NCCL link failed its first transfer: {error}. Try `--kv-transport gloo`"
        if self._close_requested and not self._failed_before_close:
            error = None
        with self._pool_lock:
            repeated, self._close_reported = self._close_reported, True
        if not repeated:
            self._on_event(LinkClosed(self._id, error))

    def _release(self) -> None:
        if self._transfer_thread.is_alive():
            if self._communicator is not None:
                self._communicator.abort()
            self._transfer_thread.join()
        if self._communicator is not None:
            self._communicator.close()
            self._communicator = None
        if self._staging is not None:
            self._resources.return_staging(self._staging)
            self._staging = None
        self._channel.close()

    def _run_transfers(self) -> None:
        try:
            staging, communicator = self._open()
            while (transfer := self._queue.get()) is not None:
                self._run(transfer, staging, communicator)
        except Exception as error:
            self.fail(_describe(error))

    def _open(self) -> tuple[LinkStaging, Communicator]:
        channel, transport = self._channel, self._hello.transport
        staging = self._staging = self._resources.take_staging(channel, transport, self._store)
        channel.send(self._hello)
        if (theirs := channel.expect(LinkHello)) != self._hello:
            raise LinkError(f"the ends differ: this one has {self._hello}, the other {theirs}")
        with self._unless_closed():
            self._hello_matched = True
        communicator = self._communicator = self._resources.make_communicator(
            channel, transport, self.sends, staging
        )
        communicator.open()
        self._probe(staging, communicator)
        with self._unless_closed():
            self._ready = True
            self._on_event(LinkReady(self._id))
        return staging, communicator

    def _probe(self, staging: LinkStaging, communicator: Communicator) -> None:
        """Test the link with fresh random bytes, so that stale staging contents cannot pass."""
        size = min(_PROBE_BYTES, self._hello.block_bytes * self._hello.max_blocks)
        if self.sends:
            probe = torch.from_numpy(np.random.default_rng().integers(256, size=size, dtype="u1"))
            staging.write(probe)
        self._exchange(Begin(-1, size), staging.wire_bytes(size), communicator)
        if not self.sends:
            probe = staging.read(size)
        ours = Checksum(zlib.crc32(probe.numpy().data))
        self._channel.send(ours)
        if self._channel.expect(Checksum) != ours:
            raise LinkError("a test transfer arrived with the wrong checksum")

    def _run(self, transfer: Transfer, staging: LinkStaging, communicator: Communicator) -> None:
        started = time.perf_counter()
        self._channel.restart_deadline()
        if self.sends and transfer.blocks:
            with self._unless_closed():
                staging.gather(transfer.blocks)
        data = staging.wire_bytes(transfer.count * self._hello.block_bytes)
        self._exchange(Begin(transfer.number, transfer.count), data, communicator)
        # The sender is free by now, so its next gather overlaps this scatter.
        with self._unless_closed():
            if not self.sends and transfer.blocks:
                staging.scatter(transfer.blocks)
            self._on_event(TransferDone(self._id, transfer.number, time.perf_counter() - started))

    def _exchange(self, begin: Begin, data: Tensor, communicator: Communicator) -> None:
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
        communicator.post(data)
        if self.sends:
            channel.expect(Received)
            communicator.finish()
            channel.send(Confirmed())
        else:
            communicator.finish()
            channel.send(Received())
            # A sender's abort can let the receive end on bytes that were never sent.
            channel.expect(Confirmed)

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Lock the pool unless this end is closed. A confirmed transfer outlives a disconnect."""
        with self._pool_lock:
            if self._close_requested or self._close_reported:
                raise LinkError("the link was closed")
            yield


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, LinkError) else f"{type(error).__name__}: {text}"
