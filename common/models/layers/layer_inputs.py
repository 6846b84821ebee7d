"""Per-layer embeddings: each layer gets a small input of its own, made from the token alone."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.tensors import Declarations, Linear, Segment, Tables, linear, norm_weight
from kvrelay.kernels.operations import Operations, Rows, Weight

_HALF_VARIANCE = 2**-0.5  # keeps the size of a sum of two terms


class LayerInputs(Struct, frozen=True, kw_only=True):
    """Makes them all, each from a table of its own and a projection of the main embedding."""

    layers: int
    width: int
    eps: float

    def tensors(self, hidden: int, vocabulary: Axis) -> Declarations:
        one, total = Axis(self.width), self.layers * self.width
        stored = linear("model.embed_tokens_per_layer", vocabulary, Axis(total), kind="embedding")
        tensors: Declarations = {
            "input_table": Tables(stored, self.layers),
            "input_norm": norm_weight("model.per_layer_projection_norm", one, 0, _HALF_VARIANCE),
        }
        for layer in range(self.layers):
            rows = Segment("model.per_layer_model_projection", one, total, layer * self.width)
            tensors[f"input_projection.{layer}"] = Linear((rows,), Axis(hidden), kind="widened")
        return tensors

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        embedded: Rows,
        hidden: int,
        first_token: int,
    ) -> list[Rows]:
        x, inputs = ops.scale(embedded, hidden**-0.5), []
        for layer in range(self.layers):
            projected = ops.linear(x, weights[f"input_projection.{layer}"])
            total = ops.norm(projected, weights["input_norm"], self.eps)
            own = ops.all_reduce(ops.embed(weights[f"input_table.{layer}"], first_token))
            inputs.append(ops.add(ops.scale(own, self.width**0.5 * _HALF_VARIANCE), into=total))
        return inputs


class InputGate(Struct, frozen=True, kw_only=True):
    """Adds a layer's own input to the residual stream. Every rank holds all of it."""

    width: int
    norm: RmsNorm

    def tensors(self, hidden: int) -> Declarations:
        inner, outer = Axis(self.width), Axis(hidden)
        return self.norm.tensors(hidden) | {
            "input_gate": linear("per_layer_input_gate", inner, outer),
            "input_out": linear("per_layer_projection", outer, inner),
        }

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        residual: Rows,
        layer_input: Rows,
    ) -> None:
        gated = ops.gate(layer_input, ops.linear(residual, weights["input_gate"]), "gelu")
        output = ops.linear(gated, weights["input_out"])
        ops.add(self.norm.forward(ops, weights, output), into=residual)
