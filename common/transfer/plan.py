"""Which rank sends which heads of each pool to which, between workers of any two parallel sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from kvrelay.common.models.caches import Pools
from kvrelay.common.models.cuts import Axis, Shard

_NO_HEADS = range(0)


@dataclass(frozen=True, slots=True)
class RankLink:
    """The part of a worker link that goes from one sending rank to one receiving rank.

    Heads are counted among all of the model's. One of the two ranges may be empty.
    """

    sender: int
    receiver: int
    heads: range  # of the paged pool
    bounded_heads: range = _NO_HEADS


def plan_rank_links(
    pools: Pools, sender_size: int, receiver_size: int, link: int = 0
) -> list[RankLink]:
    """Every receiver gets each of its heads once, straight from a rank that holds it.

    Ranks that hold replicas of a head take turns, from receiver to receiver and from link to link.
    The pool with more heads has less choice, so it goes first, and the other reuses its rank links.
    """
    axes = _axes(pools)
    holders = [_holders(axis, sender_size) for axis in axes]
    rank_links = []
    for receiver in range(receiver_size):
        carried: dict[int, list[range]] = {}  # by sender, and then by pool
        for pool in sorted(range(len(axes)), key=lambda pool: -axes[pool].units):
            for senders, heads in _runs(axes[pool], holders[pool], Shard(receiver, receiver_size)):
                choices = [sender for sender in senders if sender in carried] or senders
                sender = choices[(link + receiver) % len(choices)]
                carried.setdefault(sender, [_NO_HEADS, _NO_HEADS])[pool] = heads
        rank_links += [RankLink(sender, receiver, *carried[sender]) for sender in sorted(carried)]
    return rank_links


def own_rank_links(pools: Pools, shard: Shard, peer_size: int) -> Iterator[list[RankLink]]:
    """One rank's rank links, for each plan that a link to or from a peer can have."""
    for turn in range(_turns(pools, peer_size)):
        inward = plan_rank_links(pools, peer_size, shard.size, turn)
        yield [rank_link for rank_link in inward if rank_link.receiver == shard.rank]
    for turn in range(_turns(pools, shard.size)):
        outward = plan_rank_links(pools, shard.size, peer_size, turn)
        yield [rank_link for rank_link in outward if rank_link.sender == shard.rank]


def possible_heads(heads: Axis, shard: Shard, peer_sizes: list[int]) -> set[range]:
    """Every range of a pool's heads that a rank link of this rank can carry, whatever the peer.

    Each is what this rank has in common with one of the peer's ranks.
    """
    own = heads.held_units(shard)
    theirs = {heads.held_units(Shard(rank, size)) for size in peer_sizes for rank in range(size)}
    common = {range(max(own.start, other.start), min(own.stop, other.stop)) for other in theirs}
    return common - {_NO_HEADS}


def _axes(pools: Pools) -> list[Axis]:
    return [cache.heads for cache in (pools.paged, pools.bounded) if cache]


def _holders(heads: Axis, size: int) -> list[list[int]]:
    """The ranks that hold each head."""
    holders: list[list[int]] = [[] for _ in range(heads.units)]
    for rank in range(size):
        for head in heads.held_units(Shard(rank, size)):
            holders[head].append(rank)
    return holders


def _runs(
    heads: Axis, holders: list[list[int]], receiver: Shard
) -> Iterator[tuple[list[int], range]]:
    """The receiver's heads, in runs that the same ranks hold."""
    for senders, run in groupby(heads.held_units(receiver), holders.__getitem__):
        first, *rest = run
        yield senders, range(first, first + 1 + len(rest))


def _turns(pools: Pools, sender_size: int) -> int:
    """Within this many consecutive links, every replica of a head has had its turn."""
    return max(1, sender_size // min(axis.units for axis in _axes(pools)))
