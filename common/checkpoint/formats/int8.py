"""int8 weights with a scale for each row, made at load from a plain checkpoint."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.models.tensors import Fused

if TYPE_CHECKING:
    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix

_KINDS = ("projection", "head")
_LARGEST = 127
_LEAST_SCALE = 2.0**-126  # the least normal float32


class Int8(Plain, frozen=True):
    label: ClassVar[str | None] = "int8"
    int8_inputs: ClassVar[bool] = False

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        if fused.kind not in _KINDS:
            return super().size_bytes(fused, element_bytes)
        return math.prod(fused.shape) + 4 * math.prod(fused.shape[:-1])

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        if fused.kind not in _KINDS:
            return super().load(fused, loader)
        matrix = loader.empty_quantized(fused, "I8", group=fused.shape[-1])
        places = loader.places(fused, matrix.values), loader.places(fused, matrix.scales)
        for part, values, scales in zip(fused.slices, *places, strict=True):
            # A scale comes from the whole row, so that it is the same at every parallel size.
            for rows, wide in loader.widened(replace(part, columns=range(part.row_length))):
                largest = wide.amax(1, keepdim=True).maximum(-wide.amin(1, keepdim=True))
                scales[rows] = scale = (largest * (1 / _LARGEST)).clamp_(min=_LEAST_SCALE)
                values[rows] = wide[:, part.columns.start : part.columns.stop].div_(scale).round_()
        return replace(matrix, int8_inputs=self.int8_inputs)


class W8A8(Int8, frozen=True):
    """The same weights, whose matmuls round their inputs to int8 too."""

    label: ClassVar[str | None] = "w8a8"
    int8_inputs: ClassVar[bool] = True
