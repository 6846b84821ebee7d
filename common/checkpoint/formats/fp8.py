"""Checkpoints whose matrices are in float8 e4m3, with a scale for each block, row or matrix."""

import math
from typing import TYPE_CHECKING, ClassVar

from kvrelay.common.checkpoint.files import FLOAT_DTYPES, StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.plain import Dummy, Plain
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.tensors import Fused, Kind, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix

_SCALES = "_scale"  # follows the name of its matrix
_FP8, _EXPONENT = "F8_E4M3", "F8_E8M0"
# Where activations are quantized at all, their scales come from each token.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale")
_DUMMY_DEVIATION = 128.0

_Block = tuple[int, int]  # the rows and columns that share a scale


class Fp8(Plain, frozen=True):
    """The files tell which matrices are in FP8. Sizes and dummies assume every projection is."""

    block: _Block | None = None  # None: a scale spans a row or a matrix

    label: ClassVar[str | None] = "FP8"
    suffixes: ClassVar[tuple[str, ...]] = (_SCALES,)

    def normalise(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        # Despite its name, an inverse scale multiplies too.
        tensors = {name.replace(f"{_SCALES}_inv", _SCALES): t for name, t in tensors.items()}
        for name, stack in tensors.items():
            scales = tensors.get(name + _SCALES)
            if not (self.block and scales and name.endswith(".gate_up_proj")):
                continue
            stacked = len(stack.shape) == len(scales.shape) == 3
            if stacked and scales.shape[1] > 1 and stack.shape[1] // 2 % self.block[0]:
                raise ConfigError(
                    f"a block of {scales.name} spans both gate and up, which is not implemented. "
                    "Use a checkpoint with a tensor for each expert."
                )
        return tensors

    def find(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        dtypes = (*FLOAT_DTYPES, _FP8) if len(part.shape) == 2 else FLOAT_DTYPES
        values = stored.find(part.name, dtypes, part.shape)
        if values.dtype != _FP8:
            return {part.name: values}
        scales = stored.find(part.name + _SCALES, (*FLOAT_DTYPES, _EXPONENT))
        if self._block_for(part, scales.shape) is None:
            raise ConfigError(
                f"the tensor {scales.name} has shape {list(scales.shape)}, which is not a scale "
                f"for its {list(part.shape)} matrix, for each row, or for each block that "
                "config.json names."
            )
        return {part.name: values, part.name + _SCALES: scales}

    def ignores(self, name: str) -> bool:
        return name.endswith(_ACTIVATION_SCALES)

    def dummies(self, part: TensorSlice, kind: Kind) -> dict[str, Dummy]:
        if kind != "projection":
            return super().dummies(part, kind)
        scale = part.row_length**-0.5 / _DUMMY_DEVIATION
        return {
            part.name: Dummy(part.shape, _DUMMY_DEVIATION, dtype=_FP8),
            part.name + _SCALES: Dummy(_grid(part, self._usual_block(part)), 0.1 * scale, scale),
        }

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        if fused.kind != "projection":
            return super().size_bytes(fused, element_bytes)
        count, first = math.prod(fused.shape), fused.slices[0]
        return count + 4 * count // _group(first, self._usual_block(first))

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        blocks = [self._stored_block(part, loader) for part in fused.slices]
        in_fp8 = [block for block in blocks if block]
        if fused.kind not in ("projection", "head") or len(in_fp8) < len(blocks):
            return _load_widened(fused, blocks, loader)
        group = math.gcd(*map(_group, fused.slices, in_fp8))
        matrix = loader.empty_quantized(fused, _FP8, group)
        places = loader.places(fused, matrix.values), loader.places(fused, matrix.scales)
        for part, block, values, scales in zip(fused.slices, in_fp8, *places, strict=True):
            loader.reader.fill(part, values)
            scales.copy_(_load_scales(part, block, group, loader))
        return matrix

    def _usual_block(self, part: TensorSlice) -> _Block:
        return self.block or (1, part.row_length)

    def _stored_block(self, part: TensorSlice, loader: "Loader") -> _Block | None:
        """None if this tensor is not in FP8."""
        shape = loader.reader.shape(part.name + _SCALES)
        return None if shape is None else self._block_for(part, shape)

    def _block_for(self, part: TensorSlice, scales_shape: tuple[int, ...]) -> _Block | None:
        rows, columns = part.shape
        if self.block and scales_shape == _grid(part, self.block):
            return self.block
        if scales_shape in ((), (1,), (1, 1)):
            return rows, columns
        return (1, columns) if scales_shape in ((rows,), (rows, 1)) else None


def _grid(part: TensorSlice, block: _Block) -> tuple[int, int]:
    """How many blocks cover a matrix. The last of each row and column may be ragged."""
    return -(-part.shape[0] // block[0]), -(-part.shape[1] // block[1])


def _group(part: TensorSlice, block: _Block) -> int:
    """The longest run of a rank's columns that never crosses from one block into the next."""
    width = len(part.columns)
    return width if block[1] >= part.row_length else math.gcd(block[1], width)


def _load_scales(part: TensorSlice, block: _Block, group: int, loader: "Loader") -> "Tensor":
    """[rows, columns / group] on the host: the scale of each group of a slice."""
    grid = loader.whole(part.name + _SCALES, _grid(part, block))
    by_group = grid[:, [column // block[1] for column in part.columns[::group]]]
    return by_group.repeat_interleave(block[0], 0)[part.rows.start : part.rows.stop]


def _load_widened(fused: Fused, blocks: list[_Block | None], loader: "Loader") -> "Tensor":
    """For a router, an embedding, or a matrix of which only some parts are in FP8."""
    tensor = loader.empty(fused)
    for part, block, out in zip(fused.slices, blocks, loader.places(fused, tensor), strict=True):
        if block is None:
            loader.reader.fill(part, out)
            continue
        group = _group(part, block)
        scales = _load_scales(part, block, group, loader).to(out.device)
        for rows, wide in loader.widened(part):
            wide.view(len(wide), -1, group).mul_(scales[rows, :, None])
            out[rows] = wide
    return tensor
