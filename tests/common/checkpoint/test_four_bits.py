"""The published 4-bit formats: their values, their size in memory and their cuts among ranks."""

import json
from dataclasses import fields, replace

import msgspec
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.common.checkpoint.formats import four_bit
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.kernels.interface import FourBit, Quantized
from kvrelay.kernels.reference.matmul import select
from support.models.editing import assert_same, edit_tensors, everything, refusal, widened
from support.models.four_bit import (
    FOUR_BIT_FORMATS,
    four_bit_checkpoint,
    gpt_oss_checkpoint,
    pack,
    read_tensors,
    save_like,
)

K = "model.layers.0.self_attn.k_proj"
PROJECTIONS = ("qkv", "out", "gate_up", "down")


def load(folder, shard=WHOLE, dummy=False, quantization=None) -> dict:
    """Also checks the size that the spec gives, and that the spec survives its trip to a worker."""
    sent = msgspec.json.encode(resolve_model(str(folder), dummy=dummy))
    model = msgspec.json.decode(sent, type=ModelInfo)
    weights = Weights(model, torch.float32, shard=shard, quantization=quantization)
    tensors = everything(weights, model.spec)
    if shard.rank == 0:
        held = sum(part.nbytes for tensor in tensors.values() for part in parts(tensor))
        assert held == weight_bytes(model.spec, "float32", quantization, shard.size)
    return tensors


def parts(matrix) -> list[torch.Tensor]:
    if isinstance(matrix, torch.Tensor):
        return [matrix]
    found = [getattr(matrix, field.name) for field in fields(matrix)]
    return [part for part in found if isinstance(part, torch.Tensor)]


def values(tensors: dict) -> dict[str, torch.Tensor]:
    def dequantize(matrix):
        if not isinstance(matrix, FourBit):
            return matrix
        assert matrix.group % 8 == 0 and all(part.is_contiguous() for part in parts(matrix))
        if len(matrix.shape) == 2:
            return select(matrix, slice(None)).float()
        stacks = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
        stacks = {key: stack for key, stack in stacks.items() if isinstance(stack, torch.Tensor)}
        each = ({key: stack[i] for key, stack in stacks.items()} for i in range(matrix.shape[0]))
        return torch.stack([dequantize(replace(matrix, **expert)) for expert in each])

    return widened({name: dequantize(matrix) for name, matrix in tensors.items()})


def assert_twins(tensors: dict, twin: dict) -> None:
    """NVFP4's three factors may be multiplied in any order."""
    torch.testing.assert_close(values(tensors), twin, rtol=3e-7, atol=0)


def held_as(kind: type, tensors: dict) -> set[str]:
    return {name for name, matrix in tensors.items() if isinstance(matrix, kind)}


def in_both_layers(*keys: str) -> set[str]:
    return {f"{index}.{key}" for index in range(2) for key in keys}


@pytest.mark.parametrize("form", FOUR_BIT_FORMATS)
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.long), "mixtral"])
def test_matrices_stay_in_4_bits_and_keep_their_values(family, form, monkeypatch):
    monkeypatch.setattr(four_bit, "_UNPACKED_ELEMENTS", 64 * 52)  # runs that end inside a word
    folder, twin = four_bit_checkpoint(family, form)
    # A quarter of the inputs is half a group in attention, and 1.25 groups in Llama's MLP.
    for shard in (WHOLE, Shard(0, 2), Shard(3, 4)):
        tensors = load(folder, shard)
        kept = ("qkv", "gate_up") if "ordered" in form and shard.size > 1 else PROJECTIONS
        assert held_as(FourBit, tensors) == in_both_layers(*kept)
        assert_twins(tensors, load(twin, shard))


@pytest.mark.parametrize("form", FOUR_BIT_FORMATS)
def test_dummy_weights_are_laid_out_like_the_checkpoints(form):
    folder = four_bit_checkpoint("mixtral", form)[0]
    real, dummy = load(folder), load(folder, dummy=True)
    for name, matrix in real.items():
        layouts = [[(part.shape, part.dtype) for part in parts(m)] for m in (matrix, dummy[name])]
        assert layouts[0] == layouts[1]
    whole, half = values(dummy)["1.down"], values(load(folder, Shard(1, 2), dummy=True))["1.down"]
    assert (
        0.6 < whole.std() * whole.shape[-1] ** 0.5 < 1.5 and whole.mean().abs() < whole.std() / 10
    )
    assert_same(half, whole[..., 64:])


