"""A model's weights as fused tensors, read from its checkpoint or drawn from a seed."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.config import ConfigError, ModelInfo
from kvrelay.common.model import shards
from kvrelay.kernels.interface import Matrix

_CHUNK_BYTES = 8 << 20
# Prime, so that the rows of a dummy matrix all start at different places in the noise.
_NOISE_PERIOD = 1_048_573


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
    """Each call makes new tensors and keeps none, so a caller that repacks them holds one copy."""

    def __init__(self, model: ModelInfo, dtype: torch.dtype, device: str = "cpu") -> None:
        self._model = model
        self._dtype = dtype
        self._device = device
        self._source = _Noise(device) if model.weights_dir is None else _Files(model)

    def embedding(self) -> Tensor:
        """[vocab, hidden]"""
        spec = self._model.spec
        return self._stack({shards.EMBEDDING: (spec.vocab_size, spec.hidden_size)})

    def final_norm(self) -> Tensor:
        """[hidden]"""
        return self._stack({shards.FINAL_NORM: (self._model.spec.hidden_size,)})

    def head(self) -> Tensor | None:
        """[vocab, hidden], or None where the embedding serves as the head."""
        spec = self._model.spec
        if spec.tied_embeddings:
            return None
        return self._stack({shards.HEAD: (spec.vocab_size, spec.hidden_size)})

    def layer(self, index: int) -> LayerWeights:
        assert 0 <= index < self._model.spec.num_layers
        fields = shards.layer_parts(self._model.spec, index)
        return LayerWeights(**{field: self._stack(parts) for field, parts in fields.items()})

    def _stack(self, parts: shards.Shapes) -> Tensor:
        rows = [shape[0] for shape in parts.values()]
        columns = next(iter(parts.values()))[1:]
        fused = torch.empty((sum(rows), *columns), dtype=self._dtype, device=self._device)
        for name, part in zip(parts, fused.split(rows), strict=True):
            self._source.fill(name, part)
        return fused


class _Files:
    """Reads through a small buffer: mapped pages would count as a second copy of the model."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.weights_dir is not None
        try:
            self._tensors = shards.locate_tensors(Path(model.weights_dir), model.spec)
            shards.check_tensors(model.spec, self._tensors)
        except ConfigError as error:
            raise ConfigError(f"Cannot load {model.name}: {error}") from error

    def fill(self, name: str, out: Tensor) -> None:
        stored = self._tensors[name]
        dtype: torch.dtype = getattr(torch, shards.DTYPES[stored.dtype])
        direct = out.device.type == "cpu" and out.dtype == dtype
        chunks = out.view(-1).split(_CHUNK_BYTES // dtype.itemsize)
        buffer = torch.empty(0 if direct else len(chunks[0]), dtype=dtype, device="cpu")
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset)
                for chunk in chunks:
                    target = chunk if direct else buffer[: len(chunk)]
                    if file.readinto(target.view(torch.uint8).numpy().data) != target.nbytes:
                        raise ConfigError(f"{stored.path} is truncated: it ends inside {name}.")
                    if not direct:
                        chunk.copy_(target)
        except OSError as error:
            raise ConfigError(f"Cannot read {stored.path}: {error.strerror}.") from error


class _Noise:
    """Tiles one stretch of host-made noise, which is the same on any device and quick to copy."""

    def __init__(self, device: str) -> None:
        uniform = np.random.default_rng(0).random(_NOISE_PERIOD, dtype=np.float32)
        self._noise = torch.from_numpy((uniform - 0.5) * 12**0.5).to(device)  # variance 1

    def fill(self, name: str, out: Tensor) -> None:
        noise = self._noise.roll(zlib.crc32(name.encode()) % _NOISE_PERIOD)[: out.numel()]
        if out.dim() == 2:
            noise *= out.shape[1] ** -0.5  # a product keeps the size of its input
        else:
            noise *= 0.1
            if not name.endswith(".bias"):
                noise += 1
        flat = out.view(-1)
        whole = len(flat) // len(noise) * len(noise)
        flat[:whole].view(-1, len(noise)).copy_(noise)
        flat[whole:].copy_(noise[: len(flat) - whole])
