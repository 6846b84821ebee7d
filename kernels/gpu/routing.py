"""MoE routing: top-k experts, grouping tokens by expert, and the weighted sum of their outputs.

A token's assignment to its k-th expert is numbered token * per_token + k. Shapes and grids depend
on the number of tokens alone, and nothing is atomic, so the results repeat bit for bit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import ceil_div, power_of_two

_SCORES_PER_PROGRAM = 512
_ASSIGNMENTS_AT_ONCE = 1024
_SUMS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["padding_ptr"])
def _route_kernel(
    logits_ptr,
    padding_ptr,
    chosen_ptr,
    weights_ptr,
    num_tokens,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    K_LANES: tl.constexpr,
):
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, LANES)[None, :]
    ks = tl.arange(0, K_LANES)[None, :]
    mask = (tokens < num_tokens) & (experts < EXPERTS)
    sources = tokens
    if padding_ptr is not None:
        sources = tl.where(tl.load(padding_ptr + tokens, tokens < num_tokens, 0) >= 0, tokens, 0)
    logits = tl.load(logits_ptr + sources * EXPERTS + experts, mask, other=0.0)
    # -inf is for experts that cannot be chosen. Whatever the logits hold, NaN too, a token's
    # experts must exist and differ, as they index memory.
    remaining = tl.where(experts < EXPERTS, tl.where(logits > -3e38, logits, -3e38), float("-inf"))
    row_max = tl.max(remaining, 1, keep_dims=True)
    total = tl.sum(tl.exp(remaining - row_max), 1, keep_dims=True)
    chosen = tl.full((ROWS, K_LANES), 0, tl.int32)
    weights = tl.full((ROWS, K_LANES), 0.0, tl.float32)
    for k in range(PER_TOKEN):
        best = tl.max(remaining, 1, keep_dims=True)
        expert = tl.min(tl.where(remaining == best, experts, LANES), 1, keep_dims=True)
        remaining = tl.where(experts == expert, float("-inf"), remaining)
        chosen = tl.where(ks == k, expert, chosen)
        weights = tl.where(ks == k, tl.exp(best - row_max), weights)
    if NORMALISE:
        total = tl.sum(weights, 1, keep_dims=True)
    mask = (tokens < num_tokens) & (ks < PER_TOKEN)
    tl.store(chosen_ptr + tokens * PER_TOKEN + ks, chosen, mask)
    tl.store(weights_ptr + tokens * PER_TOKEN + ks, weights / total, mask)


def route(
    logits: Tensor, per_token: int, normalise: bool, padding_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `TensorKernels.route`, which gives the shapes."""
    num_tokens, experts = logits.shape
    chosen = logits.new_empty((num_tokens, per_token), dtype=torch.int32)
    weights = logits.new_empty((num_tokens, per_token))
    rows = max(1, _SCORES_PER_PROGRAM // power_of_two(experts))
    launch.launch(
        _route_kernel,
        (ceil_div(num_tokens, rows),),
        logits,
        padding_mask,
        chosen,
        weights,
        num_tokens,
        EXPERTS=experts,
        PER_TOKEN=per_token,
        NORMALISE=normalise,
        ROWS=rows,
        LANES=power_of_two(experts),
        K_LANES=power_of_two(per_token),
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
    )
    return chosen, weights


@dataclass(frozen=True, slots=True)
class Groups:
    per_token: int
    counts: Tensor  # [experts] int32
    assignments: Tensor  # [experts, T] int32: ascending for each expert, valid up to its count


@triton.jit(do_not_specialize=["num_tokens"])
def _group_kernel(
    chosen_ptr, counts_ptr, assignments_ptr, num_tokens, PER_TOKEN: tl.constexpr, STEP: tl.constexpr
):
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_tokens * PER_TOKEN, STEP):
        assignments = first + tl.arange(0, STEP)
        valid = assignments < num_tokens * PER_TOKEN
        mine = tl.load(chosen_ptr + assignments, valid, other=-1) == expert
        offsets = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(assignments_ptr + expert * num_tokens + offsets, assignments, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts_ptr + expert, count)


def group(chosen: Tensor, experts: int) -> Groups:
    """chosen: [T, per_token] int32, where no token has the same expert twice."""
    num_tokens, per_token = chosen.shape
    groups = Groups(per_token, chosen.new_empty(experts), chosen.new_empty((experts, num_tokens)))
    launch.launch(
        _group_kernel,
        (experts,),
        chosen,
        groups.counts,
        groups.assignments,
        num_tokens,
        PER_TOKEN=per_token,
        STEP=_ASSIGNMENTS_AT_ONCE,
    )
    return groups


@triton.jit(do_not_specialize=["num_tokens"])
def _combine_kernel(
    outputs_ptr,
    weights_ptr,
    out_ptr,
    num_tokens,
    HIDDEN: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (tokens < num_tokens) & (columns < HIDDEN)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for k in tl.static_range(PER_TOKEN):
        assignments = tokens * PER_TOKEN + k
        weight = tl.load(weights_ptr + assignments, tokens < num_tokens, other=0.0)
        total += weight * tl.load(outputs_ptr + assignments * HIDDEN + columns, mask, other=0.0)
    tl.store(out_ptr + tokens * HIDDEN + columns, total, mask)


def combine(outputs: Tensor, routing_weights: Tensor) -> Tensor:
    """Sum each token's expert outputs, with their routing weights.

    outputs: [T * per_token, hidden]. routing_weights: [T, per_token]. Returns [T, hidden].
    """
    (num_tokens, per_token), hidden = routing_weights.shape, outputs.shape[1]
    out = outputs.new_empty((num_tokens, hidden))
    columns = min(power_of_two(hidden), _SUMS_PER_PROGRAM)
    rows = _SUMS_PER_PROGRAM // columns
    launch.launch(
        _combine_kernel,
        (ceil_div(num_tokens, rows), ceil_div(hidden, columns)),
        outputs,
        routing_weights,
        out,
        num_tokens,
        HIDDEN=hidden,
        PER_TOKEN=per_token,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
    )
    return out
