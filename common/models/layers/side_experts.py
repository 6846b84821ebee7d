"""Experts beside a dense MLP, where each of the two has norms of its own."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.layers.mlp import Experts
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.tensors import Declarations, Segment, Vector
from kvrelay.kernels.operations import Operations, Rows, Weight

_KEY_PREFIX = "side_"  # the dense MLP has the same keys as the experts


class SideExperts(Struct, frozen=True, kw_only=True):
    experts: Experts
    input_norm: RmsNorm
    output_norm: RmsNorm
    dense_norm: RmsNorm  # of the dense MLP's output

    def tensors(self, hidden: int) -> Declarations:
        router_norm = Vector((Segment("router.scale", Axis(hidden)),), factor=hidden**-0.5)
        tensors: Declarations = {"router_norm": router_norm}
        for part in (self.experts, self.input_norm, self.output_norm, self.dense_norm):
            tensors |= part.tensors(hidden)
        return {_KEY_PREFIX + key: declared for key, declared in tensors.items()}

    def forward(
        self,
        ops: Operations[Rows, Weight],
        weights: Mapping[str, Weight],
        residual: Rows,
        dense: Rows,
    ) -> Rows:
        """The sum of both outputs. dense: the dense MLP's, summed over the ranks."""
        own = {
            key.removeprefix(_KEY_PREFIX): weight
            for key, weight in weights.items()
            if key.startswith(_KEY_PREFIX)
        }
        router_input = ops.norm(residual, own["router_norm"], self.input_norm.eps)
        x = self.input_norm.forward(ops, own, residual)
        mixed = ops.all_reduce(self.experts.forward(ops, own, x, None, router_input))
        total = self.dense_norm.forward(ops, own, dense)
        return ops.add(self.output_norm.forward(ops, own, mixed), into=total)
