"""One rank's weights, read from a checkpoint or drawn from a seed."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.checkpoint.loader import Loader
from kvrelay.common.checkpoint.readers import Files, Noise
from kvrelay.common.config import ModelInfo
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.common.models.tensors import Fused, Linear, Vector
from kvrelay.kernels.interface import Matrix


class LinearWeights(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


class Weights:
    """Each call makes new tensors and keeps none, so a caller that repacks them holds one copy."""

    def __init__(
        self,
        model: ModelInfo,
        dtype: torch.dtype | None,
        device: str = "cpu",
        shard: Shard = WHOLE,
        quantization: Quantization | None = None,
    ) -> None:
        """dtype: of the tensors that are not quantized. None: whatever keeps their values."""
        check_parallel_size(model.spec, shard.size)
        self._format = format_in_memory(model.spec.weight_format, quantization)
        self._shard = shard
        reader = Files(model) if model.weights_dir else Noise(model.spec, device)
        self._loader = Loader(reader, dtype, device)

    def vector(self, vector: Vector, prefix: str) -> Tensor:
        return self._plain(vector.weight(prefix, self._shard))

    def linear(self, linear: Linear, prefix: str) -> LinearWeights:
        matrix = self._format.load(linear.weight(prefix, self._shard), self._loader)
        bias = linear.bias(prefix, self._shard)
        return LinearWeights(matrix, None if bias is None else self._plain(bias))

    def check_unchanged(self) -> None:
        """Call after the last read. Raises ConfigError if the files were changed meanwhile."""
        self._loader.reader.check_unchanged()

    def _plain(self, fused: Fused) -> Tensor:
        tensor = self._format.load(fused, self._loader)
        assert isinstance(tensor, Tensor)
        return tensor
