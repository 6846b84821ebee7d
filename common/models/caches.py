"""The kinds of state that a mixer keeps for a sequence."""

from dataclasses import dataclass

from kvrelay.common.models.cuts import Axis, Shard


@dataclass(frozen=True, slots=True)
class PagedCache:
    """A key and a value for each head of every token, in the pool's blocks.

    With a window, a query reads only that many tokens. The earlier ones are still kept.
    """

    heads: Axis  # a unit is one head
    window: int = 0

    def token_elements(self, shard: Shard) -> int:
        return 2 * len(self.heads.held_elements(shard))
