"""The matmuls that cuBLAS does not offer: with 8-bit weights, and grouped by MoE expert.

A tile is computed transposed, as weights times tokens. Tensor cores take their left operand from
registers, where 8-bit weights are upcast, and accept a right operand as narrow as a small batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import unpack, widen
from kvrelay.kernels.gpu.matmul import aligned, banded_tile
from kvrelay.kernels.gpu.matmul_tiling import MatmulTile, matmul_tiles
from kvrelay.kernels.gpu.routing import Groups
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two
from kvrelay.kernels.interface import Matrix

_MAX_SPLITS = 16


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_matmul_kernel(
    x_ptr,
    weight_ptr,
    scales_ptr,  # None for weights in the type of x
    bias_ptr,
    out_ptr,
    partials_ptr,  # [tiles, splits, ROWS, COLUMNS]: each split's partial sum (split-K)
    counters_ptr,  # [tiles]: splits finished; 0 between launches
    counts_ptr,  # None, or as in `Groups`
    assignments_ptr,
    num_rows,  # of the result
    OUT: tl.constexpr,  # rows of one weight matrix
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GATED: tl.constexpr,
    HAS_FP8: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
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
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    in_matrix = columns < OUT
    x_rows = rows
    if GATED:  # interleave the gate and up columns, so that one tile holds both of a pair
        x_rows = rows // PER_TOKEN
        columns = columns // 2 + columns % 2 * (OUT // 2)
    weight_rows = columns.to(tl.int64) + expert * OUT

    out = _partial_sum(
        x_ptr + x_rows.to(tl.int64) * IN, valid, weight_ptr, scales_ptr, weight_rows, in_matrix,
        IN, GROUP, HAS_FP8, WAIT_FOR_DOT, ROWS, COLUMNS, STEP,
    )  # fmt: skip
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
    x_ptrs,  # [ROWS]: the start of each row of x
    valid,  # [ROWS]
    weight_ptr,
    scales_ptr,
    weight_rows,  # [COLUMNS] int64
    in_matrix,  # [COLUMNS]
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The partial sum over this program's split of the input dimension: [ROWS, COLUMNS] float32.

    A step stays within one quantization group, so scales multiply sums and no weight is rounded.
    """
    GROUPS: tl.constexpr = IN // GROUP
    GROUP_STEPS: tl.constexpr = (GROUP + STEP - 1) // STEP
    split_steps = (GROUPS * GROUP_STEPS + tl.num_programs(1) - 1) // tl.num_programs(1)
    start = tl.program_id(1) * split_steps
    inputs = tl.arange(0, STEP)
    x_ptrs = x_ptrs[None, :] + inputs[:, None]
    weight_ptrs = weight_ptr + weight_rows[:, None] * IN + inputs[None, :]
    if scales_ptr is not None:
        scale_ptrs = scales_ptr + weight_rows * GROUPS
        scale = tl.load(scale_ptrs + start // GROUP_STEPS, in_matrix, other=0.0)
    out = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for step in range(start, tl.minimum(start + split_steps, GROUPS * GROUP_STEPS)):
        x_mask, weight_mask = valid[None, :], in_matrix[:, None]
        first = step * STEP
        if GROUP % STEP != 0:
            first = step // GROUP_STEPS * GROUP + step % GROUP_STEPS * STEP
            in_group = inputs < GROUP - step % GROUP_STEPS * STEP
            x_mask, weight_mask = x_mask & in_group[:, None], weight_mask & in_group[None, :]
        x = tl.load(x_ptrs + first, x_mask, other=0.0)
        weight = widen(tl.load(weight_ptrs + first, weight_mask, other=0), x.dtype, HAS_FP8)
        if GROUPS == 1:
            out = tl.dot(weight, x, out, input_precision="ieee")
            if WAIT_FOR_DOT:
                # Hopper's wgmma reads the upcast weights from registers asynchronously, and ptxas
                # before 13.3 reuses them in the next step. Reading the sum waits for the wgmma.
                out = tl.inline_asm_elementwise(
                    "mov.b32 $0, $1;", "=f,f", [out], tl.float32, is_pure=False, pack=1
                )
        else:
            # Triton prefetches only the dot's operands, so the scales are prefetched here.
            next_group = tl.minimum((step + 1) // GROUP_STEPS, GROUPS - 1)
            next_scale = tl.load(scale_ptrs + next_group, in_matrix, other=0.0)
            out += tl.dot(weight, x, input_precision="ieee") * scale[:, None]
            scale = next_scale
    if scales_ptr is not None and GROUPS == 1:
        out *= scale[:, None]
    return tl.trans(out)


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
    """Chooses a tile for each matmul. With `deterministic` there is one, and no sum is split.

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
    ) -> Tensor:
        """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`.

        With `groups`, weight is [experts, out, in], and x and the result have a row for each
        assignment of a token to an expert. If also `gated`, x has a row for each token, and the
        result is silu(gate) * up: [assignments, out / 2].
        """
        values, scales, group = unpack(weight)
        out_width, in_width = values.shape[-2:]
        experts, per_token = (values.shape[0], groups.per_token) if groups else (1, 1)
        num_rows = x.shape[0] * (per_token if gated else 1)
        out = x.new_empty((num_rows, out_width // 2 if gated else out_width), dtype=dtype)
        if num_rows == 0:
            return out
        x = aligned(x)
        wait_for_dot = self._gpu.capability == 90 and scales is not None and not launch.INTERPRETED

        def start(tile: MatmulTile, programs: int, splits: int) -> None:
            partials = programs * splits * tile.rows * tile.columns if splits > 1 else 1
            launch.launch(
                _grouped_matmul_kernel,
                (programs, splits),
                x,
                values,
                scales,
                bias,
                out,
                x.new_empty(partials, dtype=torch.float32),
                self._counters,
                groups and groups.counts,
                groups and groups.assignments,
                num_rows,
                OUT=out_width,
                IN=in_width,
                GROUP=group,
                EXPERTS=experts,
                EXPERT_LANES=power_of_two(experts),
                PER_TOKEN=per_token,
                GATED=gated,
                HAS_FP8=self._gpu.has_fp8 and values.dtype == torch.uint8,
                WAIT_FOR_DOT=wait_for_dot and tile.warps >= 4,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                STEP=tile.step,
                SPLIT=tile.splits,
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=not self._deterministic,  # so that all rows round the same way
            )

        kind = (values.shape, values.dtype, group, x.dtype, dtype, bias is None, per_token, gated)
        if kind not in self._tiles:
            self._tiles[kind] = matmul_tiles(
                self._gpu, x.itemsize, values.itemsize, group, self._deterministic
            )
            # An empty grid compiles and loads a kernel, so that no later batch size compiles one.
            for tile in self._tiles[kind]:
                start(tile, 0, 1)
        tile, programs = self._choose(self._tiles[kind], num_rows, experts, per_token, out_width)
        steps = in_width // group * ceil_div(group, tile.step)
        start(tile, programs, self._splits(programs * tile.warps, steps) if tile.splits else 1)
        return out

    def _choose(
        self, tiles: list[MatmulTile], num_rows: int, experts: int, per_token: int, out_width: int
    ) -> tuple[MatmulTile, int]:
        """The smallest tile that holds one expert's rows, and its worst-case number of programs."""
        # Routing is uneven, so an expert gets room for twice the mean.
        rows = min(num_rows // per_token, 2 * num_rows // experts)
        chosen = None
        for tile in tiles:
            row_tiles = (num_rows + min(experts, num_rows) * (tile.rows - 1)) // tile.rows
            programs = row_tiles * ceil_div(out_width, tile.columns)
            if chosen is None or tile.splits or programs >= self._gpu.multiprocessors:
                chosen = tile, programs
            if tile.rows >= rows:
                break
        assert chosen is not None
        return chosen

    def _splits(self, warps: int, steps: int) -> int:
        """How many splits of the input dimension, none empty, give each SM eight warps or more."""
        wanted = min(ceil_div(8 * self._gpu.multiprocessors, warps), _MAX_SPLITS)
        return ceil_div(steps, ceil_div(steps, wanted))
