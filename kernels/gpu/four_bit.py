"""Unpacks 4-bit weights in registers, from the layout of `four_bit_layout`.

Every operation between a tile's loads and its `tl.dot` is elementwise or a view. Only then does
Triton load the words as the tensor cores' threads need them, and move no unpacked weight through
shared memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.four_bit_layout import STEP, PackedFourBit
from kvrelay.kernels.gpu.tiling import ceil_div
from kvrelay.kernels.interface import FourBit

_STEP = tl.constexpr(STEP)
_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_ROWS_PER_PROGRAM = 32


@triton.jit
def load_weights(
    codes_ptr,
    scales_ptr,
    expert,
    rows,  # [ROWS] int32
    valid,  # [ROWS]. The weights of the other rows are undefined
    step,
    dtype: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    PER_WORD: tl.constexpr,
    THREAD_RUN: tl.constexpr,
):
    """A step's weights without their rows' scales: [ROWS, STEP], finite past the last input."""
    SPAN: tl.constexpr = PER_WORD * GROUP
    SPANS: tl.constexpr = (IN + SPAN - 1) // SPAN
    BLOCKS: tl.constexpr = (IN + 31) // 32
    SHARING: tl.constexpr = min(SPAN & -SPAN, _STEP)  # such a run of inputs is within one span
    spans = (step * _STEP + tl.arange(0, _STEP // SHARING)[None, :] * SHARING) // SPAN
    blocks = step * (_STEP // 32) + tl.arange(0, _STEP // 32)[:, None, None]
    if IN // _STEP * _STEP < IN:
        spans, blocks = tl.minimum(spans, SPANS - 1), tl.minimum(blocks, BLOCKS - 1)
    scales_ptr += tl.cast(expert, tl.int64) * (SPANS * OUT)
    codes_ptr += tl.cast(expert, tl.int64) * (BLOCKS * OUT * 4)
    # Triton gives a product the layout of the last load, and that must be the codes'.
    scales = tl.load(scales_ptr + (spans * OUT + rows[:, None]), valid[:, None])
    # Blocks stay outermost in shared memory too, so that eight rows' words are in different banks.
    places = (blocks * OUT + rows[None, :, None]) * 4 + tl.arange(0, 4)
    words = tl.load(codes_ptr + places, valid[None, :, None])
    words = tl.reshape(tl.permute(words, (1, 0, 2)), (rows.shape[0], _STEP // 8))
    pairs = _interleave(words, words >> 8, 4)
    pairs = _interleave(pairs, pairs >> 4, 4 if THREAD_RUN == 2 else 1) & 0x000F000F

    # float32 activations get float16's bit patterns, which are then multiplied in float32.
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    if FLOATS:
        values, scales = _floats(pairs, scales, half, PER_WORD)
    else:
        values, scales = _integers(pairs, scales, half, dtype, PER_WORD)
    return values.to(dtype) * _for_each_input(scales.to(dtype))


@triton.jit
def _floats(pairs, scales, half: tl.constexpr, PER_WORD: tl.constexpr):
    """Move e2m1 codes and their scales into the bit fields of a `half`.

    A code then reads as its value times 2 ** -14 in float16, or 2 ** -126 in bfloat16, whose scales
    make up the difference. 0.5 is a subnormal, which 16-bit arithmetic does not flush.
    """
    if PER_WORD == 4:
        scales = tl.interleave(scales, scales >> 8)
    if half == tl.bfloat16:
        pairs = pairs * 0x1040 & -0x7E3F7E40  # two shifts, by 6 and 12, and 0x81C0 in each half
        scales = scales << 4 & 0x0FF00FF0 | 0x70007000
    else:
        pairs = (pairs << 9 | pairs << 12) & -0x71FF7200  # 0x8E00 in each half
        scales = scales << 7 & 0x7F807F80
    if PER_WORD == 1:
        scales = scales.to(tl.int16).to(half, bitcast=True)
    else:
        scales = _as_halves(scales, half)
    return _as_halves(pairs, half), scales


@triton.jit
def _integers(pairs, scales, half: tl.constexpr, dtype: tl.constexpr, PER_WORD: tl.constexpr):
    """Codes less their zeros, times 2 ** -9, and their scales.

    Read as a subnormal, a code is that many times 2 ** -133 in bfloat16 and 2 ** -24 in float16.
    """
    UP: tl.constexpr = 2.0**124 if half == tl.bfloat16 else 2.0**15
    codes = _as_halves(pairs, half)
    if PER_WORD == 2:
        offsets = tl.full(codes.shape, -8 * 2.0**-9, half)
        scales = _as_halves(scales, half)
    else:
        zeros = (scales & 31).to(tl.int16).to(half, bitcast=True)
        offsets = _for_each_input(zeros * tl.full(zeros.shape, -UP, half))
        if dtype == tl.float32:
            scales = (scales & -32).to(dtype, bitcast=True)
        else:
            scales = (scales >> 16).to(tl.int16).to(half, bitcast=True)
    return tl.fma(codes, tl.full(codes.shape, UP, half), offsets), scales


@triton.jit
def _interleave(first, second, RUN: tl.constexpr):
    """Two of [rows, n] to [rows, 2 * n], taking RUN columns from each in turn."""
    ROWS: tl.constexpr = first.shape[0]
    COUNT: tl.constexpr = first.shape[1]
    both = tl.reshape(tl.join(first, second), (ROWS, COUNT // RUN, RUN, 2))
    return tl.reshape(tl.permute(both, (0, 1, 3, 2)), (ROWS, 2 * COUNT))


@triton.jit
def _as_halves(words, half: tl.constexpr):
    """[rows, n] int32 to [rows, 2 * n]."""
    if _INTERPRETED:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    else:
        # ptxas drops this move, but would take the halves above apart and put them together again.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return tl.interleave(low, high).to(half, bitcast=True)


@triton.jit
def _for_each_input(x):
    """[rows, n] to [rows, STEP], with each number repeated."""
    ROWS: tl.constexpr = x.shape[0]
    COUNT: tl.constexpr = x.shape[1]
    wide = tl.broadcast_to(tl.reshape(x, (ROWS, COUNT, 1)), (ROWS, COUNT, _STEP // COUNT))
    return tl.reshape(wide, (ROWS, _STEP))


@triton.jit(do_not_specialize=["first_column"])
def _widen_4_bits_kernel(
    codes_ptr,
    scales_ptr,
    slab_ptr,
    first_column,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    PER_WORD: tl.constexpr,
    THREAD_RUN: tl.constexpr,
    SLAB: tl.constexpr,
    ROWS: tl.constexpr,
):
    STEPS: tl.constexpr = (IN + _STEP - 1) // _STEP
    expert, step = tl.program_id(1), tl.program_id(0) % STEPS
    places = tl.program_id(0) // STEPS * ROWS + tl.arange(0, ROWS)
    valid = (places < SLAB) & (first_column + places < OUT)
    weights = load_weights(
        codes_ptr, scales_ptr, expert, first_column + places, valid, step,
        slab_ptr.dtype.element_ty, OUT, IN, GROUP, FLOATS, PER_WORD, THREAD_RUN,
    )  # fmt: skip
    inputs = step * _STEP + tl.arange(0, _STEP)[None, :]
    starts = (expert.to(tl.int64) * SLAB + places[:, None]) * IN
    tl.store(slab_ptr + starts + inputs, weights, valid[:, None] & (inputs < IN))


def constants_of(matrix: PackedFourBit) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`."""
    return {
        "OUT": matrix.shape[-2],
        "IN": matrix.in_width,
        "GROUP": matrix.group,
        "FLOATS": matrix.floats,
        "PER_WORD": matrix.per_word,
        "THREAD_RUN": matrix.thread_run,
    }


