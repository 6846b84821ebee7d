"""Copies of whole blocks between the pool and a packed buffer, all layers in one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import ceil_div

_WORDS_PER_PROGRAM = 4096


@triton.jit(do_not_specialize=["pool_blocks"], do_not_specialize_on_alignment=["blocks_ptr"])
def _copy_blocks_kernel(
    pool_ptr,
    packed_ptr,
    blocks_ptr,
    pool_blocks,
    LAYERS: tl.constexpr,
    LAYER_WORDS: tl.constexpr,
    WORDS: tl.constexpr,
    GATHER: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    mask = words < LAYERS * LAYER_WORDS
    layer_block = (words // LAYER_WORDS).to(tl.int64) * pool_blocks + tl.load(blocks_ptr + index)
    pooled = pool_ptr + layer_block * LAYER_WORDS + words % LAYER_WORDS
    packed = packed_ptr + index * (LAYERS * LAYER_WORDS) + words
    if GATHER:
        tl.store(packed, tl.load(pooled, mask), mask)
    else:
        tl.store(pooled, tl.load(packed, mask), mask)


def copy_blocks(pool: Tensor, blocks: Tensor, packed: Tensor, *, gather: bool) -> None:
    """pool: [layers, blocks, ...]. blocks: [N] int32. packed: [N, block_bytes] uint8."""
    layers, pool_blocks, *block_shape = pool.shape
    layer_words = math.prod(block_shape) * pool.itemsize // 4
    assert packed.shape == (len(blocks), 4 * layers * layer_words) and packed.is_contiguous()
    if len(blocks) == 0:
        return
    launch.launch(
        _copy_blocks_kernel,
        (len(blocks), ceil_div(layers * layer_words, _WORDS_PER_PROGRAM)),
        pool.view(torch.int32),
        packed.view(torch.int32),
        blocks,
        pool_blocks,
        LAYERS=layers,
        LAYER_WORDS=layer_words,
        WORDS=_WORDS_PER_PROGRAM,
        GATHER=gather,
    )
