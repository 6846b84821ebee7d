"""Gives the rows of a model's tensors a chunk at a time, from its files or from a seed."""

import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.layout import Piece
from kvrelay.common.config import ConfigError, ModelInfo, ModelSpec

CHUNK_ELEMENTS = 400_000

# Copying this much costs more than the system call that steps over it.
_SKIP_BYTES = 16 << 10
# Prime, so that the rows of a dummy matrix all start at different places in the noise.
_NOISE_PERIOD = 1_048_573
_FP8_NOISE_GAIN = 128.0


class Reader(Protocol):
    def fp8_block(self, piece: Piece) -> tuple[int, int] | None:
        """The rows and columns that share a scale, or None if the tensor is not in FP8."""

    def scales(self, piece: Piece) -> Tensor:
        """[row blocks, column blocks] float32 on the host, for the whole of an FP8 tensor."""

    def chunks(self, piece: Piece) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the piece's rows, as stored. Each is read-only, and valid until the next."""

    def fill(self, piece: Piece, out: Tensor) -> None:
        """Copy the piece, unscaled, to the contiguous [rows, columns] `out`."""


class Files:
    """Reads through a small buffer: mapped pages would count as a second copy of the model."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.weights_dir is not None
        try:
            self._tensors = files.locate_tensors(Path(model.weights_dir), model.spec)
            files.check_tensors(model.spec, self._tensors)
        except ConfigError as error:
            raise ConfigError(f"Cannot load {model.name}: {error}") from error
        self._spec = model.spec
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def fp8_block(self, piece: Piece) -> tuple[int, int] | None:
        scales = self._tensors.get(piece.name + files.SCALES)
        return files.scale_block(self._spec, piece.shape, scales) if scales else None

    def scales(self, piece: Piece) -> Tensor:
        stored = self._tensors[piece.name + files.SCALES]
        shape = (*stored.shape, 1, 1)[:2]
        scales = torch.empty(shape, dtype=_dtype(stored), device="cpu")
        _read(stored, scales, 0)
        return scales.float()

    def chunks(self, piece: Piece) -> Iterator[tuple[slice, Tensor]]:
        stored = self._tensors[piece.name]
        dtype, length, columns = _dtype(stored), piece.row_length, piece.columns
        skip = (length - len(columns)) * dtype.itemsize >= _SKIP_BYTES
        for place, rows in _runs(piece):
            if skip:
                chunk = self._scratch(dtype, len(rows), len(columns))
                _read(stored, chunk, rows.start * length + columns.start, stride=length)
                yield place, chunk
            else:
                chunk = self._scratch(dtype, len(rows), length)
                _read(stored, chunk, rows.start * length)
                yield place, chunk[:, columns.start : columns.stop]

    def fill(self, piece: Piece, out: Tensor) -> None:
        stored = self._tensors[piece.name]
        if out.is_cpu and out.dtype == _dtype(stored) and len(piece.columns) == piece.row_length:
            for place, rows in _runs(piece):
                _read(stored, out[place], rows.start * piece.row_length)
        else:
            _copy(self.chunks(piece), out)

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
        self._fp8 = spec.fp8
        self._device = device
        self._matrix_noise: dict[tuple[int, bool], Tensor] = {}

    def fp8_block(self, piece: Piece) -> tuple[int, int] | None:
        if self._fp8 is None or not piece.name.endswith("_proj.weight"):
            return None
        return self._fp8.block or (1, piece.row_length)

    def scales(self, piece: Piece) -> Tensor:
        block = self.fp8_block(piece)
        assert block is not None
        shape = files.scale_grid(piece.shape, block)
        noise = self._stretch(piece, 0, math.prod(shape)).view(shape)
        gain: float = piece.row_length**-0.5 / _FP8_NOISE_GAIN
        return (1 + 0.1 * noise) * gain

    def chunks(self, piece: Piece) -> Iterator[tuple[slice, Tensor]]:
        length = piece.row_length
        for place, rows in _runs(piece):
            count = len(rows) * length
            if len(piece.shape) == 1:
                chunk = 0.1 * self._stretch(piece, rows.start, count)
                chunk += 0 if piece.name.endswith(".bias") else 1
            else:
                start = _phase(piece, rows.start * length)
                chunk = self._tiled(length, bool(self.fp8_block(piece)))[start : start + count]
            yield place, chunk.view(-1, length)[:, piece.columns.start : piece.columns.stop]

    def fill(self, piece: Piece, out: Tensor) -> None:
        _copy(self.chunks(piece), out)

    def _stretch(self, piece: Piece, start: int, count: int) -> Tensor:
        places = _phase(piece, start) + torch.arange(count, device="cpu")
        return self._noise[places % _NOISE_PERIOD]

    def _tiled(self, length: int, fp8: bool) -> Tensor:
        """Noise for rows of this length, repeated so that any chunk is a view of it."""
        if (length, fp8) not in self._matrix_noise:
            if fp8:
                noise = (self._noise * _FP8_NOISE_GAIN).to(torch.float8_e4m3fn)
            else:
                noise = self._noise * length**-0.5  # a product keeps the size of its input
            repeats = 2 + max(length, CHUNK_ELEMENTS) // _NOISE_PERIOD
            self._matrix_noise[length, fp8] = noise.repeat(repeats).to(self._device)
        return self._matrix_noise[length, fp8]


def _phase(piece: Piece, element: int) -> int:
    return (element - zlib.crc32(piece.name.encode())) % _NOISE_PERIOD


def _runs(piece: Piece) -> Iterator[tuple[slice, range]]:
    """For each chunk, its place among the piece's rows and its rows in the whole tensor."""
    step = max(1, CHUNK_ELEMENTS // piece.row_length)
    for start in range(0, len(piece.rows), step):
        rows = piece.rows[start : start + step]
        yield slice(start, start + len(rows)), rows


def _copy(chunks: Iterator[tuple[slice, Tensor]], out: Tensor) -> None:
    for place, chunk in chunks:
        out[place].copy_(chunk)


def _dtype(stored: files.StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, files.TORCH_DTYPES[stored.dtype])
    return dtype


def _read(stored: files.StoredTensor, out: Tensor, start: int, stride: int = 0) -> None:
    """Fill the host's `out` from element `start`. With a stride, its rows lie that far apart."""
    spans = out.view(torch.uint8).numpy().reshape(len(out) if stride else 1, -1)
    offset, stride_bytes = stored.offset + start * out.itemsize, stride * out.itemsize
    try:
        with stored.path.open("rb", buffering=0) as file:
            for span in spans:
                done = 0
                while done < len(span):
                    if not (count := os.preadv(file.fileno(), [span[done:].data], offset + done)):
                        raise ConfigError(
                            f"{stored.path} is truncated: it ends inside {stored.name}."
                        )
                    done += count
                offset += stride_bytes
    except OSError as error:
        raise ConfigError(f"Cannot read {stored.path}: {error.strerror}.") from error
