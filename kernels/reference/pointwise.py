"""The parts of a layer that treat each token alone, as pure functions that torch can compile."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [..., width]. weight: [width]."""
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * weight.float()).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x, residual: [T, hidden]. weight: [hidden]."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def norm_rotate(heads: Tensor, weight: Tensor | None, eps: float, angles: Tensor) -> Tensor:
    """heads: [T, H, head_dim]. weight: [head_dim]. angles: [T, head_dim], cosines then sines."""
    wide = heads.float()
    if weight is not None:
        wide = rms_norm(wide, weight, eps)
    low, high = wide.chunk(2, -1)
    cos, sin = angles[:, None].chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(heads.dtype)


def silu_mul(gate_up: Tensor) -> Tensor:
    """[T, 2 * width] to [T, width]."""
    gate, up = gate_up.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(gate_up.dtype)
