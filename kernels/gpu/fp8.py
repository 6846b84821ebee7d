"""Conversions to and from float8 e4m3, which the kernels hold as uint8.

Before sm_89 Triton refuses the type itself, and its interpreter rounds it wrongly. There, with
HAS_FP8 off, integer arithmetic gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.interface import FP8_MAX, Matrix

_MAX = tl.constexpr(FP8_MAX)


def as_bytes(tensor: Tensor) -> Tensor:
    """A tensor as the kernels take it: unchanged, unless it is in e4m3."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def unpack(matrix: Matrix) -> tuple[Tensor, Tensor | None, int]:
    """The values as the kernels take them, any scales, and the inputs that share a scale."""
    if isinstance(matrix, Tensor):
        return matrix, None, matrix.shape[-1]
    return as_bytes(matrix.values), matrix.scales, matrix.group


@triton.jit
def widen(stored, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """From e4m3 codes, int8 or `dtype` itself, to `dtype`. No value is rounded."""
    if stored.dtype != tl.uint8:
        wide = stored.to(dtype)
    elif HAS_FP8:
        wide = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # Sign, exponent and fraction move to their places in a float32, and a product then
        # corrects the exponent's bias, for subnormals too.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
        exact = bits.to(tl.float32, bitcast=True) * 2.0**120
        # The NaN code has become 480, the one value that overflows here, and inf * 0 is NaN.
        wide = (exact * 7.3e35 * 0.0 + exact).to(dtype)
    return wide


@triton.jit
def narrow(x, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """From float32 to `dtype`, where uint8 means e4m3 as `FP8_MAX` describes it."""
    if dtype != tl.uint8:
        stored = x.to(dtype)
    elif HAS_FP8:
        stored = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)  # the instruction saturates
    else:
        size = tl.minimum(tl.abs(x), _MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Beside 2 ** 14, a float32 counts in e4m3's least steps, so the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
        stored = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return stored
