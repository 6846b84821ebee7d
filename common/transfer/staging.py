"""A link's staging buffers and streams, and the copies between them and the KV pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from kvrelay.common.engine.links import DISCARD
from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.transfer.device import Device, DeviceStream

BUFFER_BYTES = 64 << 20
STAGING_BYTES = 2 * BUFFER_BYTES
_MAX_BLOCKS = 1024


def blocks_per_transfer(block_bytes: int) -> int:
    return max(1, min(BUFFER_BYTES // block_bytes, _MAX_BLOCKS))


class LinkStaging:
    """Two buffers, so that one can be copied while the other is sent or received."""

    def __init__(
        self, store: BlockStore, device: Device, capacity: int, memory: Tensor | None = None
    ) -> None:
        """capacity: of each buffer, in blocks. memory: [2 * size_bytes] uint8, to use for both."""
        self.size_bytes = capacity * store.block_bytes  # of each buffer
        self.wire_stream = device.new_stream()  # waits for NCCL, so no copy is queued on it
        copy_stream = device.new_stream()
        halves = (None, None) if memory is None else memory.chunk(2)
        self.buffers = [StagingBuffer(store, device, copy_stream, capacity, h) for h in halves]


class StagingBuffer:
    """Allocates only in `__init__` and `configure`. Methods return once the device has finished."""

    def __init__(
        self,
        store: BlockStore,
        device: Device,
        stream: DeviceStream,
        capacity: int,
        memory: Tensor | None = None,
    ) -> None:
        """capacity: in blocks. memory: [capacity * block_bytes] uint8, to use as the buffer."""
        self._stream = stream
        self._store = store
        self._device = device
        with device.use(stream):
            self._host_ids = device.pinned(capacity, torch.int32)
            self._ids = device.empty(capacity, torch.int32)
            size = capacity * store.block_bytes
            self._data = device.empty(size, torch.uint8) if memory is None else memory
        self._host_data: Tensor | None = None
        self._wire = self._data

    def configure(self, through_host: bool, store: BlockStore) -> None:
        """through_host: the pool is on a GPU, and the transport can use only host memory."""
        self._store = store
        if not through_host:
            self._wire = self._data
            return
        if self._host_data is None:
            with self._device.use(self._stream):
                self._host_data = self._device.pinned(len(self._data), torch.uint8)
        self._wire = self._host_data

    def wire_bytes(self, size: int) -> Tensor:
        """[size] uint8: what is sent, or received into."""
        return self._wire[:size]

    def gather(self, blocks: list[int]) -> None:
        with self._on_stream():
            ids, data = self._select(blocks)
            self._store.gather_blocks(ids, data)
            self._to_wire(data.numel())

    def scatter(self, blocks: list[int]) -> None:
        start = 0
        for discarded, group in groupby(blocks, lambda block: block == DISCARD):
            run = list(group)
            if not discarded:
                with self._on_stream():
                    ids, data = self._select(run, start)
                    self._from_wire(data.numel(), start)
                    self._store.scatter_blocks(ids, data)
            start += len(run) * self._store.block_bytes

    def write(self, source: Tensor) -> None:
        """Stage host bytes by the path that gathered blocks take."""
        with self._on_stream():
            self._device.copy(self._data[: len(source)], source)
            self._to_wire(len(source))

    def read(self, size: int) -> Tensor:
        """Bring received bytes to the host by the path that scattered blocks take."""
        target = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self._on_stream():
            self._from_wire(size)
            self._device.copy(target, self._data[:size])
        return target

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        # Inference mode is per thread, and a pool that was made under it can only be written in it.
        with torch.inference_mode(), self._device.use(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()

    def _select(self, blocks: list[int], start: int = 0) -> tuple[Tensor, Tensor]:
        """The blocks' ids on the device, and their bytes from `start` in the buffer."""
        count, block_bytes = len(blocks), self._store.block_bytes
        self._host_ids.numpy()[:count] = blocks
        self._device.copy(self._ids[:count], self._host_ids[:count])
        data = self._data[start : start + count * block_bytes]
        return self._ids[:count], data.view(count, block_bytes)

    def _to_wire(self, size: int) -> None:
        if self._wire is not self._data:
            self._device.copy(self._wire[:size], self._data[:size])

    def _from_wire(self, size: int, start: int = 0) -> None:
        if self._wire is not self._data:
            self._device.copy(self._data[start : start + size], self._wire[start : start + size])
