"""How a layer declares its tensors, and the slices of a checkpoint that a rank holds of each."""

import math
from dataclasses import dataclass
from typing import Literal

from kvrelay.common.models.cuts import Axis, Shard
from kvrelay.common.models.rope import Rope

# A weight format decides by this which matrices it quantizes. A tied embedding counts as the head.
Kind = Literal["projection", "head", "embedding", "router", "vector"]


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


@dataclass(frozen=True, slots=True)
class Vector:
    """A module's one-dimensional weight, which every rank holds whole."""

    module: str
    length: int

    def weight(self, prefix: str, shard: Shard) -> Fused:
        shape = (self.length,)
        whole = TensorSlice(f"{prefix}{self.module}.weight", shape, range(self.length))
        return Fused(shape, (whole,))


@dataclass(frozen=True, slots=True)
class Linear:
    """The [out, in] matrices of modules that read the same input, stacked for one matmul.

    If the inputs are cut, each rank's result is a partial sum, which needs an all-reduce.
    """

    outputs: dict[str, Axis]  # by module; in an expert's name, {} stands for its index
    inputs: Axis
    biased: bool = False
    gated: bool = False  # there are two modules: the gate, then what it multiplies
    kind: Kind = "projection"
    experts: int = 0  # it is a stack of this many matrices; 0: it is one
    experts_per_token: int = 0

    def weight(self, prefix: str, shard: Shard) -> Fused:
        columns = self.inputs.held_elements(shard)
        held = {module: axis.held_elements(shard) for module, axis in self.outputs.items()}
        slices = tuple(
            TensorSlice(
                f"{prefix}{module.format(expert)}.weight",
                (axis.length, self.inputs.length),
                range(axis.length)[held[module].start : held[module].stop],
                columns,
            )
            for expert in range(self.experts or 1)
            for module, axis in self.outputs.items()
        )
        stack = (self.experts,) if self.experts else ()
        return Fused((*stack, sum(map(len, held.values())), len(columns)), slices, self.kind)

    def bias(self, prefix: str, shard: Shard) -> Fused | None:
        """Of partial sums, only the first rank's has the bias."""
        if not self.biased or (shard.rank and self.inputs.cut != "whole"):
            return None
        weight = self.weight(prefix, shard)
        slices = tuple(
            TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows)
            for part in weight.slices
        )
        return Fused(weight.shape[:-1], slices)

    @property
    def elements(self) -> int:
        """Of the whole matrix, or of all the experts'."""
        rows = sum(axis.length for axis in self.outputs.values())
        return (self.experts or 1) * rows * self.inputs.length

    def fraction_read(self, tokens: float) -> float:
        """How much of it a step of so many tokens reads, if they are routed evenly."""
        if not self.experts:
            return 1.0
        unread: float = (1 - self.experts_per_token / self.experts) ** tokens
        return 1 - unread


@dataclass(frozen=True, slots=True)
class RopeTable:
    """It is computed, and not read. Layers that declare equal tables share one."""

    rope: Rope
    head_dim: int


Declaration = Vector | Linear | RopeTable
Declarations = dict[str, Declaration]  # by the key under which `forward` finds each weight


def held_tensors(declarations: Declarations, prefix: str, shard: Shard) -> list[Fused]:
    """All that a rank reads of a checkpoint for these declarations."""
    held = []
    for declaration in declarations.values():
        if not isinstance(declaration, RopeTable):
            held.append(declaration.weight(prefix, shard))
        if isinstance(declaration, Linear) and (bias := declaration.bias(prefix, shard)):
            held.append(bias)
    return held
