"""What the 4-bit schemes share: sizes, cuts among ranks, fusing and dequantizing."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from kvrelay.common.checkpoint.files import ELEMENT_TYPES
from kvrelay.common.checkpoint.formats.scheme import Scheme
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import FourBit

WORD_CODES = 8  # in 32 bits. The kernels take only groups of whole words.
SYMMETRIC_ZERO = 8

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's highest bit is its sign
_EXPONENT_BIAS = 127
_UNPACKED_ELEMENTS = 16 << 20  # codes that are rearranged at a time
_WIDENED_ELEMENTS = 400_000


class Layout(NamedTuple):
    """Which tensors a scheme's `FourBit` has."""

    group: int | None  # inputs that share a stored scale; None: a whole row
    scale_dtype: str  # as safetensors spells it
    floats: bool = False
    zeros: bool = False
    row_scales: bool = False
    ordered: bool = False  # a group's inputs are scattered over the row


class Unpacked(NamedTuple):
    """Whole rows of a stored matrix on the loader's device, laid out as in a `FourBit`."""

    codes: "Tensor"  # [rows, in // 2]
    scales: "Tensor"  # [rows, groups]; the last group may be short
    zeros: "Tensor | None" = None
    row_scale: "Tensor | None" = None  # [1, 1] float32
    groups: "Tensor | None" = None  # [in]: the group of each input; None: they are consecutive


class FourBitScheme(Scheme, frozen=True):
    four_bit: ClassVar[bool] = True

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        """The slice's rows, whichever its columns are."""
        raise NotImplementedError

    def stored_group(self, part: TensorSlice) -> int:
        return min(self.layout.group or part.row_length, part.row_length)

    def scales_shape(self, part: TensorSlice) -> tuple[int, int]:
        return part.shape[0], -(-part.row_length // self.stored_group(part))

    def words(self, part: TensorSlice, axis: int) -> int:
        """How many 32-bit words hold the codes along one axis of a matrix."""
        if part.shape[axis] % WORD_CODES:
            raise ConfigError(
                f"4-bit weights with {part.shape[axis]} {('rows', 'columns')[axis]} ({part.name}) "
                f"are not implemented: the number must be a multiple of {WORD_CODES}."
            )
        return part.shape[axis] // WORD_CODES

    def keeps(self, fused: Fused) -> bool:
        # A rank with only some inputs would have a different number from each scattered group.
        first = fused.slices[0]
        scattered = self.layout.ordered and len(first.columns) < first.row_length
        return not scattered and self._held_group(first) % WORD_CODES == 0

    def _held_group(self, part: TensorSlice) -> int:
        """The longest run of a rank's columns that never crosses from one group into the next."""
        group, width = self.stored_group(part), len(part.columns)
        return width if group == part.row_length else math.gcd(group, width)

    def packed_bytes(self, fused: Fused) -> int:
        layout, count, inputs = self.layout, math.prod(fused.shape), fused.shape[-1]
        group_bytes = ELEMENT_TYPES[layout.scale_dtype].size_bytes + layout.zeros
        return (
            count // 2
            + count // self._held_group(fused.slices[0]) * group_bytes
            + 4 * layout.row_scales * count // inputs
            + 4 * layout.ordered * count // fused.shape[-2]
        )

    def load_packed(self, fused: Fused, loader: "Loader") -> "FourBit":
        group = self._held_group(fused.slices[0])
        matrix = loader.empty_four_bit(fused, self.layout._replace(group=group))
        codes, scales = _rows(matrix.codes), _rows(matrix.scales)
        zeros = None if matrix.zeros is None else _rows(matrix.zeros)
        row_scales = None if matrix.row_scales is None else matrix.row_scales.view(-1, 1)
        columns = fused.slices[0].columns
        stored_groups = loader.indices(columns[::group]) // self.stored_group(fused.slices[0])
        done = 0
        for part in (run for whole in fused.slices for run in _runs(whole, _UNPACKED_ELEMENTS)):
            unpacked, rows = self.unpack(part, loader), slice(done, done + len(part.rows))
            if matrix.order is None:
                codes[rows] = unpacked.codes[:, columns.start // 2 : columns.stop // 2]
            else:
                order = self._order(part, unpacked.groups, loader)
                _rows(matrix.order)[done // fused.shape[-2]] = order
                codes[rows] = join_codes(split_codes(unpacked.codes)[:, order])
            scales[rows] = unpacked.scales[:, stored_groups]
            if zeros is not None and unpacked.zeros is not None:
                zeros[rows] = unpacked.zeros[:, stored_groups]
            if row_scales is not None and unpacked.row_scale is not None:
                row_scales[rows] = unpacked.row_scale
            done = rows.stop
        for tensor in (codes, scales, zeros, row_scales):
            if tensor is not None:
                tensor[done:].zero_()
        return matrix

    def _order(self, part: TensorSlice, groups: "Tensor | None", loader: "Loader") -> "Tensor":
        """The inputs, sorted so that each group's are consecutive."""
        inputs = loader.indices(range(part.row_length))
        return inputs if groups is None else groups.argsort(stable=True)

    def fill_widened(self, part: TensorSlice, out: "Tensor", loader: "Loader") -> None:
        inputs, done = loader.indices(part.columns), 0
        for run in _runs(part, _UNPACKED_ELEMENTS):
            unpacked = self.unpack(run, loader)
            scattered = unpacked.groups
            groups = inputs // self.stored_group(part) if scattered is None else scattered[inputs]
            for few in _runs(replace(run, rows=range(len(run.rows))), _WIDENED_ELEMENTS):
                rows = slice(few.rows.start, few.rows.stop)
                out[done:][rows] = self._dequantize(unpacked, rows, inputs, groups)
            done += len(run.rows)

    def _dequantize(
        self, unpacked: Unpacked, rows: slice, inputs: "Tensor", groups: "Tensor"
    ) -> "Tensor":
        codes, scales = split_codes(unpacked.codes[rows])[:, inputs], unpacked.scales[rows].float()
        if not unpacked.scales.is_floating_point():
            scales = (scales - _EXPONENT_BIAS).exp2()
        if self.layout.floats:
            values = scales.new_tensor([*_E2M1, *(-value for value in _E2M1)])[codes.int()]
        else:
            zeros = SYMMETRIC_ZERO if unpacked.zeros is None else unpacked.zeros[rows][:, groups]
            values = codes.float() - zeros
        values *= scales[:, groups]
        return values if unpacked.row_scale is None else values * unpacked.row_scale


def split_codes(pairs: "Tensor") -> "Tensor":
    """[rows, n] bytes to [rows, 2 * n] codes, the low half of each byte first."""
    codes = pairs.new_empty(len(pairs), 2 * pairs.shape[1])
    codes[:, 0::2], codes[:, 1::2] = pairs & 15, pairs >> 4
    return codes


def join_codes(codes: "Tensor") -> "Tensor":
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _rows(tensor: "Tensor") -> "Tensor":
    return tensor.view(-1, tensor.shape[-1])


def _runs(part: TensorSlice, elements: int) -> Iterator[TensorSlice]:
    step = max(1, elements // part.row_length)
    for start in range(0, len(part.rows), step):
        yield replace(part, rows=part.rows[start : start + step])