def widen_slab(matrix: PackedFourBit, slab: Tensor, first_column: int) -> None:
    """As `operands.widen_slab`, but the groups' scales are applied, which leaves the rows'."""
    experts, columns, in_width = slab.shape
    launch.launch(
        _widen_4_bits_kernel,
        (ceil_div(columns, _ROWS_PER_PROGRAM) * ceil_div(in_width, STEP), experts),
        matrix.codes,
        matrix.scales,
        slab,
        first_column,
        **constants_of(matrix),
        SLAB=columns,
        ROWS=_ROWS_PER_PROGRAM,
    )


@triton.jit(
    do_not_specialize=["num_tokens", "first"], do_not_specialize_on_alignment=["tokens_ptr"]
)
def _embed_4_bits_kernel(
    tokens_ptr,
    codes_ptr,
    scales_ptr,
    row_scales_ptr,
    order_ptr,
    out_ptr,
    num_tokens,
    first,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    PER_WORD: tl.constexpr,
    THREAD_RUN: tl.constexpr,
    ROWS: tl.constexpr,
):
    places, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows = tl.maximum(tl.load(tokens_ptr + places, places < num_tokens, other=0), 0) - first
    held = (rows >= 0) & (rows < OUT)
    weights = load_weights(
        codes_ptr, scales_ptr, 0, rows, held, step,
        out_ptr.dtype.element_ty, OUT, IN, GROUP, FLOATS, PER_WORD, THREAD_RUN,
    )  # fmt: skip
    x = tl.where(held[:, None], weights * tl.load(row_scales_ptr + rows, held)[:, None], 0.0)
    columns = step * _STEP + tl.arange(0, _STEP)[None, :]
    mask = (places[:, None] < num_tokens) & (columns < IN)
    if order_ptr is not None:
        columns = tl.load(order_ptr + columns, columns < IN, other=0)
    tl.store(out_ptr + places.to(tl.int64)[:, None] * IN + columns, x, mask)


def embed(tokens: Tensor, embedding: FourBit, first: int, dtype: torch.dtype) -> Tensor:
    """As `TensorKernels.embed`, which gives the shapes."""
    assert isinstance(embedding, PackedFourBit)
    out = tokens.new_empty((len(tokens), embedding.in_width), dtype=dtype)
    launch.launch(
        _embed_4_bits_kernel,
        (ceil_div(len(tokens), _ROWS_PER_PROGRAM), ceil_div(embedding.in_width, STEP)),
        tokens,
        embedding.codes,
        embedding.scales,
        embedding.row_scales,
        embedding.order,
        out,
        len(tokens),
        first,
        **constants_of(embedding),
        ROWS=_ROWS_PER_PROGRAM,
    )
    return out
