"""int8 and FP8 at load, and the published FP8 formats."""

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.kernels.interface import Quantized
from support.models.checkpoints import FP8_FORMATS, fp8_checkpoint, fp8_config
from support.models.editing import (
    assert_same,
    edit_tensors,
    everything,
    layer_tensors,
    refusal,
    widened,
)

LAYER = "model.layers.0"
K = f"{LAYER}.self_attn.k_proj.weight"


def load(folder, **options) -> dict:
    model = resolve_model(str(folder))
    return everything(Weights(model, torch.float32, **options), model.spec)


def in_8_bits(tensors: dict) -> set[str]:
    return {name for name, matrix in tensors.items() if isinstance(matrix, Quantized)}


def matrices(*fields: str, layers: int = 2) -> set[str]:
    return {f"{index}.{field}" for index in range(layers) for field in fields}


@pytest.mark.parametrize(("family", "table"), [("mixtral", "head"), ("qwen3", "embedding")])
def test_int8_rounds_each_row_to_its_own_scale(checkpoint, family, table):
    folder = checkpoint(family)
    edit_tensors(folder, lambda tensors: tensors[K][3].zero_())
    plain, narrow = load(folder), load(folder, quantization="int8")
    assert in_8_bits(narrow) == matrices("qkv", "out", "gate_up", "down") | {table}
    for name, wide in widened({name: narrow[name] for name in in_8_bits(narrow)}).items():
        assert narrow[name].values.dtype == torch.int8
        half_step = plain[name].abs().amax(-1, keepdim=True) / 254
        assert ((wide - plain[name]).abs() <= 1.001 * half_step).all()


def test_fp8_at_load_scales_each_row_and_leaves_an_fp8_checkpoint_alone(checkpoint):
    folder = checkpoint("mixtral")
    edit_tensors(folder, lambda tensors: tensors[K][3].zero_())
    plain, narrow = load(folder), load(folder, quantization="fp8")
    assert in_8_bits(narrow) == matrices("qkv", "out", "gate_up", "down")
    for name, wide in widened({name: narrow[name] for name in in_8_bits(narrow)}).items():
        assert narrow[name].values.dtype == torch.float8_e4m3fn
        # Three bits of mantissa, and steps of 2^-9 near zero.
        half_step = plain[name].abs() / 16 + plain[name].abs().amax(-1, keepdim=True) / 448 / 1024
        assert ((wide - plain[name]).abs() <= 1.001 * half_step).all()
    published, twin = fp8_checkpoint("llama")
    assert_same(widened(load(published, quantization="fp8")), load(twin))


@pytest.mark.parametrize(
    ("family", "form", "dtype"),
    [
        *(("llama", form, "float32") for form in FP8_FORMATS),
        ("qwen3", "ct-channel", "bfloat16"),
        ("mixtral", "tensor", "float32"),
        ("qwen3_moe", "block", "float32"),
    ],
)
def test_fp8_stays_in_8_bits_and_keeps_its_values(family, form, dtype):
    folder, twin = fp8_checkpoint(family, form, dtype, block=(24, 48))  # ragged both ways
    model = resolve_model(str(folder))
    assert model.spec.checkpoint_dtype == dtype
    narrow = everything(Weights(model, torch.float32), model.spec)
    fields = ("gate_up", "down") if form == "fbgemm" else ("qkv", "out", "gate_up", "down")
    assert in_8_bits(narrow) == matrices(*fields, layers=len(model.spec.layers))
    assert narrow["0.down"].values.dtype == torch.float8_e4m3fn
    assert_same(widened(narrow), load(twin))
    with pytest.raises(ConfigError, match="already in FP8"):
        Weights(model, torch.float32, quantization="int8")


def test_a_group_is_a_block_unless_a_cut_falls_inside_one():
    model = resolve_model(str(fp8_checkpoint("mixtral")[0]))
    layers = [
        layer_tensors(Weights(model, torch.float32, shard=Shard(0, size)), model.spec, 0)
        for size in (1, 4)
    ]
    assert [(layer["qkv"].group, layer["out"].group) for layer in layers] == [(32, 32), (32, 16)]


def test_parts_of_one_matrix_may_be_stored_differently(checkpoint):
    source, twin = fp8_checkpoint("mixtral")
    folder, twin = checkpoint(source), checkpoint(twin)
    wide, router = load_file(twin / "model.safetensors"), f"{LAYER}.block_sparse_moe.gate.weight"
    up = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    narrow = {name: (16 * wide[name]).to(torch.float8_e4m3fn) for name in (router, up)}

    def mix(tensors):
        del tensors[f"{K}_scale_inv"]
        tensors |= {K: wide[K], **narrow}
        tensors[f"{router}_scale_inv"] = torch.tensor(1 / 16)
        tensors[f"{up}_scale_inv"] = torch.full((128, 1), 1 / 16).to(torch.float8_e8m0fnu)

    edit_tensors(folder, mix)
    edit_tensors(twin, lambda t: t.update({name: v.float() / 16 for name, v in narrow.items()}))
    mixed = load(folder, shard=Shard(1, 2))
    assert in_8_bits(mixed) == matrices("qkv", "out", "gate_up", "down") - {"0.qkv"}
    assert_same(widened(mixed), load(twin, shard=Shard(1, 2)))


def test_stacked_experts_may_be_in_fp8(checkpoint):
    source, twin = fp8_checkpoint("mixtral")

    def stack(tensors):
        for field, halves in {"gate_up": ("w1", "w3"), "down": ("w2",)}.items():
            for end in ("", "_scale_inv"):
                old = f"{LAYER}.block_sparse_moe.experts.%d.%s.weight{end}"
                experts = [torch.cat([tensors.pop(old % (i, w)) for w in halves]) for i in range(4)]
                tensors[f"{LAYER}.mlp.experts.{field}_proj{end}"] = torch.stack(experts)

    edit_tensors(folder := checkpoint(source), stack)
    assert_same(widened(load(folder)), load(twin))
    straddling = checkpoint(folder, quantization_config=fp8_config("block", (48, 32)))
    assert "spans both gate and up" in refusal(straddling)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(f"{K}_scale_inv"), f"lack the tensor {K}_scale"),
        (lambda t: t.update({f"{K}_scale_inv": torch.ones(3, 3)}), "has shape [3, 3]"),
        (lambda t: t.update({K: t[K].float()}), f"{K}_scale_inv, which config.json has no place"),
        (lambda t: t.update({K: t[K].float().to(torch.float8_e5m2)}), "stored as F8_E5M2"),
    ],
)
def test_scales_that_do_not_fit_are_refused(checkpoint, edit, cause):
    edit_tensors(folder := checkpoint(fp8_checkpoint("mixtral")[0]), edit)
    assert cause in refusal(folder)


def test_fp8_weights_need_a_config_that_says_so(checkpoint):
    folder = checkpoint(fp8_checkpoint("mixtral")[0], quantization_config=None)
    assert "stored as F8_E4M3" in refusal(folder)


def test_the_fingerprint_covers_each_scale_and_each_expert(checkpoint):
    folders = [checkpoint(fp8_checkpoint("mixtral")[0]) for _ in range(3)]
    down = f"{LAYER}.block_sparse_moe.experts.3.w2.weight"
    edit_tensors(folders[1], lambda tensors: tensors[f"{down}_scale_inv"][1, 2].mul_(2))
    edit_tensors(folders[2], lambda tensors: tensors[down].view(torch.uint8).bitwise_xor_(128))
    assert len({resolve_model(str(folder)).fingerprint for folder in folders}) == 3
