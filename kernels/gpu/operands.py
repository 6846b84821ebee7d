"""Passes that prepare a matmul's operands: quantizing or ordering inputs, and widening weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes, narrow, widen
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two
from kvrelay.kernels.interface import FP8_MAX

_ELEMENTS = 4096  # that a program converts at a time: 16 for each thread of eight warps
_LEAST_SCALE = tl.constexpr(2.0**-126)  # the least normal float32, so that zeros stay zeros


@triton.jit(do_not_specialize=["num_groups"])
def _quantize_kernel(
    x_ptr,
    values_ptr,
    scales_ptr,
    num_groups,  # of all tokens
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    groups = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    starts = (groups // GROUPS).to(tl.int64) * WIDTH + groups % GROUPS * GROUP
    lanes = tl.arange(0, LANES)[None, :]
    in_row = groups % GROUPS * GROUP + lanes
    # Magnitudes are compared as integers, where NaN is the largest. A float maximum would drop it,
    # and int8 has no NaN, so only the scale can carry it into the result.
    sizes = tl.full((ROWS, LANES), 0, tl.int32)
    for first in range(0, GROUP, LANES):
        mask = (groups < num_groups) & (first + in_row < WIDTH)
        x = tl.load(x_ptr + starts + first + lanes, mask, other=0.0).to(tl.float32)
        sizes = tl.maximum(sizes, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    size = tl.max(sizes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    # Triton's own division is approximate, and 16-bit inputs often fall on a tie.
    scales = tl.maximum(tl.div_rn(size, LARGEST), _LEAST_SCALE, tl.PropagateNan.ALL)
    tl.store(scales_ptr + groups, scales, groups < num_groups)
    for first in range(0, GROUP, LANES):
        mask = (groups < num_groups) & (first + in_row < WIDTH)
        x = tl.load(x_ptr + starts + first + lanes, mask, other=0.0).to(tl.float32)
        scaled = tl.div_rn(x, scales)
        if values_ptr.dtype.element_ty == tl.int8:
            # Near 1.5 * 2 ** 23 float32's spacing is 1, so the addition rounds, ties to even.
            values = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            values = narrow(scaled, tl.uint8, HAS_FP8)
        tl.store(values_ptr + starts + first + lanes, values, mask)


def quantize(x: Tensor, dtype: torch.dtype, group: int, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """x: [T, width]. Returns its values in int8 or e4m3, and their scales: [T, groups] float32.

    group: the values that share a scale, which is the width or a power of two.
    """
    num_tokens, width = x.shape
    assert group in (width, power_of_two(group))
    values = torch.empty_like(x, dtype=dtype)
    scales = x.new_empty((num_tokens, ceil_div(width, group)), dtype=torch.float32)
    lanes = min(power_of_two(group), _ELEMENTS)
    launch.launch(
        _quantize_kernel,
        (ceil_div(scales.numel(), _ELEMENTS // lanes),),
        x,
        as_bytes(values),
        scales,
        scales.numel(),
        WIDTH=width,
        GROUP=group,
        LARGEST=127.0 if dtype == torch.int8 else FP8_MAX,
        HAS_FP8=gpu.has_fp8 and dtype != torch.int8,
        ROWS=_ELEMENTS // lanes,
        LANES=lanes,
        num_warps=8,
    )
    return values, scales


@triton.jit
def _reorder_kernel(
    x_ptr,
    order_ptr,
    chosen_ptr,  # None, or each row's expert
    out_ptr,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,  # rows that are made from each of x's
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    if chosen_ptr is not None:
        order_ptr += tl.load(chosen_ptr + row) * WIDTH
    inputs = tl.load(order_ptr + columns, columns < WIDTH, other=0)
    x = tl.load(x_ptr + row // COPIES * WIDTH + inputs)
    tl.store(out_ptr + row * WIDTH + columns, x, columns < WIDTH)


def reorder(x: Tensor, order: Tensor, chosen: Tensor | None) -> Tensor:
    """Put the inputs in the order of a matrix's columns: see `FourBit.order`.

    With `chosen`, each expert has its own order, and the result has a row for each assignment.
    x has one for each token, or for each assignment.
    """
    rows, width = len(x) if chosen is None else chosen.numel(), x.shape[1]
    out, lanes = x.new_empty((rows, width)), min(power_of_two(width), 1024)
    launch.launch(
        _reorder_kernel,
        (rows, ceil_div(width, lanes)),
        x,
        order,
        chosen,
        out,
        WIDTH=width,
        COPIES=rows // len(x),
        LANES=lanes,
    )
    return out


@triton.jit
def weight_row(columns, OUT: tl.constexpr, GATED: tl.constexpr):
    """Gate and up rows are interleaved, so that one tile of columns holds both of a pair."""
    if GATED:
        columns = columns // 2 + columns % 2 * (OUT // 2)
    return columns.to(tl.int64)


@triton.jit(do_not_specialize=["first_column"])
def _widen_kernel(
    values_ptr,
    slab_ptr,
    first_column,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    SLAB: tl.constexpr,
    GATED: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (IN + LANES - 1) // LANES
    expert = tl.program_id(1).to(tl.int64)
    places = tl.program_id(0) // ROW_TILES * ROWS + tl.arange(0, ROWS)[:, None]
    inputs = tl.program_id(0) % ROW_TILES * LANES + tl.arange(0, LANES)[None, :]
    mask = (places < SLAB) & (first_column + places < OUT) & (inputs < IN)
    rows = expert * OUT + weight_row(first_column + places, OUT, GATED)
    values = tl.load(values_ptr + rows * IN + inputs, mask, other=0)
    wide = widen(values, slab_ptr.dtype.element_ty, HAS_FP8)
    tl.store(slab_ptr + (expert * SLAB + places) * IN + inputs, wide, mask)


def widen_slab(values: Tensor, slab: Tensor, first_column: int, gated: bool, gpu: Gpu) -> None:
    """Convert the weights for a run of the result's columns, without their scales.

    values: [..., out, in] int8 or e4m3 codes. slab: [experts, columns, in], as in `weight_row`.
    """
    experts, columns, in_width = slab.shape
    lanes = min(power_of_two(in_width), 512)
    rows = _ELEMENTS // lanes
    launch.launch(
        _widen_kernel,
        (ceil_div(columns, rows) * ceil_div(in_width, lanes), experts),
        values,
        slab,
        first_column,
        OUT=values.shape[-2],
        IN=in_width,
        SLAB=columns,
        GATED=gated,
        HAS_FP8=gpu.has_fp8 and values.dtype == torch.uint8,
        ROWS=rows,
        LANES=lanes,
    )
