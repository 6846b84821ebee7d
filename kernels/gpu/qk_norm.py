"""An RMSNorm across all heads of q, and one across those of k, in two kernels.

Between them the ranks add up their sums of squares.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.tiling import power_of_two


@triton.jit
def _sum_squares(x_ptr, squares_ptr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(squares_ptr, tl.sum(x * x, 0))
    tl.store(squares_ptr + 1, 1.0 * WIDTH)


@triton.jit
def _qk_squares_kernel(
    qkv_ptr,
    squares_ptr,
    STRIDE: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    Q_COLUMNS: tl.constexpr,
    K_COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    q_ptr, squares_ptr = qkv_ptr + token * STRIDE, squares_ptr + 4 * token
    _sum_squares(q_ptr, squares_ptr, Q_WIDTH, Q_COLUMNS)
    _sum_squares(q_ptr + Q_WIDTH, squares_ptr + 2, K_WIDTH, K_COLUMNS)


@triton.jit
def _normalise(x_ptr, squares_ptr, weight_ptr, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + columns, columns < WIDTH).to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < WIDTH).to(tl.float32)
    scale = tl.rsqrt(tl.load(squares_ptr) / tl.load(squares_ptr + 1) + eps)
    tl.store(x_ptr + columns, x * scale * weight, columns < WIDTH)


@triton.jit
def _norm_qk_kernel(
    qkv_ptr,
    squares_ptr,
    q_norm_ptr,
    k_norm_ptr,
    eps,
    STRIDE: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    Q_COLUMNS: tl.constexpr,
    K_COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    q_ptr, squares_ptr = qkv_ptr + token * STRIDE, squares_ptr + 4 * token
    _normalise(q_ptr, squares_ptr, q_norm_ptr, eps, Q_WIDTH, Q_COLUMNS)
    _normalise(q_ptr + Q_WIDTH, squares_ptr + 2, k_norm_ptr, eps, K_WIDTH, K_COLUMNS)


def _constants(qkv: Tensor, q_width: int, k_width: int) -> dict[str, int]:
    return {
        "STRIDE": qkv.shape[1],
        "Q_WIDTH": q_width,
        "K_WIDTH": k_width,
        "Q_COLUMNS": power_of_two(q_width),
        "K_COLUMNS": power_of_two(k_width),
        "num_warps": 4 if q_width <= 2048 else 8,
    }


def qk_squares(qkv: Tensor, q_width: int, k_width: int) -> Tensor:
    """As `TensorKernels.qk_squares`, which gives the shapes."""
    squares = qkv.new_empty((len(qkv), 4), dtype=torch.float32)
    constants = _constants(qkv, q_width, k_width)
    launch.launch(_qk_squares_kernel, (len(qkv),), qkv, squares, **constants)
    return squares


def norm_qk(qkv: Tensor, squares: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float) -> Tensor:
    """As `TensorKernels.norm_qk`, which gives the shapes."""
    constants = _constants(qkv, len(q_norm), len(k_norm))
    launch.launch(_norm_qk_kernel, (len(qkv),), qkv, squares, q_norm, k_norm, eps, **constants)
    return qkv
