"""The operations in plain PyTorch: the oracle of the tests, and the fallback on any device."""

from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import Batch, SamplingRows
from kvrelay.kernels.reference import attention, pointwise, sampling

_P = ParamSpec("_P")
_R = TypeVar("_R")


class ReferenceOperations:
    """Implements `Operations`. With `compiled`, the pointwise parts go through torch.compile."""

    capturable = False  # attention and sampling read lengths and parameters on the host

    def __init__(self, *, compiled: bool = False) -> None:
        def prepare(function: Callable[_P, _R]) -> Callable[_P, _R]:
            return torch.compile(function, dynamic=True) if compiled else function

        self._rms_norm = prepare(pointwise.rms_norm)
        self._add_norm = prepare(pointwise.add_norm)
        self._norm_rotate = prepare(pointwise.norm_rotate)
        self._silu_mul = prepare(pointwise.silu_mul)

    def embed_norm(
        self, tokens: Tensor, embedding: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        embedded = embedding.index_select(0, tokens.clamp(min=0))
        return self._rms_norm(embedded, weight, eps), embedded

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, weight, eps)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight).float()

    def rope_write(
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
        attention.write_kv(self._norm_rotate(keys, k_norm, eps, angles), values, cache, batch.slots)
        return self._norm_rotate(queries, q_norm, eps, angles)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return attention.attend(queries, cache, batch)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return self._silu_mul(gate_up)

    def gather_blocks(self, pool: Tensor, blocks: Tensor, out: Tensor) -> None:
        for layer, part in _layers_as_bytes(pool, out):
            torch.index_select(layer, 0, blocks, out=part)

    def scatter_blocks(self, pool: Tensor, blocks: Tensor, data: Tensor) -> None:
        for layer, part in _layers_as_bytes(pool, data):
            layer[blocks] = part

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows
    ) -> Tensor:
        return sampling.sample(logits, rows, positions, params)


def _layers_as_bytes(pool: Tensor, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each layer of the pool, [blocks, bytes], with its part of the packed blocks, [N, bytes].

    Indexing all layers at once through a transposed view would make torch copy the whole pool.
    """
    layers = pool.flatten(2).view(torch.uint8)
    return zip(layers, packed.split(layers.shape[2], 1), strict=True)
