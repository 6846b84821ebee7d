"""The forward pass of every family, on every executor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.spec import ModelSpec
from kvrelay.kernels.operations import Operations, Rows, Weight


@dataclass(frozen=True, slots=True)
class Decoder(Generic[Weight]):
    """One rank's part of a model. Its weights are under the keys that the spec declares."""

    spec: ModelSpec
    shard: Shard
    outer_weights: Mapping[str, Weight]
    layer_weights: Sequence[Mapping[str, Weight]]
    cache_ids: Sequence[int | None]  # as `Pools.ids`

    def forward(self, ops: Operations[Rows, Weight]) -> Rows:
        """The final, normalised hidden states."""
        spec, outer = self.spec, self.outer_weights
        first_token = spec.vocabulary.held_units(self.shard).start
        residual = ops.all_reduce(ops.embed(outer["embedding"], first_token))
        if spec.embedding_scale != 1:
            residual = ops.scale(residual, spec.embedding_scale)
        inputs: Sequence[Rows | None] = [None] * len(spec.layers)
        if spec.layer_inputs:
            inputs = spec.layer_inputs.forward(ops, outer, residual, spec.hidden_size, first_token)
        for index, layer in enumerate(spec.layers):
            owner, weights = spec.cache_owner(index), self.layer_weights[index]
            if owner != index and "kv_scales" in self.layer_weights[owner]:
                weights = {**weights, "kv_scales": self.layer_weights[owner]["kv_scales"]}
            cache = self.cache_ids[owner]
            assert cache is not None
            residual = layer.forward(ops, weights, residual, cache, inputs[index])
        return spec.final_norm.forward(ops, outer, residual)

    @property
    def head(self) -> Weight:
        return self.outer_weights[self.spec.head_key]
