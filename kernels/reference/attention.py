"""Paged attention, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import FP8_MAX, Batch

# Queries attended at once. It bounds the scores of a long chunk where torch holds them all.
_QUERIES_AT_ONCE = 512


def write_kv(keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
    """keys, values: [T, kv_heads, head_dim]. slots: [T], where -1 writes nothing."""
    block_size = cache.shape[3]
    real = slots >= 0
    slots = slots[real]
    pairs = torch.stack((keys, values), 1)[real]
    if cache.dtype == torch.float8_e4m3fn:
        pairs = pairs.clamp(-FP8_MAX, FP8_MAX)
    cache[slots // block_size, :, :, slots % block_size] = pairs.to(cache.dtype)


def attend(queries: Tensor, cache: Tensor, batch: Batch, window: int = 0) -> Tensor:
    """queries: [T, heads, head_dim]. cache: [blocks, 2, kv_heads, block_size, head_dim]."""
    block_size = cache.shape[3]
    out = torch.zeros_like(queries)
    offsets, positions = batch.offsets.tolist(), batch.positions.tolist()
    for entry, row in enumerate(batch.rows.tolist()):
        if row < 0:
            continue
        start, end = offsets[entry], offsets[entry + 1]
        oldest = max(0, positions[start] + 1 - window) if window else 0
        seen = torch.arange(oldest, positions[end - 1] + 1, device=cache.device)
        blocks = batch.block_tables[row, seen // block_size]
        keys, values = cache[blocks, :, :, seen % block_size].permute(1, 2, 0, 3).float()
        for first in range(start, end, _QUERIES_AT_ONCE):
            part = slice(first, min(first + _QUERIES_AT_ONCE, end))
            age = batch.positions[part, None] - seen
            out[part] = functional.scaled_dot_product_attention(
                queries[part].transpose(0, 1)[None].float(),
                keys[None],
                values[None],
                attn_mask=(age >= 0) & (age < window) if window else age >= 0,
                enable_gqa=True,
            )[0].transpose(0, 1)
    return out
