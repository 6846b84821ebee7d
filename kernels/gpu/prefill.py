"""Causal attention for prefill chunks of any length, over the prefix in the paged KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes
from kvrelay.kernels.gpu.paged import INITIAL_MAX, attend_keys, attention_constants, window_start
from kvrelay.kernels.gpu.tiling import Gpu, prefill_tile
from kvrelay.kernels.interface import Batch


@triton.jit
def _find_entry(offsets_ptr, first_entry, num_entries, tile, GROUP, ROWS):
    """The last entry whose first tile is at most `tile`. See `_first_tile`."""
    entry = first_entry
    for first in range(first_entry + 1, num_entries, 256):
        entries = first + tl.arange(0, 256)
        starts = tl.load(offsets_ptr + entries, entries < num_entries, other=0)
        reached = _first_tile(entries, starts, first_entry, GROUP, ROWS) <= tile
        entry += tl.sum((reached & (entries < num_entries)).to(tl.int32), 0)
    return entry


@triton.jit
def _first_tile(entry, start, first_entry, GROUP, ROWS):
    """Each entry gets the tiles that its rows fill and one more, so no prefix sum is needed.

    The entries before `first_entry` have one token each.
    """
    return (start - first_entry) * GROUP // ROWS + (entry - first_entry)


@triton.jit(
    do_not_specialize=["table_width", "first_entry", "num_entries"],
    do_not_specialize_on_alignment=["tables_ptr", "rows_ptr", "offsets_ptr", "positions_ptr"],
)
def _prefill_kernel(
    queries_ptr,
    cache_ptr,
    out_ptr,
    tables_ptr,
    rows_ptr,
    offsets_ptr,
    positions_ptr,
    table_width,
    first_entry,
    num_entries,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ONE_LOOP: tl.constexpr,
):
    # An entry's late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    tile = program // KV_HEADS
    entry = _find_entry(offsets_ptr, first_entry, num_entries, tile, GROUP, ROWS)
    start = tl.load(offsets_ptr + entry)
    # A row is one query head of one token, so any number of heads in a group fills the tile.
    entry_rows = (tl.load(offsets_ptr + entry + 1) - start) * GROUP
    first_row = (tile - _first_tile(entry, start, first_entry, GROUP, ROWS)) * ROWS
    if first_row >= entry_rows:
        return

    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    # These offsets stay in registers through the loops, which have no room for 64-bit ones.
    base = (start.to(tl.int64) * KV_HEADS + kv_head) * (GROUP * HEAD_DIM)
    offsets = (rows // GROUP * (KV_HEADS * GROUP) + rows % GROUP)[:, None] * HEAD_DIM + dims
    mask = (rows[:, None] < entry_rows) & (dims < HEAD_DIM)
    queries = tl.load(queries_ptr + base + offsets, mask, other=0.0)

    table = tl.load(rows_ptr + entry)
    prefix = tl.load(positions_ptr + start)
    positions = prefix + rows // GROUP
    last_row = tl.minimum(first_row + ROWS, entry_rows) - 1
    stop = tl.where(table >= 0, prefix + last_row // GROUP + 1, 0)
    table_ptr = tables_ptr + table.to(tl.int64) * table_width
    head_ptr = cache_ptr + kv_head * (BLOCK_SIZE * HEAD_DIM)

    weighted = tl.full((ROWS, DIMS), 0.0, tl.float32)
    row_max = tl.full((ROWS,), INITIAL_MAX, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    earliest = tl.minimum(prefix + first_row // GROUP, stop - 1)  # the first row's position
    done = window_start(earliest, WINDOW, KEYS)
    if not ONE_LOOP:
        diagonal = (earliest + 1) // KEYS * KEYS
        if WINDOW:
            in_all_windows = tl.minimum(window_start(stop + KEYS - 2, WINDOW, KEYS), diagonal)
            weighted, row_max, total = attend_keys(
                queries, positions, weighted, row_max, total, head_ptr, table_ptr,
                done, in_all_windows,
                KV_HEADS, HEAD_DIM, BLOCK_SIZE, DIMS, KEYS // 2, WINDOW, HAS_FP8, MASKED=True,
            )  # fmt: skip
            done = in_all_windows
        weighted, row_max, total = attend_keys(
            queries, positions, weighted, row_max, total, head_ptr, table_ptr, done, diagonal,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, DIMS, KEYS, WINDOW, HAS_FP8, MASKED=False,
        )  # fmt: skip
        done = diagonal
    # Along the diagonal a shorter step wastes less, and leaves registers for the masks.
    weighted, row_max, total = attend_keys(
        queries, positions, weighted, row_max, total, head_ptr, table_ptr, done, stop,
        KV_HEADS, HEAD_DIM, BLOCK_SIZE, DIMS, KEYS if ONE_LOOP else KEYS // 2,
        WINDOW, HAS_FP8, MASKED=True,
    )  # fmt: skip
    attended = weighted / tl.where(table >= 0, total, 1.0)[:, None]
    tl.store(out_ptr + base + offsets, attended, mask)


def attend_chunks(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
    gpu: Gpu,
    deterministic: bool,
    window: int,
) -> None:
    """Attend for the entries after the decodes, or for all of them in deterministic mode.

    In that mode one loop of one compiled kernel reads every token's keys in the same tiles,
    counted from position 0, whether the token is decoded or is anywhere in a chunk.

    queries, out: [T, heads, head_dim]. cache: [blocks, 2, kv_heads, block_size, head_dim].
    """
    num_tokens, heads, head_dim = queries.shape
    kv_heads, num_entries = cache.shape[2], batch.rows.shape[0]
    first_entry = 0 if deterministic else batch.num_decodes
    tile = prefill_tile(gpu, head_dim, queries.itemsize, deterministic, cache.itemsize == 1)
    rows = (num_tokens - first_entry) * (heads // kv_heads)
    launch.launch(
        _prefill_kernel,
        ((rows // tile.rows + num_entries - first_entry) * kv_heads,),
        queries,
        as_bytes(cache),
        out,
        batch.block_tables,
        batch.rows,
        batch.offsets,
        batch.positions,
        batch.block_tables.stride(0),
        first_entry,
        num_entries,
        ONE_LOOP=deterministic,
        **attention_constants(queries, cache, gpu, tile, window),
    )
