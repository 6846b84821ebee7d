"""The matmuls that cuBLAS does not offer: with 8-bit weights, and grouped by MoE expert.

A tile is computed transposed, as weights times tokens. Tensor cores take their left operand from
registers, where 8-bit weights are upcast, and accept a right operand as narrow as a small batch.
A thread holds few rows of the left operand and many of the right, so scales that change along the
sum are cheap only on the left. That is why int8 inputs, which have such scales, go on the left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import unpack, widen
from kvrelay.kernels.gpu.matmul import aligned, banded_tile
from kvrelay.kernels.gpu.matmul_tiling import (
    MatmulShape,
    MatmulTile,
    choose_tile,
    count_splits,
    matmul_tiles,
)
from kvrelay.kernels.gpu.operands import quantize, weight_row, widen_slab
from kvrelay.kernels.gpu.routing import Groups
from kvrelay.kernels.gpu.tiling import Gpu, power_of_two
from kvrelay.kernels.interface import ACTIVATION_GROUP, Matrix


@triton.jit(do_not_specialize=["num_rows", "first_column"])
def _grouped_matmul_kernel(
    x_ptr,
    x_scales_ptr,  # None unless x is in 8 bits: one for a token in e4m3, one for a GROUP in int8
    weight_ptr,
    scales_ptr,  # None for weights that were never in 8 bits
    bias_ptr,
    out_ptr,
    partials_ptr,  # [tiles, splits, ROWS, COLUMNS]: each split's partial sum (split-K)
    counters_ptr,  # [tiles]: splits finished; 0 between launches
    counts_ptr,  # None, or as in `Groups`
    assignments_ptr,
    num_rows,  # of the result
    first_column,  # of the slab
    OUT: tl.constexpr,  # rows of one weight matrix
    IN: tl.constexpr,
    GROUP: tl.constexpr,  # inputs that share a scale of the left operand
    SLAB: tl.constexpr,  # 0, or the columns that weight_ptr holds, as `widen_slab` leaves them
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GATED: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SLOW_INT_CAST: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = SLAB // COLUMNS if SLAB else (OUT + COLUMNS - 1) // COLUMNS
    if counts_ptr is None:
        expert, count, tile = 0, num_rows, tl.program_id(0)
    else:
        expert, count, tile = _find_expert(counts_ptr, EXPERTS, EXPERT_LANES, ROWS, COLUMN_TILES)
        if count == 0:
            return
    row_tile, column_tile = banded_tile(tile, (count + ROWS - 1) // ROWS, COLUMN_TILES)
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    valid = rows < count
    if counts_ptr is not None:
        rows = tl.load(assignments_ptr + expert * (num_rows // PER_TOKEN) + rows, valid, other=0)
    x_rows = rows // PER_TOKEN if GATED else rows
    places = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    columns = places
    if SLAB:
        column_tile += first_column // COLUMNS
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    in_matrix = columns < OUT
    if OUT % (SLAB if SLAB else COLUMNS) == 0:  # a constant mask takes no registers
        in_matrix = tl.full((COLUMNS,), True, tl.int1)
    columns = weight_row(columns, OUT, GATED)
    weight_rows = columns + expert * OUT
    x_ptrs = x_ptr + x_rows.to(tl.int64) * IN
    weight_ptrs = weight_ptr + (places.to(tl.int64) + expert * SLAB if SLAB else weight_rows) * IN

    if x_ptr.dtype.element_ty == tl.int8:
        out = _partial_sum(
            x_ptrs, valid, x_scales_ptr, x_rows, weight_ptrs, in_matrix,
            IN, GROUP, HAS_FP8, SLOW_INT_CAST, WAIT_FOR_DOT, ROWS, COLUMNS, STEP,
        )  # fmt: skip
        out *= tl.load(scales_ptr + weight_rows, in_matrix, other=0.0)[None, :]
    else:
        out = _partial_sum(
            weight_ptrs, in_matrix, scales_ptr, weight_rows, x_ptrs, valid,
            IN, GROUP, HAS_FP8, SLOW_INT_CAST, WAIT_FOR_DOT, COLUMNS, ROWS, STEP,
        )  # fmt: skip
        out = tl.trans(out)
        if x_scales_ptr is not None:
            out *= tl.load(x_scales_ptr + x_rows, valid, other=0.0)[:, None]
    if SPLIT:  # noqa: SIM102 (only this condition is compiled in)
        if tl.num_programs(1) > 1:
            splits = tl.num_programs(1)
            partials_ptr += tl.program_id(0) * splits * (ROWS * COLUMNS)
            partials = partials_ptr + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)
            tl.store(partials + tl.program_id(1) * (ROWS * COLUMNS), out, valid[:, None])
            # One thread runs the atomic. The barrier puts every thread's stores before its release.
            tl.debug_barrier()
            counter = counters_ptr + tl.program_id(0)
            if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") != splits - 1:
                return
            tl.store(counter, 0)
            out = _add_partials(partials, valid[:, None], splits, ROWS, COLUMNS)

    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, in_matrix, other=0.0).to(tl.float32)[None, :]
    FOLD: tl.constexpr = 2 if GATED else 1
    if GATED:
        gate, up = tl.split(tl.reshape(out, (ROWS, COLUMNS // 2, 2)))
        out = gate / (1.0 + tl.exp(-gate)) * up
    out_columns = column_tile * (COLUMNS // FOLD) + tl.arange(0, COLUMNS // FOLD)[None, :]
    out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * (OUT // FOLD) + out_columns
    tl.store(out_ptrs, out, valid[:, None] & (out_columns < OUT // FOLD))


@triton.jit
def _find_expert(
    counts_ptr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
):
    """This program's expert, its count of rows, and which of its tiles this is.

    The grid is sized for the worst-case routing. Programs that are left over get a count of 0.
    """
    experts = tl.arange(0, LANES)
    counts = tl.load(counts_ptr + experts, experts < EXPERTS, other=0)
    tiles = (counts + ROWS - 1) // ROWS * COLUMN_TILES
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    count = tl.load(counts_ptr + expert, expert < EXPERTS, other=0)
    return expert, count, tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)


@triton.jit
def _partial_sum(
    left_ptrs,  # [LEFT]: the start of each row
    left_valid,  # [LEFT]
    scales_ptr,  # None, or the left operand's: one for each GROUP of a row
    scale_rows,  # [LEFT]
    right_ptrs,  # [RIGHT]
    right_valid,  # [RIGHT]
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SLOW_INT_CAST: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    STEP: tl.constexpr,
):
    """The partial sum over this program's split of the input dimension: [LEFT, RIGHT] float32.

    A step stays within one quantization group, so scales multiply sums and no weight is rounded.
    """
    GROUPS: tl.constexpr = (IN + GROUP - 1) // GROUP
    GROUP_STEPS: tl.constexpr = (GROUP + STEP - 1) // STEP
    # FP8 tensor cores keep only about 14 bits of a running sum, so each step starts a new one.
    SCALE_STEPS: tl.constexpr = GROUPS > 1 or right_ptrs.dtype.element_ty.primitive_bitwidth == 8
    split_steps = (GROUPS * GROUP_STEPS + tl.num_programs(1) - 1) // tl.num_programs(1)
    start = tl.program_id(1) * split_steps
    inputs = tl.arange(0, STEP)
    left_ptrs = left_ptrs[:, None] + inputs[None, :]
    right_ptrs = right_ptrs[None, :] + inputs[:, None]
    if scales_ptr is not None:
        # The loop has no registers for masks or 64-bit offsets, and there are few scales.
        scale_starts = tl.where(left_valid, scale_rows, 0).to(tl.int32) * GROUPS
        scale = tl.load(scales_ptr + (scale_starts + start // GROUP_STEPS))
    out = tl.full((LEFT, RIGHT), 0.0, tl.float32)
    for step in range(start, tl.minimum(start + split_steps, GROUPS * GROUP_STEPS)):
        left_mask, right_mask = left_valid[:, None], right_valid[None, :]
        first = step * STEP
        if GROUP % STEP != 0:
            first = step // GROUP_STEPS * GROUP + step % GROUP_STEPS * STEP
            in_group = inputs < GROUP - step % GROUP_STEPS * STEP
            left_mask, right_mask = left_mask & in_group[None, :], right_mask & in_group[:, None]
        if IN % GROUP != 0:
            in_row = inputs < IN - first
            left_mask, right_mask = left_mask & in_row[None, :], right_mask & in_row[:, None]
        right = tl.load(right_ptrs + first, right_mask, other=0.0)
        left = tl.load(left_ptrs + first, left_mask, other=0.0)
        if left.dtype != right.dtype:
            left = widen(left, right.dtype, HAS_FP8)
        if SCALE_STEPS:
            next_scale = scale
            if GROUPS > 1:
                # Triton prefetches only the dot's operands, so the scales are prefetched here.
                next_group = tl.minimum((step + 1) // GROUP_STEPS, GROUPS - 1)
                next_scale = tl.load(scales_ptr + (scale_starts + next_group))
            out += _product(left, right, SLOW_INT_CAST) * scale[:, None]
            scale = next_scale
        else:
            out = tl.dot(left, right, out, input_precision="ieee")
            if WAIT_FOR_DOT:
                # Hopper's wgmma reads the upcast weights from registers asynchronously, and ptxas
                # before 13.3 reuses them in the next step. Reading the sum waits for the wgmma.
                out = tl.inline_asm_elementwise(
                    "mov.b32 $0, $1;", "=f,f", [out], tl.float32, is_pure=False, pack=1
                )
    if scales_ptr is not None and not SCALE_STEPS:
        out *= scale[:, None]
    return out


@triton.jit
def _product(left, right, SLOW_INT_CAST: tl.constexpr):
    """One step's sums, in float32."""
    if left.dtype != tl.int8:
        sums = tl.dot(left, right, input_precision="ieee")
    elif SLOW_INT_CAST:
        # An A100's cast would take as long as the dot. This is `widen`'s way, exact below 2 ** 22.
        tl.static_assert(left.shape[1] <= 256)
        bits = tl.full((left.shape[0], right.shape[1]), 0x4B400000, tl.int32)
        sums = tl.dot(left, right, bits, out_dtype=tl.int32).to(tl.float32, bitcast=True)
        sums -= 12582912.0
    else:
        sums = tl.dot(left, right, out_dtype=tl.int32).to(tl.float32)
    return sums


