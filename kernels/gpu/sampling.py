"""Sampling in two launches, with no sort.

It uses the Gumbel-max trick: the winner is the token with the largest x + noise, where x is
logit / temperature. The first launch finds the winner of each chunk of a row. The second has one
program a row, which for a greedy or unfiltered row only takes the best of those winners.

Top-p's threshold is never computed. The noise is fixed, so the winner among a set of tokens is
also the winner of any subset that holds it. If the tokens above the winner weigh less than top_p,
it is the sample; if not, neither it nor anything below it can be, and the draw repeats above it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.noise import gumbel_noise, position_key
from kvrelay.kernels.gpu.shortlist import (
    GROUP,
    LARGEST,
    draw,
    kth_largest,
    load_x,
    make_shortlist,
    sanitised,
    survey,
)
from kvrelay.kernels.gpu.tiling import ceil_div, power_of_two
from kvrelay.kernels.interface import SamplingRows
from kvrelay.kernels.tensor_kernels import LEAST_TEMPERATURE

_CHUNK_GROUPS = tl.constexpr(16)
_CHUNK = tl.constexpr(_CHUNK_GROUPS.value * GROUP.value)
_LEAST_TEMPERATURE = tl.constexpr(LEAST_TEMPERATURE)
_SLICED = ("logits_ptr", "rows_ptr", "positions_ptr", "temperature_ptr", "top_k_ptr", "keys_ptr")


@triton.jit
def _load_chunk(logits_ptr, tokens, end, vocab):
    # The alignment is tested here, not by Triton, which would compile a kernel for each case.
    address = logits_ptr.to(tl.int64)
    if (address % 16 == 0) & (end <= vocab):
        aligned_ptr = tl.multiple_of((address // 16 * 16).to(logits_ptr.dtype), 16)
        logits = tl.load(aligned_ptr + tokens)
    else:
        logits = tl.load(logits_ptr + tokens, tokens < vocab, other=float("-inf"))
    return logits


@triton.jit(do_not_specialize=["stride", "vocab"], do_not_specialize_on_alignment=_SLICED)
def _reduce_chunks_kernel(
    logits_ptr,
    rows_ptr,
    positions_ptr,
    temperature_ptr,
    top_k_ptr,
    keys_ptr,
    group_max_ptr,  # [K, CHUNKS * _CHUNK_GROUPS]: each group's largest x
    summaries_ptr,  # [K, 3, CHUNKS]: the best x + noise, the largest x, and sum(exp(x - largest))
    winners_ptr,  # [K, CHUNKS]: the token with that best x + noise
    stride,
    vocab,
    CHUNKS: tl.constexpr,
):
    sample = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    groups = chunk * _CHUNK_GROUPS + tl.arange(0, _CHUNK_GROUPS)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits = _load_chunk(logits_ptr + sample * stride, tokens, (chunk + 1) * _CHUNK, vocab)
    row = tl.load(rows_ptr + sample)
    temperature = tl.load(temperature_ptr + row, row >= 0, other=0.0)
    summary_ptr = summaries_ptr + sample * (3 * CHUNKS) + chunk

    if temperature < _LEAST_TEMPERATURE:
        scores = sanitised(logits)
    else:
        scores = sanitised(tl.div_rn(logits, temperature))
        group_max = tl.max(scores, 1)
        tl.store(group_max_ptr + sample * (CHUNKS * _CHUNK_GROUPS) + groups, group_max)
        top_k = tl.load(top_k_ptr + row)
        # With top-k, only the few tokens that it keeps need a weight and noise.
        if (top_k <= 0) | (top_k >= vocab):
            chunk_max = tl.maximum(tl.max(group_max, 0), -LARGEST)
            tl.store(summary_ptr + CHUNKS, chunk_max)
            tl.store(summary_ptr + 2 * CHUNKS, tl.sum(tl.exp(scores - chunk_max)))
            key = position_key(tl.load(keys_ptr + row), tl.load(positions_ptr + sample))
            scores += gumbel_noise(key, tokens)
    best = tl.max(scores)
    tl.store(summary_ptr, best)
    tl.store(winners_ptr + sample * CHUNKS + chunk, tl.min(tl.where(scores == best, tokens, vocab)))


@triton.jit(
    do_not_specialize=["stride", "vocab"],
    do_not_specialize_on_alignment=(*_SLICED, "top_p_ptr", "min_p_ptr"),
)
def _choose_kernel(
    logits_ptr,
    rows_ptr,
    positions_ptr,
    temperature_ptr,
    top_k_ptr,
    keys_ptr,
    group_max_ptr,
    summaries_ptr,
    winners_ptr,
    stride,
    vocab,
    top_p_ptr,
    min_p_ptr,
    shortlist_ptr,  # [K, CHUNKS * _CHUNK_GROUPS]
    out_ptr,
    CHUNKS: tl.constexpr,
):
    GROUPS: tl.constexpr = CHUNKS * _CHUNK_GROUPS
    sample = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, CHUNKS)
    written = chunks * _CHUNK < vocab
    summary_ptrs = summaries_ptr + sample * (3 * CHUNKS) + chunks
    scores = tl.load(summary_ptrs, written, other=float("-inf"))
    winners = tl.load(winners_ptr + sample * CHUNKS + chunks, written, other=vocab)
    best = tl.max(scores, 0)
    token = tl.min(tl.where(scores == best, winners, vocab), 0)

    index = tl.load(rows_ptr + sample)
    temperature = tl.load(temperature_ptr + index, index >= 0, other=0.0)
    top_k = tl.load(top_k_ptr + index, index >= 0, other=0)
    top_p = tl.load(top_p_ptr + index, index >= 0, other=1.0)
    min_p = tl.load(min_p_ptr + index, index >= 0, other=0.0)
    has_top_k = (top_k > 0) & (top_k < vocab)
    filtered = has_top_k | (top_p < 1) | (min_p > 0)
    if filtered & (temperature >= _LEAST_TEMPERATURE) & (best >= -LARGEST):
        row = (logits_ptr + sample * stride, vocab, temperature, shortlist_ptr + sample * GROUPS)
        groups = tl.arange(0, GROUPS)
        group_max = tl.load(
            group_max_ptr + sample * GROUPS + groups, groups * GROUP < vocab, float("-inf")
        )
        row_max = tl.max(group_max, 0)
        if has_top_k:
            floor, mass = kth_largest(row, group_max, row_max, top_k)
            x = tl.full((), float("-inf"), tl.float32)  # the chunks' winners had no noise
        else:
            floor = tl.full((), -LARGEST, tl.float32)
            chunk_max = tl.load(summary_ptrs + CHUNKS, written, other=-LARGEST)
            chunk_masses = tl.load(summary_ptrs + 2 * CHUNKS, written, other=0.0)
            mass = tl.sum(chunk_masses * tl.exp(chunk_max - row_max), 0)
            x = load_x(row, token, token >= 0)
        floor = tl.maximum(floor, row_max + tl.log(tl.minimum(min_p, 1.0)))
        key = position_key(tl.load(keys_ptr + index), tl.load(positions_ptr + sample))
        token = _redraw_until_kept(row, group_max, row_max, key, token, x, floor, top_p, mass)
    tl.store(out_ptr + sample, token)


@triton.jit
def _redraw_until_kept(row, group_max, row_max, key, token, x, floor, top_p, mass):
    """Draw until top-p keeps the token. Each rejection raises `floor`; the largest x is kept."""
    pending = tl.full((), 1, tl.int1)
    while pending:
        if x < floor:
            token = draw(row, group_max, floor, key)
            x = load_x(row, token, token >= 0)
        pending = (top_p < 1) & (x < row_max)
        if pending:
            listed = make_shortlist(row, group_max > x)
            above = survey(row, listed, row_max, x, STRICT=True)
            pending = above[1] >= top_p * mass
            floor = above[2]
    return token


def sample(logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows) -> Tensor:
    """logits: [K, V] float32. rows, positions: [K] int32. Returns [K] int32."""
    count, vocab = logits.shape
    out = rows.new_empty(count)
    if count == 0:
        return out
    assert logits.stride(1) == 1 and logits.dtype == torch.float32
    chunks = ceil_div(vocab, _CHUNK.value)
    width = power_of_two(chunks)
    groups = width * _CHUNK_GROUPS.value
    shared = (
        logits,
        rows,
        positions,
        params.temperature,
        params.top_k,
        params.noise_key,
        logits.new_empty((count, groups)),
        logits.new_empty((count, 3, width)),
        rows.new_empty((count, width)),
        logits.stride(0),
        vocab,
    )
    launch.launch(_reduce_chunks_kernel, (count, chunks), *shared, CHUNKS=width)
    launch.launch(
        _choose_kernel,
        (count,),
        *shared,
        params.top_p,
        params.min_p,
        rows.new_empty((count, groups)),
        out,
        CHUNKS=width,
        num_warps=8,
        maxnreg=255,  # without this, ptxas may spill to stay at 128 registers
        # A multiply fused into a sum across lanes can round differently in each lane, and threads
        # that disagreed on a branch would miss each other at a barrier.
        enable_fp_fusion=False,
    )
    return out
