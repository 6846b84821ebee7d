"""Matmuls with weights that may be in 8 bits, and a mixture of experts made of them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import ACTIVATION_GROUP, FP8_MAX, Matrix
from kvrelay.kernels.reference.pointwise import silu_mul

_WEIGHTS_AT_ONCE = 1 << 22  # widened to float32


def select(matrix: Matrix, index: slice | Tensor) -> Tensor:
    """Rows of a matrix, in float32 if it is in 8 bits."""
    if isinstance(matrix, Tensor):
        return matrix[index]
    rows = matrix.values[index].float()
    rows.view(len(rows), -1, matrix.group).mul_(matrix.scales[index][..., None])
    return rows


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x: [T, in]. weight: [out, in]. bias: [out]. Returns [T, out] in `dtype`."""
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias).to(dtype)
    out_width, in_width = weight.shape
    wide, out = x.float(), x.new_empty((len(x), out_width), dtype=dtype)
    parts = wide.split(ACTIVATION_GROUP, 1) if weight.int8_inputs else ()
    groups = [quantize(part, torch.int8) for part in parts]
    step = max(1, _WEIGHTS_AT_ONCE // in_width)
    for first in range(0, out_width, step):
        rows = slice(first, first + step)
        shift = None if bias is None else bias[rows].float()
        if weight.int8_inputs:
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


def route(logits: Tensor, per_token: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """As `TensorKernels.route`, which gives the shapes."""
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :per_token]
    routing_weights = logits.softmax(1).gather(1, chosen)
    if normalise:
        routing_weights /= routing_weights.sum(1, keepdim=True)
    return chosen.int(), routing_weights


def mix_experts(
    x: Tensor, chosen: Tensor, routing_weights: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    """As `TensorKernels.mix_experts`, which gives the shapes."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        inner = silu_mul(linear(x[tokens], _expert(gate_up, expert), None, x.dtype))
        output = linear(inner, _expert(down, expert), None, x.dtype)
        total[tokens] += routing_weights[tokens, places, None] * output
    return total.to(x.dtype)


def _expert(stack: Matrix, index: int) -> Matrix:
    if isinstance(stack, Tensor):
        return stack[index]
    return replace(stack, values=stack.values[index], scales=stack.scales[index])
