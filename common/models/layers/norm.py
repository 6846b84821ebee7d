"""RMSNorm of the hidden states."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.tensors import Declarations, Vector
from kvrelay.kernels.operations import Operations, Rows, Weight


class RmsNorm(Struct, frozen=True):
    module: str  # its name in a checkpoint
    eps: float

    def tensors(self, hidden: int) -> Declarations:
        return {self.module: Vector(self.module, hidden)}

    def forward(
        self, ops: Operations[Rows, Weight], weights: Mapping[str, Weight], x: Rows
    ) -> Rows:
        return ops.norm(x, weights[self.module], self.eps)
