"""Decode attention, with each sequence's keys split among programs (split-KV).

The grid depends only on the batch size. Each program reads its sequence's length on the device
and attends over one split, or none. The last program to finish merges them, which saves a launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes
from kvrelay.kernels.gpu.paged import INITIAL_MAX, attend_keys, attention_constants, window_start
from kvrelay.kernels.gpu.tiling import Gpu, decode_tile, dot_width, power_of_two
from kvrelay.kernels.interface import Batch

_MAX_SPLITS = 32
_MERGE_ELEMENTS = 4096
_COUNTERS = 1 << 14


@triton.jit(
    do_not_specialize=["table_width", "min_tiles"],
    do_not_specialize_on_alignment=["tables_ptr", "rows_ptr", "positions_ptr"],
)
def _decode_kernel(
    queries_ptr,
    cache_ptr,
    out_ptr,
    partials_ptr,  # [entries, KV_HEADS, splits, GROUP, HEAD_DIM]: attention over one split
    log_totals_ptr,  # [entries, KV_HEADS, splits, GROUP]: log2 of that split's summed weights
    counters_ptr,  # [entries, KV_HEADS]: splits finished; 0 between launches
    tables_ptr,
    rows_ptr,
    positions_ptr,
    table_width,
    min_tiles,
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
    pair = tl.program_id(0)  # one (entry, KV head) pair
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    table = tl.load(rows_ptr + pair // KV_HEADS)
    length = tl.where(table >= 0, tl.load(positions_ptr + pair // KV_HEADS) + 1, 0)
    oldest = window_start(length - 1, WINDOW, KEYS)
    tiles = (length - oldest + KEYS - 1) // KEYS
    split_keys = tl.maximum((tiles + splits - 1) // splits, min_tiles) * KEYS
    used = tl.maximum((length - oldest + split_keys - 1) // split_keys, 1)
    if split >= used:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    offsets = rows[:, None] * HEAD_DIM + dims
    mask = (rows[:, None] < GROUP) & (dims < HEAD_DIM)
    group_start = pair.to(tl.int64) * (GROUP * HEAD_DIM)
    weighted, row_max, total = attend_keys(
        tl.load(queries_ptr + group_start + offsets, mask, other=0.0),
        tl.full((ROWS,), -1, tl.int32) + length,
        tl.full((ROWS, DIMS), 0.0, tl.float32),
        tl.full((ROWS,), INITIAL_MAX, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        cache_ptr + pair % KV_HEADS * (BLOCK_SIZE * HEAD_DIM),
        tables_ptr + table.to(tl.int64) * table_width,
        oldest + split * split_keys,
        tl.minimum(oldest + (split + 1) * split_keys, length),
        KV_HEADS, HEAD_DIM, BLOCK_SIZE, DIMS, KEYS, WINDOW, HAS_FP8, MASKED=True,
    )  # fmt: skip
    attended = weighted / tl.where(table >= 0, total, 1.0)[:, None]
    if used == 1:
        tl.store(out_ptr + group_start + offsets, attended, mask)
        return

    partials_ptr += group_start * splits
    log_totals_ptr += pair * splits * GROUP
    tl.store(partials_ptr + split * (GROUP * HEAD_DIM) + offsets, attended, mask)
    tl.store(log_totals_ptr + split * GROUP + rows, row_max + tl.log2(total), rows < GROUP)
    # One thread runs the atomic. The barrier puts every thread's stores before its release.
    tl.debug_barrier()
    if tl.atomic_add(counters_ptr + pair, 1, sem="acq_rel", scope="gpu") == used - 1:
        tl.store(counters_ptr + pair, 0)
        _merge(
            partials_ptr, log_totals_ptr, out_ptr + group_start, used,
            GROUP, HEAD_DIM, DIMS, MERGE_SPLITS, MERGE_ROWS,
        )  # fmt: skip


@triton.jit
def _merge(
    partials_ptr,
    log_totals_ptr,
    out_ptr,
    used,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Average the splits by their softmax weights, in one order whichever finished last."""
    rows = tl.arange(0, ROWS)[None, :, None]
    dims = tl.arange(0, DIMS)[None, None, :]
    # Each of SPLITS lanes keeps its own running softmax, so the loop exchanges nothing. The
    # running maximum starts finite, or a lane with no split would compute inf - inf.
    weighted = tl.full((SPLITS, ROWS, DIMS), 0.0, tl.float32)
    row_max = tl.full((SPLITS, ROWS, 1), -1e38, tl.float32)
    total = tl.full((SPLITS, ROWS, 1), 0.0, tl.float32)
    for first in range(0, used, SPLITS):
        splits = first + tl.arange(0, SPLITS)[:, None, None]
        index = splits * GROUP + rows
        written = (splits < used) & (rows < GROUP)
        # ".cg" reads from L2, where other SMs' stores are.
        log_total = tl.load(log_totals_ptr + index, written, float("-inf"), cache_modifier=".cg")
        partial_ptrs = partials_ptr + index * HEAD_DIM + dims
        partial = tl.load(partial_ptrs, written & (dims < HEAD_DIM), 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, log_total)
        decay = tl.exp2(row_max - new_max)
        weight = tl.exp2(log_total - new_max)
        weighted = weighted * decay + partial * weight
        total = total * decay + weight
        row_max = new_max
    decay = tl.exp2(row_max - tl.max(row_max, 0, keep_dims=True))
    merged = tl.sum(weighted * decay, 0, keep_dims=True) / tl.sum(total * decay, 0, keep_dims=True)
    tl.store(out_ptr + rows * HEAD_DIM + dims, merged, (rows < GROUP) & (dims < HEAD_DIM))


def new_counters(device: torch.device) -> Tensor:
    """Counters of finished splits. Kernels reset them, so launches on one stream can reuse them."""
    with torch.inference_mode(False):
        return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


def _plan_splits(pairs: int, gpu: Gpu) -> tuple[int, int]:
    """The maximum number of splits of a sequence, and the minimum number of tiles in a split.

    A small batch is split finely to fill the GPU. A large one fills it anyway, and splits only its
    long sequences, which would otherwise finish last and alone.
    """
    if pairs > _COUNTERS:
        return 1, 1
    splits = min(max(8 * gpu.multiprocessors // pairs, 2), _MAX_SPLITS)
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
    splits, min_tiles = _plan_splits(pairs, gpu)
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
        min_tiles,
        MERGE_SPLITS=min(max(merge_splits, 1), _MAX_SPLITS),
        MERGE_ROWS=merge_rows,
        # Uncapped, converting FP8 takes so many registers that only two programs fit on an SM.
        maxnreg=168 if cache.itemsize == 1 and head_dim <= 128 else None,
        **attention_constants(queries, cache, gpu, tile, window),
    )
