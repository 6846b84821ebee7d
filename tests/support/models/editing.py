"""Changes a checkpoint's tensors, and reads back what comes of it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ConfigError
from kvrelay.kernels.interface import Quantized


def refusal(folder: Path | str, **options) -> str:
    with pytest.raises(ConfigError) as raised:
        resolve_model(str(folder), **options)
    assert "\n" not in str(raised.value)
    return str(raised.value).replace(str(folder), "")  # its name holds the test's


def edit_tensors(folder: Path, edit) -> None:
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def everything(weights, spec) -> dict:
    """Every tensor of a rank, as "head" or "0.qkv"."""
    found = {"embedding": weights.embedding(), "norm": weights.final_norm(), "head": weights.head()}
    for index in range(spec.num_layers):
        found |= {f"{index}.{name}": value for name, value in vars(weights.layer(index)).items()}
    return {name: value for name, value in found.items() if value is not None}


def widened(tensors: dict) -> dict[str, torch.Tensor]:
    def widen(matrix):
        if not isinstance(matrix, Quantized):
            return matrix
        assert matrix.values.is_contiguous() and matrix.scales.is_contiguous()
        assert matrix.scales.dtype == torch.float32
        return matrix.values.float() * matrix.scales.repeat_interleave(matrix.group, dim=-1)

    return {name: widen(matrix) for name, matrix in tensors.items()}


def assert_same(actual, expected) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
