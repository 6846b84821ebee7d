"""How tensor parallelism cuts one axis of a tensor among a worker's ranks."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct


class Shard(Struct, frozen=True):
    """One rank's place in a tensor-parallel worker. Rank 0 leads."""

    rank: int = 0
    size: int = 1


WHOLE = Shard()


@dataclass(frozen=True, slots=True)
class Axis:
    """`units` runs of `unit_length` elements, such as heads. No unit is cut in two.

    whole: every rank holds all the units.
    split: each rank holds an equal run of them.
    split or replicated: likewise, but where ranks outnumber the units, neighbours hold the same.
    padded: each rank holds an equal run, and the units past the end are zeros.
    """

    units: int
    cut: Literal["whole", "split", "split or replicated", "padded"] = "whole"
    unit_length: int = 1
    unit_name: str = ""  # plural, for errors

    @property
    def length(self) -> int:
        return self.units * self.unit_length

    def divides_among(self, size: int) -> bool:
        if self.cut in ("whole", "padded") or self.units % size == 0:
            return True
        return self.cut == "split or replicated" and size % self.units == 0

    def held_units(self, shard: Shard) -> range:
        if self.cut == "whole":
            return range(self.units)
        each = -(-self.units // shard.size)
        first = shard.rank * each if self.cut == "padded" else shard.rank * self.units // shard.size
        return range(first, first + each)

    def held_elements(self, shard: Shard) -> range:
        units = self.held_units(shard)
        return range(units.start * self.unit_length, units.stop * self.unit_length)
