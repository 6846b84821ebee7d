"""The plan of a link, for every pair of sizes."""

import itertools
from collections import Counter

import pytest

from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.transfer.nccl import COMMUNICATOR_BYTES
from kvrelay.common.transfer.pair_links import link_reserve_bytes
from kvrelay.common.transfer.plan import RankLink, plan_rank_links, possible_heads
from kvrelay.common.transfer.rank_links import worker_link_reserve_bytes
from support.models.driving import described_model


def spec_with(heads):
    return described_model(32, 32, heads=24, kv_heads=heads, width=48).spec


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 6, 8, 12])
def test_each_receiver_gets_each_of_its_heads_once_from_a_rank_that_has_it(heads):
    spec = spec_with(heads)
    sizes = parallel_sizes(spec)
    possible = {(r, n): possible_heads(spec, Shard(r, n)) for n in sizes for r in range(n)}
    for senders, receivers, link in itertools.product(sizes, sizes, [0, 1, 2**40 + 5]):
        rank_links = plan_rank_links(spec.kv_heads, senders, receivers, link)
        assert len({(s.sender, s.receiver) for s in rank_links}) == len(rank_links)
        for rank in range(receivers):
            got = [head for s in rank_links if s.receiver == rank for head in s.heads]
            assert got == list(spec.kv_heads.held_units(Shard(rank, receivers)))
        for rank_link in rank_links:
            assert set(rank_link.heads) <= set(
                spec.kv_heads.held_units(Shard(rank_link.sender, senders))
            )
            assert rank_link.heads in possible[rank_link.sender, senders]
            assert rank_link.heads in possible[rank_link.receiver, receivers]
        load = Counter(s.sender for s in rank_links for _ in s.heads)
        assert max(load.values()) - min(load[rank] for rank in range(senders)) <= 1


def test_partitions_that_do_not_line_up():
    assert plan_rank_links(spec_with(6).kv_heads, 2, 3) == [
        RankLink(0, 0, range(2)),
        RankLink(0, 1, range(2, 3)),
        RankLink(1, 1, range(3, 4)),
        RankLink(1, 2, range(4, 6)),
    ]


def test_replicas_of_a_head_take_turns_from_link_to_link():
    senders = [
        s.sender for link in range(4) for s in plan_rank_links(spec_with(2).kv_heads, 8, 1, link)
    ]
    assert sorted(senders) == list(range(8))


def test_the_reserve_counts_a_communicator_for_each_rank_link_of_a_rank():
    spec, one = spec_with(8), link_reserve_bytes()
    assert worker_link_reserve_bytes(spec, 1, [1]) == one
    assert worker_link_reserve_bytes(spec, 1, [1, 4]) == one + 3 * COMMUNICATOR_BYTES
    assert worker_link_reserve_bytes(spec, 4, [1, 4]) == link_reserve_bytes(1 / 4)
    assert worker_link_reserve_bytes(spec, 1, [24]) == 24 * link_reserve_bytes(1 / 8)
