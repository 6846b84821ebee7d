"""Tiny checkpoints in the published 4-bit formats, each with a twin of the same values in float32.

The packers work on one code at a time, and share no code with the loader.
"""

import atexit
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from support.models.checkpoints import tiny_checkpoint

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PROJECTION = r"layers\..*(_proj|_proj_qkvz?|_proj_z|_proj_with_mqa|\.w\d)$"


def _compressed(storage: str, **weights: Any) -> dict[str, Any]:
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": usual | weights}},
        "ignore": ["lm_head"],
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
# The `quantization_config` of each.
FOUR_BIT_FORMATS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": _GPTQ,
    "gptq-zeros": _GPTQ | {"sym": False},
    "gptq-v2": _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq-rows": _GPTQ | {"group_size": -1},
    "gptq-ordered": _GPTQ
    | {"sym": False, "desc_act": True, "group_size": 48},  # a short last group
    "ct": _compressed("pack-quantized"),
    "ct-zeros": _compressed("pack-quantized", symmetric=False),
    "ct-rows": _compressed("pack-quantized", strategy="channel", group_size=None),
    "ct-ordered": _compressed("pack-quantized", actorder="group"),
    "ct-nvfp4": _compressed(
        "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
    ),
    "ct-mxfp4": _compressed("mxfp4-pack-quantized", type="float"),
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}


@functools.cache
def four_bit_checkpoint(family: str, form: str, modules: str = _PROJECTION) -> tuple[Path, Path]:
    """The checkpoint and its twin. Both are shared within the process: copy before changing.

    modules: a regular expression that is found in the names of those to quantize.
    """
    source, narrow, wide = tiny_checkpoint(family), {}, {}
    for name, tensor in read_tensors(source).items():
        module = name.removesuffix(".weight")
        narrow[name] = wide[name] = tensor
        if tensor.dim() == 2 and module != name and re.search(modules, module):
            packed, wide[name] = pack(narrow.pop(name), form)
            narrow |= {f"{module}.{leaf}": part for leaf, part in packed.items()}
    settings = FOUR_BIT_FORMATS[form]
    return save_like(source, narrow, quantization_config=settings), save_like(source, wide)


@functools.cache
def gpt_oss_checkpoint() -> tuple[Path, Path]:
    """gpt-oss as it is published, with stacks of MXFP4 experts, and its twin."""
    source, narrow, wide = tiny_checkpoint("gpt_oss"), {}, {}
    for name, tensor in read_tensors(source).items():
        narrow[name] = wide[name] = tensor
        if tensor.dim() == 3:
            packed, values = zip(
                *(pack(one.T, "ct-mxfp4") for one in narrow.pop(name)), strict=True
            )
            codes = torch.stack([one["weight_packed"] for one in packed])
            narrow[f"{name}_blocks"] = codes.unflatten(2, (-1, 16))
            narrow[f"{name}_scales"] = torch.stack([one["weight_scale"] for one in packed])
            wide[name] = torch.stack(values).mT
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return save_like(source, narrow, quantization_config=settings), save_like(source, wide)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def save_like(source: Path, tensors: dict[str, Tensor], **config_changes: Any) -> Path:
    root = tempfile.mkdtemp(prefix="kvrelay-checkpoint-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = Path(root) / source.name
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def pack(weight: Tensor, form: str) -> tuple[dict[str, Tensor], Tensor]:
    """A module's tensors, by what follows its name, and the values that they stand for."""
    if form in ("ct-nvfp4", "modelopt"):
        return _pack_nvfp4(weight, form)
    if form == "ct-mxfp4":
        exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil()
        codes, values = _round_to_e2m1(weight, exponents.exp2())
        return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values
    return _pack_int4(weight, form)


def _pack_nvfp4(weight: Tensor, form: str) -> tuple[dict[str, Tensor], Tensor]:
    divisor = 6 * 448 / weight.abs().max()
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 * divisor).to(torch.float8_e4m3fn)
    codes, values = _round_to_e2m1(weight * divisor, scales.float())
    if form == "modelopt":
        tensors = {"weight": codes, "weight_scale_2": 1 / divisor, "input_scale": torch.tensor(0.1)}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": divisor.reshape(1)}
        tensors["input_global_scale"] = torch.tensor([9.0])
    return tensors | {"weight_scale": scales}, values * (1 / divisor)


def _round_to_e2m1(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread)[..., None] - _E2M1).abs().argmin(2)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), _E2M1[codes] * spread


def _pack_int4(weight: Tensor, form: str) -> tuple[dict[str, Tensor], Tensor]:
    settings, (rows, inputs) = FOUR_BIT_FORMATS[form], weight.shape
    generator = torch.Generator().manual_seed(inputs)  # q, k and v share an order, as GPTQ's do
    places = (
        torch.randperm(inputs, generator=generator) if "ordered" in form else torch.arange(inputs)
    )
    groups = places // (inputs if "rows" in form else settings.get("group_size", 32))
    largest = [weight[:, groups == group].abs().amax(1) for group in range(int(groups.max()) + 1)]
    scales = (torch.stack(largest, 1) / 7).to(torch.bfloat16 if "ct" in form else torch.float16)
    zeros = torch.full(scales.shape, 8)
    if form in ("awq", "ct-zeros") or settings.get("sym") is False:
        zeros = torch.randint(6, 11, scales.shape, generator=generator)
        zeros[1, 0], zeros[2, -1] = 0, 15
    spread, zero = scales.float()[:, groups], zeros[:, groups]
    codes = ((weight / spread).round().long() + zero).clamp(0, 15)
    if form == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        tensors["scales"] = scales.T
    elif form.startswith("gptq"):
        less = 0 if form == "gptq-v2" else 0x11111111
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - less}
        tensors |= {"scales": scales.T, "g_idx": groups.int()}
    else:
        tensors = {"weight_packed": _words(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([rows, inputs])
        tensors |= {"weight_zero_point": _words(zeros.T).T} if form == "ct-zeros" else {}
        tensors |= {"weight_g_idx": groups.int()} if form == "ct-ordered" else {}
    return tensors, (codes - zero) * spread


def _words(codes: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Each eight of a row's codes as an int32, with the one at `order[0]` in its lowest bits."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 8))
    return sum(codes[:, at::8] << 4 * place for place, at in enumerate(order)).to(torch.int32)
