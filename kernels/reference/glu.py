"""How a gated matrix joins its halves, as a pure function that torch can compile."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.operations import Glu


def join_halves(gate_up: Tensor, glu: Glu) -> Tensor:
    """[T, 2 * width], gate then up, to [T, width]."""
    gate, up = gate_up.float().chunk(2, -1)
    if glu.kind == "clamped":
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit) + 1
        active = gate * torch.sigmoid(1.702 * gate)
    elif glu.kind == "gelu":
        active = functional.gelu(gate, approximate="tanh")
    else:
        active = functional.silu(gate)
    return (active * up).to(gate_up.dtype)
