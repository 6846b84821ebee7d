"""The plan of a link, for every pair of sizes."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from kvrelay.common.models.caches import LatentCache, PagedCache, Pools, RecurrentCache
from kvrelay.common.models.cuts import WHOLE, Axis, Shard
from kvrelay.common.transfer.plan import RankLink, plan_rank_links, possible_heads
from kvrelay.common.transfer.sizes import (
    BUFFER_BYTES,
    COMMUNICATOR_BYTES,
    blocks_per_transfer,
    worker_link_reserve_bytes,
)


def kv(heads, window=0):
    return PagedCache(Axis(heads, "split or replicated", 128), window)


def states(key_heads):
    return RecurrentCache(key_heads, 4, 128, 128, 4)


def pools_of(paged, bounded=None, layers=1):
    return Pools(paged, layers, bounded, layers if bounded else 0, ())


def reserve(pools, size, peer_sizes, block_size=16):
    return worker_link_reserve_bytes(SimpleNamespace(pools=pools), size, peer_sizes, block_size, 2)


CACHES = [
    *((kv(heads), None) for heads in (1, 2, 3, 4, 6, 8, 12)),
    (LatentCache(512, 64), None),
    (kv(2), states(12)),
    (kv(8), states(4)),
    (kv(2), kv(8, 128)),
    (kv(6), kv(2, 128)),
    (kv(4), kv(6, 128)),
]


@pytest.mark.parametrize("caches", CACHES)
def test_each_receiver_gets_each_of_its_heads_once_from_a_rank_that_has_it(caches):
    fields = zip(("heads", "bounded_heads"), caches, strict=True)
    axes = {field: cache.heads for field, cache in fields if cache}
    sizes = [
        n for n in (1, 2, 3, 4, 6, 8, 12, 24) if all(a.divides_among(n) for a in axes.values())
    ]
    shards = [Shard(rank, size) for size in sizes for rank in range(size)]
    possible = {(f, s): possible_heads(axes[f], s, sizes) for f in axes for s in shards}
    for senders, receivers, link in itertools.product(sizes, sizes, [0, 1, 2**40 + 5]):
        rank_links = plan_rank_links(pools_of(*caches), senders, receivers, link)
        assert len({(s.sender, s.receiver) for s in rank_links}) == len(rank_links)
        assert all(s.heads or s.bounded_heads for s in rank_links)
        # Ends that disagree on a transfer's pool find out on this one.
        assert any(all(getattr(s, field) for field in axes) for s in rank_links)
        for field, axis in axes.items():
            got = [[] for _ in range(receivers)]
            for s in rank_links:
                if heads := getattr(s, field):
                    got[s.receiver] += heads
                    assert set(heads) <= set(axis.held_units(Shard(s.sender, senders)))
                    assert heads in possible[field, Shard(s.sender, senders)]
                    assert heads in possible[field, Shard(s.receiver, receivers)]
            assert got == [list(axis.held_units(Shard(r, receivers))) for r in range(receivers)]
        if len(axes) == 1:
            load = Counter(s.sender for s in rank_links for _ in s.heads)
            assert max(load.values()) - min(load[rank] for rank in range(senders)) <= 1


def test_partitions_that_do_not_line_up():
    assert plan_rank_links(pools_of(kv(6)), 2, 3) == [
        RankLink(0, 0, range(2)),
        RankLink(0, 1, range(2, 3)),
        RankLink(1, 1, range(3, 4)),
        RankLink(1, 2, range(4, 6)),
    ]


def test_replicas_of_a_head_take_turns_from_link_to_link():
    senders = [s.sender for link in range(4) for s in plan_rank_links(pools_of(kv(2)), 8, 1, link)]
    assert sorted(senders) == list(range(8))


@pytest.mark.parametrize("link", [0, 1])
def test_a_replicated_head_goes_with_a_state_instead_of_opening_a_rank_link(link):
    pools = pools_of(kv(2), states(16))
    assert plan_rank_links(pools, 4, 4, link) == [
        RankLink(r, r, range(r // 2, r // 2 + 1), range(4 * r, 4 * r + 4)) for r in range(4)
    ]
    carried = [len(s.heads) for s in plan_rank_links(pools, 4, 1, link)]
    assert carried == [[1, 0, 1, 0], [0, 1, 0, 1]][link]


def test_the_reserve_counts_a_communicator_for_each_rank_link_of_a_rank():
    pools, staging = pools_of(kv(8)), 2 * BUFFER_BYTES
    assert reserve(pools, 1, [1]) == staging + COMMUNICATOR_BYTES
    assert reserve(pools, 1, [1, 4]) == staging + 4 * COMMUNICATOR_BYTES
    assert reserve(pools, 4, [1, 4]) == staging // 4 + COMMUNICATOR_BYTES
    assert reserve(pools, 1, [24]) == 24 * (staging // 8 + COMMUNICATOR_BYTES)


@pytest.mark.parametrize(
    ("pools", "block_size"),
    [
        (pools_of(kv(8), layers=32), 16),
        (pools_of(kv(8), layers=126), 256),
        (pools_of(kv(2), states(16), layers=45), 16),
        (pools_of(kv(2), kv(16, 1024), layers=50), 256),
    ],
)
def test_the_reserve_covers_two_of_the_largest_transfer(pools, block_size):
    sizes = [f(WHOLE, block_size, 2) for f in (pools.paged_block_bytes, pools.bounded_block_bytes)]
    largest_bytes = max(blocks_per_transfer(size) * size for size in sizes)
    assert largest_bytes >= max(sizes)
    assert reserve(pools, 1, [1], block_size) == 2 * largest_bytes + COMMUNICATOR_BYTES
