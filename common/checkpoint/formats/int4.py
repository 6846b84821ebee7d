"""4-bit integers, eight in a 32-bit word: AWQ, GPTQ and compressed-tensors' pack-quantized."""

import functools
from array import array
from typing import TYPE_CHECKING, ClassVar, Self

from msgspec.structs import replace

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.files import FLOAT_DTYPES, Headers, StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.four_bit import (
    SYMMETRIC_ZERO,
    WORD_CODES,
    FourBitScheme,
    Layout,
    Unpacked,
    join_codes,
    split_codes,
)
from kvrelay.common.checkpoint.formats.plain import Dummy
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.common.checkpoint.loader import Loader

_WORDS = ("I32",)
_CODE_DEVIATION = 4.32  # of 1 to 15
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of eight consecutive outputs lies
_ONE_IN_EACH_CODE = 0x11111111

_Shape = tuple[int, int]


class Int4(FourBitScheme, frozen=True, kw_only=True):
    group: int | None  # None: a row has one scale
    symmetric: bool = True
    ordered: bool = False  # GPTQ's activation order
    scale_dtype: str = "F16"

    # What follows the module's name in the names of its tensors.
    codes_name: ClassVar[str] = "qweight"
    scales_name: ClassVar[str] = "scales"
    zeros_name: ClassVar[str] = "qzeros"
    groups_name: ClassVar[str] = "g_idx"

    @property
    def layout(self) -> Layout:
        return Layout(self.group, self.scale_dtype, zeros=not self.symmetric, ordered=self.ordered)

    def shapes(self, part: TensorSlice) -> tuple[_Shape, _Shape, _Shape]:
        """Of the stored codes, scales and zero points."""
        raise NotImplementedError

    def names(self, part: TensorSlice, headers: Headers) -> bool:
        name = _beside(part, self.codes_name)
        return headers.shape(name) is not None and headers.dtype(name) in _WORDS

    def agrees(self, part: TensorSlice, headers: Headers) -> bool:
        return headers.shape(_beside(part, self.scales_name)) == self.shapes(part)[1]

    def find_packed(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        codes, scales, _ = self.shapes(part)
        self.words(part, 1)
        wanted = {
            self.codes_name: (_WORDS, codes),
            self.scales_name: (FLOAT_DTYPES, scales),
            **self._wanted_zeros(part, stored),
        }
        if stored.shape(_beside(part, self.groups_name)) is not None:
            wanted[self.groups_name] = _WORDS, (part.row_length,)
        return {
            _beside(part, leaf): stored.find(_beside(part, leaf), dtypes, shape)
            for leaf, (dtypes, shape) in wanted.items()
        }

    def _wanted_zeros(
        self, part: TensorSlice, stored: StoredTensors
    ) -> dict[str, tuple[tuple[str, ...], tuple[int, ...]]]:
        return {self.zeros_name: (_WORDS, self.shapes(part)[2])}

    def as_stored(self, fused: Fused, stored: StoredTensors) -> Self | None:
        orders = [self._stored_order(part, stored) for part in fused.slices]
        parts = len(orders) // (fused.shape[0] if len(fused.shape) == 3 else 1)
        if any(order != orders[index - index % parts] for index, order in enumerate(orders)):
            return None  # the rows of one matrix read their inputs in one order
        dtypes = {stored.dtype(_beside(part, self.scales_name)) for part in fused.slices}
        scale_dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
        return replace(self, ordered=any(orders), scale_dtype=scale_dtype)

    def _stored_order(self, part: TensorSlice, stored: StoredTensors) -> bytes | None:
        """The group of each input, as int32. None if the groups are consecutive."""
        tensor = stored.by_name.get(_beside(part, self.groups_name))
        if tensor is None:
            return None
        order = bytearray(tensor.size_bytes)
        files.read_into(tensor, [memoryview(order)], 0)
        consecutive = _consecutive_groups(part.row_length, self.stored_group(part))
        if order == consecutive:
            return None
        if array("i", sorted(array("i", order))).tobytes() != consecutive:
            raise ConfigError(
                f"the tensor {tensor.name} does not put {self.stored_group(part)} inputs in each "
                "group, as config.json calls for."
            )
        return bytes(order)

    def packed_dummies(self, part: TensorSlice) -> dict[str, Dummy]:
        codes, scales, zeros = self.shapes(part)
        scale = (part.row_length * (1 if self.symmetric else 2)) ** -0.5 / _CODE_DEVIATION
        dummies = {
            self.codes_name: Dummy(codes, dtype="I32", codes=True),
            self.scales_name: Dummy(scales, 0.1 * scale, scale, self.scale_dtype),
        }
        if not self.symmetric:
            dummies[self.zeros_name] = Dummy(zeros, dtype="I32", codes=True)
        return {_beside(part, leaf): dummy for leaf, dummy in dummies.items()}

    def _groups(self, part: TensorSlice, loader: "Loader") -> "Tensor | None":
        name = _beside(part, self.groups_name)
        return None if loader.reader.shape(name) is None else loader.rectangle(name)[:, 0]


class Awq(Int4, frozen=True, kw_only=True):
    """AutoAWQ's GEMM layout: [in, out], with eight outputs shuffled into each word."""

    symmetric: bool = False

    label: ClassVar[str] = "AWQ int4"

    def shapes(self, part: TensorSlice) -> tuple[_Shape, _Shape, _Shape]:
        (rows, groups), words = self.scales_shape(part), self.words(part, 0)
        return (part.row_length, words), (groups, rows), (groups, words)

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        words, rows = _covering_words(part.rows)

        def by_output(leaf: str) -> "Tensor":
            shuffled = split_codes(
                loader.as_bytes(loader.rectangle(_beside(part, leaf), None, words))
            )
            in_order: Tensor = shuffled.unflatten(1, (-1, WORD_CODES))[:, :, _AWQ_PLACES]
            return in_order.flatten(1).T[rows]

        scales = loader.rectangle(_beside(part, self.scales_name), None, part.rows).T
        zeros = None if self.symmetric else by_output(self.zeros_name)
        return Unpacked(join_codes(by_output(self.codes_name)), scales, zeros)


class Gptq(Int4, frozen=True, kw_only=True):
    """[in, out], with eight inputs in each word of the codes and eight outputs in each of zeros."""

    zeros_less_one: bool = True  # the first checkpoint format; gptq_v2 stores them as they are

    label: ClassVar[str] = "GPTQ int4"

    def shapes(self, part: TensorSlice) -> tuple[_Shape, _Shape, _Shape]:
        rows, groups = self.scales_shape(part)
        return (self.words(part, 1), rows), (groups, rows), (groups, -(-rows // WORD_CODES))

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        codes = loader.rectangle(_beside(part, self.codes_name), None, part.rows).T
        scales = loader.rectangle(_beside(part, self.scales_name), None, part.rows).T
        zeros, groups = self._zeros(part, loader), self._groups(part, loader)
        return Unpacked(loader.as_bytes(codes), scales, zeros, groups=groups)

    def _zeros(self, part: TensorSlice, loader: "Loader") -> "Tensor | None":
        name, (words, rows) = _beside(part, self.zeros_name), _covering_words(part.rows)
        if loader.reader.shape(name) is None:  # symmetric dummy weights
            return None
        packed = loader.rectangle(name, None, words)
        if self.zeros_less_one:
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
            packed += _ONE_IN_EACH_CODE
        zeros = split_codes(loader.as_bytes(packed)).T[rows]
        if not self.symmetric:
            return zeros
        if (zeros != SYMMETRIC_ZERO).any():
            raise ConfigError(
                f"The zero points in {name} are not all {SYMMETRIC_ZERO}, so the checkpoint's "
                "config.json is wrong about sym or about checkpoint_format."
            )
        return None


class PackedInt4(Int4, frozen=True, kw_only=True):
    """compressed-tensors: as GPTQ, but [out, in]."""

    scale_dtype: str = "BF16"

    label: ClassVar[str] = "int4"
    codes_name: ClassVar[str] = "weight_packed"
    scales_name: ClassVar[str] = "weight_scale"
    zeros_name: ClassVar[str] = "weight_zero_point"
    groups_name: ClassVar[str] = "weight_g_idx"

    def shapes(self, part: TensorSlice) -> tuple[_Shape, _Shape, _Shape]:
        rows, groups = self.scales_shape(part)
        return (rows, self.words(part, 1)), (rows, groups), (-(-rows // WORD_CODES), groups)

    def agrees(self, part: TensorSlice, headers: Headers) -> bool:
        symmetric = headers.shape(_beside(part, self.zeros_name)) is None
        return symmetric == self.symmetric and super().agrees(part, headers)

    def ignores(self, name: str) -> bool:
        return name.endswith(".weight_shape") or super().ignores(name)

    def _wanted_zeros(
        self, part: TensorSlice, stored: StoredTensors
    ) -> dict[str, tuple[tuple[str, ...], tuple[int, ...]]]:
        if self.symmetric:
            return {}
        name = _beside(part, self.zeros_name)
        if stored.shape(name) is not None and stored.dtype(name) == "I8":  # as early releases wrote
            return {self.zeros_name: (("I8",), self.scales_shape(part))}
        return super()._wanted_zeros(part, stored)

    def unpack(self, part: TensorSlice, loader: "Loader") -> Unpacked:
        codes = loader.as_bytes(loader.rectangle(_beside(part, self.codes_name), part.rows))
        scales = loader.rectangle(_beside(part, self.scales_name), part.rows)
        zeros = None if self.symmetric else self._zeros(part, loader)
        return Unpacked(codes, scales, zeros, groups=self._groups(part, loader))

    def _zeros(self, part: TensorSlice, loader: "Loader") -> "Tensor":
        name, (words, rows) = _beside(part, self.zeros_name), _covering_words(part.rows)
        if loader.reader.dtype(name) == "I8":
            return loader.as_bytes(loader.rectangle(name, part.rows) + SYMMETRIC_ZERO)
        return split_codes(loader.as_bytes(loader.rectangle(name, words).T)).T[rows]


def _beside(part: TensorSlice, leaf: str) -> str:
    return part.name.removesuffix("weight") + leaf


def _covering_words(outputs: range) -> tuple[range, slice]:
    """The words that hold some outputs, and where among those words' codes the outputs are."""
    words = range(outputs.start // WORD_CODES, -(-outputs.stop // WORD_CODES))
    first = outputs.start % WORD_CODES
    return words, slice(first, first + len(outputs))


@functools.cache
def _consecutive_groups(inputs: int, group: int) -> bytes:
    return array("i", (index // group for index in range(inputs))).tobytes()
