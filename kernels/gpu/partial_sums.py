"""The grouped matmul's inner loops: a tile's sum over its program's split of the inputs."""

import triton
import triton.language as tl

from kvrelay.kernels.gpu.four_bit import load_weights
from kvrelay.kernels.gpu.fp8 import widen


@triton.jit
def partial_sum(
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
                out = _wait_for(out)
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
def partial_sum_of_4_bits(
    codes_ptr,
    scales_ptr,
    expert,
    columns,  # [COLUMNS]: the matrix's rows, as they are stored
    in_matrix,  # [COLUMNS]
    x_ptrs,  # [ROWS]: the start of each row
    x_valid,  # [ROWS]
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    PER_WORD: tl.constexpr,
    THREAD_RUN: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    STEP: tl.constexpr,
):
    """[COLUMNS, ROWS] float32, without the matrix's row scales."""
    STEPS: tl.constexpr = (IN + STEP - 1) // STEP
    split_steps = (STEPS + tl.num_programs(1) - 1) // tl.num_programs(1)
    start = tl.program_id(1) * split_steps
    inputs = tl.arange(0, STEP)[:, None]
    x_ptrs = x_ptrs[None, :] + inputs
    out = tl.full((columns.shape[0], x_valid.shape[0]), 0.0, tl.float32)
    for step in range(start, tl.minimum(start + split_steps, STEPS)):
        mask = x_valid[None, :]
        if IN % STEP != 0:
            mask &= inputs < IN - step * STEP
        x = tl.load(x_ptrs + step * STEP, mask, other=0.0)
        weights = load_weights(
            codes_ptr, scales_ptr, expert, columns, in_matrix, step,
            x.dtype, OUT, IN, GROUP, FLOATS, PER_WORD, THREAD_RUN,
        )  # fmt: skip
        out = tl.dot(weights, x, out, input_precision="ieee")
        if WAIT_FOR_DOT:
            out = _wait_for(out)
    return out


@triton.jit
def _wait_for(sums):
    """Reading the sums waits for the wgmma that makes them.

    It reads upcast weights from registers asynchronously, and ptxas before 13.3 reuses those
    registers in the next step.
    """
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=False, pack=1
    )
