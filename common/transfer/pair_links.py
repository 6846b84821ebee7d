"""A process's KV links, each a one-way two-rank `torch.distributed` group of its own."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable

from kvrelay.common.config import Transport
from kvrelay.common.engine.links import LinkClosed, LinkEvent
from kvrelay.common.protocol.link_messages import LinkHello
from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.transfer.channel import Channel, LinkError
from kvrelay.common.transfer.device import CudaDevice, Device
from kvrelay.common.transfer.gloo import GlooCommunicator
from kvrelay.common.transfer.link import LinkEnd
from kvrelay.common.transfer.multicast import disable_multicast_from_now_on
from kvrelay.common.transfer.nccl import NcclCommunicator, NcclThread
from kvrelay.common.transfer.pipeline import Communicator, Transfer
from kvrelay.common.transfer.sizes import blocks_per_transfer
from kvrelay.common.transfer.staging import LinkPart, LinkParts, LinkStaging, StagingBuffer

LINK_TIMEOUT_S = 30.0
_LINGER_S = 0.5  # lets links that were closed while opening finish gloo's set-up
_SHUTDOWN_S = 3.0


class PairLinks:
    """Links between two processes, with the guarantees that `Links` describes.

    Events come from any thread, in order for each link. A link carries `store`'s whole blocks,
    or the `parts` that it is opened with, whose stores must be among `other_stores`.

    On a GPU, make it once the pool exists and before any step runs: it loads the gather and
    scatter kernels by copying block 0 onto itself. Make the tensor-parallel communicator first,
    since later ones get no NVLink multicast.
    """

    def __init__(
        self,
        store: BlockStore,
        device: str | Device,
        host: str,
        on_event: Callable[[LinkEvent], None],
        timeout_s: float = LINK_TIMEOUT_S,
        *,
        other_stores: Iterable[BlockStore] = (),
        share_memory: bool = True,
    ) -> None:
        """share_memory: gloo links between CPU pools on one host skip the process group."""
        if isinstance(device, str):
            device = Device() if device == "cpu" else CudaDevice(device)
        self.block_bytes = store.block_bytes
        self.max_blocks = blocks_per_transfer(store.block_bytes)
        self._shares_memory = share_memory and not device.is_gpu and hasattr(os, "memfd_create")
        self._whole = LinkParts(LinkPart(store, self.max_blocks))
        self._host = host
        self._on_event = on_event
        self._timeout_s = timeout_s
        self._resources = _Resources(device, host, timeout_s)
        self._links: dict[int, LinkEnd] = {}
        self._ending: list[LinkEnd] = []  # closed, but maybe still freeing what they held
        self._shut_down = False
        if device.is_gpu:
            disable_multicast_from_now_on()
            self._resources.load_kernels([store, *other_stores])
        # A thread that comes back from torch while the interpreter exits aborts the process.
        atexit.register(self.shutdown)

    def listen(self, link: int, transport: Transport, *, parts: LinkParts | None = None) -> str:
        """The address for the sender, or "" if the link has failed already."""
        return self._open(link, transport, None, parts or self._whole)

    def connect(
        self, link: int, transport: Transport, address: str, *, parts: LinkParts | None = None
    ) -> None:
        self._open(link, transport, address, parts or self._whole)

    def renew(self, link: int) -> None:
        """Restart the deadline of a link that is still opening."""
        if (end := self._links.get(link)) is not None:
            end.renew()

    def send(self, link: int, number: int, blocks: list[int], bounded: bool = False) -> None:
        self._enqueue(link, Transfer(number, len(blocks), list(blocks), bounded), sends=True)

    def receive(
        self, link: int, number: int, count: int, blocks: list[int] | None, bounded: bool = False
    ) -> None:
        transfer = Transfer(number, count, None if blocks is None else list(blocks), bounded)
        self._enqueue(link, transfer, sends=False)

    def close(self, link: int) -> None:
        if (end := self._links.get(link)) is not None:
            end.close()

    def shutdown(self) -> None:
        """Close every link and wait, briefly, for their threads. Safe to repeat."""
        self._shut_down = True
        atexit.unregister(self.shutdown)
        ends = [*self._links.values(), *self._ending]
        for end in ends:
            end.close()
        if not _join_all(ends, _LINGER_S):
            for end in ends:
                end.fail("this worker is shutting down")
        if _join_all(ends, _SHUTDOWN_S):
            self._resources.stop(_SHUTDOWN_S)

    def _open(self, link: int, transport: Transport, address: str | None, parts: LinkParts) -> str:
        for closed in [key for key, end in self._links.items() if not end.is_open]:
            self._ending.append(self._links.pop(closed))
        self._ending = [end for end in self._ending if not end.join(0)]
        if link in self._links:
            self._links[link].fail("the link was opened twice")
            return ""
        channel = Channel(self._host, self._timeout_s)
        shares_memory = self._shares_memory and transport == "gloo"
        hello = LinkHello(transport, *_sizes(parts.paged), *_sizes(parts.bounded), shares_memory)
        end = LinkEnd(link, hello, channel, address, self._resources, self._on_event, parts)
        try:
            if self._shut_down:
                raise LinkError("this worker is shutting down")
            own_address = channel.listen() if address is None else ""
            end.start()
        except (LinkError, OSError, RuntimeError) as error:  # the last: no thread could start
            channel.close()
            self._on_event(LinkClosed(link, str(error)))
            return ""
        self._links[link] = end
        return own_address

    def _enqueue(self, link: int, transfer: Transfer, sends: bool) -> None:
        end = self._links.get(link)
        if end is None or not end.is_open:
            return
        if end.sends == sends:
            end.enqueue(transfer)
        else:
            end.fail(f"transfer {transfer.number} goes against the link's direction")


def _sizes(part: LinkPart | None) -> tuple[int, int]:
    return (part.store.block_bytes, part.max_blocks) if part else (0, 0)


def _join_all(ends: list[LinkEnd], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    return all(end.join(max(0, deadline - time.monotonic())) for end in ends)


class _Resources:
    """Keeps staging buffers for later links: on a GPU, (de)allocating can wait for kernels."""

    def __init__(self, device: Device, host: str, timeout_s: float) -> None:
        self._device = device
        self._host = host
        self._timeout_s = timeout_s
        self._nccl_thread = NcclThread()
        self._lock = threading.Lock()
        self._spare: list[LinkStaging] = []

    def load_kernels(self, stores: list[BlockStore]) -> None:
        """Launch gather and scatter once: a first launch waits for any pending NCCL receive.

        This allocates staging for only one block, since a worker may never have a link.
        """
        size_bytes = max(store.block_bytes for store in stores)
        buffer = StagingBuffer(self._device, self._device.new_stream(), size_bytes)
        for store in stores:
            buffer.gather(store, [0])
            buffer.scatter(store, [0])

    def take_staging(self, channel: Channel, transport: str, size_bytes: int) -> LinkStaging:
        through_host = self._device.is_gpu and transport == "gloo"

        def take() -> LinkStaging:
            with self._lock:
                fitting = [spare for spare in self._spare if spare.size_bytes >= size_bytes]
                staging = min(fitting, key=lambda spare: spare.size_bytes, default=None)
                if staging is not None:
                    self._spare.remove(staging)
            staging = staging or LinkStaging(self._device, size_bytes)
            for buffer in staging.buffers:
                buffer.configure(through_host)
            return staging

        return self._nccl_thread.run_when_idle(take, channel) if self._device.is_gpu else take()

    def return_staging(self, staging: LinkStaging) -> None:
        with self._lock:
            self._spare.append(staging)

    def make_communicator(
        self, channel: Channel, transport: str, sends: bool, staging: LinkStaging
    ) -> Communicator:
        if transport == "gloo":
            return GlooCommunicator(channel, sends, self._host)
        return NcclCommunicator(
            channel, sends, self._device, staging, self._nccl_thread, self._timeout_s
        )

    def stop(self, timeout_s: float) -> None:
        self._nccl_thread.stop(timeout_s)
        self._spare.clear()
