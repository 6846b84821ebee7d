"""The kernels in plain PyTorch: the oracle of the tests, and the fallback on any device."""

from collections.abc import Callable, Iterator
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.interface import Batch, Matrix, SamplingRows
from kvrelay.kernels.operations import DeltaWeights, Glu, Routing
from kvrelay.kernels.reference import attention, matmul, pointwise, sampling
from kvrelay.kernels.reference.delta_rule import delta_rule
from kvrelay.kernels.reference.glu import join_halves
from kvrelay.kernels.tensor_kernels import SILU, Plans

_P = ParamSpec("_P")
_R = TypeVar("_R")


class ReferenceKernels:
    """Implements `TensorKernels`. With `compiled`, the pointwise parts go through torch.compile."""

    capturable = False  # attention and sampling read lengths and parameters on the host

    def __init__(self, *, compiled: bool = False) -> None:
        def prepare(function: Callable[_P, _R]) -> Callable[_P, _R]:
            return torch.compile(function, dynamic=True) if compiled else function

        self._rms_norm = prepare(pointwise.rms_norm)
        self._add_norm = prepare(pointwise.add_norm)
        self._norm_rotate = prepare(pointwise.norm_rotate)
        self._glu = prepare(join_halves)

    def pack(self, matrix: Matrix, dtype: torch.dtype, gated: bool) -> Matrix:
        return matrix

    def embed(self, tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype) -> Tensor:
        rows = tokens.clamp(min=0) - first
        nearest = rows.clamp(0, embedding.shape[0] - 1)
        return matmul.select(embedding, nearest).to(dtype).where((rows == nearest)[:, None], 0)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self._rms_norm(x, weight, eps), x
        return self._add_norm(x, residual, weight, eps)

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        return (x.float() * factor).to(x.dtype)

    def gate(self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu"]) -> Tensor:
        return (x * pointwise.activate(gate.float(), activation)).to(x.dtype)

    def glu(self, gate_up: Tensor, form: Glu) -> Tensor:
        return self._glu(gate_up, form)

    def cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return matmul.linear(x, weight, bias, x.dtype)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        return matmul.linear(x, weight, None, torch.float32)

    def head_linear(self, x: Tensor, matrices: Tensor) -> Tensor:
        return matmul.head_linear(x, matrices)

    def qk_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        columns = []
        for part in qkv[:, : q_width + k_width].float().split((q_width, k_width), 1):
            columns += [part.square().sum(1), part.new_full((len(part),), part.shape[1])]
        return torch.stack(columns, 1)

    def norm_qk(
        self, qkv: Tensor, squares: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float
    ) -> Tensor:
        scales = torch.rsqrt(squares[:, ::2] / squares[:, 1::2] + eps).split(1, 1)
        parts = qkv[:, : len(q_norm) + len(k_norm)].split((len(q_norm), len(k_norm)), 1)
        for part, scale, weight in zip(parts, scales, (q_norm, k_norm), strict=True):
            part.copy_(part * scale * weight)
        return qkv

    def write_kv(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        kv_heads, head_dim = cache.shape[2], cache.shape[4]
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, rest = heads.tensor_split((-kv_heads if keys_as_values else -2 * kv_heads,), 1)
        # In float32 until they are stored, so that they are rounded once.
        keys, values = rest[:, :kv_heads].float(), rest[:, -kv_heads:].float()
        if v_norm:
            values = self._rms_norm(values, None, eps)
        angles = _angles(rope, batch)
        keys = self._norm_rotate(keys, k_norm, eps, angles)
        attention.write_kv(keys, values, cache, batch.slots, kv_scales)
        return self._norm_rotate(queries, q_norm, eps, angles)

    def rotate_queries(
        self, queries: Tensor, q_norm: Tensor | None, eps: float, rope: Tensor, batch: Batch
    ) -> Tensor:
        return self._norm_rotate(queries, q_norm, eps, _angles(rope, batch))

    def write_latent(
        self,
        queries: Tensor,
        latent: Tensor,
        norm: Tensor,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        interleaved: bool,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        angles = _angles(rope, batch)
        compressed, ends = latent[:, None].float().tensor_split((len(norm),), 2)
        keys = torch.cat((self._rms_norm(compressed, norm, eps), ends), 2)
        keys = pointwise.rotate_ends(keys, angles, interleaved)
        attention.write_kv(keys, None, cache, batch.slots, kv_scales)
        return pointwise.rotate_ends(queries.float(), angles, interleaved).to(queries.dtype)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        window: int = 0,
        plans: Plans | None = None,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        latent_rank: int = 0,
    ) -> Tensor:
        return attention.attend(
            queries,
            cache,
            batch,
            window,
            scale=scale,
            sinks=sinks,
            kv_scales=kv_scales,
            latent_rank=latent_rank,
        )

    def delta_rule(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: DeltaWeights[Tensor],
        eps: float,
        states: Tensor,
        shape: StateShape,
        batch: Batch,
        plans: Plans | None = None,
    ) -> Tensor:
        return delta_rule(qkvz, ba, weights, eps, states, shape, batch)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        padding_mask: Tensor | None = None,
        router_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return matmul.route(
            logits, routing, padding_mask, router_bias, selection_bias, expert_scales
        )

    def mix_experts(
        self,
        x: Tensor,
        chosen: Tensor,
        routing_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        glu: Glu = SILU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        return matmul.mix_experts(
            x, chosen, routing_weights, gate_up, down, glu, gate_up_bias, down_bias
        )

    def gather_blocks(
        self, pool: Tensor, blocks: Tensor, out: Tensor, heads: range | None = None
    ) -> None:
        for layer, part in _layers_as_bytes(pool, out, heads):
            torch.index_select(layer, 0, blocks, out=part)

    def scatter_blocks(
        self, pool: Tensor, blocks: Tensor, data: Tensor, heads: range | None = None
    ) -> None:
        for layer, part in _layers_as_bytes(pool, data, heads):
            layer[blocks] = part

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        return sampling.sample(logits, rows, positions, params)


def _angles(rope: Tensor, batch: Batch) -> Tensor:
    """Each token's row of the table. A padding token's position may be anything."""
    return rope.index_select(0, batch.positions.where(batch.slots >= 0, 0))


def _layers_as_bytes(
    pool: Tensor, packed: Tensor, heads: range | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each layer's heads, [blocks, parts, bytes], with their part of the packed blocks.

    Indexing all layers at once through a transposed view would make torch copy the whole pool.
    """
    if heads is not None:
        pool = pool[:, :, :, heads.start : heads.stop]
    layers = pool.view(torch.uint8).flatten(3)
    parts = packed.unflatten(1, (len(layers), *layers.shape[2:])).unbind(1)
    return zip(layers, parts, strict=True)
