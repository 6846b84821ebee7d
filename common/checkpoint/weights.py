"""A model's weights as fused tensors, read from its checkpoint or drawn from a seed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvrelay.common.checkpoint import layout
from kvrelay.common.checkpoint.layout import Fused, Piece
from kvrelay.common.checkpoint.readers import Files, Noise, Reader
from kvrelay.common.config import ModelInfo, Quantization, Shard
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.kernels.interface import Matrix, Quantized

_INT8_MAX = 127


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    """One rank's part of a layer, as `partition.py` cuts it.

    Matrices are [out, in]. `qkv` stacks q, k and v by rows, and `gate_up` gate and up. With a
    router, `gate_up` and `down` are [experts, out, in] and have no bias. Only rank 0 has
    `out_bias` and `down_bias`, as the ranks' products are summed. Any `Matrix` may be in 8 bits,
    whatever the others are.
    """

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    out: Matrix
    out_bias: Tensor | None = None
    mlp_norm: Tensor
    router: Tensor | None = None  # [experts, hidden], whole on every rank
    gate_up: Matrix
    gate_up_bias: Tensor | None = None
    down: Matrix
    down_bias: Tensor | None = None


class Weights:
    """One rank's weights.

    Each call makes new tensors and keeps none, so a caller that repacks them holds one copy.
    """

    def __init__(
        self,
        model: ModelInfo,
        dtype: torch.dtype,
        device: str = "cpu",
        shard: Shard = layout.WHOLE,
        quantization: Quantization | None = None,
    ) -> None:
        check_parallel_size(model.spec, shard.size)
        layout.check_quantization(model, quantization)
        self._spec = model.spec
        self._dtype = dtype
        self._device = device
        self._shard = shard
        self._quantization = quantization
        self._outer = layout.outer_parts(model.spec, shard)
        self._reader: Reader = Files(model) if model.weights_dir else Noise(model.spec, device)
        self._work = self._empty(torch.float32, 0)

    def embedding(self) -> Matrix:
        """[the rank's rows of the vocabulary, hidden]"""
        return self._load(self._outer[layout.EMBEDDING])

    def final_norm(self) -> Tensor:
        """[hidden]"""
        return self._plain(self._outer[layout.FINAL_NORM])

    def head(self) -> Matrix | None:
        """Shaped like the embedding, or None where the embedding serves as the head."""
        return None if self._spec.tied_embeddings else self._load(self._outer[layout.HEAD])

    def layer(self, index: int) -> LayerWeights:
        assert 0 <= index < self._spec.num_layers
        parts = layout.layer_parts(self._spec, index, self._shard)
        fields: dict[str, Any] = {field: self._load(fused) for field, fused in parts.items()}
        return LayerWeights(**fields)

    def _load(self, fused: Fused) -> Matrix:
        if fused.quantizable and self._quantization:
            return self._int8(fused)
        if fused.quantizable and all(map(self._reader.fp8_block, fused.pieces)):
            return self._fp8(fused)
        return self._plain(fused)

    def _plain(self, fused: Fused) -> Tensor:
        """A piece in FP8 is widened, which a router and a part of a fused matrix may need."""
        tensor = self._empty(self._dtype, *fused.shape)
        for piece, out in zip(fused.pieces, _places(fused, tensor), strict=True):
            if not self._reader.fp8_block(piece):
                self._reader.fill(piece, out)
                continue
            group = self._group(piece)
            scales = self._scales(piece, group).to(self._device)
            for rows, chunk in self._reader.chunks(piece):
                work = self._widen(chunk)
                work.view(len(work), -1, group).mul_(scales[rows, :, None])
                out[rows] = work
        return tensor

    def _fp8(self, fused: Fused) -> Quantized:
        group = math.gcd(*map(self._group, fused.pieces))
        matrix = self._empty_quantized(fused, torch.float8_e4m3fn, group)
        places = _places(fused, matrix.values), _places(fused, matrix.scales)
        for piece, values, scales in zip(fused.pieces, *places, strict=True):
            self._reader.fill(piece, values)
            scales.copy_(self._scales(piece, group))
        return matrix

    def _int8(self, fused: Fused) -> Quantized:
        matrix = self._empty_quantized(fused, torch.int8, fused.shape[-1])
        places = _places(fused, matrix.values), _places(fused, matrix.scales)
        for piece, values, scales in zip(fused.pieces, *places, strict=True):
            # A scale comes from the whole row, so that it is the same at every parallel size.
            for rows, chunk in self._reader.chunks(replace(piece, columns=range(piece.row_length))):
                work = self._widen(chunk)
                largest = torch.maximum(work.amax(1, keepdim=True), -work.amin(1, keepdim=True))
                scale = (largest * (1 / _INT8_MAX)).clamp_(min=torch.finfo(torch.float32).tiny)
                scales[rows] = scale
                values[rows] = (
                    work[:, piece.columns.start : piece.columns.stop].div_(scale).round_()
                )
        return matrix

    def _group(self, piece: Piece) -> int:
        block = self._reader.fp8_block(piece)
        assert block is not None
        return layout.scale_group(piece, block[1])

    def _scales(self, piece: Piece, group: int) -> Tensor:
        """[rows, columns / group] on the host: the scale of each group of an FP8 piece."""
        block = self._reader.fp8_block(piece)
        assert block is not None
        rows = torch.arange(piece.rows.start, piece.rows.stop, device="cpu") // block[0]
        columns = torch.arange(piece.columns.start, piece.columns.stop, group, device="cpu")
        return self._reader.scales(piece)[:, columns // block[1]].index_select(0, rows)

    def _widen(self, chunk: Tensor) -> Tensor:
        """A float32 copy on the device, which is valid until the next."""
        if len(self._work) < chunk.numel():
            self._work = self._empty(torch.float32, chunk.numel())
        return self._work[: chunk.numel()].view(chunk.shape).copy_(chunk.to(self._device))

    def _empty_quantized(self, fused: Fused, dtype: torch.dtype, group: int) -> Quantized:
        *rows, columns = fused.shape
        scales = self._empty(torch.float32, *rows, columns // group)
        return Quantized(self._empty(dtype, *fused.shape), scales)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


def _places(fused: Fused, tensor: Tensor) -> list[Tensor]:
    """The [rows, columns] view that each piece goes to. The rows left over are zeroed."""
    matrix = tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    counts = [len(piece.rows) for piece in fused.pieces]
    matrix[sum(counts) :].zero_()
    return list(matrix[: sum(counts)].split(counts))
