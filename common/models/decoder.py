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

    def forward(self, ops: Operations[Rows, Weight]) -> Rows:
        """The final, normalised hidden states. Layer i has cache i."""
        first_token = self.spec.vocabulary.held_units(self.shard).start
        residual = ops.all_reduce(ops.embed(self.outer_weights["embedding"], first_token))
        for index, layer in enumerate(self.spec.layers):
            residual = layer.forward(ops, self.layer_weights[index], residual, cache=index)
        return self.spec.final_norm.forward(ops, self.outer_weights, residual)

    @property
    def head(self) -> Weight:
        return self.outer_weights[self.spec.head_key]
