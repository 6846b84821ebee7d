"""Attention for entries of one token, with each sequence's keys split among programs.

The grid depends only on the batch size. Each program reads its sequence's length on the device
and takes its share, or none. The last share to finish merges them all, which saves a launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes
from kvrelay.kernels.gpu.paged import NO_PEAK, attend_keys, attention_constants, window_start
from kvrelay.kernels.gpu.tiling import Gpu, decode_tile, dot_width, power_of_two
from kvrelay.kernels.interface import Batch

_MOST_SPLITS = 32
_MERGE_ELEMENTS = 4096
_COUNTERS = 1 << 14


@triton.jit(
    do_not_specialize=["table_width", "least_tiles"],
    do_not_specialize_on_alignment=["tables_ptr", "rows_ptr", "positions_ptr"],
)
def _decode_kernel(
    queries_ptr,
    cache_ptr,
    out_ptr,
    shares_ptr,  # [entries, KV_HEADS, splits, GROUP, HEAD_DIM]: attention over one share
    log_totals_ptr,  # [entries, KV_HEADS, splits, GROUP]: log2 of that share's summed weights
    counters_ptr,  # [entries, KV_HEADS]: shares finished; 0 between launches
    tables_ptr,
    rows_ptr,
    positions_ptr,
    table_width,
    least_tiles,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
):
    pair = tl.program_id(0)  # of an entry and a KV head
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    table = tl.load(rows_ptr + pair // KV_HEADS)
    length = tl.where(table >= 0, tl.load(positions_ptr + pair // KV_HEADS) + 1, 0)
    oldest = window_start(length - 1, WINDOW, KEYS)
    tiles = (length - oldest + KEYS - 1) // KEYS
    share = tl.maximum((tiles + splits - 1) // splits, least_tiles) * KEYS
    used = tl.maximum((length - oldest + share - 1) // share, 1)
    if split >= used:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    offsets = rows[:, None] * HEAD_DIM + dims
    mask = (rows[:, None] < GROUP) & (dims < HEAD_DIM)
    group_start = pair.to(tl.int64) * (GROUP * HEAD_DIM)
    weighted, peak, total = attend_keys(
        tl.load(queries_ptr + group_start + offsets, mask, other=0.0),
        tl.full((ROWS,), -1, tl.int32) + length,
        tl.full((ROWS, DIMS), 0.0, tl.float32),
        tl.full((ROWS,), NO_PEAK, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        cache_ptr + pair % KV_HEADS * (BLOCK_SIZE * HEAD_DIM),
        tables_ptr + table.to(tl.int64) * table_width,
        oldest + split * share,
        tl.minimum(oldest + (split + 1) * share, length),
        KV_HEADS, HEAD_DIM, BLOCK_SIZE, DIMS, KEYS, WINDOW, HAS_FP8, MASKED=True,
    )  # fmt: skip
    attended = weighted / tl.where(table >= 0, total, 1.0)[:, None]
    if used == 1:
        tl.store(out_ptr + group_start + offsets, attended, mask)
        return

    shares_ptr += group_start * splits
    log_totals_ptr += pair * splits * GROUP
    tl.store(shares_ptr + split * (GROUP * HEAD_DIM) + offsets, attended, mask)
    tl.store(log_totals_ptr + split * GROUP + rows, peak + tl.log2(total), rows < GROUP)
    # One thread runs the atomic. The barrier puts every thread's stores before its release.
    tl.debug_barrier()
    if tl.atomic_add(counters_ptr + pair, 1, sem="acq_rel", scope="gpu") == used - 1:
        tl.store(counters_ptr + pair, 0)
        _merge(
            shares_ptr, log_totals_ptr, out_ptr + group_start, used,
            GROUP, HEAD_DIM, DIMS, MERGE_SPLITS, MERGE_ROWS,
        )  # fmt: skip


@triton.jit
def _merge(
    shares_ptr,
    log_totals_ptr,
    out_ptr,
    used,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Average the shares by their weights, in an order that does not depend on who came last."""
    rows = tl.arange(0, ROWS)[None, :, None]
    dims = tl.arange(0, DIMS)[None, None, :]
    # Each of SPLITS lanes keeps its own running softmax, so the loop exchanges nothing. The
    # peak starts finite, or a lane with no share would compute inf - inf.
    weighted = tl.full((SPLITS, ROWS, DIMS), 0.0, tl.float32)
    peak = tl.full((SPLITS, ROWS, 1), -1e38, tl.float32)
    total = tl.full((SPLITS, ROWS, 1), 0.0, tl.float32)
    for first in range(0, used, SPLITS):
        splits = first + tl.arange(0, SPLITS)[:, None, None]
        index = splits * GROUP + rows
        written = (splits < used) & (rows < GROUP)
        # ".cg" reads from L2, where other multiprocessors' stores are.
        log_total = tl.load(log_totals_ptr + index, written, float("-inf"), cache_modifier=".cg")
        share_ptrs = shares_ptr + index * HEAD_DIM + dims
        share = tl.load(share_ptrs, written & (dims < HEAD_DIM), 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, log_total)
        decay = tl.exp2(peak - new_peak)
        weight = tl.exp2(log_total - new_peak)
        weighted = weighted * decay + share * weight
        total = total * decay + weight
        peak = new_peak
    decay = tl.exp2(peak - tl.max(peak, 0, keep_dims=True))
    merged = tl.sum(weighted * decay, 0, keep_dims=True) / tl.sum(total * decay, 0, keep_dims=True)
    tl.store(out_ptr + rows * HEAD_DIM + dims, merged, (rows < GROUP) & (dims < HEAD_DIM))


