"""Attention's loop over a sequence's paged KV."""

import triton
import triton.language as tl

from kvrelay.kernels.gpu.fp8 import widen

# A row's running maximum before any key. With -inf, a tile outside the window would give NaN.
INITIAL_MAX = tl.constexpr(-1e38)


@triton.jit
def attend_keys(
    query,  # what `_attention_kernel` has packed
    softmax,  # (weighted, row_max, total)
    start,
    stop,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    MASKED: tl.constexpr,  # False promises whole tiles that every row sees
):
    """Fold keys start:stop into an online softmax, and return it.

    `start` is a multiple of KEYS. A tile that a row cannot see leaves that row's state unchanged
    bit for bit, so a row's result does not depend on which keys the other rows see.

    A VALUE_DIM below HEAD_DIM means a latent cache. A key's start is then
    the value too, and its end meets the queries' ends in a second product.
    """
    # queries: [rows, dims]. positions: [rows], the last key that each row may see.
    # oldest: the first key that any row sees. head_ptr: this KV head's keys in block 0.
    queries, query_ends, positions, oldest, scale, head_ptr, table_ptr = query
    # The sums of weight * value and of weights, where a weight is 2 ** (score - row_max).
    weighted, row_max, total = softmax
    LATENT: tl.constexpr = VALUE_DIM < HEAD_DIM
    PART: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM  # a block's keys, or its values
    dims = tl.arange(0, queries.shape[1])[None, :]
    steps = tl.arange(0, KEYS)
    for first in range(start, stop, KEYS):
        # The per-key offsets are the same in every tile, so the compiler hoists them.
        block_ptrs = table_ptr + first // BLOCK_SIZE + steps // BLOCK_SIZE
        if MASKED:
            # A slot past the end or behind the window may hold NaN, and 0 * NaN is NaN.
            written = steps < stop - first
            if WINDOW:
                written &= steps >= oldest - first
            blocks = tl.load(block_ptrs, written, other=0)
        else:
            written = tl.full((KEYS,), 1, tl.int1)
            blocks = tl.load(block_ptrs)
        in_block = steps % BLOCK_SIZE
        if BLOCK_SIZE > KEYS:
            in_block += first % BLOCK_SIZE
        block_offsets = blocks.to(tl.int64)[:, None] * (PART if LATENT else 2 * PART)
        key_ptrs = head_ptr + (in_block[:, None] * HEAD_DIM + dims) + block_offsets
        mask = written[:, None] & (dims < VALUE_DIM)
        keys = widen(tl.load(key_ptrs, mask, other=0), queries.dtype, HAS_FP8)
        if LATENT:
            values = keys
            if head_ptr.dtype.element_ty == tl.uint8:
                # Triton loads ahead only what it converts for one product. The modifier keeps it
                # from merging this load with the first, whose bytes are still in L2.
                values = tl.load(key_ptrs, mask, other=0, cache_modifier=".cg")
                values = widen(values, queries.dtype, HAS_FP8)
            ends = VALUE_DIM + tl.arange(0, query_ends.shape[1])[None, :]
            end_ptrs = head_ptr + (in_block[:, None] * HEAD_DIM + ends) + block_offsets
            key_ends = tl.load(end_ptrs, written[:, None] & (ends < HEAD_DIM), other=0)
            key_ends = widen(key_ends, queries.dtype, HAS_FP8)
            scores = tl.dot(query_ends, tl.trans(key_ends), input_precision="ieee")
            scores = tl.dot(queries, tl.trans(keys), scores, input_precision="ieee")
        else:
            values = widen(tl.load(key_ptrs + PART, mask, other=0), queries.dtype, HAS_FP8)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            visible = steps[None, :] <= (positions - first)[:, None]
            if WINDOW:
                visible &= steps[None, :] > (positions - first - WINDOW)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
        )
        row_max = new_max
    return weighted, row_max, total
