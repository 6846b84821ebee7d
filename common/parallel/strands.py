"""Which rank sends which KV heads to which, between workers of any two parallel sizes."""

from dataclasses import dataclass
from itertools import groupby

from kvrelay.common.config import ModelSpec, Shard
from kvrelay.common.models.partition import kv_heads, parallel_sizes


@dataclass(frozen=True, slots=True)
class Strand:
    """The part of a link that goes from one rank to one rank."""

    sender: int
    receiver: int
    heads: range  # among all of the model's KV heads


def plan_strands(heads: int, sender_size: int, receiver_size: int, link: int = 0) -> list[Strand]:
    """Every receiver gets each of its heads once, straight from a rank that holds it.

    Senders that hold copies of a head take turns, from receiver to receiver and from link to link.
    """
    holders: list[list[int]] = [[] for _ in range(heads)]
    for sender in range(sender_size):
        for head in kv_heads(heads, Shard(sender, sender_size)):
            holders[head].append(sender)
    strands = []
    for receiver in range(receiver_size):
        wanted = kv_heads(heads, Shard(receiver, receiver_size))
        for senders, run in groupby(wanted, holders.__getitem__):
            first, *rest = run
            sender = senders[(link + receiver) % len(senders)]
            strands.append(Strand(sender, receiver, range(first, first + 1 + len(rest))))
    return strands


def heads_by_strand(heads: int, shard: Shard, peer_size: int) -> list[list[range]]:
    """What one rank's strands of a link may carry: a list for each way that the link can lie."""
    inward = plan_strands(heads, peer_size, shard.size)
    layouts = [[strand.heads for strand in inward if strand.receiver == shard.rank]]
    for turn in range(max(1, shard.size // heads)):
        outward = plan_strands(heads, shard.size, peer_size, turn)
        layouts.append([strand.heads for strand in outward if strand.sender == shard.rank])
    return layouts


def possible_heads(spec: ModelSpec, shard: Shard) -> set[range]:
    """Each run of heads that a strand of this rank can carry, whatever the peer."""
    return {
        heads
        for peer_size in parallel_sizes(spec)
        for layout in heads_by_strand(spec.num_kv_heads, shard, peer_size)
        for heads in layout
    }