def new_counters(device: torch.device) -> Tensor:
    """The kernel leaves them at zero, so launches on one stream can share them."""
    with torch.inference_mode(False):
        return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


def _plan_splits(pairs: int, gpu: Gpu) -> tuple[int, int]:
    """The most shares of a sequence, and the least tiles in a share.

    A small batch is cut finely to fill the card. A large one fills it anyway, and splits only its
    long sequences, which would otherwise finish last and alone.
    """
    if pairs > _COUNTERS:
        return 1, 1
    splits = min(max(8 * gpu.multiprocessors // pairs, 2), _MOST_SPLITS)
    return splits, min(8 * pairs // gpu.multiprocessors + 1, 16)


def attend_decodes(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
    gpu: Gpu,
    counters: Tensor,
    window: int,
) -> None:
    """Attend for the batch's leading `num_decodes` entries.

    queries, out: [T, heads, head_dim]. cache: [blocks, 2, kv_heads, block_size, head_dim].
    """
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    group, pairs = heads // kv_heads, batch.num_decodes * kv_heads
    splits, least_tiles = _plan_splits(pairs, gpu)
    merge_rows = power_of_two(group)
    merge_splits = _MERGE_ELEMENTS // (merge_rows * dot_width(head_dim))
    tile = decode_tile(gpu, group, head_dim, queries.itemsize)
    launch.launch(
        _decode_kernel,
        (pairs, splits),
        queries,
        as_bytes(cache),
        out,
        queries.new_empty((pairs, splits, group, head_dim), dtype=torch.float32),
        queries.new_empty((pairs, splits, group), dtype=torch.float32),
        counters,
        batch.block_tables,
        batch.rows,
        batch.positions,
        batch.block_tables.stride(0),
        least_tiles,
        MERGE_SPLITS=min(max(merge_splits, 1), _MOST_SPLITS),
        MERGE_ROWS=merge_rows,
        # Widening would take the registers of a third program.
        maxnreg=168 if cache.itemsize == 1 and head_dim <= 128 else None,
        **attention_constants(queries, cache, gpu, tile, window),
    )
