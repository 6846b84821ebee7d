"""Gives the rows of a model's tensors a chunk at a time, from its files or from a seed."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.fingerprint import file_states, weights_digest
from kvrelay.common.checkpoint.formats.plain import Dummy
from kvrelay.common.checkpoint.matching import check_tensors, locate_tensors
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.models.tensors import TensorSlice

CHUNK_ELEMENTS = 400_000

# Whole rows are read even for a few of their columns. A read is at most this many chunks.
_MOST_CHUNKS_PER_READ = 8
# Prime, so that the rows of a dummy matrix all start at different places in the noise.
_NOISE_PERIOD = 1_048_573


class Reader(files.Headers, Protocol):
    def check_unchanged(self) -> None:
        """Raise ConfigError unless all that was read so far is of the model that was asked for."""

    def chunks(self, part: TensorSlice) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the slice's rows, as stored. Each is read-only, and valid until the next."""

    def fill(self, part: TensorSlice, out: Tensor) -> None:
        """Copy the slice, as stored, to the contiguous [rows, columns] `out`."""


class Files:
    """Reads through a small buffer: mapped pages would count as a second copy of the model."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.weights_dir is not None
        self._model = model
        with self._naming_the_model():
            stored = locate_tensors(Path(model.weights_dir), model.spec)
            self._tensors = check_tensors(model.spec, stored)
            self._states = file_states(self._tensors.values())
            self._check_digest()
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def dtype(self, name: str) -> str:
        return self._tensors[name].dtype

    def check_unchanged(self) -> None:
        with self._naming_the_model():
            for before, now in zip(self._states, file_states(self._tensors.values()), strict=True):
                if before._replace(changed_ns=now.changed_ns) != now:
                    raise ConfigError(f"{now.path} was changed while it was being read.")
            self._check_digest()

    def _check_digest(self) -> None:
        if weights_digest(self._tensors.values()) != self._model.weights_digest:
            raise ConfigError(
                f"the weights in {self._model.weights_dir} are no longer those that the server "
                "started with. Put those back, or restart the server to serve the new ones."
            )

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"Cannot load {self._model.name}: {error}") from error

    def chunks(self, part: TensorSlice) -> Iterator[tuple[slice, Tensor]]:
        stored = self._tensors[part.name]
        dtype, length, columns = torch_dtype(stored.dtype), part.row_length, part.columns
        if stored.strides:
            held = self._read_strided(stored, stored.strides, part)
            yield from ((place, held[place]) for place, _ in _runs(part, len(columns)))
            return
        # Stepping over other ranks' columns would take a read for each row.
        for place, rows in _runs(part, max(len(columns), length // _MOST_CHUNKS_PER_READ, 1)):
            chunk = self._scratch(dtype, len(rows), length)
            _read(stored, chunk, rows.start * length)
            yield place, chunk[:, columns.start : columns.stop]

    def fill(self, part: TensorSlice, out: Tensor) -> None:
        stored = self._tensors[part.name]
        if (
            out.is_cpu
            and stored.strides is None
            and out.dtype == torch_dtype(stored.dtype)
            and len(part.columns) == part.row_length
        ):
            for place, rows in _runs(part, part.row_length):
                _read(stored, out[place], rows.start * part.row_length)
        else:
            _copy(self.chunks(part), out)

    def _read_strided(
        self, stored: files.StoredTensor, strides: files.Strides, part: TensorSlice
    ) -> Tensor:
        """The whole slice in one read, since each of its rows may be spread over all its bytes."""
        rows, columns = part.rows, part.columns
        span = (len(rows) - 1) * strides.rows + (len(columns) - 1) * strides.columns + 1
        elements = self._scratch(torch_dtype(stored.dtype), span)
        start = strides.first + rows.start * strides.rows + columns.start * strides.columns
        _read(stored, elements, start)
        return elements.as_strided((len(rows), len(columns)), (strides.rows, strides.columns))

    def _scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if len(self._buffer) < size_bytes:
            self._buffer = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        return self._buffer[:size_bytes].view(dtype).view(shape)


class Noise:
    """Tiles one stretch of host-made noise, which is the same on any device and quick to copy.

    An element depends only on its tensor's name and its place in the whole tensor.
    """

    def __init__(self, spec: ModelSpec, device: str) -> None:
        uniform = np.random.default_rng(0).random(_NOISE_PERIOD, dtype=np.float32)
        self._noise = torch.from_numpy((uniform - 0.5) * 12**0.5)  # variance 1
        self._device = device
        self._dummies: dict[str, Dummy] = {}
        for fused in spec.held_tensors():
            self._dummies |= spec.weight_format.dummies(fused)
        self._matrix_noise: dict[tuple[int, Dummy], Tensor] = {}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._dummies[name].shape if name in self._dummies else None

    def dtype(self, name: str) -> str:
        return self._dummies[name].dtype

    def check_unchanged(self) -> None:
        pass

    def chunks(self, part: TensorSlice) -> Iterator[tuple[slice, Tensor]]:
        length, dummy = part.row_length, self._dummies[part.name]
        for place, rows in _runs(part, length):
            start, count = _phase(part, rows.start * length), len(rows) * length
            if (dummy.mean and dummy.dtype == "F32") or len(part.shape) == 1:  # these are small
                places = torch.arange(start, start + count, device="cpu") % _NOISE_PERIOD
                chunk = dummy.deviation * self._noise[places] + dummy.mean
            else:
                chunk = self._tiled(length, dummy)[start : start + count]
            yield place, chunk.view(-1, length)[:, part.columns.start : part.columns.stop]

    def fill(self, part: TensorSlice, out: Tensor) -> None:
        _copy(self.chunks(part), out)

    def _tiled(self, length: int, dummy: Dummy) -> Tensor:
        """Noise for rows of this length, repeated so that any chunk is a view of it."""
        repeats = 2 + max(length, CHUNK_ELEMENTS) // _NOISE_PERIOD
        key, dtype = (repeats, dummy._replace(shape=())), torch_dtype(dummy.dtype)
        if key not in self._matrix_noise:
            if dummy.codes:
                noise = _random_codes(_NOISE_PERIOD * dtype.itemsize).view(dtype)
            else:
                noise = (self._noise * dummy.deviation + dummy.mean).to(dtype)
            self._matrix_noise[key] = noise.repeat(repeats).to(self._device)
        return self._matrix_noise[key]


def _random_codes(size_bytes: int) -> Tensor:
    low, high = np.random.default_rng(0).integers(1, 16, (2, size_bytes), dtype=np.uint8)
    return torch.from_numpy(low | high << 4)


def _phase(part: TensorSlice, element: int) -> int:
    return (element - zlib.crc32(part.name.encode())) % _NOISE_PERIOD


def _runs(part: TensorSlice, row_elements: int) -> Iterator[tuple[slice, range]]:
    """For each chunk, its place among the slice's rows and its rows in the whole tensor."""
    step = max(1, CHUNK_ELEMENTS // row_elements)
    for start in range(0, len(part.rows), step):
        rows = part.rows[start : start + step]
        yield slice(start, start + len(rows)), rows


def _copy(chunks: Iterator[tuple[slice, Tensor]], out: Tensor) -> None:
    for place, chunk in chunks:
        out[place].copy_(chunk)


def torch_dtype(name: str) -> torch.dtype:
    """name: as safetensors spells it."""
    dtype: torch.dtype = getattr(torch, files.ELEMENT_TYPES[name].torch_name)
    return dtype


def _read(stored: files.StoredTensor, out: Tensor, start: int) -> None:
    """Fill the host's contiguous `out` from element `start`."""
    files.read_into(stored, [out.view(-1).view(torch.uint8).numpy().data], start * out.itemsize)
