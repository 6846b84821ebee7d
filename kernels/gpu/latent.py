"""The norm, RoPE and write of a latent key, and RoPE of its queries, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import as_bytes
from kvrelay.kernels.gpu.rope import store_kv
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two
from kvrelay.kernels.interface import Batch

_KEYS_PER_PROGRAM = 8
_QUERIES_PER_PROGRAM = 32


@triton.jit(
    do_not_specialize=["num_tokens"],
    do_not_specialize_on_alignment=["positions_ptr", "slots_ptr", "kv_scales_ptr"],
)
def _write_latent_kernel(
    queries_ptr,
    latent_ptr,
    norm_ptr,
    rope_ptr,
    positions_ptr,
    slots_ptr,
    cache_ptr,
    kv_scales_ptr,
    num_tokens,
    eps,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,  # of the part that rotates
    INTERLEAVED: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """The first programs take keys. The others take queries, of which only the ends are touched."""
    WIDTH: tl.constexpr = RANK + 2 * HALF
    program = tl.program_id(0).to(tl.int64)
    key_programs = (num_tokens + KEYS - 1) // KEYS
    batch = (rope_ptr, positions_ptr, slots_ptr, num_tokens)
    if program < key_programs:
        tokens = program * KEYS + tl.arange(0, KEYS)[:, None]
        slots = tl.load(slots_ptr + tokens, tokens < num_tokens, other=-1)
        # With one head and no values, a slot is a row of the cache.
        source, cached = latent_ptr + tokens * WIDTH, cache_ptr + slots.to(tl.int64) * WIDTH
        columns = tl.arange(0, COLUMNS)[None, :]
        mask = (slots >= 0) & (columns < RANK)
        x = tl.load(source + columns, mask, other=0.0).to(tl.float32)
        weight = tl.load(norm_ptr + columns, columns < RANK, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / RANK + eps)
        store_kv(cached + columns, x * scale * weight, mask, kv_scales_ptr, 0, HAS_FP8)
        _rotate(
            source + RANK, cached + RANK, kv_scales_ptr, tokens, batch,
            HALF, INTERLEAVED, KEYS, PAIRS, HAS_FP8,
        )  # fmt: skip
    else:
        rows = (program - key_programs) * QUERIES + tl.arange(0, QUERIES)[:, None]
        ends = queries_ptr + rows * WIDTH + RANK
        _rotate(ends, ends, None, rows // HEADS, batch, HALF, INTERLEAVED, QUERIES, PAIRS, False)


@triton.jit
def _rotate(
    source,  # [ROWS, 1], as are target and tokens
    target,
    kv_scales_ptr,
    tokens,
    batch,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Padding is left alone."""
    rope_ptr, positions_ptr, slots_ptr, num_tokens = batch
    real = tl.load(slots_ptr + tokens, tokens < num_tokens, other=-1) >= 0
    position = tl.load(positions_ptr + tokens, real, other=0).to(tl.int64)
    pairs = tl.arange(0, PAIRS)[None, :]
    mask = real & (pairs < HALF)
    cos = tl.load(rope_ptr + position * (2 * HALF) + pairs, mask)
    sin = tl.load(rope_ptr + position * (2 * HALF) + HALF + pairs, mask)
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        in_head = real & (columns < 2 * HALF)
        x = tl.load(source + columns, in_head).to(tl.float32)
        low, high = tl.split(tl.reshape(x, (ROWS, PAIRS, 2)))
        x = tl.reshape(tl.join(low * cos - high * sin, high * cos + low * sin), (ROWS, 2 * PAIRS))
        store_kv(target + columns, x, in_head, kv_scales_ptr, 0, HAS_FP8)
    else:
        low = tl.load(source + pairs, mask).to(tl.float32)
        high = tl.load(source + HALF + pairs, mask).to(tl.float32)
        store_kv(target + pairs, low * cos - high * sin, mask, kv_scales_ptr, 0, HAS_FP8)
        store_kv(target + HALF + pairs, high * cos + low * sin, mask, kv_scales_ptr, 0, HAS_FP8)


def write_latent(
    queries: Tensor,
    latent: Tensor,
    norm: Tensor,
    eps: float,
    rope: Tensor,
    cache: Tensor,
    batch: Batch,
    gpu: Gpu,
    *,
    interleaved: bool,
    kv_scales: Tensor | None,
) -> Tensor:
    """As `TensorKernels.write_latent`, which gives the shapes. The queries rotate in place."""
    (num_tokens, heads, _), half = queries.shape, rope.shape[1] // 2
    key_programs = ceil_div(num_tokens, _KEYS_PER_PROGRAM)
    launch.launch(
        _write_latent_kernel,
        (key_programs + ceil_div(num_tokens * heads, _QUERIES_PER_PROGRAM),),
        queries,
        latent,
        norm,
        rope,
        batch.positions,
        batch.slots,
        as_bytes(cache),
        kv_scales,
        num_tokens,
        eps,
        HEADS=heads,
        RANK=len(norm),
        HALF=half,
        INTERLEAVED=interleaved,
        KEYS=_KEYS_PER_PROGRAM,
        QUERIES=_QUERIES_PER_PROGRAM,
        COLUMNS=power_of_two(len(norm)),
        PAIRS=power_of_two(half),
        HAS_FP8=gpu.has_fp8 and cache.dtype == torch.float8_e4m3fn,
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
        maxnreg=128,
    )
    return queries
