"""Causal attention over the paged KV cache, for decodes and for chunks of any length.

One kernel is compiled for two tiles: a decode tile for the entries whose rows all fit in it, and a
prefill tile for the others. A program attends for one work item (see `attention_plan`) and one
KV head. The last of a tile's splits to finish merges them, which saves a launch.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch, tiling
from kvrelay.kernels.gpu.attention_plan import (
    FIRST_KEY,
    FIRST_ROW,
    FIRST_TOKEN,
    FIRST_UNMASKED,
    ITEM_WORDS,
    NUM_SPLITS,
    POSITION,
    SPLIT,
    STOP_KEY,
    STOP_ROW,
    STOP_UNMASKED,
    TABLE,
    WorkItems,
    plan_items,
)
from kvrelay.kernels.gpu.fp8 import as_bytes
from kvrelay.kernels.gpu.paged import INITIAL_MAX, attend_keys
from kvrelay.kernels.gpu.tiling import Gpu, Splitting, Tile, dot_width, power_of_two
from kvrelay.kernels.interface import Batch

_COUNTERS = 1 << 14
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(
    do_not_specialize=["table_width"],
    do_not_specialize_on_alignment=["tables_ptr", "sinks_ptr", "kv_scales_ptr"],
)
def _attention_kernel(
    queries_ptr,
    cache_ptr,
    out_ptr,
    sinks_ptr,  # may be None, as may kv_scales_ptr
    kv_scales_ptr,
    scale,  # makes a product of q and k a base-2 score
    items_ptr,
    partials_ptr,  # [programs, ROWS, VALUE_DIM]: attention over one split; None if none is
    log_totals_ptr,  # [programs, ROWS]: log2 of that split's summed weights
    counters_ptr,  # [programs]: at a tile's first split, those finished; 0 between launches
    tables_ptr,
    table_width,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,  # less than HEAD_DIM in a latent cache
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,  # holds VALUE_DIM
    END_DIMS: tl.constexpr,  # holds the rest of a latent key
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
):
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    item_ptr = items_ptr + program // KV_HEADS * ITEM_WORDS
    first_row, stop_row = tl.load(item_ptr + FIRST_ROW), tl.load(item_ptr + STOP_ROW)
    if stop_row == 0:
        return

    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    first_head = (tl.load(item_ptr + FIRST_TOKEN).to(tl.int64) * KV_HEADS + kv_head) * GROUP
    queries_ptr += first_head * HEAD_DIM
    offsets, in_tile = _row_offsets(rows, KV_HEADS, GROUP, HEAD_DIM)[:, None], rows < stop_row
    queries = tl.load(queries_ptr + (offsets + dims), in_tile[:, None] & (dims < VALUE_DIM), 0.0)
    query_ends = queries  # not read unless the cache is latent
    if VALUE_DIM < HEAD_DIM:
        ends = VALUE_DIM + tl.arange(0, END_DIMS)[None, :]
        query_ends = tl.load(
            queries_ptr + (offsets + ends), in_tile[:, None] & (ends < HEAD_DIM), 0
        )
    if kv_scales_ptr is not None:
        scale *= tl.load(kv_scales_ptr)
    position = tl.load(item_ptr + POSITION)
    table_ptr = tables_ptr + tl.load(item_ptr + TABLE).to(tl.int64) * table_width
    head_ptr = cache_ptr + kv_head * (BLOCK_SIZE * HEAD_DIM)
    positions, oldest = position + rows // GROUP, position + 1 - WINDOW
    query = (queries, query_ends, positions, oldest, scale, head_ptr, table_ptr)

    row_max = tl.full((ROWS,), INITIAL_MAX, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    if sinks_ptr is not None:
        # A sink is a key with no value, which comes before all others. So the first split has it.
        has_sink = tl.load(item_ptr + SPLIT) == 0
        sinks = tl.load(sinks_ptr + kv_head * GROUP + rows % GROUP) * _LOG2_E
        row_max = tl.where(has_sink, tl.maximum(sinks, row_max), row_max)
        total = tl.where(has_sink, 1.0, total)
    softmax = (tl.full((ROWS, DIMS), 0.0, tl.float32), row_max, total)
    done = tl.load(item_ptr + FIRST_KEY)
    if not ONE_LOOP:
        if WINDOW:
            in_all_windows = tl.load(item_ptr + FIRST_UNMASKED)
            softmax = attend_keys(
                query, softmax, done, in_all_windows,
                KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS // 2, WINDOW, HAS_FP8, MASKED=True,
            )  # fmt: skip
            done = in_all_windows
        diagonal = tl.load(item_ptr + STOP_UNMASKED)
        softmax = attend_keys(
            query, softmax, done, diagonal,
            KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS, WINDOW, HAS_FP8, MASKED=False,
        )  # fmt: skip
        done = diagonal
    # Along the diagonal a shorter step wastes less, and leaves registers for the masks.
    weighted, row_max, total = attend_keys(
        query, softmax, done, tl.load(item_ptr + STOP_KEY),
        KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS if ONE_LOOP else KEYS // 2,
        WINDOW, HAS_FP8, MASKED=True,
    )  # fmt: skip
    # Padding sees no key, and a row may see none of a split's.
    attended = weighted / tl.where(total == 0, 1.0, total)[:, None]
    if kv_scales_ptr is not None:
        attended *= tl.load(kv_scales_ptr + (0 if VALUE_DIM < HEAD_DIM else 1))
    out_ptr += first_head * VALUE_DIM
    # A load that the compiler cannot match with the first, so that the rows' offsets and masks are
    # computed again and take no registers in the loops.
    rows = tl.load(item_ptr + FIRST_ROW, cache_modifier=".ca") + tl.arange(0, ROWS)
    mask = (rows[:, None] < stop_row) & (dims < VALUE_DIM)
    splits = tl.load(item_ptr + NUM_SPLITS)
    if splits == 1:
        out_offsets = _row_offsets(rows, KV_HEADS, GROUP, VALUE_DIM)[:, None] + dims
        tl.store(out_ptr + out_offsets, attended, mask)
    elif partials_ptr is not None:
        slots = program * ROWS + tl.arange(0, ROWS)
        tl.store(partials_ptr + slots[:, None] * VALUE_DIM + dims, attended, mask)
        tl.store(log_totals_ptr + slots, row_max + tl.log2(total), rows < stop_row)
        first = program - tl.load(item_ptr + SPLIT) * KV_HEADS
        # One thread runs the atomic. The barrier puts every thread's stores before its release.
        tl.debug_barrier()
        if tl.atomic_add(counters_ptr + first, 1, sem="acq_rel", scope="gpu") == splits - 1:
            tl.store(counters_ptr + first, 0)
            for row in range(first_row, stop_row, MERGE_ROWS):
                slot = first * ROWS + row - first_row
                _merge(
                    partials_ptr + slot * VALUE_DIM, log_totals_ptr + slot, out_ptr,
                    splits, row, stop_row,
                    KV_HEADS, GROUP, VALUE_DIM, DIMS, KV_HEADS * ROWS, MERGE_SPLITS, MERGE_ROWS,
                )  # fmt: skip


@triton.jit
def _row_offsets(rows, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr):
    """A row is one query head of one token, so any number of heads in a group fills a tile."""
    return (rows // GROUP * (KV_HEADS * GROUP) + rows % GROUP) * HEAD_DIM


@triton.jit
def _merge(
    partials_ptr,  # at `first_row` of the first split, as is log_totals_ptr
    log_totals_ptr,
    out_ptr,
    num_splits,
    first_row,
    stop_row,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,  # in rows
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Average some rows' splits by their softmax weights, in one order whichever finished last."""
    rows = tl.arange(0, ROWS)[None, :, None]
    dims = tl.arange(0, DIMS)[None, None, :]
    in_tile = first_row + rows < stop_row
    # Each of SPLITS lanes keeps its own running softmax, so the loop exchanges nothing. The
    # running maximum starts finite, or a lane with no split would compute inf - inf.
    weighted = tl.full((SPLITS, ROWS, DIMS), 0.0, tl.float32)
    row_max = tl.full((SPLITS, ROWS, 1), INITIAL_MAX, tl.float32)
    total = tl.full((SPLITS, ROWS, 1), 0.0, tl.float32)
    for first in range(0, num_splits, SPLITS):
        splits = first + tl.arange(0, SPLITS)[:, None, None]
        index = splits * SPLIT_STRIDE + rows
        written = (splits < num_splits) & in_tile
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
    offsets = _row_offsets(first_row + rows, KV_HEADS, GROUP, HEAD_DIM) + dims
    tl.store(out_ptr + offsets, merged, in_tile & (dims < HEAD_DIM))


