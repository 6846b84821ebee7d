"""The parts of a layer that treat each token alone, as pure functions that torch can compile."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """x: [..., width]. weight: [width]."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed if weight is None else normed * weight.float()).to(x.dtype)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """x, residual: [T, hidden]. weight: [hidden]."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def norm_rotate(heads: Tensor, weight: Tensor | None, eps: float, angles: Tensor) -> Tensor:
    """heads: [T, H, head_dim]. weight: [head_dim]. angles: [T, width], cosines then sines."""
    wide = heads.float()
    if weight is not None:
        wide = rms_norm(wide, weight, eps)
    low, high = wide[..., : angles.shape[1]].chunk(2, -1)
    cos, sin = angles[:, None].chunk(2, -1)
    rest = wide[..., angles.shape[1] :]
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(heads.dtype)


def rotate_ends(heads: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotate each head's last `width`. heads: [T, H, head_dim] float32. angles: [T, width]."""
    rest, ends = heads.tensor_split((-angles.shape[1],), -1)
    low, high = (ends[..., ::2], ends[..., 1::2]) if interleaved else ends.chunk(2, -1)
    cos, sin = angles[:, None].chunk(2, -1)
    pairs = torch.stack((low * cos - high * sin, high * cos + low * sin), -1 if interleaved else -2)
    return torch.cat((rest, pairs.flatten(-2)), -1)


def activate(x: Tensor, activation: str) -> Tensor:
    return x.sigmoid() if activation == "sigmoid" else functional.gelu(x, approximate="tanh")
