"""One rank's weights, read from a checkpoint or drawn from a seed."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.checkpoint.loader import Loader
from kvrelay.common.checkpoint.readers import Files, Noise
from kvrelay.common.config import ModelInfo
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.common.models.tensors import Fused, Linear, Tables, Vector
from kvrelay.kernels.interface import Matrix

_TABLE_ROWS_PER_READ = 256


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
        self._float32_loader = Loader(reader, torch.float32, device)

    def vector(self, vector: Vector, prefix: str) -> Tensor:
        tensor = self._plain(vector.weight(prefix, self._shard))
        return tensor.add_(vector.offset).mul_(vector.factor) if vector.folded else tensor

    def linear(self, linear: Linear, prefix: str) -> LinearWeights:
        weight, bias = linear.weight(prefix, self._shard), linear.bias(prefix, self._shard)
        if linear.by_head:
            stack = self._plain(weight).unflatten(0, (-1, linear.outputs[0].axis.unit_length))
            stack = stack.mT.contiguous() if linear.by_head == "transposed" else stack
            return LinearWeights(stack, None)
        matrix = self._format.load(weight, self._loader)
        return LinearWeights(matrix, self._plain(bias).view(weight.shape[:-1]) if bias else None)

    def tables(self, tables: Tables, prefix: str) -> list[Tensor]:
        """The stored matrix is read once, and is never whole in memory beside its tables."""
        whole = tables.stored.weight(prefix, self._shard)
        (part,), (height, width) = whole.slices, whole.shape
        each = replace(whole, shape=(height, width // tables.count))
        outs = [self._loader.empty(each).zero_() for _ in range(tables.count)]
        for start in range(0, len(part.rows), _TABLE_ROWS_PER_READ):
            run = replace(part, rows=part.rows[start : start + _TABLE_ROWS_PER_READ])
            read = self._plain(replace(whole, shape=(len(run.rows), width), slices=(run,)))
            for out, columns in zip(outs, read.chunk(tables.count, dim=1), strict=True):
                out[start : start + len(read)] = columns
        return outs

    def check_unchanged(self) -> None:
        """Call after the last read. Raises ConfigError if the files were changed meanwhile."""
        self._loader.reader.check_unchanged()

    def _plain(self, fused: Fused) -> Tensor:
        tensor = self._format.load(fused, self._float32_loader if fused.float32 else self._loader)
        assert isinstance(tensor, Tensor)
        return tensor
