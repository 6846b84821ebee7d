"""Changes a checkpoint's tensors, and reads back what comes of it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import layer_prefix
from kvrelay.common.models.tensors import Linear, Vector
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


def loaded(weights, declarations, prefix="") -> dict:
    """The tensors that are read for some declarations, as "qkv" and "qkv_bias"."""
    found = {}
    for key, declared in declarations.items():
        if isinstance(declared, Vector):
            found[key] = weights.vector(declared, prefix)
        elif isinstance(declared, Linear):
            found[key], found[f"{key}_bias"] = weights.linear(declared, prefix)
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def layer_tensors(weights, spec, index) -> dict:
    return loaded(weights, spec.layer_tensors(index), layer_prefix(index))


def everything(weights, spec) -> dict:
    """Every tensor of a rank, as "head" or "0.qkv"."""
    found = loaded(weights, spec.outer_tensors())
    for index in range(len(spec.layers)):
        found |= {f"{index}.{key}": t for key, t in layer_tensors(weights, spec, index).items()}
    return found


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
