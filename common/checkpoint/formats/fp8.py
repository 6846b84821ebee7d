"""Checkpoints whose matrices are in float8 e4m3, with a scale for each block, row or matrix."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

from msgspec.structs import replace

from kvrelay.common.checkpoint.files import FLOAT_DTYPES, Headers, StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.plain import Dummy
from kvrelay.common.checkpoint.formats.scheme import Scheme
from kvrelay.common.checkpoint.stacks import is_transposed
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix

_SCALES = "_scale"  # follows the name of its matrix
_FP8, _EXPONENT = "F8_E4M3", "F8_E8M0"
_GATE_UP = ".gate_up_proj"
_DUMMY_DEVIATION = 128.0

_Block = tuple[int, int]  # the rows and columns that share a scale


class Fp8(Scheme, frozen=True):
    block: _Block | None = None  # None: a scale spans a row or a matrix

    label: ClassVar[str] = "FP8"
    suffixes: ClassVar[tuple[str, ...]] = (_SCALES,)

    def normalise(
        self, tensors: dict[str, StoredTensor], interleaved: bool
    ) -> dict[str, StoredTensor]:
        # Despite its name, an inverse scale multiplies too.
        tensors = {name.replace(f"{_SCALES}_inv", _SCALES): t for name, t in tensors.items()}
        for name, stack in tensors.items():
            scales = tensors.get(name + _SCALES)
            if not (self.block and scales and name.endswith(_GATE_UP)):
                continue
            axis = 2 if is_transposed(tensors, name.removesuffix(_GATE_UP)) else 1
            stacked = len(stack.shape) == len(scales.shape) == 3
            if not (stacked and 1 < scales.shape[axis] < stack.shape[axis]):
                continue
            if interleaved or stack.shape[axis] // 2 % self.block[0]:
                raise ConfigError(
                    f"a block of {scales.name} spans both gate and up, which is not implemented. "
                    "Use a checkpoint with a tensor for each expert."
                )
        return tensors

    def names(self, part: TensorSlice, headers: Headers) -> bool:
        return headers.shape(part.name) is not None and headers.dtype(part.name) == _FP8

    def agrees(self, part: TensorSlice, headers: Headers) -> bool:
        return self._stored_block(part, headers) is not None

    def find_packed(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        values = stored.find(part.name, (_FP8,), part.shape)
        scales = stored.find(part.name + _SCALES, (*FLOAT_DTYPES, _EXPONENT))
        if not self.agrees(part, stored):
            raise ConfigError(
                f"the tensor {scales.name} has shape {list(scales.shape)}, which is not a scale "
                f"for its {list(part.shape)} matrix, for each row, or for each block that "
                "config.json names."
            )
        return {part.name: values, part.name + _SCALES: scales}

    def as_stored(self, fused: Fused, stored: StoredTensors) -> Self:
        in_blocks = any(self._stored_block(part, stored) == self.block for part in fused.slices)
        return self if in_blocks else replace(self, block=None)

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        scale = part.row_length**-0.5 / _DUMMY_DEVIATION
        return {
            part.name: Dummy(part.shape, _DUMMY_DEVIATION, dtype=_FP8),
            part.name + _SCALES: Dummy(_grid(part, self._usual_block(part)), 0.1 * scale, scale),
        }

    def packed_bytes(self, fused: Fused) -> int:
        count, first = math.prod(fused.shape), fused.slices[0]
        return count + 4 * count // _group(first, self._usual_block(first))

    def load_packed(self, fused: Fused, loader: "Loader") -> "Matrix":
        blocks = [self._found_block(part, loader) for part in fused.slices]
        group = math.gcd(*map(_group, fused.slices, blocks))
        matrix = loader.empty_quantized(fused, _FP8, group)
        places = loader.places(fused, matrix.values), loader.places(fused, matrix.scales)
        for part, block, values, scales in zip(fused.slices, blocks, *places, strict=True):
            loader.reader.fill(part, values)
            scales.copy_(_load_scales(part, block, group, loader))
        return matrix

    def fill_widened(self, part: TensorSlice, out: "Tensor", loader: "Loader") -> None:
        block = self._found_block(part, loader)
        group = _group(part, block)
        scales = _load_scales(part, block, group, loader).to(out.device)
        for rows, wide in loader.widened(part):
            wide.view(len(wide), -1, group).mul_(scales[rows, :, None])
            out[rows] = wide

    def _usual_block(self, part: TensorSlice) -> _Block:
        return self.block or (1, part.row_length)

    def _found_block(self, part: TensorSlice, loader: "Loader") -> _Block:
        block = self._stored_block(part, loader.reader)
        assert block is not None
        return block

    def _stored_block(self, part: TensorSlice, headers: Headers) -> _Block | None:
        """None if the matrix has no scales that fit it."""
        (rows, columns), scales_shape = part.shape, headers.shape(part.name + _SCALES)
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
