"""Weights in 16 or 32 bits, and the interface of every format."""

import math
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from kvrelay.common.checkpoint.files import FLOAT_DTYPES, StoredTensor, StoredTensors
from kvrelay.common.models.tensors import Fused, TensorSlice

if TYPE_CHECKING:
    from kvrelay.common.checkpoint.loader import Loader
    from kvrelay.kernels.interface import Matrix


class Dummy(NamedTuple):
    """A tensor of noise that stands in for a stored one."""

    shape: tuple[int, ...]
    deviation: float = 0.0
    mean: float = 0.0
    dtype: str = "F32"
    codes: bool = False  # every 4 bits are drawn evenly from 1 to 15, whose values average 0


class Plain(Struct, frozen=True, tag=True):
    @property
    def label(self) -> str | None:
        """For users. None: the weights' dtype says it all."""
        return None

    @property
    def four_bit(self) -> bool:
        """Whether any matrix is in 4 bits."""
        return False

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the other tensors that go with a stack of experts."""
        return ()

    def normalise(
        self, tensors: dict[str, StoredTensor], interleaved: bool
    ) -> dict[str, StoredTensor]:
        """A checkpoint's tensors, under one spelling where the format has several.

        interleaved: in a stack of experts, the rows of gate and up alternate.
        """
        return tensors

    def find(self, part: TensorSlice, stored: StoredTensors) -> dict[str, StoredTensor]:
        """The stored tensors that a declared one is made of, checked."""
        return {part.name: stored.find(part.name, FLOAT_DTYPES, part.shape)}

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although nothing reads it."""
        return False

    def dummies(self, fused: Fused) -> dict[str, Dummy]:
        """What `find` would give, as noise under which activations keep their size."""
        if fused.kind == "vector":
            return {
                part.name: Dummy(part.shape, 0.1, 0 if part.name.endswith(".bias") else 1)
                for part in fused.slices
            }
        return {part.name: Dummy(part.shape, part.row_length**-0.5) for part in fused.slices}

    def size_bytes(self, fused: Fused, element_bytes: int) -> int:
        """Of what `load` gives, where an element that is not quantized takes `element_bytes`."""
        return math.prod(fused.shape) * element_bytes

    def load(self, fused: Fused, loader: "Loader") -> "Matrix":
        """Only a projection or a head may come back quantized."""
        tensor = loader.empty(fused)
        for part, out in zip(fused.slices, loader.places(fused, tensor), strict=True):
            loader.reader.fill(part, out)
        return tensor