def new_counters(device: torch.device) -> Tensor:
    """Counters of finished splits. Kernels reset them, so launches on one stream can reuse them."""
    with torch.inference_mode(False):
        return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


def _merge_shape(tile: Tile, rows: int, head_dim: int, per_thread: int) -> dict[str, int]:
    """One pass of the merge loads `per_thread` floats a thread: these rows of several splits."""
    splits = 32 * tile.warps * per_thread // (rows * dot_width(head_dim))
    return {"MERGE_ROWS": rows, "MERGE_SPLITS": min(max(splits, 1), tiling.MAX_SPLITS)}


@dataclass(frozen=True, slots=True)
class _Launch:
    """One tile's launch, but for the tensors that differ from layer to layer."""

    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


class PlannedAttention:
    """Attention for one batch, in any layer of a pool that has these shapes and this window.

    With `deterministic`, one loop of one compiled kernel reads every token's keys in the same
    steps, counted from position 0, whether the token is decoded or is anywhere in a chunk.

    queries: [T, heads, head_dim]. cache: [blocks, parts, kv_heads, block_size, head_dim].
    """

    def __init__(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        window: int,
        latent_rank: int,
        gpu: Gpu,
        counters: Tensor,
        deterministic: bool,
    ) -> None:
        _, _, kv_heads, block_size, head_dim = cache.shape
        value_dim = latent_rank or head_dim
        group, widens = queries.shape[1] // kv_heads, cache.itemsize == 1
        self._batch, self._counters, self._deterministic = batch, counters, deterministic
        self._most_keys = batch.block_tables.shape[1] * block_size
        self._constants: dict[str, Any] = {
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "VALUE_DIM": value_dim,
            "BLOCK_SIZE": block_size,
            "DIMS": dot_width(value_dim),
            "END_DIMS": dot_width(head_dim - value_dim),
            "WINDOW": window,
            "HAS_FP8": gpu.has_fp8 and cache.dtype == torch.float8_e4m3fn,
        }
        self._launches: list[_Launch] = []

        tile = tiling.decode_tile(gpu, group, value_dim, queries.itemsize)
        few, longest = tile.rows // group, max(batch.longest_chunk, 1)
        if deterministic or (len(batch.rows) == 1 and longest > few):
            few = 0
        if few:
            self._plan(
                range(1, few + 1),
                tile,
                tiling.decode_splitting(gpu, kv_heads),
                ONE_LOOP=True,
                **_merge_shape(tile, power_of_two(group), value_dim, per_thread=32),
                maxnreg=tiling.decode_registers(tile, value_dim),
            )
        if longest > few:
            choose = tiling.latent_tile if latent_rank else tiling.prefill_tile
            tile = choose(gpu, value_dim, queries.itemsize, deterministic, widens)
            self._plan(
                range(few + 1, longest + 1),
                tile,
                tiling.prefill_splitting(gpu, kv_heads),
                # Beside the products of long heads, masks cost less than a loop without them.
                ONE_LOOP=deterministic or value_dim > 128,
                **_merge_shape(tile, 32 if value_dim <= 256 else 8, value_dim, per_thread=64),
                # Left to itself, ptxas may spill to fit a program for which there is no room.
                **({"maxnreg": 255} if value_dim > 128 else {}),
            )

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty((*queries.shape[:2], self._constants["VALUE_DIM"]))
        scale = queries.shape[2] ** -0.5 if scale is None else scale
        for one in self._launches:
            launch.launch(
                _attention_kernel,
                (one.programs,),
                queries,
                as_bytes(cache),
                out,
                sinks,
                kv_scales,
                _LOG2_E.value * scale,
                *one.arguments,
                **one.constants,
            )
        return out

    def _plan(self, tokens: range, tile: Tile, splitting: Splitting, **constants: Any) -> None:
        """Add the launch for the entries whose number of tokens is in `tokens`."""
        constants |= self._constants
        most_steps = tiling.ceil_div(self._most_keys, tile.step)
        most = 1 if self._deterministic else most_steps // splitting.least_steps
        splitting = replace(splitting, most=max(min(splitting.most, most), 1))
        items = plan_items(
            self._batch, tokens, constants["GROUP"], constants["WINDOW"], tile, splitting
        )
        constants |= {
            "ROWS": tile.rows,
            "KEYS": tile.step,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
        tables = self._batch.block_tables
        arguments = (items.fields, *self._scratch(items, tile), tables, tables.stride(0))
        self._launches.append(
            _Launch(len(items.fields) * constants["KV_HEADS"], arguments, constants)
        )

    def _scratch(self, items: WorkItems, tile: Tile) -> tuple[Tensor | None, ...]:
        """The kernel's partial results, their log totals and its counters."""
        if self._deterministic:
            return None, None, None
        programs = max(items.split_items, 1) * self._constants["KV_HEADS"]
        assert programs <= len(self._counters)
        shape = (programs, tile.rows, self._constants["VALUE_DIM"])
        partials = items.fields.new_empty(shape, dtype=torch.float32)
        return partials, partials.new_empty(shape[:2]), self._counters
