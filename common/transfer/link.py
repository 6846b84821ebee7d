"""One end of one link, from its opening to its last event."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Protocol

from msgspec.structs import replace

from kvrelay.common.engine.links import LinkClosed, LinkEvent, LinkReady, TransferDone
from kvrelay.common.protocol.link_messages import LinkHello
from kvrelay.common.transfer.channel import PEER_CLOSED, Channel, LinkError, describe
from kvrelay.common.transfer.device import Device
from kvrelay.common.transfer.pipeline import Communicator, Pipeline, Transfer
from kvrelay.common.transfer.shared import SharedPipeline, share_memory
from kvrelay.common.transfer.staging import LinkParts, LinkStaging

_GRACE_S = 1.0


class LinkResources(Protocol):
    """Provides the staging buffers and the communicator for a link's transport and device."""

    def take_staging(self, channel: Channel, transport: str, size_bytes: int) -> LinkStaging: ...

    def return_staging(self, staging: LinkStaging) -> None: ...

    def make_communicator(
        self, channel: Channel, transport: str, sends: bool, staging: LinkStaging
    ) -> Communicator: ...


class LinkEnd:
    """The transfer thread opens the link and runs its pipeline. The reader thread closes it.

    A pipeline can get stuck in gloo or NCCL, so `LinkClosed` does not wait for it. Instead it
    touches the pool and emits events only under a lock, which the reader takes for `LinkClosed`.
    """

    def __init__(
        self,
        link: int,
        hello: LinkHello,
        channel: Channel,
        address: str | None,
        resources: LinkResources,
        on_event: Callable[[LinkEvent], None],
        parts: LinkParts,
    ) -> None:
        """address: where to connect and send. None: receive, on the listening channel."""
        self.sends = address is not None
        self._id = link
        self._parts = parts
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
        part = self._parts[transfer.bounded]
        if number != self._next_number:
            self.fail(f"transfer {number} came where {self._next_number} was expected")
        elif part is None:
            self.fail(f"transfer {number} is of a pool that this link does not carry")
        elif not 0 <= count <= part.max_blocks:
            self.fail(f"transfer {number} has {count} blocks; the limit is {part.max_blocks}")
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
            self.fail(describe(error))
        self._queue.put(None)
        try:
            # A link that is still opening has touched no block, and its abort may have to wait.
            if self._ready:
                if self._communicator is not None:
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
            self._open().run(self._queue)
        except Exception as error:
            self.fail(describe(error))

    def _open(self) -> Pipeline:
        channel, transport = self._channel, self._hello.transport
        size_bytes = self._parts.buffer_bytes
        staging = self._staging = self._resources.take_staging(channel, transport, size_bytes)
        channel.send(self._hello)
        theirs = channel.expect(LinkHello)
        if replace(theirs, shares_memory=self._hello.shares_memory) != self._hello:
            raise LinkError(f"the ends differ: this one has {self._hello}, the other {theirs}")
        with self._unless_closed():
            self._hello_matched = True
        kind, memory = Pipeline, None
        if self._hello.shares_memory and theirs.shares_memory:
            memory = share_memory(channel, self.sends, 2 * size_bytes)
        if memory is not None:
            kind, staging = SharedPipeline, LinkStaging(Device(), size_bytes, memory)
        else:
            self._communicator = self._resources.make_communicator(
                channel, transport, self.sends, staging
            )
            self._communicator.open()
        pipeline = kind(
            channel, self._communicator, staging, self.sends, self._parts,
            self._unless_closed, self._done,
        )  # fmt: skip
        pipeline.probe()
        with self._unless_closed():
            self._ready = True
            self._on_event(LinkReady(self._id))
        return pipeline

    def _done(self, number: int, busy_s: float) -> None:
        self._on_event(TransferDone(self._id, number, busy_s))

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Lock the pool unless this end is closed. A confirmed transfer outlives a disconnect."""
        with self._pool_lock:
            if self._close_requested or self._close_reported:
                raise LinkError("the link was closed")
            yield
