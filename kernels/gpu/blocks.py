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
    PARTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_WORDS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WORDS: tl.constexpr,
    GATHER: tl.constexpr,
):
    pieces = (num_heads * (PARTS * LAYERS * HEAD_WORDS) + WORDS - 1) // WORDS
    index = (tl.program_id(0) // pieces).to(tl.int64)
    words = tl.program_id(0) % pieces * WORDS + tl.arange(0, WORDS)
    part = words // HEAD_WORDS // num_heads  # a layer's keys, its values, or its state
    head = first_head + words // HEAD_WORDS % num_heads
    mask = part < PARTS * LAYERS
    layer_block = (part // PARTS).to(tl.int64) * pool_blocks + tl.load(blocks_ptr + index)
    pooled_head = (layer_block * PARTS + part % PARTS) * KV_HEADS + head
    pooled = pool_ptr + pooled_head * HEAD_WORDS + words % HEAD_WORDS
    packed = packed_ptr + (index * num_heads * (PARTS * LAYERS * HEAD_WORDS) + words)
    packed = tl.multiple_of(packed, ALIGNMENT)
    if GATHER:
        tl.store(packed, tl.load(pooled, mask), mask)
    else:
        tl.store(pooled, tl.load(packed, mask), mask)


def copy_blocks(
    pool: Tensor, blocks: Tensor, packed: Tensor, heads: range | None, *, gather: bool
) -> None:
    """As `TensorKernels.gather_blocks`, which gives the shapes."""
    layers, pool_blocks, parts, kv_heads, block_size, head_dim = pool.shape
    heads = range(kv_heads) if heads is None else heads
    head_bytes = block_size * head_dim * pool.itemsize
    row_bytes, alignment = parts * layers * len(heads) * head_bytes, math.gcd(head_bytes, 16)
    assert heads.step == 1 and 0 <= heads.start < heads.stop <= kv_heads
    assert packed.shape == (len(blocks), row_bytes) and packed.is_contiguous()
    if len(blocks) == 0:
        return
    assert packed.data_ptr() % alignment == 0
    word = {4: torch.int32, 2: torch.int16, 1: torch.uint8}[math.gcd(head_bytes, 4)]
    row_words = row_bytes // word.itemsize
    # A recurrent state is hundreds of megabytes, and a grid's second axis ends at 65,535.
    pieces = ceil_div(row_words, _WORDS_PER_PROGRAM)
    assert row_words + _WORDS_PER_PROGRAM < 2**31
    launch.launch(
        _copy_blocks_kernel,
        (len(blocks) * pieces,),
        pool.view(-1).view(word),
        packed.view(word),
        blocks,
        pool_blocks,
        heads.start,
        len(heads),
        LAYERS=layers,
        PARTS=parts,
        KV_HEADS=kv_heads,
        HEAD_WORDS=head_bytes // word.itemsize,
        ALIGNMENT=alignment,
        WORDS=_WORDS_PER_PROGRAM,
        GATHER=gather,
    )
