"""What surrounds the experts' products: choosing experts, grouping by expert, and the last sum.

A choice is numbered token * per_token + its place among the token's own. Shapes and grids depend
on the count of tokens alone, and nothing is atomic, so the results repeat bit for bit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import ceil_div, power_of_two

_SCORES_PER_PROGRAM = 512
_CHOICES_AT_ONCE = 1024
_SUMS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["marks_ptr"])
def _route_kernel(
    logits_ptr,
    marks_ptr,
    chosen_ptr,
    shares_ptr,
    num_tokens,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    PLACES: tl.constexpr,
):
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, LANES)[None, :]
    places = tl.arange(0, PLACES)[None, :]
    mask = (tokens < num_tokens) & (experts < EXPERTS)
    sources = tokens
    if marks_ptr is not None:
        sources = tl.where(tl.load(marks_ptr + tokens, tokens < num_tokens, 0) >= 0, tokens, 0)
    logits = tl.load(logits_ptr + sources * EXPERTS + experts, mask, other=0.0)
    # -inf marks those that cannot be chosen. Whatever the logits hold, NaN too, a token's
    # experts must exist and differ, as they index memory.
    left = tl.where(experts < EXPERTS, tl.where(logits > -3e38, logits, -3e38), float("-inf"))
    peak = tl.max(left, 1, keep_dims=True)
    total = tl.sum(tl.exp(left - peak), 1, keep_dims=True)
    chosen = tl.full((ROWS, PLACES), 0, tl.int32)
    shares = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for place in range(PER_TOKEN):
        best = tl.max(left, 1, keep_dims=True)
        expert = tl.min(tl.where(left == best, experts, LANES), 1, keep_dims=True)
        left = tl.where(experts == expert, float("-inf"), left)
        chosen = tl.where(places == place, expert, chosen)
        shares = tl.where(places == place, tl.exp(best - peak), shares)
    if NORMALISE:
        total = tl.sum(shares, 1, keep_dims=True)
    mask = (tokens < num_tokens) & (places < PER_TOKEN)
    tl.store(chosen_ptr + tokens * PER_TOKEN + places, chosen, mask)
    tl.store(shares_ptr + tokens * PER_TOKEN + places, shares / total, mask)


def route(
    logits: Tensor, per_token: int, normalise: bool, marks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `Operations.route`, which gives the shapes."""
    num_tokens, experts = logits.shape
    chosen = logits.new_empty((num_tokens, per_token), dtype=torch.int32)
    shares = logits.new_empty((num_tokens, per_token))
    rows = max(1, _SCORES_PER_PROGRAM // power_of_two(experts))
    launch.launch(
        _route_kernel,
        (ceil_div(num_tokens, rows),),
        logits,
        marks,
        chosen,
        shares,
        num_tokens,
        EXPERTS=experts,
        PER_TOKEN=per_token,
        NORMALISE=normalise,
        ROWS=rows,
        LANES=power_of_two(experts),
        PLACES=power_of_two(per_token),
        enable_fp_fusion=False,  # so that every row of a tile rounds alike
    )
    return chosen, shares


@dataclass(frozen=True, slots=True)
class Groups:
    per_token: int
    counts: Tensor  # [experts] int32
    members: Tensor  # [experts, T] int32: each expert's choices, ascending, as far as its count


@triton.jit(do_not_specialize=["num_tokens"])
def _group_kernel(
    chosen_ptr, counts_ptr, members_ptr, num_tokens, PER_TOKEN: tl.constexpr, STEP: tl.constexpr
):
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_tokens * PER_TOKEN, STEP):
        choices = first + tl.arange(0, STEP)
        mine = tl.load(chosen_ptr + choices, choices < num_tokens * PER_TOKEN, other=-1) == expert
        places = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members_ptr + expert * num_tokens + places, choices, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts_ptr + expert, count)


def group(chosen: Tensor, experts: int) -> Groups:
    """chosen: [T, per_token] int32, with no expert twice in a row."""
    num_tokens, per_token = chosen.shape
    groups = Groups(per_token, chosen.new_empty(experts), chosen.new_empty((experts, num_tokens)))
    launch.launch(
        _group_kernel,
        (experts,),
        chosen,
        groups.counts,
        groups.members,
        num_tokens,
        PER_TOKEN=per_token,
        STEP=_CHOICES_AT_ONCE,
    )
    return groups


@triton.jit(do_not_specialize=["num_tokens"])
def _combine_kernel(
    outputs_ptr,
    shares_ptr,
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
    for place in tl.static_range(PER_TOKEN):
        choices = tokens * PER_TOKEN + place
        share = tl.load(shares_ptr + choices, tokens < num_tokens, other=0.0)
        total += share * tl.load(outputs_ptr + choices * HIDDEN + columns, mask, other=0.0)
    tl.store(out_ptr + tokens * HIDDEN + columns, total, mask)


def combine(outputs: Tensor, shares: Tensor) -> Tensor:
    """outputs: [choices, hidden]. shares: [T, per_token]. Returns their weighted sums, by token."""
    (num_tokens, per_token), hidden = shares.shape, outputs.shape[1]
    out = outputs.new_empty((num_tokens, hidden))
    columns = min(power_of_two(hidden), _SUMS_PER_PROGRAM)
    rows = _SUMS_PER_PROGRAM // columns
    launch.launch(
        _combine_kernel,
        (ceil_div(num_tokens, rows), ceil_div(hidden, columns)),
        outputs,
        shares,
        out,
        num_tokens,
        HIDDEN=hidden,
        PER_TOKEN=per_token,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=False,  # so that every row of a tile rounds alike
    )
    return out
