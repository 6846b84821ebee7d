"""The memory and the arithmetic that a model takes, worked out from what its layers declare."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.delta_net import DeltaNet
from kvrelay.common.models.spec import DType, ModelSpec, layer_prefix
from kvrelay.common.models.tensors import Declarations, Fused, Linear, held_tensors

# For each element of a state: its decay, and a multiply-add in each of two reads and one update.
_DELTA_RULE_FLOPS = 7


def element_bytes(dtype: str) -> int:
    """dtype: a `DType`, or fp8."""
    return {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}[dtype]


def weight_bytes(
    spec: ModelSpec, dtype: DType, quantization: Quantization | None = None, size: int = 1
) -> int:
    """What the first of `size` ranks holds."""
    weight_format = format_in_memory(spec.weight_format, quantization)
    shard, element = Shard(0, size), element_bytes(dtype)
    held = {
        layer: held_tensors(layer.tensors(spec.hidden_size), "", shard)
        for layer in dict.fromkeys(spec.layers)
    }
    groups = [(layer_prefix(index), held[layer]) for index, layer in enumerate(spec.layers)]
    return sum(
        _size_bytes(weight_format, fused, prefix, element)
        for prefix, tensors in [*groups, ("", held_tensors(spec.outer_tensors(), "", shard))]
        for fused in tensors
    )


def _size_bytes(weight_format: Plain, fused: Fused, prefix: str, element: int) -> int:
    """Formats can differ by layer. They go by the first slice's name, so only it gets a prefix."""
    first = fused.slices[0]
    named = replace(fused, slices=(replace(first, name=prefix + first.name),))
    return weight_format.size_bytes(named, 4 if fused.float32 else element)


def token_kv_elements(spec: ModelSpec, size: int = 1) -> int:
    """What one token takes in the paged pool of one of `size` ranks."""
    pools = spec.pools
    return pools.paged_count * pools.paged.token_elements(Shard(0, size))


@dataclass(frozen=True, slots=True, kw_only=True)
class Steps:
    """What some steps did, as a worker counts it: with no regard to windows."""

    count: int
    tokens: int  # that went through the layers
    sampled: int  # that went through the head too
    attention_pairs: float  # of a query and a key
    kv_tokens_read: float


class _Reader(NamedTuple):
    """A layer that attends."""

    flops_per_key: int
    token_elements: int
    window: int


class StepCosts:
    """The least that steps need, over all ranks: padding and repeated reads count for nothing."""

    def __init__(
        self, spec: ModelSpec, dtype: DType, quantization: Quantization | None = None
    ) -> None:
        weight_format, element = (
            format_in_memory(spec.weight_format, quantization),
            element_bytes(dtype),
        )
        outer = spec.outer_tensors()
        head = outer[spec.head_key]
        assert isinstance(head, Linear)
        self._head_elements = head.elements
        self._head_bytes = _size_bytes(weight_format, head.weight("", WHOLE), "", element)

        own = {layer: _matrices(layer.tensors(spec.hidden_size)) for layer in {*spec.layers}}
        groups = [(layer_prefix(index), own[layer]) for index, layer in enumerate(spec.layers)]
        self._matrix_bytes: Counter[Linear] = Counter()  # of all the layers that declare one
        self._token_flops = 0
        for prefix, matrices in [*groups, ("", _matrices(outer))]:
            for matrix, fused in matrices:
                self._matrix_bytes[matrix] += _size_bytes(weight_format, fused, prefix, element)
                self._token_flops += 2 * round(matrix.elements * matrix.fraction_read(1))

        self._readers: Counter[_Reader] = Counter()
        self._state_bytes = 0
        for mixer in (layer.mixer for layer in spec.layers):
            if isinstance(mixer, DeltaNet):
                self._state_bytes += mixer.cache.state_bytes(WHOLE)
                matrix_elements = mixer.value_heads * mixer.key_dim * mixer.value_dim
                self._token_flops += _DELTA_RULE_FLOPS * matrix_elements
                continue
            cache = mixer.cache_read if isinstance(mixer, Attention) else mixer.cache
            window = mixer.window if isinstance(mixer, Attention) else 0
            self._readers[_Reader(mixer.flops_per_key, cache.token_elements(WHOLE), window)] += 1

    def flops(self, steps: Steps) -> int:
        attention = sum(
            copies * reader.flops_per_key * _pairs(steps, reader.window)
            for reader, copies in self._readers.items()
        )
        head = 2 * self._head_elements * steps.sampled
        return self._token_flops * steps.tokens + round(attention) + head

    def weight_bytes_read(self, steps: Steps) -> int:
        tokens = steps.tokens / max(1, steps.count)
        layers = sum(size * one.fraction_read(tokens) for one, size in self._matrix_bytes.items())
        head = self._head_bytes * min(steps.count, steps.sampled)  # a step may sample nothing
        return round(layers) * steps.count + head

    def kv_elements_read(self, steps: Steps) -> float:
        """Of both pools, but for recurrent states."""
        return sum(
            copies * reader.token_elements * min(steps.kv_tokens_read, _pairs(steps, reader.window))
            for reader, copies in self._readers.items()
        )

    def state_bytes_moved(self, steps: Steps) -> int:
        """Each sequence of a step reads and writes its state. Those that sample are counted."""
        return 2 * self._state_bytes * max(steps.count, steps.sampled)


def _matrices(declarations: Declarations) -> list[tuple[Linear, Fused]]:
    """Those that every token is multiplied by, or is routed among."""
    return [
        (matrix, matrix.weight("", WHOLE))
        for matrix in declarations.values()
        if isinstance(matrix, Linear) and matrix.kind not in ("head", "embedding")
    ]


def _pairs(steps: Steps, window: int) -> float:
    """With a window this is an upper bound, since the counts do not give each context."""
    return min(steps.attention_pairs, window * steps.tokens) if window else steps.attention_pairs
