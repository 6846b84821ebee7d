"""A checkpoint whose matrices are not all stored alike."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvrelay.common.checkpoint.files import StoredTensor
from kvrelay.common.checkpoint.formats.fp4 import Mxfp4, Nvfp4
from kvrelay.common.checkpoint.formats.fp8 import Fp8
from kvrelay.common.checkpoint.formats.int4 import Awq, Gptq, PackedInt4
from kvrelay.common.checkpoint.formats.scheme import QuantizedFormat, Scheme
from kvrelay.common.models.tensors import Fused

AnyScheme = Fp8 | Awq | Gptq | PackedInt4 | Nvfp4 | Mxfp4

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class Placement(NamedTuple):
    """One fused matrix, in the layers where it has one scheme."""

    name: str  # of its first part, without the layer's prefix
    layers: tuple[int, ...]  # -1: outside the layers
    scheme: AnyScheme


class Mixed(QuantizedFormat, frozen=True):
    stored: tuple[AnyScheme, ...]  # those that the config names
    placements: tuple[Placement, ...] = ()  # any other matrix is held as floats

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return self.stored

    @property
    def label(self) -> str:
        return " and ".join(sorted({scheme.label for scheme in self.stored}))

    @property
    def four_bit(self) -> bool:
        return any(placement.scheme.four_bit for placement in self.placements)

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(suffix for scheme in self.stored for suffix in scheme.suffixes)

    def normalise(
        self, tensors: dict[str, StoredTensor], interleaved: bool
    ) -> dict[str, StoredTensor]:
        for scheme in self.stored:
            tensors = scheme.normalise(tensors, interleaved)
        return tensors

    def ignores(self, name: str) -> bool:
        return any(scheme.ignores(name) for scheme in self.stored)

    def scheme_of(self, fused: Fused) -> Scheme | None:
        name, layer = _place(fused)
        return next(
            (p.scheme for p in self.placements if p.name == name and layer in p.layers), None
        )


def arrange(
    stored: Sequence[AnyScheme], matrices: Iterable[tuple[Fused, AnyScheme | None]]
) -> AnyScheme | Mixed:
    """The format that holds each matrix in the scheme beside it: one scheme, where that will do."""
    matrices = list(matrices)
    used = {scheme for _, scheme in matrices if scheme}
    if len(stored) == len(used) == 1:
        (only,) = used
        # A scheme alone must also read the parts of the matrices that are widened.
        reads_all = not isinstance(only, Fp8) or only == stored[0]
        if reads_all and all(only.scheme_of(fused) == scheme for fused, scheme in matrices):
            return only
    by_place = defaultdict(set)
    for fused, scheme in matrices:
        by_place[_place(fused)].add(scheme)
    layers = defaultdict(list)
    for (name, layer), schemes in by_place.items():
        # Two matrices may start with the same stored tensor. If they differ, both are widened.
        if len(schemes) == 1 and (scheme := schemes.pop()):
            layers[name, scheme].append(layer)
    placements = (Placement(name, tuple(found), scheme) for (name, scheme), found in layers.items())
    return Mixed(tuple(stored), tuple(placements))


def _place(fused: Fused) -> tuple[str, int]:
    name = fused.slices[0].name
    prefix = _LAYER.match(name)
    return (name[prefix.end() :], int(prefix[1])) if prefix else (name, -1)
