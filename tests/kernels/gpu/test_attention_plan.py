"""Attention's work items at an H100's sizes: what they cover, and how they fill the GPU."""

import heapq
import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from kvrelay.kernels.gpu import attention_plan
from kvrelay.kernels.gpu.attention import PlannedAttention, new_counters
from support.kernels.batches import DEVICE, Entry, make_batch
from support.kernels.launches import GPUS, recorded

H100 = GPUS["H100"]
BLOCK_SIZE, CONTEXT = 256, 1 << 17


class Item(NamedTuple):
    first_token: int
    position: int
    table: int
    first_row: int
    stop_row: int
    first_key: int
    stop_key: int
    first_unmasked: int
    stop_unmasked: int
    split: int
    splits: int


class Planned(NamedTuple):
    items: list[Item]  # those in use
    scratch_programs: int
    constants: dict


def batch_of(entries, num_decodes):
    tables = torch.zeros((1, CONTEXT // BLOCK_SIZE), dtype=torch.int32)
    return make_batch(entries, num_decodes, tables, BLOCK_SIZE)


def plan(batch, heads=32, kv_heads=8, window=0, gpu=H100):
    """Each launch of attention. Only the kernel that plans is run."""
    queries = torch.empty((len(batch.tokens), heads, 128), dtype=torch.float16, device="meta")
    cache = queries.new_empty((1, 2, kv_heads, BLOCK_SIZE, 128))
    counters = new_counters(torch.device(DEVICE))
    attention = PlannedAttention(queries, cache, batch, window, 0, gpu, counters, False)
    with recorded() as launches:
        attention(queries, cache)
    planned = []
    for launch in launches:
        fields, partials = launch.args[6:8]
        items = [Item(*words[: len(Item._fields)]) for words in fields.tolist()]
        used = [item for item in items if item.stop_row]
        assert used == items[: len(used)]
        planned.append(Planned(used, len(partials), launch.kwargs))
    return planned


def efficiency(launch, resident):
    """An even share of the keys, over the most that a slot gets if programs start in order."""
    slots = [0] * (resident * H100.multiprocessors)
    for item in launch.items:
        for _ in range(launch.constants["KV_HEADS"]):
            heapq.heapreplace(slots, slots[0] + item.stop_key - item.first_key)
    return sum(slots) / len(slots) / max(slots)


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "programs"),
    [(6, 8, 128), (16, 8, 128), (96, 8, 384), (288, 8, 504), (512, 8, 512), (128, 2, 256)],
)
def test_a_short_chunk_over_a_long_prefix_fills_the_gpu(tokens, kv_heads, programs):
    (launch,) = plan(batch_of([Entry(0, 32_768, tokens)], 0), 4 * kv_heads, kv_heads)
    assert len(launch.items) * kv_heads == programs
    assert efficiency(launch, resident=1) > 0.9


@pytest.mark.parametrize(("streams", "long_programs"), [(63, 256), (255, 112)])
def test_one_long_sequence_does_not_hold_up_a_large_batch(streams, long_programs):
    entries = [Entry(0, 1023, 1)] * streams + [Entry(0, 32_767, 1)]
    (launch,) = plan(batch_of(entries, len(entries)))
    assert 8 * sum(item.first_token == streams for item in launch.items) == long_programs
    assert efficiency(launch, resident=3) > 0.75


def test_a_fresh_prompt_is_not_split_and_starts_with_its_longest_tile():
    (launch,) = plan(batch_of([Entry(0, 0, 1024)], 0))
    assert [item.stop_key for item in launch.items] == list(range(1024, 0, -32))


def test_a_few_tokens_for_each_sequence_take_only_the_decode_tile():
    (launch,) = plan(batch_of([Entry(0, 100, count) for count in (4, 2, 3)], 0))
    assert (launch.constants["ROWS"], len(launch.items)) == (16, 3)


