"""A matmul with a matrix for each head, as latent attention has on both of its sides.

One tile and one order of summation serve every batch, so a row's result depends on no other row.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.matmul import aligned
from kvrelay.kernels.gpu.matmul_tiling import head_tile
from kvrelay.kernels.gpu.tiling import ceil_div, power_of_two


@triton.jit(do_not_specialize=["num_tokens"])
def _head_matmul_kernel(
    x_ptr,
    weight_ptr,
    out_ptr,
    num_tokens,
    HEADS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    REST: tl.constexpr,
    REST_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
    head, column_tile = tl.program_id(1), tl.program_id(0) % COLUMN_TILES
    tokens = tl.program_id(0) // COLUMN_TILES * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid, rows = tokens < num_tokens, tokens.to(tl.int64) * HEADS + head
    x_rows, out_rows = x_ptr + rows * (IN + REST), out_ptr + rows * (OUT + REST)
    weight_rows = weight_ptr + (head * OUT + columns) * IN

    out = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, IN, STEP):
        inputs = first + tl.arange(0, STEP)
        x = tl.load(x_rows + inputs[None, :], valid & (inputs[None, :] < IN), other=0.0)
        weight_mask = (columns < OUT) & (inputs[:, None] < IN)
        weight = tl.load(weight_rows + inputs[:, None], weight_mask, other=0.0)
        out = tl.dot(x, weight, out, input_precision="ieee")
    tl.store(out_rows + columns, out, valid & (columns < OUT))
    if REST:
        lanes = tl.arange(0, REST_LANES)[None, :]
        mask = valid & (lanes < REST) & (column_tile == 0)
        tl.store(out_rows + OUT + lanes, tl.load(x_rows + IN + lanes, mask), mask)


def head_linear(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads * (in + rest)] to [T, heads * (out + rest)]. matrices: [heads, out, in]."""
    assert matrices.is_contiguous()
    num_tokens, (heads, out_width, in_width) = x.shape[0], matrices.shape
    rest, tile = x.shape[1] // heads - in_width, head_tile(x.itemsize)
    out = x.new_empty((num_tokens, heads * (out_width + rest)))
    launch.launch(
        _head_matmul_kernel,
        (ceil_div(num_tokens, tile.rows) * ceil_div(out_width, tile.columns), heads),
        aligned(x),
        matrices,
        out,
        num_tokens,
        HEADS=heads,
        OUT=out_width,
        IN=in_width,
        REST=rest,
        REST_LANES=power_of_two(rest),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
