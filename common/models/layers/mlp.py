"""A SiLU-gated MLP, and a mixture of them."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.tensors import Declarations, Linear
from kvrelay.kernels.operations import Operations, Routing, Rows, Weight


class GatedMlp(Struct, frozen=True, kw_only=True, tag=True):
    width: int
    bias: bool = False

    def tensors(self, hidden: int) -> Declarations:
        return {**_matrices("mlp", hidden, self.width, self.bias)}

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
    ) -> Rows:
        return ops.linear(ops.gated_linear(x, weights["gate_up"]), weights["down"], into)


class Experts(Struct, frozen=True, kw_only=True, tag=True):
    """A token takes the experts with the highest softmax of a router. Ranks cut every expert."""

    count: int
    per_token: int
    width: int  # of one expert
    normalise: bool  # a token's routing weights are scaled to sum to 1

    def tensors(self, hidden: int) -> Declarations:
        stacks = {
            key: replace(matrix, experts=self.count, experts_per_token=self.per_token)
            for key, matrix in _matrices("mlp.experts.{}", hidden, self.width, False).items()
        }
        router = Linear({"mlp.gate": Axis(self.count)}, Axis(hidden), kind="router")
        return {"router": router, **stacks}

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
    ) -> Rows:
        routing = ops.route(x, weights["router"], Routing(self.per_token, self.normalise))
        return ops.mix_experts(x, routing, weights["gate_up"], weights["down"], into)


def _matrices(module: str, hidden: int, width: int, bias: bool) -> dict[str, Linear]:
    inner = Axis(width, "split", unit_name="MLP columns")
    gate_up = {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
    return {
        "gate_up": Linear(gate_up, Axis(hidden), bias, gated=True),
        "down": Linear({f"{module}.down_proj": Axis(hidden)}, inner, bias),
    }