def test_symmetric_and_consecutive_groups_take_no_room(checkpoint):
    """The config's desc_act is believed only for dummy weights."""
    settings = FOUR_BIT_FORMATS["gptq"] | {"desc_act": True}
    folder = checkpoint(four_bit_checkpoint("llama", "gptq")[0], quantization_config=settings)
    down = load(folder, Shard(0, 2))["0.down"]
    assert (down.zeros, down.order, down.scales.dtype) == (None, None, torch.float16)


def test_gpt_oss_as_published():
    folder, twin = gpt_oss_checkpoint()
    stored, name = read_tensors(folder), "model.layers.0.mlp.experts.gate_up_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert_same(theirs.float(), read_tensors(twin)[name])
    for shard in (WHOLE, Shard(3, 4)):
        tensors = load(folder, shard)
        assert {name.split(".")[1] for name in held_as(FourBit, tensors)} == {"gate_up", "down"}
        assert_twins(tensors, load(twin, shard))
    assert held_as(FourBit, load(folder, dummy=True)) == held_as(FourBit, tensors)


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3_next", "awq"), ("deepseek_v3", "ct-nvfp4"), ("qwen3_5", "gptq")]
)
def test_matrices_that_are_cut_by_head_or_widened(family, form):
    folder, twin = four_bit_checkpoint(family, form)
    tensors = load(folder, Shard(1, 2))
    assert held_as(FourBit, tensors)
    assert_twins(tensors, load(twin, Shard(1, 2)))


@pytest.mark.parametrize("form", ["gptq-ordered", "ct-mxfp4", "modelopt"])
def test_the_files_decide_which_matrices_are_quantized(form):
    """Layer 0 has only k of its three, and a router is always widened."""
    modules = r"0\.self_attn\.k_proj|1\.self_attn\.[qkv]_proj|\.gate$|lm_head|embed_tokens"
    folder, twin = four_bit_checkpoint("mixtral", form, modules)
    for shard in (WHOLE, Shard(1, 2)):
        tensors = load(folder, shard)
        assert held_as(FourBit, tensors) == {"1.qkv", "head"}
        assert_twins(tensors, load(twin, shard))


def test_a_quantized_head_is_padded_with_zeros_and_is_not_tied(checkpoint):
    source = checkpoint("qwen3", vocab_size=390)
    tensors = read_tensors(source)
    tensors["model.embed_tokens.weight"] = torch.randn(390, 64)
    packed, head = pack(torch.randn(390, 64), "ct-nvfp4")
    tensors |= {f"lm_head.{leaf}": part for leaf, part in packed.items()}
    folder = save_like(source, tensors, quantization_config=FOUR_BIT_FORMATS["ct-nvfp4"])
    held = values(load(folder, Shard(3, 4)))["head"]
    torch.testing.assert_close(held, torch.cat([head[294:], torch.zeros(2, 64)]))


def test_parts_with_different_activation_orders_are_widened(checkpoint):
    folder, twin = map(checkpoint, four_bit_checkpoint("mixtral", "ct-ordered"))

    def reverse_inputs(tensors):
        codes = tensors[f"{K}.weight_packed"].view(torch.uint8).flip(1)
        tensors[f"{K}.weight_packed"] = (codes >> 4 | codes << 4).view(torch.int32)
        tensors[f"{K}.weight_g_idx"] = tensors[f"{K}.weight_g_idx"].flip(0)

    edit_tensors(folder, reverse_inputs)
    edit_tensors(twin, lambda t: t.update({f"{K}.weight": t[f"{K}.weight"].flip(1)}))
    tensors = load(folder)
    assert held_as(FourBit, tensors) == in_both_layers(*PROJECTIONS) - {"0.qkv"}
    assert_twins(tensors, load(twin))


