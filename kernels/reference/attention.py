"""Paged attention, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import FP8_MAX, Batch

# Queries attended at once. It bounds the scores of a long chunk where torch holds them all.
_QUERIES_AT_ONCE = 512


def write_kv(
    keys: Tensor,
    values: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    """keys, values: [T, kv_heads, head_dim]; a latent cache has no values. Slot -1 is skipped."""
    block_size = cache.shape[3]
    real = slots >= 0
    slots = slots[real]
    pairs = torch.stack((keys,) if values is None else (keys, values), 1)[real]
    if kv_scales is not None:
        pairs = pairs / kv_scales[: cache.shape[1], None, None]
    if cache.dtype == torch.float8_e4m3fn:
        pairs = pairs.clamp(-FP8_MAX, FP8_MAX)
    cache[slots // block_size, :, :, slots % block_size] = pairs.to(cache.dtype)


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    window: int = 0,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    latent_rank: int = 0,
) -> Tensor:
    """As `TensorKernels.attend`, which gives the shapes."""
    _, parts, _, block_size, head_dim = cache.shape
    out = queries.new_zeros((*queries.shape[:2], latent_rank or head_dim))
    scale = head_dim**-0.5 if scale is None else scale
    offsets, positions = batch.offsets.tolist(), batch.positions.tolist()
    for entry, row in enumerate(batch.rows.tolist()):
        if row < 0:
            continue
        start, end = offsets[entry], offsets[entry + 1]
        oldest = max(0, positions[start] + 1 - window) if window else 0
        seen = torch.arange(oldest, positions[end - 1] + 1, device=cache.device)
        blocks = batch.block_tables[row, seen // block_size]
        stored = cache[blocks, :, :, seen % block_size].permute(1, 2, 0, 3).float()
        if kv_scales is not None:
            stored = stored * kv_scales[:parts, None, None, None]
        keys, values = stored[0], stored[-1, ..., : out.shape[2]]
        for first in range(start, end, _QUERIES_AT_ONCE):
            part = slice(first, min(first + _QUERIES_AT_ONCE, end))
            age = batch.positions[part, None] - seen
            visible = (age >= 0) & (age < window) if window else age >= 0
            heads = queries[part].transpose(0, 1).float()
            out[part] = _average(heads, keys, values, visible, scale, sinks).transpose(0, 1)
    return out


def _average(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """queries, keys, values: [heads, tokens, width]. visible: [queries, keys]."""
    if sinks is None and keys.shape == values.shape:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )[0]
    scores = queries.unflatten(0, (len(keys), -1)).flatten(1, 2) @ keys.mT * scale
    scores = scores.view(len(queries), *visible.shape).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(visible), 1)), 2)
    weights = scores.softmax(2)[..., : keys.shape[1]]
    averages: Tensor = weights.reshape(len(keys), -1, keys.shape[1]) @ values
    return averages.view(*queries.shape[:2], -1)
