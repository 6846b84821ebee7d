"""One layer of a decoder: a mixer and an MLP, each of which adds to the residual stream."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.mlp import Experts, GatedMlp
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.tensors import Declarations
from kvrelay.kernels.operations import Operations, Rows, Weight

# What carries information between tokens. Beside `tensors` and `forward`, each kind of mixer has
# a `cache` and `flops_per_key`.
Mixer = Attention
Mlp = GatedMlp | Experts


class Layer(Struct, frozen=True, kw_only=True):
    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: Mlp

    def tensors(self, hidden: int) -> Declarations:
        tensors: Declarations = {}
        for part in (self.mixer_norm, self.mixer, self.mlp_norm, self.mlp):
            declared = part.tensors(hidden)
            assert tensors.keys().isdisjoint(declared), "two parts of a layer use one key"
            tensors |= declared
        return tensors

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        residual: Rows,
        cache: int,
    ) -> Rows:
        """Adds to `residual` in place, and returns it."""

        def add(norm: RmsNorm, block: Callable[[Rows, Rows | None], Rows]) -> None:
            x = norm.forward(ops, weights, residual)
            if ops.parallel:  # a block gives only this rank's part of a sum
                ops.add(ops.all_reduce(block(x, None)), into=residual)
            else:
                block(x, residual)

        add(self.mixer_norm, partial(self.mixer.forward, ops, weights, cache=cache))
        add(self.mlp_norm, partial(self.mlp.forward, ops, weights))
        return residual
