"""The memory and the arithmetic that a model takes, worked out from what its layers declare."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.spec import DType, ModelSpec
from kvrelay.common.models.tensors import Linear, held_tensors


def element_bytes(dtype: str) -> int:
    """dtype: a `DType`, or fp8."""
    return {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}[dtype]


def weight_bytes(
    spec: ModelSpec, dtype: DType, quantization: Quantization | None = None, size: int = 1
) -> int:
    """What the first of `size` ranks holds."""
    weight_format = format_in_memory(spec.weight_format, quantization)
    groups = [(layer.tensors(spec.hidden_size), n) for layer, n in Counter(spec.layers).items()]
    return sum(
        count * weight_format.size_bytes(fused, element_bytes(dtype))
        for declarations, count in [*groups, (spec.outer_tensors(), 1)]
        for fused in held_tensors(declarations, "", Shard(0, size))
    )


def token_kv_elements(spec: ModelSpec, size: int = 1) -> int:
    """What one token takes in the pool of one of `size` ranks."""
    return sum(layer.mixer.cache.token_elements(Shard(0, size)) for layer in spec.layers)


@dataclass(frozen=True, slots=True, kw_only=True)
class Steps:
    """What some steps did, as a worker counts it: with no regard to windows."""

    count: int
    tokens: int  # that went through the layers
    sampled: int  # that went through the head too
    attention_pairs: float  # of a query and a key
    kv_tokens_read: float


class _Matrix(NamedTuple):
    declaration: Linear
    size_bytes: int
    copies: int  # how many layers have one like it


class StepCosts:
    """The least that steps need, over all ranks: padding and repeated reads count for nothing."""

    def __init__(
        self, spec: ModelSpec, dtype: DType, quantization: Quantization | None = None
    ) -> None:
        weight_format = format_in_memory(spec.weight_format, quantization)

        def sized(matrix: Linear, copies: int) -> _Matrix:
            size_bytes = weight_format.size_bytes(matrix.weight("", WHOLE), element_bytes(dtype))
            return _Matrix(matrix, size_bytes, copies)

        self._mixers = Counter(layer.mixer for layer in spec.layers)
        self._matrices = [
            sized(matrix, copies)
            for layer, copies in Counter(spec.layers).items()
            for matrix in layer.tensors(spec.hidden_size).values()
            if isinstance(matrix, Linear)
        ]
        head = spec.outer_tensors()[spec.head_key]
        assert isinstance(head, Linear)
        self._head = sized(head, 1)
        self._token_flops = sum(
            2 * copies * round(matrix.elements * matrix.fraction_read(1))
            for matrix, _, copies in self._matrices
        )

    def flops(self, steps: Steps) -> int:
        attention = sum(
            copies * mixer.flops_per_key * _pairs(steps, mixer.cache.window)
            for mixer, copies in self._mixers.items()
        )
        head = 2 * self._head.declaration.elements * steps.sampled
        return self._token_flops * steps.tokens + round(attention) + head

    def weight_bytes_read(self, steps: Steps) -> int:
        tokens = steps.tokens / max(1, steps.count)
        layers = sum(n * size * matrix.fraction_read(tokens) for matrix, size, n in self._matrices)
        head = self._head.size_bytes * min(steps.count, steps.sampled)  # a step may sample nothing
        return round(layers) * steps.count + head

    def kv_elements_read(self, steps: Steps) -> float:
        return sum(
            copies
            * mixer.cache.token_elements(WHOLE)
            * min(steps.kv_tokens_read, _pairs(steps, mixer.cache.window))
            for mixer, copies in self._mixers.items()
        )


def _pairs(steps: Steps, window: int) -> float:
    """With a window this is an upper bound, since the counts do not give each context."""
    return min(steps.attention_pairs, window * steps.tokens) if window else steps.attention_pairs
