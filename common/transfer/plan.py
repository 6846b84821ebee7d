"""Which rank sends which KV heads to which, between workers of any two parallel sizes."""

from dataclasses import dataclass
from itertools import groupby

from kvrelay.common.models.cuts import Axis, Shard
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class RankLink:
    """The part of a worker link that goes from one sending rank to one receiving rank."""

    sender: int
    receiver: int
    heads: range  # among all of the model's KV heads


def plan_rank_links(
    heads: Axis, sender_size: int, receiver_size: int, link: int = 0
) -> list[RankLink]:
    """Every receiver gets each of its heads once, straight from a rank that holds it.

    Ranks that hold replicas of a head take turns, from receiver to receiver and from link to link.
    """
    holders: list[list[int]] = [[] for _ in range(heads.units)]
    for sender in range(sender_size):
        for head in heads.held_units(Shard(sender, sender_size)):
            holders[head].append(sender)
    rank_links = []
    for receiver in range(receiver_size):
        wanted = heads.held_units(Shard(receiver, receiver_size))
        for senders, run in groupby(wanted, holders.__getitem__):
            first, *rest = run
            sender = senders[(link + receiver) % len(senders)]
            rank_links.append(RankLink(sender, receiver, range(first, first + 1 + len(rest))))
    return rank_links


def heads_by_rank_link(heads: Axis, shard: Shard, peer_size: int) -> list[list[range]]:
    """The heads on each of one rank's rank links, for each plan that a link with a peer can have.

    The first plan receives. The others send, one for each turn among the replicas of a head.
    """
    inward = plan_rank_links(heads, peer_size, shard.size)
    layouts = [[rank_link.heads for rank_link in inward if rank_link.receiver == shard.rank]]
    for turn in range(max(1, shard.size // heads.units)):
        outward = plan_rank_links(heads, shard.size, peer_size, turn)
        layouts.append([rank_link.heads for rank_link in outward if rank_link.sender == shard.rank])
    return layouts


def possible_heads(spec: ModelSpec, shard: Shard) -> set[range]:
    """Every range of KV heads that a rank link of this rank can carry, whatever the peer."""
    return {
        heads
        for peer_size in parallel_sizes(spec)
        for layout in heads_by_rank_link(spec.kv_heads, shard, peer_size)
        for heads in layout
    }
