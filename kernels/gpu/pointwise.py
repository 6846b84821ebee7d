"""The kernels that treat each token alone: the embedding, RMSNorms, gates and the logit cap."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.gpu.fp8 import unpack, widen
from kvrelay.kernels.gpu.glu import gelu, join
from kvrelay.kernels.gpu.tiling import Gpu, ceil_div, power_of_two
from kvrelay.kernels.interface import Matrix
from kvrelay.kernels.operations import Glu

# The least elements for a program: one 16-byte load for each thread of four warps.
_LEAST_ELEMENTS = 1024


@triton.jit(do_not_specialize=["first", "num_rows"], do_not_specialize_on_alignment=["tokens_ptr"])
def _embed_kernel(
    tokens_ptr,
    embedding_ptr,
    scales_ptr,  # None unless the embedding is in 8 bits
    out_ptr,
    first,
    num_rows,
    HIDDEN: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = (tl.maximum(tl.load(tokens_ptr + token), 0) - first).to(tl.int64)
    held = (row >= 0) & (row < num_rows) & (columns < HIDDEN)
    x = tl.load(embedding_ptr + row * HIDDEN + columns, held, other=0)
    if scales_ptr is not None:
        scales = tl.load(scales_ptr + row * (HIDDEN // GROUP) + columns // GROUP, held, other=0.0)
        x = widen(x, tl.float32, HAS_FP8) * scales
    tl.store(out_ptr + token * HIDDEN + columns, x, columns < HIDDEN)


def embed(tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype, gpu: Gpu) -> Tensor:
    """As `TensorKernels.embed`, which gives the shapes."""
    values, scales, group = unpack(embedding)
    num_rows, hidden = values.shape
    out = values.new_empty((len(tokens), hidden), dtype=dtype)
    columns = 2 * _LEAST_ELEMENTS  # 16 bytes for each thread, in 8 bits too
    launch.launch(
        _embed_kernel,
        (len(tokens), ceil_div(hidden, columns)),
        tokens,
        values,
        scales,
        out,
        first,
        num_rows,
        HIDDEN=hidden,
        GROUP=group,
        HAS_FP8=gpu.has_fp8 and values.dtype == torch.uint8,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _norm_kernel(
    x_ptr,
    residual_ptr,  # None, or what to add to x
    weight_ptr,  # may be None
    normed_ptr,
    sum_ptr,  # None if residual_ptr is
    num_tokens,
    eps,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_tokens) & (columns < HIDDEN)
    offsets = rows * HIDDEN + columns
    weight = 1.0
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, columns < HIDDEN, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask, other=0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
        tl.store(sum_ptr + offsets, x, mask)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / HIDDEN + eps)
    tl.store(normed_ptr + offsets, wide * scale * weight, mask)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """As `TensorKernels.add_norm`, which gives the shapes."""
    num_tokens, hidden = x.shape
    normed, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    columns = power_of_two(hidden)
    rows = max(1, _LEAST_ELEMENTS // columns)
    launch.launch(
        _norm_kernel,
        (ceil_div(num_tokens, rows),),
        x,
        residual,
        weight,
        normed,
        total,
        num_tokens,
        eps,
        HIDDEN=hidden,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=4 if columns <= 2048 else 8,
        enable_fp_fusion=False,  # so that every row of a tile rounds alike
    )
    return normed, x if total is None else total


@triton.jit
def _tile(num_tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The rows, columns and mask of a program of `_launch_tiles`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_tokens) & (columns < WIDTH)


def _launch_tiles(kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> Tensor:
    """Fill out, [T, width], with a kernel that computes each element by itself."""
    num_tokens, width = out.shape
    columns = min(power_of_two(width), _LEAST_ELEMENTS)
    rows = 2 * _LEAST_ELEMENTS // columns
    grid = (ceil_div(num_tokens, rows), ceil_div(width, columns))
    constants |= {"WIDTH": width, "ROWS": rows, "COLUMNS": columns}
    # Without fusion, every element of a tile rounds alike.
    launch.launch(kernel, grid, *arguments, out, num_tokens, **constants, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _glu_kernel(
    gate_up_ptr,
    out_ptr,
    num_tokens,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, mask = _tile(num_tokens, WIDTH, ROWS, COLUMNS)
    gates = gate_up_ptr + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, mask).to(tl.float32)
    up = tl.load(gates + WIDTH, mask).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, join(gate, up, KIND, LIMIT), mask)


def glu(gate_up: Tensor, form: Glu) -> Tensor:
    """[T, 2 * width] to [T, width]."""
    out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    return _launch_tiles(_glu_kernel, out, gate_up, KIND=form.kind, LIMIT=float(form.limit))


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["factor_ptr"])
def _scale_kernel(
    x_ptr,
    factor_ptr,  # None, or it replaces `factor`
    factor,
    out_ptr,
    num_tokens,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, mask = _tile(num_tokens, WIDTH, ROWS, COLUMNS)
    if factor_ptr is not None:
        factor = tl.load(factor_ptr).to(tl.float32)
    x = tl.load(x_ptr + rows * WIDTH + columns, mask).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, x * factor, mask)


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    """As `TensorKernels.scale`, which gives the shapes."""
    factors = (factor, 1.0) if isinstance(factor, Tensor) else (None, float(factor))
    return _launch_tiles(_scale_kernel, torch.empty_like(x), x, *factors)


@triton.jit(do_not_specialize=["num_tokens"])
def _gate_kernel(
    x_ptr,
    gate_ptr,
    out_ptr,
    num_tokens,
    ONE_GATE: tl.constexpr,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, mask = _tile(num_tokens, WIDTH, ROWS, COLUMNS)
    if ONE_GATE:
        gate = tl.load(gate_ptr + rows, rows < num_tokens).to(tl.float32)
    else:
        gate = tl.load(gate_ptr + rows * WIDTH + columns, mask).to(tl.float32)
    active = gelu(gate) if GELU else 1.0 / (1.0 + tl.exp(-gate))
    x = tl.load(x_ptr + rows * WIDTH + columns, mask).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, x * active, mask)


def gate(x: Tensor, gates: Tensor, activation: str) -> Tensor:
    """As `TensorKernels.gate`, which gives the shapes."""
    constants = {"ONE_GATE": gates.shape[1] == 1, "GELU": activation == "gelu"}
    return _launch_tiles(_gate_kernel, torch.empty_like(x), x, gates, **constants)


@triton.jit(do_not_specialize=["num_tokens"])
def _cap_kernel(
    cap, logits_ptr, num_tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, mask = _tile(num_tokens, WIDTH, ROWS, COLUMNS)
    logits = logits_ptr + rows * WIDTH + columns
    # tanh, to an absolute error near 1e-7, which is the kind that matters in a logit.
    tanh = 1.0 - 2.0 / (1.0 + tl.exp(2.0 * tl.load(logits, mask) / cap))
    tl.store(logits, cap * tanh, mask)


def cap(logits: Tensor, limit: float) -> Tensor:
    """As `TensorKernels.cap`, in place."""
    return _launch_tiles(_cap_kernel, logits, float(limit))
