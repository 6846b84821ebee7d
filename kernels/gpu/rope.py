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
    do_not_specialize=["num_tokens"],
    do_not_specialize_on_alignment=["positions_ptr", "slots_ptr", "kv_scales_ptr"],
)
def _write_kv_kernel(
    qkv_ptr,
    q_norm_ptr,
    k_norm_ptr,
    rope_ptr,
    positions_ptr,
    slots_ptr,
    queries_ptr,
    cache_ptr,  # None if KV_HEADS is 0
    kv_scales_ptr,
    num_tokens,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,  # of the part of a head that rotates
    BLOCK_SIZE: tl.constexpr,
    V_NORM: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,  # 0 if all of a head rotates
    HAS_FP8: tl.constexpr,
):
    # A row is one head of one token: a query, a key or a value.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = rows // (HEADS + 2 * KV_HEADS)
    head = rows % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    slot = tl.load(slots_ptr + token, token < num_tokens, other=-1)
    position = tl.load(positions_ptr + token, token < num_tokens, other=0)
    if KEYS_AS_VALUES:
        rows -= (token + is_value.to(tl.int32)) * KV_HEADS

    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (token < num_tokens) & (columns < HALF)
    source = qkv_ptr + rows.to(tl.int64) * HEAD_DIM
    low = tl.load(source + columns, mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF + columns, mask, other=0.0).to(tl.float32)
    angles = rope_ptr + tl.where(slot >= 0, position, 0).to(tl.int64) * (2 * HALF) + columns
    cos = tl.load(angles, mask, other=0.0)
    sin = tl.load(angles + HALF, mask, other=0.0)
    squares = tl.sum(low * low + high * high, 1, keep_dims=True)
    if REST_COLUMNS:
        rest_columns = 2 * HALF + tl.arange(0, REST_COLUMNS)[None, :]
        rest_mask = (token < num_tokens) & (rest_columns < HEAD_DIM)
        rest = tl.load(source + rest_columns, rest_mask, other=0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1, keep_dims=True)

    scale = tl.rsqrt(squares / HEAD_DIM + eps)
    norms = (scale, is_query, is_value, q_norm_ptr, k_norm_ptr)
    low = _normalise(low, norms, columns, columns < HALF, V_NORM)
    high = _normalise(high, norms, HALF + columns, columns < HALF, V_NORM)
    low, high = (
        tl.where(is_value, low, low * cos - high * sin),
        tl.where(is_value, high, high * cos + low * sin),
    )

    query_ptrs = queries_ptr + (token.to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(query_ptrs + columns, low, mask & is_query)
    tl.store(query_ptrs + HALF + columns, high, mask & is_query)
    if REST_COLUMNS:
        rest = _normalise(rest, norms, rest_columns, rest_columns < HEAD_DIM, V_NORM)
        tl.store(query_ptrs + rest_columns, rest, rest_mask & is_query)
    if KV_HEADS:
        # Value heads follow key heads in a block, as they do in qkv.
        cached_head = (slot // BLOCK_SIZE).to(tl.int64) * (2 * KV_HEADS) + (head - HEADS)
        cached = cache_ptr + (cached_head * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM
        is_cached, part = (head >= HEADS) & (slot >= 0), is_value.to(tl.int32)
        store_kv(cached + columns, low, mask & is_cached, kv_scales_ptr, part, HAS_FP8)
        store_kv(cached + HALF + columns, high, mask & is_cached, kv_scales_ptr, part, HAS_FP8)
        if REST_COLUMNS:
            is_cached &= rest_mask
            store_kv(cached + rest_columns, rest, is_cached, kv_scales_ptr, part, HAS_FP8)


@triton.jit
def _normalise(x, norms, columns, in_head, V_NORM: tl.constexpr):
    """Some columns of the heads, each head with its own kind's norm, if that has one."""
    scale, is_query, is_value, q_norm_ptr, k_norm_ptr = norms
    normed = x
    if q_norm_ptr is not None:
        for_query = tl.load(q_norm_ptr + columns, in_head, other=0.0).to(tl.float32)
        for_key = tl.load(k_norm_ptr + columns, in_head, other=0.0).to(tl.float32)
        normed = x * scale * tl.where(is_query, for_query, for_key)
    return tl.where(is_value, x * scale if V_NORM else x, normed)


@triton.jit
def store_kv(cached, x, mask, kv_scales_ptr, part, HAS_FP8: tl.constexpr):
    """Round float32 keys (part 0) or values (part 1) into a cache."""
    if kv_scales_ptr is not None:
        x = x / tl.load(kv_scales_ptr + part)
    tl.store(cached, narrow(x, cached.dtype.element_ty, HAS_FP8), mask)


def write_kv(
    qkv: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    rope: Tensor,
    cache: Tensor | None,
    batch: Batch,
    gpu: Gpu,
    *,
    v_norm: bool = False,
    keys_as_values: bool = False,
    kv_scales: Tensor | None = None,
) -> Tensor:
    """As `TensorKernels.write_kv`, but qkv is [T, all heads, head_dim].

    With no cache, all the heads are queries.
    """
    num_tokens, all_heads, head_dim = qkv.shape
    kv_heads, block_size = (0, 0) if cache is None else cache.shape[2:4]
    heads = all_heads - (1 if keys_as_values else 2) * kv_heads
    queries = qkv.new_empty((num_tokens, heads, head_dim))
    half, rest = rope.shape[1] // 2, head_dim - rope.shape[1]
    rows = _PAIRS // power_of_two(ceil_div(head_dim, 2))
    launch.launch(
        _write_kv_kernel,
        (ceil_div(num_tokens * (heads + 2 * kv_heads), rows),),
        qkv,
        q_norm,
        k_norm,
        rope,
        batch.positions,
        batch.slots,
        queries,
        None if cache is None else as_bytes(cache),
        kv_scales,
        num_tokens,
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_SIZE=block_size,
        V_NORM=v_norm,
        KEYS_AS_VALUES=keys_as_values,
        ROWS=rows,
        COLUMNS=power_of_two(half),
        REST_COLUMNS=rest and power_of_two(rest),
        HAS_FP8=gpu.has_fp8 and cache is not None and cache.dtype == torch.float8_e4m3fn,
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
        # Without a limit, ptxas spills on sm_80 to stay at 64 registers.
        maxnreg=255 if rest else 128,
    )
    return queries
