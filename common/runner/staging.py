"""Pinned host memory through which one step's inputs are uploaded and its results downloaded."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Upload = list[tuple[Tensor, Tensor]]  # destination on the device, source on the host

# Triton recompiles a kernel for a pointer that is not a multiple of this.
ALIGN_BYTES = 16
_CACHED_SLICES = 256


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGN_BYTES) * ALIGN_BYTES


def send(upload: Upload) -> None:
    """Start the copies on the current stream."""
    for destination, source in upload:
        destination.copy_(source, non_blocking=True)


class Staging:
    """Packs arrays end to end, so that one copy carries them all.

    The same sequence of sizes after `open` gives the same device addresses, which a captured
    graph depends on. Each step in flight has its own Staging. All use one device buffer, since
    the stream orders its uses. An array that does not fit is copied separately.
    """

    def __init__(self, device_buffer: Tensor, result_bytes: int) -> None:
        """device_buffer: [bytes] uint8 on the device."""
        self._device_buffer = device_buffer
        self._inputs = self._host_buffer(len(device_buffer), torch.uint8)
        self._results = self._host_buffer(aligned(result_bytes), torch.uint8)
        # Decode steps ask for the same slices again and again, and slicing a tensor is slow.
        cached = functools.lru_cache(_CACHED_SLICES)
        self._input_view = cached(functools.partial(_slice, self._inputs))
        self._result_view = cached(functools.partial(_slice, self._results))
        self._device_view = cached(functools.partial(_device_slice, device_buffer))
        self._capacity_bytes, self._result_bytes = len(device_buffer), len(self._results)
        self._packed_bytes = self._sealed_bytes = self._fetched_bytes = 0
        self._overflow: Upload = []
        self._last_step: Future[Any] | None = None

    def open(self) -> None:
        """Begin a step. This waits only if the last step to use this memory is unfinished."""
        if self._last_step is not None:
            self._last_step.exception()
        self._last_step = None
        self._packed_bytes = self._sealed_bytes = self._fetched_bytes = 0
        self._overflow = []

    def hold_until(self, finished: Future[Any]) -> None:
        """Keep this memory until the step ends: a non-blocking copy reads its source late."""
        self._last_step = finished

    def reserve(self, count: int, dtype: torch.dtype) -> tuple[Array, Tensor]:
        """A [count] array to fill, and the tensor that holds its values after the upload."""
        end = self._packed_bytes + aligned(count * dtype.itemsize)
        if end > self._capacity_bytes:
            source = self._host_buffer(count, dtype)
            destination = self._device_buffer.new_empty(count, dtype=dtype)
            self._overflow.append((destination, source))
            return source.numpy(), destination
        span = (self._packed_bytes, count, dtype)
        self._packed_bytes = end
        return self._input_view(*span)[1], self._device_view(*span)

    def put(self, values: Array | Sequence[float], dtype: torch.dtype) -> Tensor:
        host, device = self.reserve(len(values), dtype)
        host[:] = values
        return device

    def put_padded(
        self, values: Array | Sequence[int], dtype: torch.dtype, size: int, padding: int
    ) -> Tensor:
        host, device = self.reserve(size, dtype)
        host[: len(values)] = values
        host[len(values) :] = padding
        return device

    def seal(self) -> Upload:
        """Return the copies that upload everything packed since the last call."""
        upload, self._overflow = self._overflow, []
        start, end = self._sealed_bytes, self._packed_bytes
        if start < end:
            span = (start, end - start, torch.uint8)
            upload.append((self._device_view(*span), self._input_view(*span)[0]))
        self._sealed_bytes = end
        return upload

    def fetch(self, tensor: Tensor) -> Array:
        """Start a copy to the host. The array is valid once the stream has run that far."""
        dtype, count = tensor.dtype, tensor.numel()
        end = self._fetched_bytes + aligned(count * dtype.itemsize)
        if end > self._result_bytes:
            host = self._host_buffer(count, dtype)
            array = host.numpy()
        else:
            host, array = self._result_view(self._fetched_bytes, count, dtype)
            self._fetched_bytes = end
        host.copy_(tensor.flatten(), non_blocking=True)
        return array.reshape(tensor.shape)

    def _host_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, pin_memory=self._device_buffer.is_cuda)


def _device_slice(buffer: Tensor, start_byte: int, count: int, dtype: torch.dtype) -> Tensor:
    return buffer[start_byte : start_byte + count * dtype.itemsize].view(dtype)


def _slice(buffer: Tensor, start_byte: int, count: int, dtype: torch.dtype) -> tuple[Tensor, Array]:
    """Part of a host buffer, as a tensor and as a numpy array."""
    tensor = _device_slice(buffer, start_byte, count, dtype)
    return tensor, tensor.numpy()
