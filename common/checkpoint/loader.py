"""The memory and the reads with which a weight format builds a rank's tensors."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kvrelay.common.checkpoint.formats.four_bit import Layout
from kvrelay.common.checkpoint.readers import Reader, torch_dtype
from kvrelay.common.models.tensors import Fused, TensorSlice
from kvrelay.kernels.interface import FourBit, Quantized


class Loader:
    def __init__(self, reader: Reader, dtype: torch.dtype | None, device: str) -> None:
        """dtype: of the tensors that are not quantized. None: whatever keeps their values."""
        self.reader = reader
        self._dtype = dtype
        self._device = device
        self._work = torch.empty(0, dtype=torch.float32, device=device)

    def empty(self, fused: Fused) -> Tensor:
        dtype = self._dtype or self._exact_dtype(fused)
        return torch.empty(fused.shape, dtype=dtype, device=self._device)

    def _exact_dtype(self, fused: Fused) -> torch.dtype:
        names = {part.name for part in fused.slices}
        if any(self.reader.shape(name) is None for name in names):  # packed under other names
            return torch.float32
        stored = set(map(self.reader.dtype, names))
        return torch_dtype(stored.pop()) if stored in ({"BF16"}, {"F16"}) else torch.float32

    def empty_quantized(self, fused: Fused, dtype: str, group: int) -> Quantized:
        """dtype: as safetensors spells it. group: how many inputs share a scale."""
        *rows, columns = fused.shape
        return Quantized(
            torch.empty(fused.shape, dtype=torch_dtype(dtype), device=self._device),
            torch.empty(*rows, columns // group, dtype=torch.float32, device=self._device),
        )

    def empty_four_bit(self, fused: Fused, layout: Layout) -> FourBit:
        def empty(dtype: str, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)

        *stack, rows, columns = fused.shape
        grid = (*stack, rows, columns // (layout.group or columns))
        return FourBit(
            codes=empty("U8", *stack, rows, columns // 2),
            scales=empty(layout.scale_dtype, *grid),
            floats=layout.floats,
            zeros=empty("U8", *grid) if layout.zeros else None,
            row_scales=empty("F32", *stack, rows) if layout.row_scales else None,
            order=empty("I32", *stack, columns) if layout.ordered else None,
        )

    @staticmethod
    def places(fused: Fused, tensor: Tensor) -> list[Tensor]:
        """The [rows, columns] view that each slice goes to. The rows left over are zeroed."""
        vector = len(fused.slices[0].shape) == 1  # or a stack of them
        matrix = tensor.view(-1, 1 if vector else tensor.shape[-1])
        counts = [len(part.rows) for part in fused.slices]
        matrix[sum(counts) :].zero_()
        return list(matrix[: sum(counts)].split(counts))

    def widened(self, part: TensorSlice) -> Iterator[tuple[slice, Tensor]]:
        """Runs of a slice's rows, in float32 on the device. Each is valid until the next."""
        for rows, chunk in self.reader.chunks(part):
            if len(self._work) < chunk.numel():
                self._work = self._work.new_empty(chunk.numel())
            yield rows, self._work[: chunk.numel()].view(chunk.shape).copy_(chunk.to(self._device))

    def whole(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A small tensor, in float32 on the host."""
        tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.reader.fill(TensorSlice(name, shape, range(shape[0]), range(shape[1])), tensor)
        return tensor

    def rectangle(
        self, name: str, rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        """Part of a tensor as stored, on the device. A vector or a number is one column."""
        shape = self.reader.shape(name) or (1,)
        rows = range(shape[0]) if rows is None else rows
        columns = range(math.prod(shape[1:])) if columns is None else columns
        dtype = torch_dtype(self.reader.dtype(name))
        tensor = torch.empty(len(rows), len(columns), dtype=dtype, device=self._device)
        self.reader.fill(TensorSlice(name, shape, rows, columns), tensor)
        return tensor

    def indices(self, indices: range) -> Tensor:
        return torch.arange(indices.start, indices.stop, indices.step, device=self._device)

    @staticmethod
    def as_bytes(words: Tensor) -> Tensor:
        """[rows, n] integers as the bytes of each row, a word's lowest first."""
        return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
