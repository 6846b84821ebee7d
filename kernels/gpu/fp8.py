"""Conversions to and from float8 e4m3, which the kernels hold as uint8.

Triton refuses the e4m3 type before sm_89, and its interpreter rounds it wrongly. In both cases
HAS_FP8 is off, and integer arithmetic gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.interface import FP8_MAX, Matrix, Quantized

_MAX = tl.constexpr(FP8_MAX)


def as_bytes(tensor: Tensor) -> Tensor:
    """View an e4m3 tensor as uint8. Any other tensor is returned unchanged."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def unpack(matrix: Matrix) -> tuple[Tensor, Tensor | None, int]:
    """A weight's values as the kernels take them, its scales if any, and their group size."""
    if isinstance(matrix, Tensor):
        return matrix, None, matrix.shape[-1]
    assert isinstance(matrix, Quantized)
    return as_bytes(matrix.values), matrix.scales, matrix.group


@triton.jit
def widen(stored, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Upcast e4m3 codes, int8 or `dtype` itself to `dtype`. No value is rounded.

    Plain casts from int8, and from e4m3 to bfloat16, compile to instructions that barely keep up
    with memory.
    """
    if stored.dtype == tl.int8:
        # Near 1.5 * 2 ** 23 consecutive float32 values differ by 1, so adding to the bits converts.
        stored = (stored.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    elif stored.dtype == tl.uint8:
        stored = _to_float16(stored, HAS_FP8)
        if dtype != tl.float16:
            stored = stored.to(tl.float32)
    return stored.to(dtype)


@triton.jit
def _to_float16(codes, HAS_FP8: tl.constexpr):
    if HAS_FP8:
        wide = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Shifted into float16's bit fields, every code, even a subnormal, is 256 times too small.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        small = bits.to(tl.float16, bitcast=True)
        # The NaN code has become 1.875, the one value that overflows here, and inf * 0 is NaN.
        wide = (small * 36000.0 * 0.0 + small) * 256.0
    return wide


@triton.jit
def narrow(x, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Downcast float32 to `dtype`, where uint8 means e4m3 as `FP8_MAX` describes it."""
    if dtype != tl.uint8:
        stored = x.to(dtype)
    elif HAS_FP8:
        # On sm_89 Triton's own cast goes through float16, and so rounds twice.
        pair = tl.inline_asm_elementwise(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", "=h,f", [x], tl.uint16, is_pure=True, pack=1
        )
        stored = pair.to(tl.uint8)
    else:
        size = tl.minimum(tl.abs(x), _MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Near 2 ** 14 float32's spacing is e4m3's smallest subnormal, so the addition rounds.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
        stored = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return stored
