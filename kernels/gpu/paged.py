"""Attention's loop over a sequence's paged KV."""

import triton
import triton.language as tl

from kvrelay.kernels.gpu.fp8 import widen

# A row's running maximum before any key. With -inf, a tile outside the window would give NaN.
INITIAL_MAX = tl.constexpr(-1e38)


@triton.jit
def attend_keys(
    queries,  # [rows, DIMS]
    positions,  # [rows]: the last key that each row may see
    weighted,  # [rows, DIMS]: the sum of weight * value so far
    row_max,  # [rows]: the largest base-2 score so far; a weight is 2 ** (score - row_max)
    total,  # [rows]: the sum of weights so far
    head_ptr,  # this KV head's keys in block 0
    table_ptr,
    start,
    stop,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    MASKED: tl.constexpr,  # False promises whole tiles that every row sees
):
    """Fold keys start:stop into an online softmax.

    `start` is a multiple of KEYS. A tile that a row cannot see leaves that row's state unchanged
    bit for bit, so a row's result does not depend on which keys the other rows see.
    """
    VALUES: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM
    SCALE: tl.constexpr = 1.4426950408889634 * HEAD_DIM**-0.5
    dims = tl.arange(0, DIMS)[None, :]
    steps = tl.arange(0, KEYS)
    for first in range(start, stop, KEYS):
        # The per-key offsets are the same in every tile, so the compiler hoists them.
        block_ptrs = table_ptr + first // BLOCK_SIZE + steps // BLOCK_SIZE
        if MASKED:
            written = steps < stop - first
            blocks = tl.load(block_ptrs, written, other=0)
        else:
            written = tl.full((KEYS,), 1, tl.int1)
            blocks = tl.load(block_ptrs)
        in_block = steps % BLOCK_SIZE
        if BLOCK_SIZE > KEYS:
            in_block += first % BLOCK_SIZE
        key_ptrs = head_ptr + (in_block[:, None] * HEAD_DIM + dims)
        key_ptrs += blocks.to(tl.int64)[:, None] * (2 * VALUES)
        # A slot past the end may hold NaN, and 0 * NaN is NaN.
        mask = written[:, None] & (dims < HEAD_DIM)
        keys = widen(tl.load(key_ptrs, mask, other=0), queries.dtype, HAS_FP8)
        values = widen(tl.load(key_ptrs + VALUES, mask, other=0), queries.dtype, HAS_FP8)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            visible = steps[None, :] <= (positions - first)[:, None]
            if WINDOW:
                visible &= steps[None, :] > (positions - first - WINDOW)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
        )
        row_max = new_max
    return weighted, row_max, total
