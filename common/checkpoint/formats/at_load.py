"""8-bit weights with a scale for each row, made at load from plain ones."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.checkpoint.formats.scheme import QuantizedFormat
from kvrelay.common.models.tensors import Fused, Kind

if TYPE_CHECKING:
    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix

_LEAST_SCALE = 2.0**-126  # the least normal float32


class RowScaled(Plain, frozen=True):
    kinds: ClassVar[tuple[Kind, ...]]  # of the matrices that are quantized
    dtype: ClassVar[str]  # as safetensors spells it
    largest: ClassVar[int]  # what a row's largest magnitude becomes
    int8_inputs: ClassVar[bool] = False

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        if fused.kind not in self.kinds:
            return super().size_bytes(fused, element_bytes)
        return math.prod(fused.shape) + 4 * math.prod(fused.shape[:-1])

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        if fused.kind not in self.kinds:
            return super().load(fused, loader)
        matrix = loader.empty_quantized(fused, self.dtype, group=fused.shape[-1])
        places = loader.places(fused, matrix.values), loader.places(fused, matrix.scales)
        for part, values, scales in zip(fused.slices, *places, strict=True):
            # A scale comes from the whole row, so that it is the same at every parallel size.
            for rows, wide in loader.widened(replace(part, columns=range(part.row_length))):
                largest = wide.amax(1, keepdim=True).maximum(-wide.amin(1, keepdim=True))
                scales[rows] = scale = (largest * (1 / self.largest)).clamp_(min=_LEAST_SCALE)
                scaled = wide[:, part.columns.start : part.columns.stop].div_(scale)
                # A cast to a float rounds, while one to an integer truncates.
                values[rows] = scaled if values.is_floating_point() else scaled.round_()
        return replace(matrix, int8_inputs=self.int8_inputs)


class Int8(RowScaled, frozen=True):
    label: ClassVar[str | None] = "int8"
    kinds: ClassVar[tuple[Kind, ...]] = ("projection", "head")
    dtype: ClassVar[str] = "I8"
    largest: ClassVar[int] = 127


class W8A8(Int8, frozen=True):
    """The same weights, whose matmuls round their inputs to int8 too."""

    label: ClassVar[str | None] = "w8a8"
    int8_inputs: ClassVar[bool] = True


class RowFp8(RowScaled, frozen=True):
    """The output head stays as it is, as in published FP8 checkpoints."""

    label: ClassVar[str | None] = "FP8"
    kinds: ClassVar[tuple[Kind, ...]] = ("projection",)
    dtype: ClassVar[str] = "F8_E4M3"
    largest: ClassVar[int] = 448


class Int8Head(Plain, frozen=True):
    """A 4-bit checkpoint whose output head goes to int8, unless it is quantized already."""

    stored: Plain

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        return self._format_of(fused).size_bytes(fused, element_bytes)

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        return self._format_of(fused).load(fused, loader)

    def _format_of(self, fused: Fused) -> Plain:
        assert isinstance(self.stored, QuantizedFormat)
        return Int8() if fused.kind == "head" and not self.stored.scheme_of(fused) else self.stored
