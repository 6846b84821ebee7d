"""The kernels in plain PyTorch: the oracle of the tests, and the fallback on any device."""

from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch, Matrix, SamplingRows
from kvrelay.kernels.reference import attention, matmul, pointwise, sampling
from kvrelay.kernels.tensor_kernels import AttentionPlans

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
        self._silu_mul = prepare(pointwise.silu_mul)

    def embed(self, tokens: Tensor, embedding: Matrix, first: int, dtype: torch.dtype) -> Tensor:
        rows = tokens.clamp(min=0) - first
        nearest = rows.clamp(0, embedding.shape[0] - 1)
        return matmul.select(embedding, nearest).to(dtype).where((rows == nearest)[:, None], 0)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self._rms_norm(x, weight, eps), x
        return self._add_norm(x, residual, weight, eps)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return matmul.linear(x, weight, bias, x.dtype)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        return matmul.linear(x, weight, None, torch.float32)

    def write_kv(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        kv_heads, head_dim = cache.shape[2], cache.shape[4]
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, keys, values = heads.tensor_split((-2 * kv_heads, -kv_heads), 1)
        angles = rope.index_select(0, batch.positions.where(batch.slots >= 0, 0))
        keys = self._norm_rotate(keys.float(), k_norm, eps, angles)  # rounded once, as it is stored
        attention.write_kv(keys, values.float(), cache, batch.slots)
        return self._norm_rotate(queries, q_norm, eps, angles)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        window: int = 0,
        plans: AttentionPlans | None = None,
    ) -> Tensor:
        return attention.attend(queries, cache, batch, window)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return self._silu_mul(gate_up)

    def route(
        self, logits: Tensor, per_token: int, normalise: bool, padding_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if padding_mask is not None:
            logits = logits.where(padding_mask[:, None] >= 0, logits[:1])
        return matmul.route(logits, per_token, normalise)

    def mix_experts(
        self, x: Tensor, chosen: Tensor, routing_weights: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        return matmul.mix_experts(x, chosen, routing_weights, gate_up, down)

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


def _layers_as_bytes(
    pool: Tensor, packed: Tensor, heads: range | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each layer's heads, [blocks, 2, bytes], with their part of the packed blocks.

    Indexing all layers at once through a transposed view would make torch copy the whole pool.
    """
    if heads is not None:
        pool = pool[:, :, :, heads.start : heads.stop]
    layers = pool.view(torch.uint8).flatten(3)
    parts = packed.unflatten(1, (len(layers), 2, layers.shape[3])).unbind(1)
    return zip(layers, parts, strict=True)
