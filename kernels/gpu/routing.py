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
from kvrelay.kernels.operations import Routing

_SCORES_PER_PROGRAM = 512
_ASSIGNMENTS_AT_ONCE = 1024
_SUMS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["padding_ptr"])
def _route_kernel(
    logits_ptr,
    padding_ptr,  # this and the next three may be None
    router_bias_ptr,
    selection_bias_ptr,
    expert_scales_ptr,
    chosen_ptr,
    weights_ptr,
    num_tokens,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,  # for the experts of one group
    K_LANES: tl.constexpr,
):
    MEMBERS: tl.constexpr = EXPERTS // GROUPS
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, GROUP_LANES * MEMBER_LANES)[None, :]
    experts = lanes // MEMBER_LANES * MEMBERS + lanes % MEMBER_LANES
    exists = (lanes % MEMBER_LANES < MEMBERS) & (lanes < GROUPS * MEMBER_LANES)
    sources = tokens
    if padding_ptr is not None:
        sources = tl.where(tl.load(padding_ptr + tokens, tokens < num_tokens, 0) >= 0, tokens, 0)
    mask = (tokens < num_tokens) & exists
    logits = tl.load(logits_ptr + sources * EXPERTS + experts, mask, other=0.0)
    if router_bias_ptr is not None:
        logits += tl.load(router_bias_ptr + experts, exists, other=0.0).to(tl.float32)
    keys = _rankable(logits, exists)  # the scores' order, with no ties where they round to 0 or 1
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-keys))
    else:
        scores = tl.exp(keys - tl.max(keys, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if selection_bias_ptr is not None:
        keys = _rankable(scores + tl.load(selection_bias_ptr + experts, exists, other=0.0), exists)
    elif GROUPS > 1:
        keys = _rankable(scores, exists)
    if GROUPS > 1:
        keys = _in_best_groups(keys, GROUPS, TOP_GROUPS, GROUP_LANES, MEMBER_LANES)

    ks = tl.arange(0, K_LANES)[None, :]
    chosen = tl.full((ROWS, K_LANES), 0, tl.int32)
    weights = tl.full((ROWS, K_LANES), 0.0, tl.float32)
    for k in range(PER_TOKEN):
        lane = _first_largest(keys, lanes, 1)
        keys = tl.where(lanes == lane, float("-inf"), keys)
        chosen = tl.where(ks == k, lane // MEMBER_LANES * MEMBERS + lane % MEMBER_LANES, chosen)
        score = tl.sum(tl.where(lanes == lane, scores, 0.0), 1, keep_dims=True)
        weights = tl.where(ks == k, score, weights)
    if NORMALISE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20  # sigmoids may all be 0
    weights *= SCALE
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + chosen)
    mask = (tokens < num_tokens) & (ks < PER_TOKEN)
    tl.store(chosen_ptr + tokens * PER_TOKEN + ks, chosen, mask)
    tl.store(weights_ptr + tokens * PER_TOKEN + ks, weights, mask)


@triton.jit
def _rankable(keys, exists):
    """-inf is for what cannot be chosen, and for nothing else.

    Whatever the logits hold, NaN too, a token's experts must exist and differ: they index memory.
    """
    return tl.where(exists, tl.where(keys > -3e38, keys, -3e38), float("-inf"))


@triton.jit
def _first_largest(keys, places, AXIS: tl.constexpr):
    is_largest = keys == tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(is_largest, places, keys.shape[AXIS]), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(
    keys,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
):
    """The keys, with -inf for the experts of the other groups."""
    ROWS: tl.constexpr = keys.shape[0]
    grouped = tl.reshape(keys, (ROWS, GROUP_LANES, MEMBER_LANES))
    members = tl.arange(0, MEMBER_LANES)[None, None, :]
    others = tl.where(members == _first_largest(grouped, members, 2), float("-inf"), grouped)
    groups = tl.arange(0, GROUP_LANES)[None, :]
    totals = _rankable(tl.max(grouped, 2) + tl.max(others, 2), groups < GROUPS)
    for _ in range(TOP_GROUPS):
        totals = tl.where(groups == _first_largest(totals, groups, 1), float("-inf"), totals)
    kept = tl.where(totals[:, :, None] == float("-inf"), grouped, float("-inf"))
    return tl.reshape(kept, (ROWS, GROUP_LANES * MEMBER_LANES))


def route(
    logits: Tensor,
    routing: Routing,
    padding_mask: Tensor | None = None,
    router_bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `TensorKernels.route`, which gives the shapes."""
    num_tokens, experts = logits.shape
    groups = routing.groups if routing.top_groups < routing.groups else 1
    top_groups, members = min(routing.top_groups, groups), experts // groups
    assert routing.per_token <= top_groups * members
    chosen = logits.new_empty((num_tokens, routing.per_token), dtype=torch.int32)
    weights = logits.new_empty((num_tokens, routing.per_token))
    rows = max(1, _SCORES_PER_PROGRAM // (power_of_two(groups) * power_of_two(members)))
    launch.launch(
        _route_kernel,
        (ceil_div(num_tokens, rows),),
        logits,
        padding_mask,
        router_bias,
        selection_bias,
        expert_scales,
        chosen,
        weights,
        num_tokens,
        EXPERTS=experts,
        PER_TOKEN=routing.per_token,
        NORMALISE=routing.normalise,
        SIGMOID=routing.sigmoid,
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        SCALE=float(routing.scale),
        ROWS=rows,
        GROUP_LANES=power_of_two(groups),
        MEMBER_LANES=power_of_two(members),
        K_LANES=power_of_two(routing.per_token),
        num_warps=1,  # so that the many reductions need no barrier
        enable_fp_fusion=False,  # so that all rows of a tile round the same way
    )
    return chosen, weights


@dataclass(frozen=True, slots=True)
class Groups:
    per_token: int
    chosen: Tensor  # [T, per_token] int32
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
    counts, assignments = chosen.new_empty(experts), chosen.new_empty((experts, num_tokens))
    launch.launch(
        _group_kernel,
        (experts,),
        chosen,
        counts,
        assignments,
        num_tokens,
        PER_TOKEN=per_token,
        STEP=_ASSIGNMENTS_AT_ONCE,
    )
    return Groups(per_token, chosen, counts, assignments)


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
