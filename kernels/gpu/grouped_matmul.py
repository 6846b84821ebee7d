"""The matmuls that cuBLAS does not offer: with quantized weights, and grouped by MoE expert.

A tile is computed transposed, as weights times tokens. Tensor cores take their left operand from
registers, where those weights are upcast, and accept a right operand as narrow as a small batch.
A thread holds few rows of the left operand and many of the right, so scales that change along the
sum are cheap only on the left. That is why int8 inputs, which have such scales, go on the left.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import four_bit, launch, routing
from kvrelay.kernels.gpu.four_bit_layout import PackedFourBit
from kvrelay.kernels.gpu.fp8 import unpack
from kvrelay.kernels.gpu.glu import join
from kvrelay.kernels.gpu.matmul import aligned, banded_tile
from kvrelay.kernels.gpu.matmul_tiling import (
    MatmulShape,
    MatmulTile,
    choose_tile,
    count_splits,
    matmul_tiles,
    most_registers,
)
from kvrelay.kernels.gpu.operands import quantize, reorder, weight_row, widen_slab
from kvrelay.kernels.gpu.partial_sums import partial_sum, partial_sum_of_4_bits
from kvrelay.kernels.gpu.routing import Groups
from kvrelay.kernels.gpu.tiling import Gpu, power_of_two
from kvrelay.kernels.interface import ACTIVATION_GROUP, FourBit, Matrix
from kvrelay.kernels.operations import Glu
from kvrelay.kernels.tensor_kernels import SILU


@triton.jit(do_not_specialize=["num_rows", "first_column"])
def _grouped_matmul_kernel(
    x_ptr,
    x_scales_ptr,  # None unless x is in 8 bits: one for a token in e4m3, one for a GROUP in int8
    weight_ptr,
    scales_ptr,  # those that multiply sums; None for weights that were never quantized
    scale_words_ptr,  # None unless weight_ptr holds 4-bit codes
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
    X_SHARED: tl.constexpr,  # consecutive rows of the result that have the same row of x
    GATED: tl.constexpr,
    GLU: tl.constexpr,
    LIMIT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SLOW_INT_CAST: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    FLOATS: tl.constexpr = False,  # these three describe 4-bit codes
    PER_WORD: tl.constexpr = 0,
    THREAD_RUN: tl.constexpr = 0,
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
    x_rows = rows // X_SHARED
    places = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    columns = places
    if SLAB:
        column_tile += first_column // COLUMNS
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    in_matrix = columns < OUT
    if OUT % (SLAB if SLAB else COLUMNS) == 0:  # a constant mask takes no registers
        in_matrix = tl.full((COLUMNS,), True, tl.int1)
    weight_rows = weight_row(columns, OUT, GATED) + expert * OUT
    x_ptrs = x_ptr + x_rows.to(tl.int64) * IN
    weight_ptrs = weight_ptr + (places.to(tl.int64) + expert * SLAB if SLAB else weight_rows) * IN

    if scale_words_ptr is not None:
        out = partial_sum_of_4_bits(
            weight_ptr, scale_words_ptr, expert, columns, in_matrix, x_ptrs, valid,
            OUT, IN, GROUP, FLOATS, PER_WORD, THREAD_RUN, WAIT_FOR_DOT, STEP,
        )  # fmt: skip
        out = tl.trans(out) * tl.load(scales_ptr + weight_rows, in_matrix, other=0.0)[None, :]
    elif x_ptr.dtype.element_ty == tl.int8:
        out = partial_sum(
            x_ptrs, valid, x_scales_ptr, x_rows, weight_ptrs, in_matrix,
            IN, GROUP, HAS_FP8, SLOW_INT_CAST, WAIT_FOR_DOT, ROWS, COLUMNS, STEP,
        )  # fmt: skip
        out *= tl.load(scales_ptr + weight_rows, in_matrix, other=0.0)[None, :]
    else:
        out = partial_sum(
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
        out += tl.load(bias_ptr + weight_rows, in_matrix, other=0.0).to(tl.float32)[None, :]
    FOLD: tl.constexpr = 2 if GATED else 1
    if GATED:
        gate, up = tl.split(tl.reshape(out, (ROWS, COLUMNS // 2, 2)))
        out = join(gate, up, GLU, LIMIT)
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
def _add_partials(partials, mask, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add the partial sums in one order whichever finished last, with several loads in flight."""
    AT_ONCE: tl.constexpr = 4 if ROWS == 16 else 2
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            one = partials + (first + i) * (ROWS * COLUMNS)
            # ".cg" reads from L2, where other SMs' stores are.
            total += tl.load(one, mask & (first + i < splits), 0.0, cache_modifier=".cg")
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

    def mix_experts(
        self,
        x: Tensor,
        chosen: Tensor,
        routing_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        glu: Glu,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> Tensor:
        """As `TensorKernels.mix_experts`, which gives the shapes."""
        groups = routing.group(chosen, gate_up.shape[0])
        inner = self.multiply(x, gate_up, x.dtype, bias=gate_up_bias, groups=groups, glu=glu)
        outputs = self.multiply(inner, down, x.dtype, bias=down_bias, groups=groups)
        return routing.combine(outputs, routing_weights)

    def multiply(
        self,
        x: Tensor,
        weight: Matrix,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        groups: Groups | None = None,
        glu: Glu | None = None,
        tile: MatmulTile | None = None,
    ) -> Tensor:
        """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`.

        With `groups`, weight and bias are stacks, and x and the result have a row for each
        assignment of a token to an expert. With a `glu` too, x has a row for each token, and the
        result joins gate and up: [assignments, out / 2]. A `tile` replaces the usual choice.
        """
        shape = MatmulShape.of(weight, x.dtype, dtype, groups.per_token if groups else 1)
        num_rows = x.shape[0] * (shape.per_token if glu else 1)
        out = x.new_empty((num_rows, shape.out_width // (2 if glu else 1)), dtype=dtype)
        if num_rows == 0:
            return out
        x = aligned(x)
        if isinstance(weight, FourBit):
            assert isinstance(weight, PackedFourBit) and weight.interleaved == (glu is not None)
            if weight.order is not None:
                x = reorder(x, weight.order, groups.chosen if groups else None)
        run = partial(self._run, shape, weight, bias, groups, glu, num_rows // len(x))
        if tile is None:
            codes = isinstance(weight, PackedFourBit) and four_bit.constants_of(weight).values()
            bias_dtype = None if bias is None else bias.dtype
            kind = (shape, bias_dtype, groups is None, glu, num_rows // len(x), *(codes or ()))
            if kind not in self._tiles:
                self._tiles[kind] = matmul_tiles(self._gpu, shape, self._deterministic)
                # An empty grid compiles and loads a kernel, so that no later batch compiles one.
                for each in self._tiles[kind]:
                    run(each, x[:0], out[:0])
            tile = choose_tile(self._gpu, shape, self._tiles[kind], num_rows)
        run(tile, x, out)
        return out

    def _run(
        self,
        shape: MatmulShape,
        weight: Matrix,
        bias: Tensor | None,
        groups: Groups | None,
        glu: Glu | None,
        x_shared: int,
        tile: MatmulTile,
        x: Tensor,
        out: Tensor,
    ) -> None:
        gpu, num_rows = self._gpu, out.shape[0]
        constants = {"OUT": shape.out_width, "IN": shape.in_width, "GROUP": shape.group}
        x_scales, scale_words, slab = None, None, 0
        if isinstance(weight, PackedFourBit):
            operand, scales = weight.codes, weight.row_scales
            if tile.method == "direct":
                scale_words, constants = weight.scales, four_bit.constants_of(weight)
        else:
            operand, scales, _ = unpack(weight)
        values = operand
        if tile.method == "int8":
            constants["GROUP"] = ACTIVATION_GROUP
            x, x_scales = quantize(x, torch.int8, ACTIVATION_GROUP, gpu)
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
            if slab and isinstance(weight, PackedFourBit):
                four_bit.widen_slab(weight, operand, first_column)
            elif slab:
                widen_slab(values, operand, first_column, glu is not None, gpu)
            launch.launch(
                _grouped_matmul_kernel,
                (programs, splits),
                x,
                x_scales,
                operand,
                scales,
                scale_words,
                bias,
                out,
                x.new_empty(partials, dtype=torch.float32),
                self._counters,
                groups and groups.counts,
                groups and groups.assignments,
                num_rows,
                first_column,
                **constants,
                SLAB=slab,
                EXPERTS=shape.experts,
                EXPERT_LANES=power_of_two(shape.experts),
                PER_TOKEN=shape.per_token,
                X_SHARED=x_shared,
                GATED=glu is not None,
                GLU=(glu or SILU).kind,
                LIMIT=float((glu or SILU).limit),
                HAS_FP8=gpu.has_fp8 and operand.dtype == torch.uint8,
                SLOW_INT_CAST=gpu.capability == 80 and tile.method == "int8",
                WAIT_FOR_DOT=uses_wgmma and operand.dtype != x.dtype,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                STEP=tile.step,
                SPLIT=tile.splits,
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=most_registers(gpu, shape, tile),
                enable_fp_fusion=not self._deterministic,  # so that all rows round the same way
            )
