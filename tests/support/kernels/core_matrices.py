"""Runs a few operations of the C core on given rows, and makes 4-bit matrices for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvrelay.kernels.cpu import build
from kvrelay.kernels.cpu.executor import CpuExecutor
from kvrelay.kernels.executor import PoolShape
from kvrelay.kernels.interface import Batch, FourBit

_POOL = PoolShape(caches=1, kv_heads=1, head_dim=2, block_size=1024, dtype=torch.float32)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The scales' type, and what else a matrix has.
FORMS = {
    "symmetric": (torch.bfloat16, ()),
    "zeros": (torch.float16, ("zeros",)),
    "order": (torch.float32, ("zeros", "order")),
    "nvfp4": (torch.float8_e4m3fn, ("floats", "row_scales")),
    "mxfp4": (torch.uint8, ("floats",)),
}


def new_core(threads: int = 2, library: Any = None, **settings: Any) -> CpuExecutor:
    library = library or build.load_core()
    return CpuExecutor(library, threads, _POOL, _POOL.block_size, torch.float32, None, **settings)


def load_program(
    core: CpuExecutor, x: Tensor | FourBit, program: Callable[[Any, Any], Any], width: int
) -> Callable[[range], Tensor]:
    """`program` maps operations and rows to rows of `width`. The result runs it on rows of x."""
    table = core.take_matrix(x.clone() if isinstance(x, Tensor) else x, None, None)
    head = core.take_matrix(torch.zeros(1, width), None, None)
    core.set_forward(lambda ops: program(ops, ops.embed(table, 0)), head)
    core.allocate_pool(1)

    def run(rows: range) -> Tensor:
        tokens, zero = torch.tensor(rows, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        offsets = torch.tensor([0, len(rows)], dtype=torch.int32)
        places = torch.arange(len(rows), dtype=torch.int32)
        return core.forward(Batch(tokens, places, places, zero, offsets, zero[None], 0, 0), None)

    return run


def random_four_bit(form: str, group: int, *shape: int, seed: int = 0) -> FourBit:
    """Its weights are about 1 in size."""
    generator = torch.Generator().manual_seed(seed)
    (*stack, rows, inputs), (dtype, parts) = shape, FORMS[form]

    def integers(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high + 1, (*stack, rows, width), generator=generator).byte()

    if dtype == torch.uint8:
        scales = integers(123, 127, inputs // group)
    else:
        scales = (0.3 * torch.rand(*stack, rows, inputs // group, generator=generator)).to(dtype)
    optional = {
        "floats": True,
        "zeros": integers(0, 16, inputs // group),
        "row_scales": 1 + torch.rand(*stack, rows, generator=generator),
        "order": torch.rand(*stack, inputs, generator=generator).argsort().int(),
    }
    return FourBit(integers(0, 255, inputs // 2), scales, **{key: optional[key] for key in parts})


def widened_columns(matrix: FourBit) -> Tensor:
    """The weights in float64, in the order of their codes."""
    codes = torch.stack([matrix.codes % 16, matrix.codes // 16], -1).flatten(-2).long()
    scales = matrix.scales.double()
    if matrix.scales.dtype == torch.uint8:
        scales = 2 ** (scales - 127)
    if matrix.row_scales is not None:
        scales *= matrix.row_scales[..., None]
    zeros = 8 if matrix.zeros is None else matrix.zeros.repeat_interleave(matrix.group, -1)
    values = _E2M1[codes] if matrix.floats else codes - zeros
    return values * scales.repeat_interleave(matrix.group, -1)
