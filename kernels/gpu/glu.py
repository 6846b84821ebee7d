"""How a gated matrix joins its halves, for kernels to call on float32 values."""

import triton
import triton.language as tl


@triton.jit
def gelu(x):
    """The tanh form, in which (1 + tanh(y)) / 2 is sigmoid(2 * y)."""
    return x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


@triton.jit
def join(gate, up, KIND: tl.constexpr, LIMIT: tl.constexpr):
    """KIND and LIMIT are a `Glu`'s."""
    if KIND == "clamped":
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1.0
        active = gate / (1.0 + tl.exp(-1.702 * gate))
    elif KIND == "gelu":
        active = gelu(gate)
    else:
        tl.static_assert(KIND == "silu")
        active = gate / (1.0 + tl.exp(-gate))
    return active * up
