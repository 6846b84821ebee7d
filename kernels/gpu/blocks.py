"""Copies of blocks, or of some of their heads, to and from a packed buffer in one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import ceil_div

_WORDS_PER_PROGRAM = 4096


# Links choose the heads and the buffer while a receive may be pending, when loading another
# kernel could deadlock. So nothing about either is compiled in.
@triton.jit(
    do_not_specialize=["pool_blocks", "first_head", "num_heads"],
    do_not_specialize_on_alignment=["packed_ptr", "blocks_ptr"],
)
def _copy_blocks_kernel(
    pool_ptr,
    packed_ptr,
    blocks_ptr,
    pool_blocks,
    first_head,
    num_heads,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_WORDS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WORDS: tl.constexpr,
    GATHER: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    half = words // HEAD_WORDS // num_heads  # a layer's keys, or its values
    head = first_head + words // HEAD_WORDS % num_heads
    mask = half < 2 * LAYERS
    layer_block = (half // 2).to(tl.int64) * pool_blocks + tl.load(blocks_ptr + index)
    pooled_head = (layer_block * 2 + half % 2) * KV_HEADS + head
    pooled = pool_ptr + pooled_head * HEAD_WORDS + words % HEAD_WORDS
    packed = packed_ptr + (index * num_heads * (2 * LAYERS * HEAD_WORDS) + words)
    packed = tl.multiple_of(packed, ALIGNMENT)
    if GATHER:
        tl.store(packed, tl.load(pooled, mask), mask)
    else:
        tl.store(pooled, tl.load(packed, mask), mask)


def copy_blocks(
    pool: Tensor, blocks: Tensor, packed: Tensor, heads: range | None, *, gather: bool
) -> None:
    """As `TensorKernels.gather_blocks`, which gives the shapes."""
    layers, pool_blocks, _, kv_heads, block_size, head_dim = pool.shape
    heads = range(kv_heads) if heads is None else heads
    head_bytes = block_size * head_dim * pool.itemsize
    row_bytes, alignment = 2 * layers * len(heads) * head_bytes, math.gcd(head_bytes, 16)
    assert heads.step == 1 and 0 <= heads.start < heads.stop <= kv_heads
    assert packed.shape == (len(blocks), row_bytes) and packed.is_contiguous()
    if len(blocks) == 0:
        return
    assert packed.data_ptr() % alignment == 0
    word = torch.int32 if head_bytes % 4 == 0 else torch.int16
    launch.launch(
        _copy_blocks_kernel,
        (len(blocks), ceil_div(row_bytes // word.itemsize, _WORDS_PER_PROGRAM)),
        pool.view(-1).view(word),
        packed.view(word),
        blocks,
        pool_blocks,
        heads.start,
        len(heads),
        LAYERS=layers,
        KV_HEADS=kv_heads,
        HEAD_WORDS=head_bytes // word.itemsize,
        ALIGNMENT=alignment,
        WORDS=_WORDS_PER_PROGRAM,
        GATHER=gather,
    )
