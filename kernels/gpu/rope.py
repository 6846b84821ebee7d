"""QK-norm, RoPE and the KV write, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes, narrow
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two
from kvrelay.kernels.interface import Batch

# Pairs of elements for a program: two 16-byte loads for each thread of four warps.
_PAIRS = 1024


@triton.jit(
    do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"]
)
def _write_kv_kernel(
    qkv_ptr,
    q_norm_ptr,
    k_norm_ptr,
    rope_ptr,
    positions_ptr,
    slots_ptr,
    queries_ptr,
    cache_ptr,
    num_tokens,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    # A row is one head of one token: a query, a key or a value.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = rows // (HEADS + 2 * KV_HEADS)
    head = rows % (HEADS + 2 * KV_HEADS)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (token < num_tokens) & (columns < HALF)
    slot = tl.load(slots_ptr + token, token < num_tokens, other=-1)
    position = tl.load(positions_ptr + token, token < num_tokens, other=0)

    source = qkv_ptr + rows.to(tl.int64) * (2 * HALF) + columns
    raw_low = tl.load(source, mask, other=0.0)
    raw_high = tl.load(source + HALF, mask, other=0.0)
    angles = rope_ptr + tl.where(slot >= 0, position, 0).to(tl.int64) * (2 * HALF) + columns
    cos = tl.load(angles, mask, other=0.0)
    sin = tl.load(angles + HALF, mask, other=0.0)

    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if q_norm_ptr is not None:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + eps)
        low = low * scale * _norm_weight(q_norm_ptr, k_norm_ptr, head < HEADS, columns, HALF)
        high *= scale
        high *= _norm_weight(q_norm_ptr + HALF, k_norm_ptr + HALF, head < HEADS, columns, HALF)
    is_value = head >= HEADS + KV_HEADS
    out_low = tl.where(is_value, raw_low.to(tl.float32), low * cos - high * sin)
    out_high = tl.where(is_value, raw_high.to(tl.float32), high * cos + low * sin)

    query = queries_ptr + (token.to(tl.int64) * HEADS + head) * (2 * HALF) + columns
    tl.store(query, out_low, mask & (head < HEADS))
    tl.store(query + HALF, out_high, mask & (head < HEADS))

    # Value heads follow key heads in a block, as they do in qkv.
    cached_head = (slot // BLOCK_SIZE).to(tl.int64) * (2 * KV_HEADS) + (head - HEADS)
    cached = cache_ptr + (cached_head * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF) + columns
    is_cached = mask & (head >= HEADS) & (slot >= 0)
    tl.store(cached, narrow(out_low, cache_ptr.dtype.element_ty, HAS_FP8), is_cached)
    tl.store(cached + HALF, narrow(out_high, cache_ptr.dtype.element_ty, HAS_FP8), is_cached)


@triton.jit
def _norm_weight(q_norm_ptr, k_norm_ptr, is_query, columns, HALF: tl.constexpr):
    for_query = tl.load(q_norm_ptr + columns, columns < HALF, other=0.0)
    for_key = tl.load(k_norm_ptr + columns, columns < HALF, other=0.0)
    return tl.where(is_query, for_query, for_key).to(tl.float32)


def write_kv(
    qkv: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    rope: Tensor,
    cache: Tensor,
    batch: Batch,
    gpu: Gpu,
) -> Tensor:
    """As `TensorKernels.write_kv`, which gives the shapes."""
    _, _, kv_heads, block_size, head_dim = cache.shape
    num_tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((num_tokens, heads, head_dim))
    columns = power_of_two(head_dim // 2)
    rows = _PAIRS // columns
    launch.launch(
        _write_kv_kernel,
        (ceil_div(num_tokens * all_heads, rows),),
        qkv,
        q_norm,
        k_norm,
        rope,
        batch.positions,
        batch.slots,
        queries,
        as_bytes(cache),
        num_tokens,
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=block_size,
        ROWS=rows,
        COLUMNS=columns,
        HAS_FP8=gpu.has_fp8 and cache.dtype == torch.float8_e4m3fn,
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
        maxnreg=128,  # without this, ptxas spills on sm_80 to stay at 64 registers
    )
    return queries