@pytest.mark.long
@pytest.mark.parametrize(("streams", "tokens"), [(85, 6), (102, 5), (256, 2)])
def test_the_largest_verify_has_a_tile_for_each_stream_and_fills_the_gpu(streams, tokens):
    batch = batch_of([Entry(0, 1024, tokens)] * streams + [Entry(-1, 0, 512 - streams * tokens)], 0)
    launches = plan(replace(batch, longest_chunk=512))
    items = [item for launch in launches for item in launch.items if item.table == 0]
    firsts = sorted(item.first_token for item in items if item.split == 0)
    assert firsts == list(range(0, streams * tokens, tokens))
    busiest = max(launches, key=lambda launch: len(launch.items))
    assert efficiency(busiest, resident=3 if tokens <= 4 else 1) > 0.8


def test_a_tiles_offsets_do_not_grow_with_its_chunk():
    """Attention computes them in 32 bits, which a chunk's queries can outgrow."""
    (launch,) = plan(batch_of([Entry(0, 0, 90)], 0), heads=7, kv_heads=1)
    tiles = [(item.first_token, item.first_row, item.stop_row) for item in launch.items]
    assert tiles == [(73, 1, 119), (54, 6, 134), (36, 4, 132), (18, 2, 130), (0, 0, 128)]


def check_tile(splits, token, group, window, step):
    """A tile's splits adjoin, cover its rows' keys, and skip masks only where no row needs one."""
    first = splits[0]
    assert [item.split for item in splits] == list(range(first.splits))
    assert all(item[:5] == first[:5] for item in splits)
    if token.row < 0:
        assert first[5:] == (0, 0, 0, 0, 0, 1)
        return
    assert first.position == token.start
    earliest, latest = (token.start + row // group for row in (first.first_row, first.stop_row - 1))
    oldest, in_all = (max(at + 1 - window, 0) if window else 0 for at in (earliest, latest))
    assert (first.first_key, splits[-1].stop_key) == (oldest // step * step, latest + 1)
    assert [item.stop_key for item in splits[:-1]] == [item.first_key for item in splits[1:]]
    for item in splits:
        assert item.first_key <= item.first_unmasked <= item.stop_unmasked <= item.stop_key
        assert item.first_key % step == item.first_unmasked % step == item.stop_unmasked % step == 0
        if item.first_unmasked < item.stop_unmasked:
            assert in_all <= item.first_unmasked and item.stop_unmasked <= earliest + 1


@pytest.mark.parametrize(
    ("group", "window", "decodes", "padded"),
    [
        (4, 0, 12, False),
        (7, 3000, 5, True),
        (18, 100, 3, True),
        pytest.param(1, 0, 0, False, marks=pytest.mark.long),
        pytest.param(4, 0, 260, False, marks=pytest.mark.long),
    ],
)
def test_items_cover_each_rows_keys_once(monkeypatch, group, window, decodes, padded):
    if decodes == 12:  # so that the plan takes its entries in two runs, as it does past 256
        monkeypatch.setattr(attention_plan, "_ENTRIES_AT_ONCE", 16)
    rng = random.Random(group)
    counts = [1] * decodes + [1, 2, 4, 5, 16, 17, 33, 129]
    entries = [Entry(0, rng.choice([0, 127, 128, 700, 9000, 99_000]), count) for count in counts]
    entries += [Entry(-1, 0, 9), Entry(-1, 0, 0)] if padded else []
    batch = batch_of(entries, decodes)
    if padded:
        batch = replace(batch, num_decodes=0, longest_chunk=len(batch.tokens))
    tokens = [Entry(row, start + i, 1) for row, start, count in entries for i in range(count)]

    rows = []
    for launch in plan(batch, 2 * group, 2, window, replace(H100, multiprocessors=24)):
        for index, item in enumerate(launch.items):
            assert item.splits == 1 or 2 * index < launch.scratch_programs
            if item.split == 0:
                splits = launch.items[index : index + item.splits]
                check_tile(
                    splits, tokens[item.first_token], group, window, launch.constants["KEYS"]
                )
                assert item.stop_row - item.first_row <= launch.constants["ROWS"]
                first = item.first_token * group
                rows += range(first + item.first_row, first + item.stop_row)
    assert sorted(rows) == list(range(len(tokens) * group))
