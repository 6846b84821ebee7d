"""RMSNorm of the hidden states."""

from collections.abc import Mapping

from msgspec import Struct

from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.tensors import Declarations, norm_weight
from kvrelay.kernels.operations import Operations, Rows, Weight


class RmsNorm(Struct, frozen=True):
    module: str  # its name in a checkpoint
    eps: float
    offset: float = 0.0  # is added to the stored weight

    def tensors(self, hidden: int) -> Declarations:
        return {self.module: norm_weight(self.module, Axis(hidden), self.offset)}

    def forward(
        self, ops: Operations[Rows, Weight], weights: Mapping[str, Weight], x: Rows
    ) -> Rows:
        return ops.norm(x, weights[self.module], self.eps)
