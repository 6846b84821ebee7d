"""A link's staging buffers and streams, and the copies between them and the pools."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.common.engine.links import DISCARD
from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.transfer.device import Device, DeviceStream
from kvrelay.common.transfer.sizes import MAX_BLOCKS

_ALIGN_BYTES = 16


@dataclass(frozen=True, slots=True)
class LinkPart:
    """What a link carries of one pool: whole blocks, or some heads of each."""

    store: BlockStore
    max_blocks: int  # in one transfer


class LinkParts(NamedTuple):
    """Indexed by whether a transfer is of the bounded pool. None: the link carries none of it."""

    paged: LinkPart | None
    bounded: LinkPart | None = None

    @property
    def buffer_bytes(self) -> int:
        """The largest transfer. A shared buffer lies right after another, so this is aligned."""
        most_bytes = max(part.max_blocks * part.store.block_bytes for part in self if part)
        return -(-most_bytes // _ALIGN_BYTES) * _ALIGN_BYTES


class LinkStaging:
    """Two buffers, so that one can be copied while the other is sent or received."""

    def __init__(self, device: Device, size_bytes: int, memory: Tensor | None = None) -> None:
        """size_bytes: of each buffer. memory: [2 * size_bytes] uint8, to use for both."""
        self.size_bytes = size_bytes
        self.wire_stream = device.new_stream()  # waits for NCCL, so no copy is queued on it
        copy_stream = device.new_stream()
        halves = (None, None) if memory is None else memory.chunk(2)
        self.buffers = [StagingBuffer(device, copy_stream, size_bytes, half) for half in halves]


class StagingBuffer:
    """Allocates only in `__init__` and `configure`. Methods return once the device has finished."""

    def __init__(
        self, device: Device, stream: DeviceStream, size_bytes: int, memory: Tensor | None = None
    ) -> None:
        """memory: [size_bytes] uint8, to use as the buffer."""
        self._stream = stream
        self._device = device
        with device.use(stream):
            self._host_ids = device.pinned(MAX_BLOCKS, torch.int32)
            self._ids = device.empty(MAX_BLOCKS, torch.int32)
            self._data = device.empty(size_bytes, torch.uint8) if memory is None else memory
        self._host_data: Tensor | None = None
        self._wire = self._data

    def configure(self, through_host: bool) -> None:
        """through_host: the pool is on a GPU, and the transport can use only host memory."""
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

    def gather(self, store: BlockStore, blocks: list[int]) -> None:
        with self._on_stream():
            ids, data = self._select(blocks, store.block_bytes)
            store.gather_blocks(ids, data)
            self._to_wire(data.numel())

    def scatter(self, store: BlockStore, blocks: list[int]) -> None:
        start = 0
        for discarded, group in groupby(blocks, lambda block: block == DISCARD):
            run = list(group)
            if not discarded:
                with self._on_stream():
                    ids, data = self._select(run, store.block_bytes, start)
                    self._from_wire(data.numel(), start)
                    store.scatter_blocks(ids, data)
            start += len(run) * store.block_bytes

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

    def _select(self, blocks: list[int], block_bytes: int, start: int = 0) -> tuple[Tensor, Tensor]:
        """The blocks' ids on the device, and their bytes from `start` in the buffer."""
        count = len(blocks)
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
