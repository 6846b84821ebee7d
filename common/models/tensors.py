"""How a layer declares its tensors, and the slices of a checkpoint that a rank holds of each."""

import math
from dataclasses import dataclass
from typing import Literal

from kvrelay.common.models.cuts import Axis, Shard
from kvrelay.common.models.rope import Rope
from kvrelay.kernels.operations import Glu

# A weight format decides by this which matrices it quantizes. A tied embedding counts as the head.
# A widened matrix may be stored in any format, and is held in floats.
Kind = Literal["projection", "head", "embedding", "router", "widened", "vector"]


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """A rank's rectangle of one of a checkpoint's tensors. A vector counts as one column."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    columns: range = range(1)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True, slots=True)
class Fused:
    """A tensor that a rank holds: slices stacked by rows. Any rows that they leave are zeros."""

    shape: tuple[int, ...]
    slices: tuple[TensorSlice, ...]
    kind: Kind = "vector"
    float32: bool = False  # whatever the type of the other weights


@dataclass(frozen=True, slots=True)
class Segment:
    """The rows of a stored tensor that lie along one axis: all of them, unless it holds more."""

    name: str  # a matrix's module, where {} stands for an expert's index, or a vector's whole name
    axis: Axis
    stored_rows: int = 0  # of the whole tensor; 0: the axis's
    first: int = 0  # the row at which the first unit starts
    stride: int = 0  # from one unit's first row to the next one's; 0: they are adjacent

    def slices(
        self, name: str, row_shape: tuple[int, ...], columns: range, shard: Shard
    ) -> list[TensorSlice]:
        shape, length = (self.stored_rows or self.axis.length, *row_shape), self.axis.unit_length
        if self.stride:
            starts = (self.first + unit * self.stride for unit in self.axis.held_units(shard))
            return [TensorSlice(name, shape, range(at, at + length), columns) for at in starts]
        held = self.axis.held_elements(shard)
        rows = range(self.first, self.first + self.axis.length)[held.start : held.stop]
        return [TensorSlice(name, shape, rows, columns)]


@dataclass(frozen=True, slots=True)
class Vector:
    """One-dimensional tensors, end to end. A rank holds `(stored + offset) * factor`."""

    segments: tuple[Segment, ...]
    float32: bool = False
    offset: float = 0.0
    factor: float = 1.0
    taps: int = 0  # if not 0, it is a convolution: stored as [channels, 1, taps]

    @property
    def folded(self) -> bool:
        """Then it is held in float32, since 1 + w in 16 bits would lose most of a small w."""
        return (self.offset, self.factor) != (0, 1)

    def weight(self, prefix: str, shard: Shard) -> Fused:
        row_shape, columns = ((1, self.taps) if self.taps else ()), range(self.taps or 1)
        slices = tuple(
            part
            for segment in self.segments
            for part in segment.slices(prefix + segment.name, row_shape, columns, shard)
        )
        shape = (sum(len(part.rows) for part in slices), *row_shape[1:])
        return Fused(shape, slices, float32=self.float32 or self.folded)


def norm_weight(module: str, axis: Axis, offset: float = 0.0, factor: float = 1.0) -> Vector:
    return Vector((Segment(f"{module}.weight", axis),), offset=offset, factor=factor)


def float32_vector(name: str, axis: Axis) -> Vector:
    return Vector((Segment(name, axis),), float32=True)


@dataclass(frozen=True, slots=True)
class Linear:
    """Rows of [out, in] matrices that read the same input, stacked for one matmul.

    If the inputs are cut, each rank's result is a partial sum, which needs an all-reduce.
    """

    outputs: tuple[Segment, ...]
    inputs: Axis
    biased: bool = False
    glu: Glu | None = None  # there are two segments: the gate, then what it multiplies
    kind: Kind = "projection"
    experts: int = 0  # it is a stack of this many matrices; 0: it is one
    experts_per_token: int = 0
    # For `head_linear`: each unit of its one segment is a matrix of its own.
    by_head: Literal["as stored", "transposed"] | None = None

    def weight(self, prefix: str, shard: Shard) -> Fused:
        row_shape, columns = (self.inputs.length,), self.inputs.held_elements(shard)
        slices = tuple(
            part
            for expert in range(self.experts or 1)
            for segment in self.outputs
            for part in segment.slices(
                f"{prefix}{segment.name.format(expert)}.weight", row_shape, columns, shard
            )
        )
        stack = (self.experts,) if self.experts else ()
        rows = sum(len(segment.axis.held_elements(shard)) for segment in self.outputs)
        return Fused((*stack, rows, len(columns)), slices, self.kind)

    def bias(self, prefix: str, shard: Shard) -> Fused | None:
        """Of partial sums, only the first rank's has the bias."""
        if not self.biased or (shard.rank and self.inputs.cut != "whole"):
            return None
        weight = self.weight(prefix, shard)
        slices = tuple(
            TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows)
            for part in weight.slices
        )
        return Fused((math.prod(weight.shape[:-1]),), slices)

    @property
    def elements(self) -> int:
        """Of the whole matrix, or of all the experts'."""
        rows = sum(segment.axis.length for segment in self.outputs)
        return (self.experts or 1) * rows * self.inputs.length

    def fraction_read(self, tokens: float) -> float:
        """How much of it a step of so many tokens reads, if they are routed evenly."""
        if not self.experts:
            return 1.0
        unread: float = (1 - self.experts_per_token / self.experts) ** tokens
        return 1 - unread


def linear(
    module: str, outputs: Axis, inputs: Axis, biased: bool = False, kind: Kind = "projection"
) -> Linear:
    """One module's whole matrix."""
    return Linear((Segment(module, outputs),), inputs, biased, kind=kind)


@dataclass(frozen=True, slots=True)
class Tables:
    """Embeddings that are stored side by side. `forward` finds the i-th under "<key>.<i>"."""

    stored: Linear
    count: int


@dataclass(frozen=True, slots=True)
class RopeTable:
    """It is computed, and not read. Layers that declare equal tables share one."""

    rope: Rope
    head_dim: int  # the part of a head that it spans


Declaration = Vector | Linear | Tables | RopeTable
Declarations = dict[str, Declaration]  # by the key under which `forward` finds each weight


def held_tensors(declarations: Declarations, prefix: str, shard: Shard) -> list[Fused]:
    """All that a rank reads of a checkpoint for these declarations."""
    held = []
    for declaration in declarations.values():
        if isinstance(declaration, Tables):
            held.append(declaration.stored.weight(prefix, shard))
        if isinstance(declaration, Vector | Linear):
            held.append(declaration.weight(prefix, shard))
        if isinstance(declaration, Linear) and (bias := declaration.bias(prefix, shard)):
            held.append(bias)
    return held
