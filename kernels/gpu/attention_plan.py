"""Divides a step's attention into work items on the device, once for all layers.

A row is one query head of one token. An item is a tile of one entry's rows over a run of its keys:
all of them, or one split (split-KV). An entry is split in proportion to its part of the step's
keys, so the batch's shapes alone bound the number of items, as a CUDA graph needs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import Splitting, Tile, ceil_div
from kvrelay.kernels.interface import Batch

# The int32 fields of an item.
FIRST_TOKEN = tl.constexpr(0)  # the tile's first token, as an index into the batch
POSITION = tl.constexpr(1)  # that token's position
TABLE = tl.constexpr(2)  # the entry's row of the block tables
FIRST_ROW = tl.constexpr(3)  # of the tile, counted from that token's first row
STOP_ROW = tl.constexpr(4)  # 0 in an unused item, whose other fields mean nothing
FIRST_KEY = tl.constexpr(5)
STOP_KEY = tl.constexpr(6)
FIRST_UNMASKED = tl.constexpr(7)  # from here to STOP_UNMASKED, every row sees every key
STOP_UNMASKED = tl.constexpr(8)
SPLIT = tl.constexpr(9)  # a tile's splits are consecutive items
NUM_SPLITS = tl.constexpr(10)
ITEM_WORDS = tl.constexpr(16)

_ITEMS_PER_PROGRAM = 16
_ENTRIES_AT_ONCE = 256
_NO_WINDOW = 1 << 30


@triton.jit
def _first_key(position, window, keys):
    """The start of the first step of `keys` keys that the query at `position` sees."""
    return tl.maximum(position + 1 - window, 0) // keys * keys


@triton.jit
def _measure(batch, sizes, entries):
    """Each entry's tiles, and the steps of keys that its first token sees. Others' have 0 tiles."""
    offsets_ptr, positions_ptr, rows_ptr, num_entries = batch
    least_tokens, most_tokens, group, rows, keys, window = sizes
    start = tl.load(offsets_ptr + entries, entries < num_entries, other=0)
    tokens = tl.load(offsets_ptr + entries + 1, entries < num_entries, other=0) - start
    table = tl.load(rows_ptr + entries, entries < num_entries, other=-1)
    taken = (tokens >= least_tokens) & (tokens <= most_tokens)
    position = tl.load(positions_ptr + start, taken & (table >= 0), other=-1)
    tiles = tl.where(taken, (tokens * group + rows - 1) // rows, 0)
    return tiles, (position + keys - _first_key(position, window, keys)) // keys


@triton.jit(
    do_not_specialize=[
        "num_entries", "least_tokens", "most_tokens", "group", "rows", "keys", "window",
        "split_items", "most_splits", "least_steps",
    ],
    do_not_specialize_on_alignment=["offsets_ptr", "positions_ptr", "rows_ptr"],
)  # fmt: skip
def _plan_attention_kernel(
    items_ptr,
    offsets_ptr,
    positions_ptr,
    rows_ptr,
    num_entries,
    least_tokens,  # at least 1
    most_tokens,
    group,
    rows,
    keys,
    window,
    split_items,
    most_splits,
    least_steps,
    ITEMS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    batch = (offsets_ptr, positions_ptr, rows_ptr, num_entries)
    sizes = (least_tokens, most_tokens, group, rows, keys, window)
    all_steps = tl.full((), 0, tl.int64)
    for first in range(0, num_entries, ENTRIES):
        tiles, steps = _measure(batch, sizes, first + tl.arange(0, ENTRIES))
        all_steps += tl.sum(tiles.to(tl.int64) * steps, 0)

    # Split entries take the first items: they are the longest, and have a merge still to come.
    # Shares are rounded down, so together they have at most `split_items`.
    items = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    entry = tl.full((ITEMS,), 0, tl.int32)
    index = tl.full((ITEMS,), 0, tl.int32)  # among the entry's items
    splits = tl.full((ITEMS,), 0, tl.int32)
    planned = 0
    for unsplit in range(2):
        for first in range(0, num_entries, ENTRIES):
            entries = first + tl.arange(0, ENTRIES)
            tiles, steps = _measure(batch, sizes, entries)
            share = (steps.to(tl.int64) * split_items // tl.maximum(all_steps, 1)).to(tl.int32)
            ways = tl.maximum(tl.minimum(tl.minimum(share, steps // least_steps), most_splits), 1)
            counts = tl.where((ways == 1) == (unsplit == 1), tiles * ways, 0)
            indices = items[:, None] - (planned + tl.cumsum(counts, 0) - counts)[None, :]
            owns = (indices >= 0) & (indices < counts[None, :])
            entry += tl.sum(tl.where(owns, entries[None, :], 0), 1)
            index += tl.sum(tl.where(owns, indices, 0), 1)
            splits += tl.sum(tl.where(owns, ways[None, :], 0), 1)
            planned += tl.sum(counts, 0)
    _describe(items_ptr + items * ITEM_WORDS, batch, sizes, entry, index, splits)


@triton.jit
def _describe(item_ptrs, batch, sizes, entry, index, splits):
    """Write items' fields. An unused item has 0 splits."""
    offsets_ptr, positions_ptr, rows_ptr, _ = batch
    _, _, group, rows, keys, window = sizes
    used = splits > 0
    splits = tl.maximum(splits, 1)
    start = tl.load(offsets_ptr + entry, used, other=0)
    entry_rows = (tl.load(offsets_ptr + entry + 1, used, other=0) - start) * group
    table = tl.load(rows_ptr + entry, used, other=-1)
    position = tl.load(positions_ptr + start, used, other=0)
    # An entry's late tiles see the most keys, so they start first.
    first_row = (tl.maximum(entry_rows - 1, 0) // rows - index // splits) * rows
    stop_row = tl.minimum(first_row + rows, entry_rows)
    earliest = tl.where(table >= 0, position + first_row // group, -1)
    latest = tl.where(table >= 0, position + (stop_row - 1) // group, -1)

    split = index % splits
    oldest = _first_key(earliest, window, keys)
    steps = (latest + keys - oldest) // keys
    first_key = oldest + steps * split // splits * keys
    stop_key = tl.minimum(oldest + steps * (split + 1) // splits * keys, latest + 1)
    diagonal = tl.maximum(tl.minimum((earliest + 1) // keys * keys, stop_key), first_key)
    in_all_windows = tl.maximum(_first_key(latest + keys - 1, window, keys), first_key)

    # Counting rows from the tile's first token keeps their offsets within 32 bits in any chunk.
    skipped = first_row // group
    tl.store(item_ptrs + FIRST_TOKEN, start + skipped)
    tl.store(item_ptrs + POSITION, position + skipped)
    tl.store(item_ptrs + TABLE, table)
    tl.store(item_ptrs + FIRST_ROW, first_row - skipped * group)
    tl.store(item_ptrs + STOP_ROW, stop_row - skipped * group)
    tl.store(item_ptrs + FIRST_KEY, first_key)
    tl.store(item_ptrs + STOP_KEY, stop_key)
    tl.store(item_ptrs + FIRST_UNMASKED, tl.minimum(in_all_windows, diagonal))
    tl.store(item_ptrs + STOP_UNMASKED, diagonal)
    tl.store(item_ptrs + SPLIT, split)
    tl.store(item_ptrs + NUM_SPLITS, splits)


@dataclass(frozen=True, slots=True)
class WorkItems:
    fields: Tensor  # [items, ITEM_WORDS] int32: those in use, and then unused ones
    split_items: int  # only this many leading items can be splits


def plan_items(
    batch: Batch, tokens: range, group: int, window: int, tile: Tile, splitting: Splitting
) -> WorkItems:
    """The items of the entries whose number of tokens is in `tokens`.

    group: the query heads of one KV head. window: as `TensorKernels.attend` takes it.
    """
    num_entries = len(batch.rows)
    decodes = batch.num_decodes if tokens.start > 1 else 0  # entries that are surely left out
    most_tokens = len(batch.tokens) - decodes
    most_entries = min(num_entries - decodes, most_tokens // tokens.start)
    most_tiles = min(
        most_entries * ceil_div(tokens[-1] * group, tile.rows),
        (most_tokens * group + most_entries * (tile.rows - 1)) // tile.rows,
    )
    split_items = min(splitting.items, most_tiles * splitting.most) if splitting.most > 1 else 0
    count = min(most_tiles + split_items, most_tiles * splitting.most)
    programs = ceil_div(count, _ITEMS_PER_PROGRAM)
    shape = (programs * _ITEMS_PER_PROGRAM, ITEM_WORDS.value)
    fields = batch.rows.new_empty(shape, dtype=torch.int32)
    launch.launch(
        _plan_attention_kernel,
        (programs,),
        fields,
        batch.offsets,
        batch.positions,
        batch.rows,
        num_entries,
        tokens.start,
        tokens[-1],
        group,
        tile.rows,
        tile.step,
        window or _NO_WINDOW,
        splitting.items,
        splitting.most,
        splitting.least_steps,
        ITEMS=_ITEMS_PER_PROGRAM,
        ENTRIES=_ENTRIES_AT_ONCE,
    )
    return WorkItems(fields[:count], split_items)
