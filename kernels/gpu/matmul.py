"""A batch-invariant matmul: a row's result does not depend on the other rows.

cuBLAS picks its tiles, and whether to split the sum, by the number of rows. Here one tile and one
order of summation serve every batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.matmul_tiling import MatmulTile, matmul_tile
from kvrelay.kernels.gpu.tiling import ceil_div


@triton.jit
def banded_tile(program, row_tiles, COLUMN_TILES: tl.constexpr):
    """The row and the column of a program's tile.

    Programs go down a band of rows before they move right, so that those which run together share
    their operands in L2.
    """
    BAND: tl.constexpr = 8
    band_top = program // (BAND * COLUMN_TILES) * BAND
    height = tl.minimum(row_tiles - band_top, BAND)
    in_band = program % (BAND * COLUMN_TILES)
    return band_top + in_band % height, in_band // height


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    row_tile, column_tile = banded_tile(
        tl.program_id(0), (num_tokens + ROWS - 1) // ROWS, (OUT + COLUMNS - 1) // COLUMNS
    )
    rows = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    steps = tl.arange(0, STEP)
    x_ptrs = x_ptr + rows * IN + steps[None, :]
    weight_ptrs = weight_ptr + columns * IN + steps[:, None]
    out = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, IN, STEP):
        x_mask = rows < num_tokens
        weight_mask = columns < OUT
        if IN % STEP != 0:
            x_mask = x_mask & (steps[None, :] < IN - first)
            weight_mask = weight_mask & (steps[:, None] < IN - first)
        x = tl.load(x_ptrs + first, x_mask, other=0.0)
        weight = tl.load(weight_ptrs + first, weight_mask, other=0.0)
        out = tl.dot(x, weight, out, input_precision="ieee")
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, columns < OUT).to(tl.float32)
    tl.store(out_ptr + rows * OUT + columns, out, (rows < num_tokens) & (columns < OUT))


def aligned(x: Tensor) -> Tensor:
    """Copy x if it is strided or not 16-byte aligned, which would need another kernel."""
    if x.is_contiguous() and x.storage_offset() * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: MatmulTile | None = None,
) -> Tensor:
    """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`."""
    num_tokens, (out_width, in_width) = x.shape[0], weight.shape
    out = x.new_empty((num_tokens, out_width), dtype=dtype)
    if num_tokens == 0:
        return out
    tile = tile or matmul_tile(x.itemsize)
    launch.launch(
        _matmul_kernel,
        (ceil_div(num_tokens, tile.rows) * ceil_div(out_width, tile.columns),),
        aligned(x),
        weight,
        bias,
        out,
        num_tokens,
        OUT=out_width,
        IN=in_width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
