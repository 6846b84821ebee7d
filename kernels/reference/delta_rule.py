"""Gated DeltaNet's recurrence, one sequence and one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.interface import Batch
from kvrelay.kernels.operations import DeltaWeights
from kvrelay.kernels.reference.pointwise import rms_norm
from kvrelay.kernels.tensor_kernels import UNIT_NORM_EPS


def delta_rule(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights[Tensor],
    eps: float,
    states: Tensor,
    shape: StateShape,
    batch: Batch,
) -> Tensor:
    """As `TensorKernels.delta_rule`, which gives the shapes."""
    channels, kept_inputs = len(weights.convolution), shape.taps - 1
    inputs = _by_key_head(qkvz[:, :channels].float(), shape)
    taps = _by_key_head(weights.convolution.T, shape)
    b, a = ba.float().chunk(2, 1)
    decays = torch.exp(-weights.log_decay.exp() * functional.softplus(a + weights.time_bias))
    gates = torch.stack((decays, b.sigmoid()), 1).unflatten(2, (shape.kv_heads, shape.group))
    out = inputs.new_zeros((len(qkvz), shape.kv_heads, shape.group, shape.value_dim))

    offsets, positions = batch.offsets.tolist(), batch.positions.tolist()
    snapshots = batch.slots.tolist()
    for entry, row in enumerate(batch.rows.tolist()):
        start, stop = offsets[entry], offsets[entry + 1]
        if row < 0 or start == stop:
            continue
        source, destination = batch.block_tables[row, :2].tolist()
        state = states[source].clone() if positions[start] else torch.zeros_like(states[0])
        matrices, earlier = _parts(state, shape)
        seen = torch.cat((earlier, inputs[start:stop]))
        convolved = sum(seen[i : i + stop - start] * tap for i, tap in enumerate(taps))
        for index, qkv in enumerate(functional.silu(torch.as_tensor(convolved))):
            token = start + index
            out[token] = _advance(matrices, qkv, gates[token, 0], gates[token, 1], shape)
            earlier.copy_(seen[index + 1 : index + 1 + kept_inputs])
            if snapshots[token] >= 0:
                states[snapshots[token]] = state
        states[destination] = state
    normed = rms_norm(out, weights.norm, eps).flatten(1)
    return (normed * functional.silu(qkvz[:, channels:].float())).to(qkvz.dtype)


def _by_key_head(x: Tensor, shape: StateShape) -> Tensor:
    """[N, every q, k and v] to [N, key heads, one key head's q, k and v]."""
    keys = shape.kv_heads * shape.key_dim
    parts = x.tensor_split((keys, 2 * keys), 1)
    return torch.cat([part.unflatten(1, (shape.kv_heads, -1)) for part in parts], 2)


def _parts(state: Tensor, shape: StateShape) -> tuple[Tensor, Tensor]:
    """Views of a block: [key heads, group, key_dim, value_dim], [taps - 1, key heads, channels]."""
    matrices, inputs = state.tensor_split((shape.group * shape.key_dim * shape.value_dim,), 1)
    channels = 2 * shape.key_dim + shape.group * shape.value_dim
    return (
        matrices.unflatten(1, (shape.group, shape.key_dim, shape.value_dim)),
        inputs.unflatten(1, (shape.taps - 1, channels)).transpose(0, 1),
    )


def _advance(
    matrices: Tensor, qkv: Tensor, decay: Tensor, strength: Tensor, shape: StateShape
) -> Tensor:
    """Write one token into the matrices, and read them: [key heads, group, value_dim]."""
    q, k, v = qkv.tensor_split((shape.key_dim, 2 * shape.key_dim), 1)
    q, k = (x * torch.rsqrt(x.square().sum(1, keepdim=True) + UNIT_NORM_EPS) for x in (q, k))
    q, k = q[:, None, :, None] * shape.key_dim**-0.5, k[:, None, :, None]
    matrices *= decay[..., None, None]
    change = (v.unflatten(1, (shape.group, -1)) - (k * matrices).sum(2)) * strength[..., None]
    matrices += k * change[:, :, None]
    return torch.sum(q * matrices, 2)