@triton.jit
def _add_partials(partials, mask, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add the partial sums in one order whichever finished last, with several loads in flight."""
    AT_ONCE: tl.constexpr = 4 if ROWS == 16 else 2
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            partial = partials + (first + i) * (ROWS * COLUMNS)
            # ".cg" reads from L2, where other SMs' stores are.
            total += tl.load(partial, mask & (first + i < splits), 0.0, cache_modifier=".cg")
    return total


class GroupedMatmul:
    """Runs each matmul on the tile that suits its batch. With `deterministic` no bit depends on it.

    counters: int32 zeros, which launches on one stream can reuse.
    """

    def __init__(self, gpu: Gpu, deterministic: bool, counters: Tensor) -> None:
        self._gpu = gpu
        self._deterministic = deterministic
        self._counters = counters
        self._tiles: dict[object, list[MatmulTile]] = {}  # by the kernel's other constants

    def multiply(
        self,
        x: Tensor,
        weight: Matrix,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        groups: Groups | None = None,
        gated: bool = False,
        tile: MatmulTile | None = None,
    ) -> Tensor:
        """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`.

        With `groups`, weight is [experts, out, in], and x and the result have a row for each
        assignment of a token to an expert. If also `gated`, x has a row for each token, and the
        result is silu(gate) * up: [assignments, out / 2]. A `tile` replaces the usual choice.
        """
        shape = MatmulShape.of(weight, x.dtype, dtype, groups.per_token if groups else 1)
        num_rows = x.shape[0] * (shape.per_token if gated else 1)
        out = x.new_empty((num_rows, shape.out_width // (2 if gated else 1)), dtype=dtype)
        if num_rows == 0:
            return out
        x = aligned(x)
        if tile is None:
            kind = (shape, bias is None, groups is None, gated)
            if kind not in self._tiles:
                self._tiles[kind] = matmul_tiles(self._gpu, shape, self._deterministic)
                # An empty grid compiles and loads a kernel, so that no later batch compiles one.
                for each in self._tiles[kind]:
                    self._run(each, shape, x[:0], weight, bias, out[:0], groups, gated)
            tile = choose_tile(self._gpu, shape, self._tiles[kind], num_rows)
        self._run(tile, shape, x, weight, bias, out, groups, gated)
        return out

    def _run(
        self,
        tile: MatmulTile,
        shape: MatmulShape,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        out: Tensor,
        groups: Groups | None,
        gated: bool,
    ) -> None:
        gpu, num_rows = self._gpu, out.shape[0]
        values, scales, group = unpack(weight)
        operand, x_scales, slab = values, None, 0
        if tile.method == "int8":
            group = ACTIVATION_GROUP
            x, x_scales = quantize(x, torch.int8, group, gpu)
        elif tile.method == "fp8":
            operand = values.view(torch.float8_e4m3fn)
            x, x_scales = quantize(x, operand.dtype, shape.in_width, gpu)
        elif tile.method == "widened":
            slab = shape.slab_columns(tile)
            assert slab, "the scratch memory cannot hold one column of tiles"
            operand = x.new_empty((shape.experts if num_rows else 0, slab, shape.in_width))
        programs = shape.programs(tile, num_rows, slab or shape.out_width)
        splits = count_splits(gpu, shape, tile, programs)
        partials = programs * splits * tile.rows * tile.columns if splits > 1 else 1
        uses_wgmma = gpu.capability == 90 and tile.warps >= 4 and not launch.INTERPRETED
        for first_column in range(0, shape.out_width, slab or shape.out_width):
            if slab:
                widen_slab(values, operand, first_column, gated, gpu)
            launch.launch(
                _grouped_matmul_kernel,
                (programs, splits),
                x,
                x_scales,
                operand,
                scales,
                bias,
                out,
                x.new_empty(partials, dtype=torch.float32),
                self._counters,
                groups and groups.counts,
                groups and groups.assignments,
                num_rows,
                first_column,
                OUT=shape.out_width,
                IN=shape.in_width,
                GROUP=group,
                SLAB=slab,
                EXPERTS=shape.experts,
                EXPERT_LANES=power_of_two(shape.experts),
                PER_TOKEN=shape.per_token,
                GATED=gated,
                HAS_FP8=gpu.has_fp8 and operand.dtype == torch.uint8,
                SLOW_INT_CAST=gpu.capability == 80 and tile.method == "int8",
                WAIT_FOR_DOT=uses_wgmma and operand.dtype != x.dtype,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                STEP=tile.step,
                SPLIT=tile.splits,
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=not self._deterministic,  # so that all rows round the same way
            )
