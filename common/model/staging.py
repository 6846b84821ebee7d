"""Pinned host memory through which one step's inputs go up and its results come down."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Upload = list[tuple[Tensor, Tensor]]  # destination on the device, source on the host

# Triton compiles a kernel again for a pointer that is not a multiple of this.
ALIGN_BYTES = 16
_DTYPES = (torch.uint8, torch.int32, torch.int64, torch.float32)


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGN_BYTES) * ALIGN_BYTES


def send(upload: Upload) -> None:
    """Start the copies on the current stream."""
    for destination, source in upload:
        destination.copy_(source, non_blocking=True)


class Staging:
    """Packs arrays end to end, so that one copy carries them all.

    The same sequence of sizes after `open` gives the same device addresses, which a captured
    graph depends on. Steps in flight each need their own Staging but share `inbox`, since the
    stream orders its uses. What does not fit travels in a copy of its own.
    """

    def __init__(self, inbox: Tensor, result_bytes: int) -> None:
        """inbox: [bytes] uint8 on the device."""
        self._inbox = inbox
        self._up = self._host_buffer(len(inbox), torch.uint8)
        self._down = self._host_buffer(aligned(result_bytes), torch.uint8)
        self._inputs = {d: (self._up.view(d).numpy(), inbox.view(d)) for d in _DTYPES}
        self._results = {dtype: self._down.view(dtype) for dtype in _DTYPES}
        self._capacity_bytes = len(inbox)
        self._packed_bytes = self._sealed_bytes = self._fetched_bytes = 0
        self._overflow: Upload = []
        self._user: Future[Any] | None = None

    def open(self) -> None:
        """Begin a step. This waits only if the last step to use this memory is unfinished."""
        if self._user is not None:
            self._user.exception()
        self._user = None
        self._packed_bytes = self._sealed_bytes = self._fetched_bytes = 0
        self._overflow = []

    def hold_until(self, finished: Future[Any]) -> None:
        """A non-blocking copy reads its source when it runs, not when it is issued."""
        self._user = finished

    def reserve(self, count: int, dtype: torch.dtype) -> tuple[Array, Tensor]:
        """A [count] array to fill, and the tensor that holds its values after the upload."""
        end = self._packed_bytes + aligned(count * dtype.itemsize)
        if end > self._capacity_bytes:
            source = self._host_buffer(count, dtype)
            destination = self._inbox.new_empty(count, dtype=dtype)
            self._overflow.append((destination, source))
            return source.numpy(), destination
        first = self._packed_bytes // dtype.itemsize
        self._packed_bytes = end
        host, device = self._inputs[dtype]
        return host[first : first + count], device[first : first + count]

    def put(self, values: Array | Sequence[float], dtype: torch.dtype) -> Tensor:
        host, device = self.reserve(len(values), dtype)
        host[:] = values
        return device

    def put_padded(self, values: Array, dtype: torch.dtype, size: int, padding: int) -> Tensor:
        host, device = self.reserve(size, dtype)
        host[: len(values)] = values
        host[len(values) :] = padding
        return device

    def seal(self) -> Upload:
        """The copies for all that was packed since the last call."""
        upload, self._overflow = self._overflow, []
        start, end = self._sealed_bytes, self._packed_bytes
        if start < end:
            upload.append((self._inbox[start:end], self._up[start:end]))
        self._sealed_bytes = end
        return upload

    def fetch(self, tensor: Tensor) -> Array:
        """Start a copy to the host. The array is valid once the stream has run that far."""
        dtype, count = tensor.dtype, tensor.numel()
        first = self._fetched_bytes // dtype.itemsize
        host = self._results[dtype][first : first + count]
        if host.numel() < count:
            host = self._host_buffer(count, dtype)
        else:
            self._fetched_bytes += aligned(count * dtype.itemsize)
        host.copy_(tensor.flatten(), non_blocking=True)
        return host.numpy().reshape(tensor.shape)

    def _host_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, pin_memory=self._inbox.is_cuda)
