"""One layer of a decoder: a mixer and an MLP, each of which adds to the residual stream."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.delta_net import DeltaNet
from kvrelay.common.models.layers.latent_attention import LatentAttention
from kvrelay.common.models.layers.layer_inputs import InputGate
from kvrelay.common.models.layers.mlp import Experts, GatedMlp
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.layers.side_experts import SideExperts
from kvrelay.common.models.tensors import Declarations, float32_vector
from kvrelay.kernels.operations import Operations, Rows, Weight

# What carries information between tokens. Beside `tensors` and `forward`, each kind of mixer has
# a `cache` and `flops_per_key`.
Mixer = Attention | LatentAttention | DeltaNet
Mlp = GatedMlp | Experts


class Layer(Struct, frozen=True, kw_only=True):
    mixer_norm: RmsNorm
    mixer: Mixer
    mixer_output_norm: RmsNorm | None = None
    mlp_norm: RmsNorm
    mlp: Mlp
    side_experts: SideExperts | None = None
    mlp_output_norm: RmsNorm | None = None
    input_gate: InputGate | None = None
    scaled: bool = False  # a stored number multiplies the residual stream at its end

    def tensors(self, hidden: int) -> Declarations:
        tensors: Declarations = {}
        required = (self.mixer_norm, self.mixer, self.mlp_norm, self.mlp)
        others = (self.mixer_output_norm, self.side_experts, self.mlp_output_norm, self.input_gate)
        for part in (*required, *others):
            declared = part.tensors(hidden) if part else {}
            assert tensors.keys().isdisjoint(declared), "two parts of a layer use one key"
            tensors |= declared
        if self.scaled:
            tensors["layer_scalar"] = float32_vector("layer_scalar", Axis(1))
        return tensors

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        residual: Rows,
        cache: int,
        layer_input: Rows | None = None,
    ) -> Rows:
        """The next layer's residual stream. `residual` is used up."""

        def add(
            norm: RmsNorm,
            block: Callable[[Rows, Rows | None], Rows],
            output_norm: RmsNorm | None,
            beside: SideExperts | None = None,
        ) -> None:
            x = norm.forward(ops, weights, residual)
            if not (ops.parallel or output_norm or beside):
                block(x, residual)
                return
            output = ops.all_reduce(block(x, None))  # a block gives only this rank's part of a sum
            if beside:
                output = beside.forward(ops, weights, residual, output)
            if output_norm:
                output = output_norm.forward(ops, weights, output)
            ops.add(output, into=residual)

        mixer = partial(self.mixer.forward, ops, weights, cache=cache)
        mlp = partial(self.mlp.forward, ops, weights)
        add(self.mixer_norm, mixer, self.mixer_output_norm)
        add(self.mlp_norm, mlp, self.mlp_output_norm, self.side_experts)
        if self.input_gate:
            assert layer_input is not None
            self.input_gate.forward(ops, weights, residual, layer_input)
        return ops.scale(residual, weights["layer_scalar"]) if self.scaled else residual
