"""A gated MLP, and a mixture of them."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.tensors import Declarations, Linear, Segment, float32_vector, linear
from kvrelay.kernels.operations import Glu, Operations, Routing, Rows, Weight


class GatedMlp(Struct, frozen=True, kw_only=True, tag=True):
    width: int
    bias: bool = False
    glu: Glu = Glu()

    def tensors(self, hidden: int) -> Declarations:
        return {**_matrices("mlp", hidden, self.width, self.bias, self.glu)}

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
    ) -> Rows:
        return ops.linear(ops.gated_linear(x, weights["gate_up"]), weights["down"], into)


class SharedExpert(Struct, frozen=True, kw_only=True):
    """An MLP that every token takes beside its routed experts."""

    module: str
    width: int
    gate_module: str = ""  # gives one number, whose sigmoid scales the output

    def tensors(self, hidden: int) -> Declarations:
        matrices = _matrices(self.module, hidden, self.width, False, Glu())
        if self.gate_module:
            matrices["gate"] = linear(self.gate_module, Axis(1), Axis(hidden), kind="widened")
        return {f"shared_{key}": matrix for key, matrix in matrices.items()}

    def forward(
        self, ops: Operations[Rows, Weight], weights: Mapping[str, Weight], x: Rows, into: Rows
    ) -> Rows:
        inner = ops.gated_linear(x, weights["shared_gate_up"])
        if self.gate_module:  # before the down projection, which can then add in place
            inner = ops.gate(inner, ops.linear(x, weights["shared_gate"]), "sigmoid")
        return ops.linear(inner, weights["shared_down"], into)


class Experts(Struct, frozen=True, kw_only=True, tag=True):
    """A router chooses each token's experts, as `Routing` says. Ranks cut every expert."""

    count: int
    per_token: int
    width: int  # of one expert
    normalise: bool  # a token's routing weights are scaled to sum to 1
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    routing_scale: float = 1.0
    glu: Glu = Glu()
    bias: bool = False  # in the experts and in the router
    router_module: str = "mlp.gate"
    selection_bias: str = ""  # the name of the tensor, if there is one
    expert_scales: str = ""  # likewise
    shared: SharedExpert | None = None

    @property
    def routing(self) -> Routing:
        choice = (self.sigmoid, self.groups, self.top_groups)
        return Routing(self.per_token, self.normalise, *choice, self.routing_scale)

    def tensors(self, hidden: int) -> Declarations:
        each = Axis(self.count)
        router = linear(self.router_module, each, Axis(hidden), self.bias, kind="router")
        tensors: Declarations = {"router": router}
        one = _matrices("mlp.experts.{}", hidden, self.width, self.bias, self.glu)
        for key, matrix in one.items():
            tensors[key] = replace(matrix, experts=self.count, experts_per_token=self.per_token)
        if self.selection_bias:
            tensors["selection_bias"] = float32_vector(self.selection_bias, each)
        if self.expert_scales:
            tensors["expert_scales"] = float32_vector(self.expert_scales, each)
        return tensors | (self.shared.tensors(hidden) if self.shared else {})

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        x: Rows,
        into: Rows | None,
        router_input: Rows | None = None,
    ) -> Rows:
        """router_input: what the router reads, if that is not x."""
        routing = ops.route(
            x if router_input is None else router_input,
            weights["router"],
            self.routing,
            weights.get("selection_bias"),
            weights.get("expert_scales"),
        )
        mixed = ops.mix_experts(x, routing, weights["gate_up"], weights["down"], into)
        return self.shared.forward(ops, weights, x, mixed) if self.shared else mixed


def _matrices(module: str, hidden: int, width: int, bias: bool, glu: Glu) -> dict[str, Linear]:
    inner = Axis(width, "split", unit_name="MLP columns")
    gate_up = (Segment(f"{module}.gate_proj", inner), Segment(f"{module}.up_proj", inner))
    return {
        "gate_up": Linear(gate_up, Axis(hidden), bias, glu),
        "down": linear(f"{module}.down_proj", Axis(hidden), inner, bias),
    }