def test_zero_points_that_early_compressed_tensors_left_unpacked(checkpoint):
    source, twin = four_bit_checkpoint("mixtral", "ct-zeros")

    def unpack(tensors):
        words = tensors[f"{K}.weight_zero_point"]
        rows = [(words[row // 8] >> 4 * (row % 8) & 15) - 8 for row in range(8 * len(words))]
        tensors[f"{K}.weight_zero_point"] = torch.stack(rows).to(torch.int8)

    edit_tensors(folder := checkpoint(source), unpack)
    assert_twins(load(folder), load(twin))


def test_modelopt_mixes_fp8_and_nvfp4_and_may_say_so_only_in_its_own_file(checkpoint):
    folder, twin = map(checkpoint, four_bit_checkpoint("mixtral", "modelopt", r"\.w\d$|lm_head"))
    folder = checkpoint(folder, quantization_config=None)
    name = "model.layers.1.self_attn.o_proj"
    narrow = (16 * read_tensors(twin)[f"{name}.weight"]).to(torch.float8_e4m3fn)
    stored = {f"{name}.weight": narrow, f"{name}.weight_scale": torch.tensor(1 / 16)}
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_tensors(twin, lambda tensors: tensors.update({f"{name}.weight": narrow.float() / 16}))
    in_nvfp4 = ("lm_head", *(f"model.layers.{index}.block_sparse_moe.experts" for index in (0, 1)))
    layers = {module: {"quant_algo": "W4A16_NVFP4"} for module in in_nvfp4}
    layers[name] = {"quant_algo": "FP8"}
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    assert resolve_model(str(folder)).spec.weight_format.label == "FP8 and NVFP4"
    for dummy in (True, False):
        tensors = load(folder, dummy=dummy)
        assert held_as(FourBit, tensors) == in_both_layers("gate_up", "down") | {"head"}
        assert held_as(Quantized, tensors) == {"1.out"}
    assert_twins(tensors, load(twin))


@pytest.mark.parametrize(("family", "head"), [("llama", "head"), ("qwen3", "embedding")])
def test_int8_applies_to_the_head_of_a_4_bit_checkpoint(family, head):
    folder, twin = four_bit_checkpoint(family, "awq")
    tensors = load(folder, quantization="int8")
    assert held_as(Quantized, tensors) == {head}
    assert held_as(FourBit, tensors) == in_both_layers(*PROJECTIONS)
    assert_same(values(tensors)[head], widened(load(twin, quantization="int8"))[head])
    with pytest.raises(ConfigError, match="already in AWQ int4"):
        load(folder, quantization="fp8")


def replacing(leaf: str, change):
    return lambda tensors: tensors.update({f"{K}.{leaf}": change(tensors[f"{K}.{leaf}"])})


@pytest.mark.parametrize(
    ("form", "edit", "cause"),
    [
        ("awq", lambda t: t.pop(f"{K}.qzeros"), f"lack the tensor {K}.qzeros"),
        ("awq", replacing("qweight", lambda t: t.T.contiguous()), "qweight has shape [4, 64]"),
        ("gptq", replacing("scales", lambda t: t.repeat(2, 1)), "scales has shape [4, 32]"),
        ("gptq", replacing("g_idx", torch.zeros_like), "does not put 32 inputs in each group"),
        ("gptq", lambda t: t.update({f"{K}.bias": torch.ones(32)}), "has no place for"),
        ("ct-zeros", lambda t: t.pop(f"{K}.weight_zero_point"), "lack the tensor"),
        ("ct", lambda t: t.update({f"{K}.weight_zero_point": torch.ones(4, 2)}), "has no place"),
        ("ct-mxfp4", replacing("weight_scale", lambda t: t.float()), "stored as F32"),
        ("modelopt", lambda t: t.pop(f"{K}.weight_scale_2"), f"lack the tensor {K}.weight_scale_2"),
        ("modelopt", replacing("weight_scale_2", lambda t: t.repeat(2)), "must be one number"),
        ("modelopt", lambda t: t.update({f"{K}.pre_quant_scale": torch.ones(64)}), "has no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(checkpoint, form, edit, cause):
    edit_tensors(folder := checkpoint(four_bit_checkpoint("mixtral", form)[0]), edit)
    assert cause in refusal(folder)


def test_zero_points_that_the_config_denies_are_refused(checkpoint):
    source = four_bit_checkpoint("mixtral", "gptq-zeros")[0]
    with pytest.raises(ConfigError, match="wrong about sym"):
        load(checkpoint(source, quantization_config=FOUR_BIT_FORMATS["gptq"]))
