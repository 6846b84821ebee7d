"""The kinds of state that a mixer keeps for a sequence, and the pools that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Axis, Shard
from kvrelay.common.protocol.retention import Retention


@dataclass(frozen=True, slots=True)
class PagedCache:
    """A key and a value for each head of a token. With a window, a query reads only that many."""

    heads: Axis  # a unit is one head
    window: int = 0

    def token_elements(self, shard: Shard) -> int:
        return 2 * len(self.heads.held_elements(shard))


@dataclass(frozen=True, slots=True)
class LatentCache:
    """One compressed key for a token, the same on all ranks. Its first part is also its value."""

    rank: int
    rope_dim: int

    @property
    def heads(self) -> Axis:
        return Axis(1, "split or replicated", self.rank + self.rope_dim, "latent heads")

    def token_elements(self, shard: Shard) -> int:
        return self.rank + self.rope_dim


@dataclass(frozen=True, slots=True)
class RecurrentCache:
    """A float32 state of fixed size: each value head's matrix, and a convolution's last inputs."""

    key_heads: int
    group: int  # value heads for each
    key_dim: int
    value_dim: int
    taps: int

    @property
    def heads(self) -> Axis:
        """A unit is all the state that belongs to one key head."""
        channels = 2 * self.key_dim + self.group * self.value_dim
        floats = self.group * self.key_dim * self.value_dim + (self.taps - 1) * channels
        return Axis(self.key_heads, "split", floats, "linear-attention key heads")

    def state_bytes(self, shard: Shard) -> int:
        return 4 * len(self.heads.held_elements(shard))


Cache = PagedCache | LatentCache | RecurrentCache


@dataclass(frozen=True, slots=True)
class Pools:
    """Where a model's caches lie. Within a pool, all have one shape.

    The paged pool keeps every token. The bounded pool, if there is one, keeps a bounded amount for
    a sequence: the blocks of a window, or one block that is a recurrent state.
    """

    paged: PagedCache | LatentCache
    paged_count: int
    bounded: PagedCache | RecurrentCache | None
    bounded_count: int
    ids: tuple[int | None, ...]  # of each layer's own cache, as `Operations` numbers them

    @property
    def retention(self) -> Retention | None:
        if isinstance(self.bounded, PagedCache):
            return Retention(self.bounded.window)
        return Retention() if self.bounded else None

    def paged_block_bytes(self, shard: Shard, block_size: int, element_bytes: int) -> int:
        return self.paged_count * self.paged.token_elements(shard) * block_size * element_bytes

    def bounded_block_bytes(self, shard: Shard, block_size: int, element_bytes: int) -> int:
        if isinstance(self.bounded, PagedCache):
            token_bytes = self.bounded.token_elements(shard) * element_bytes
            return self.bounded_count * token_bytes * block_size
        return self.bounded_count * self.bounded.state_bytes(shard) if self.bounded else 0


def arrange_pools(caches: Sequence[Cache | None]) -> Pools:
    """caches: each layer's, or None if it reads another's.

    Prefixes are found through the paged pool, so if every layer has a window, the first is in it.
    """
    own = {layer: cache for layer, cache in enumerate(caches) if cache is not None}
    paged = {layer: cache for layer, cache in own.items() if _keeps_every_token(cache)}
    if not paged and isinstance(first := own[0], PagedCache):
        paged = {0: replace(first, window=0)}
    bounded = {layer: cache for layer, cache in own.items() if layer not in paged}
    if not paged:
        raise ConfigError("a model with no attention layer is not implemented.")
    if len(set(paged.values())) > 1 or len(set(bounded.values())) > 1:
        raise ConfigError(
            "layers with more than one kind of full attention, or with more than one kind of "
            "window or recurrent state, are not implemented."
        )
    ids = {layer: number for number, layer in enumerate((*paged, *bounded))}
    whole, part = next(iter(paged.values())), next(iter(bounded.values()), None)
    assert not isinstance(whole, RecurrentCache) and not isinstance(part, LatentCache)
    return Pools(whole, len(paged), part, len(bounded), tuple(map(ids.get, range(len(caches)))))


def _keeps_every_token(cache: Cache) -> bool:
    return isinstance(cache, LatentCache) or (isinstance(cache, PagedCache) and not cache.window)
