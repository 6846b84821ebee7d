"""4-bit floats (e2m1), two in a byte: NVFP4 and MXFP4."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from kvrelay.common.checkpoint.files import FLOAT_DTYPES, Headers, StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.four_bit import FourBitScheme, Layout, Unpacked
from kvrelay.common.checkpoint.formats.plain import Dummy
from kvrelay.common.checkpoint.formats.scheme import Scheme
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from kvrelay.common.checkpoint.loader import Loader

NVFP4_GROUP, MXFP4_GROUP = 16, 32

# These follow the name of their matrix.
_PACKED, _SCALES = "_packed", "_scale"
_MULTIPLIER, _DIVISOR = "_scale_2", "_global_scale"  # ModelOpt's, and compressed-tensors'
_CODE_DEVIATION = 3.02  # of the values of the codes 1 to 15
_DUMMY_SCALE = 128.0


class Fp4(FourBitScheme, frozen=True):
    def names(self, part: TensorSlice, headers: Headers) -> bool:
        name = _codes_name(part, headers)
        return headers.shape(name) is not None and headers.dtype(name) == "U8"

    def agrees(self, part: TensorSlice, headers: Headers) -> bool:
        return headers.shape(part.name + _SCALES) == self.scales_shape(part)

    def find_packed(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        codes, scales = _codes_name(part, stored), part.name + _SCALES
        return {
            codes: stored.find(codes, ("U8",), self._codes_shape(part)),
            scales: stored.find(scales, (self.layout.scale_dtype,), self.scales_shape(part)),
        }

    def as_stored(self, fused: Fused, stored: StoredTensors) -> Self:
        return self

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        return {part.name + _PACKED: Dummy(self._codes_shape(part), dtype="U8", codes=True)}

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        codes = loader.rectangle(_codes_name(part, loader.reader), part.rows)
        return Unpacked(codes, loader.rectangle(part.name + _SCALES, part.rows))

    def _codes_shape(self, part: TensorSlice) -> tuple[int, int]:
        return part.shape[0], 4 * self.words(part, 1)


class Nvfp4(Fp4, frozen=True):
    """Each 16 inputs have a scale in FP8, and each matrix a second one in float32."""

    label: ClassVar[str] = "NVFP4"
    layout: ClassVar[Layout] = Layout(NVFP4_GROUP, "F8_E4M3", floats=True, row_scales=True)

    def find_packed(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        found = super().find_packed(part, stored)
        name = part.name + (_DIVISOR if part.name + _PACKED in found else _MULTIPLIER)
        scale = stored.find(name, FLOAT_DTYPES)
        if math.prod(scale.shape) != 1:
            raise ConfigError(
                f"the tensor {scale.name} has shape {list(scale.shape)}, but must be one number."
            )
        return found | {name: scale}

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        scales = Dummy(self.scales_shape(part), 0.1 * _DUMMY_SCALE, _DUMMY_SCALE, "F8_E4M3")
        divisor = Dummy((1,), mean=_DUMMY_SCALE * _CODE_DEVIATION * part.row_length**0.5)
        dummies = {part.name + _SCALES: scales, part.name + _DIVISOR: divisor}
        return super().packed_dummies(part) | dummies

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        if loader.reader.shape(part.name + _DIVISOR) is None:
            row_scale = loader.rectangle(part.name + _MULTIPLIER).float()
        else:
            row_scale = 1 / loader.rectangle(part.name + _DIVISOR).float()
        return super().unpack(part, loader)._replace(row_scale=row_scale)


class Mxfp4(Fp4, frozen=True):
    """Each 32 inputs have a scale that is a power of two."""

    experts_only: bool = False  # as in gpt-oss

    label: ClassVar[str] = "MXFP4"
    layout: ClassVar[Layout] = Layout(MXFP4_GROUP, "U8", floats=True)
    suffixes: ClassVar[tuple[str, ...]] = (_PACKED, _SCALES)

    def scheme_of(self, fused: Fused) -> Scheme | None:
        return None if self.experts_only and len(fused.shape) == 2 else super().scheme_of(fused)

    def normalise(
        self, tensors: dict[str, StoredTensor], interleaved: bool
    ) -> dict[str, StoredTensor]:
        """gpt-oss has stacks of [experts, out, groups, 16] blocks, and of their scales."""
        renamed = {}
        for name, tensor in tensors.items():
            if name.endswith("_proj_blocks"):
                flat = (*tensor.shape[:-2], math.prod(tensor.shape[-2:]))
                name, tensor = name.removesuffix("_blocks") + _PACKED, replace(tensor, shape=flat)
            elif name.endswith("_proj_scales"):
                name = name.removesuffix("_scales") + _SCALES
            renamed[name] = tensor
        return renamed

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        # The half makes up for the truncation to an integer.
        exponent = 127.5 + math.log2(part.row_length**-0.5 / _CODE_DEVIATION)
        scales = Dummy(self.scales_shape(part), 0.3, exponent, "U8")
        return super().packed_dummies(part) | {part.name + _SCALES: scales}


def _codes_name(part: TensorSlice, headers: Headers) -> str:
    """ModelOpt keeps the matrix's own name."""
    return part.name if headers.shape(part.name + _PACKED) is None else part.name + _PACKED
