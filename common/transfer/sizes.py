"""How much a transfer carries, and the memory that links take. Planners use it without torch."""

from collections.abc import Iterable

from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.transfer.plan import RankLink, own_rank_links

BUFFER_BYTES = 64 << 20  # or one block, if that is larger
MAX_BLOCKS = 1024
# An allowance, not a measurement: a communicator's memory is outside torch's allocator.
COMMUNICATOR_BYTES = 128 << 20


def blocks_per_transfer(block_bytes: int) -> int:
    """0 for the bounded pool of a model that has none."""
    return max(1, min(BUFFER_BYTES // block_bytes, MAX_BLOCKS)) if block_bytes else 0


def worker_link_reserve_bytes(
    spec: ModelSpec, size: int, peer_sizes: Iterable[int], block_size: int, element_bytes: int
) -> int:
    """The most device memory that a worker link with any of those peers takes on one rank."""
    pools = spec.pools
    paged_bytes = max(BUFFER_BYTES, pools.paged_block_bytes(WHOLE, block_size, element_bytes))
    bounded_bytes = max(BUFFER_BYTES, pools.bounded_block_bytes(WHOLE, block_size, element_bytes))
    bounded_units = pools.bounded.heads.units if pools.bounded else 1

    def reserve_bytes(rank_link: RankLink) -> int:
        buffer_bytes = max(
            paged_bytes * len(rank_link.heads) // pools.paged.heads.units,
            bounded_bytes * len(rank_link.bounded_heads) // bounded_units,
        )
        return 2 * buffer_bytes + COMMUNICATOR_BYTES

    return max(
        sum(map(reserve_bytes, rank_links))
        for peer_size in peer_sizes
        for rank in range(size)
        for rank_links in own_rank_links(pools, Shard(rank, size), peer_size)
    )
