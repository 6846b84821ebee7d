"""Matmuls with weights that may be in 8 or 4 bits, and a mixture of experts made of them."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import ACTIVATION_GROUP, FP8_MAX, FourBit, Matrix, Quantized
from kvrelay.kernels.operations import Glu, Routing
from kvrelay.kernels.reference.glu import join_halves
from kvrelay.kernels.tensor_kernels import SILU

_WEIGHTS_AT_ONCE = 1 << 22  # widened to float32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the codes from 8 on are their negatives


def select(matrix: Matrix, index: slice | Tensor) -> Tensor:
    """Rows of a matrix, in float32 if it is quantized. Column i meets input i."""
    if isinstance(matrix, Tensor):
        return matrix[index]
    if isinstance(matrix, FourBit):
        return _select_4_bits(matrix, index)
    rows = matrix.values[index].float()
    rows.view(len(rows), -1, matrix.group).mul_(matrix.scales[index][..., None])
    return rows


def _select_4_bits(matrix: FourBit, index: slice | Tensor) -> Tensor:
    pairs, scales = matrix.codes[index], matrix.scales[index]
    codes = torch.stack((pairs & 15, pairs >> 4), -1).view(*scales.shape, matrix.group)
    if matrix.floats:
        sizes = torch.tensor(_E2M1, dtype=torch.float32, device=codes.device)
        values = torch.cat((sizes, -sizes))[codes.int()]
    else:
        values = codes.float() - (8 if matrix.zeros is None else matrix.zeros[index][..., None])
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    rows = values.mul_(scales[..., None]).flatten(1)
    if matrix.row_scales is not None:
        rows *= matrix.row_scales[index][:, None]
    return rows if matrix.order is None else rows[:, matrix.order.argsort()]


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`."""
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias).to(dtype)
    out_width, in_width = weight.shape
    wide, out = x.float(), x.new_empty((len(x), out_width), dtype=dtype)
    in_int8 = isinstance(weight, Quantized) and weight.int8_inputs
    parts = wide.split(ACTIVATION_GROUP, 1) if in_int8 else ()
    groups = [quantize(part, torch.int8) for part in parts]
    step = max(1, _WEIGHTS_AT_ONCE // in_width)
    for first in range(0, out_width, step):
        rows = slice(first, first + step)
        shift = None if bias is None else bias[rows].float()
        if isinstance(weight, Quantized) and in_int8:
            sums = _int8_sums(groups, weight.values[rows]) * weight.scales[rows].T
            out[:, rows] = sums if shift is None else sums + shift
        else:
            out[:, rows] = functional.linear(wide, select(weight, rows), shift)
    return out


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x: [T, width] float32. Returns its values in int8 or e4m3, and their scales: [T, 1]."""
    # On a GPU, torch would multiply by the reciprocal of a divisor that is not a tensor.
    largest = x.new_full((), 127 if dtype == torch.int8 else FP8_MAX)
    scales = (x.abs().amax(1, keepdim=True) / largest).clamp(min=torch.finfo(x.dtype).tiny)
    scaled = x / scales
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales


def _int8_sums(groups: list[tuple[Tensor, Tensor]], values: Tensor) -> Tensor:
    """[T, out] float32, for values of [out, in]. A group's sum is below 2 ** 24, and so exact."""
    total = values.new_zeros((len(groups[0][0]), len(values)), dtype=torch.float32)
    for (inputs, scales), part in zip(groups, values.split(ACTIVATION_GROUP, 1), strict=True):
        total += functional.linear(inputs.float(), part.float()) * scales
    return total


def head_linear(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads * (in + rest)] to [T, heads * (out + rest)]. matrices: [heads, out, in]."""
    heads, _, in_width = matrices.shape
    inputs, rest = x.unflatten(1, (heads, -1)).tensor_split([in_width], 2)
    return torch.cat((torch.einsum("thi,hoi->tho", inputs, matrices), rest), 2).flatten(1)


def route(
    logits: Tensor,
    routing: Routing,
    padding_mask: Tensor | None = None,
    router_bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `TensorKernels.route`, which gives the shapes."""
    if padding_mask is not None:
        logits = logits.where(padding_mask[:, None] >= 0, logits[:1])
    if router_bias is not None:
        logits = logits + router_bias.float()
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    keys = scores if selection_bias is None else scores + selection_bias
    if routing.top_groups < routing.groups:
        grouped = keys.unflatten(1, (routing.groups, -1))
        losers = _ranked(grouped.topk(2).values.sum(2))[:, routing.top_groups :]
        keys = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    elif selection_bias is None:
        keys = logits  # the same order, with no ties where scores round to 0 or 1
    chosen = _ranked(keys.flatten(1))[:, : routing.per_token]
    routing_weights = scores.gather(1, chosen)
    if routing.normalise:
        routing_weights /= routing_weights.sum(1, keepdim=True) + 1e-20  # sigmoids may all be 0
    routing_weights *= routing.scale
    if expert_scales is not None:
        routing_weights *= expert_scales[chosen]
    return chosen.int(), routing_weights


def _ranked(keys: Tensor) -> Tensor:
    """Each row's places, the largest key's first and the lowest among equals."""
    return keys.argsort(dim=1, descending=True, stable=True)


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    routing_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    glu: Glu = SILU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """As `TensorKernels.mix_experts`, which gives the shapes."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        weight, bias = one_expert(gate_up, expert), one_expert(gate_up_bias, expert)
        inner = join_halves(linear(x[tokens], weight, bias, x.dtype), glu)
        output = linear(inner, one_expert(down, expert), one_expert(down_bias, expert), x.dtype)
        total[tokens] += routing_weights[tokens, places, None] * output
    return total.to(x.dtype)


def one_expert(stack: Any, index: int) -> Any:
    """One expert's part of a tensor, or of every tensor of a quantized matrix."""
    if isinstance(stack, Quantized | FourBit):
        parts = {one.name: one_expert(getattr(stack, one.name), index) for one in fields(stack)}
        return replace(stack, **parts)
    return stack[index] if isinstance(stack, Tensor) else stack
