"""Loaded weights and the RoPE table, against transformers'."""

import os
import zlib
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kvrelay.common.checkpoint import readers
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.rope_table import rope_table
from kvrelay.common.models.shapes import SHAPES
from support.models.checkpoints import FAMILIES, TOKENIZER_SIZE, tiny_checkpoint
from support.models.editing import assert_same, edit_tensors, everything, layer_tensors, refusal
from support.models.specs import reshaped


def fused(layer) -> dict[str, torch.Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    expected = {name: part.weight for name, part in layer.named_children() if "norm" in name}
    for name in ("q_norm", "k_norm"):
        expected[name] = getattr(attention, name).weight if hasattr(attention, name) else None
    linears = {
        "qkv": (attention.q_proj, attention.k_proj, attention.v_proj),
        "out": (attention.o_proj,),
    }
    if hasattr(mlp, "experts"):
        expected["router"] = mlp.gate.weight
        expected |= {"gate_up": mlp.experts.gate_up_proj, "down": mlp.experts.down_proj}
    else:
        linears |= {"gate_up": (mlp.gate_proj, mlp.up_proj), "down": (mlp.down_proj,)}
    for name, parts in linears.items():
        expected[name] = torch.cat([part.weight for part in parts])
        biased = parts[0].bias is not None
        expected[f"{name}_bias"] = torch.cat([part.bias for part in parts]) if biased else None
    return {key: tensor for key, tensor in expected.items() if tensor is not None}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "stored", "dtype"),
    [
        *((family, "float32", torch.float32) for family in FAMILIES),
        ("llama", "float32", torch.float16),
        ("qwen3", "bfloat16", torch.bfloat16),
        ("qwen3", "bfloat16", torch.float32),
    ],
)
def test_weights_equal_transformers(family, stored, dtype, device, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_ELEMENTS", 1000)
    folder = tiny_checkpoint(family, stored)
    model = resolve_model(str(folder))
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    expected = {
        "embedding": oracle.model.embed_tokens.weight,
        "model.norm": oracle.model.norm.weight,
    }
    if not oracle.config.tie_word_embeddings:
        expected["head"] = oracle.lm_head.weight
    for index, layer in enumerate(oracle.model.layers):
        expected |= {f"{index}.{key}": tensor for key, tensor in fused(layer).items()}
    assert_same(everything(Weights(model, dtype, device), model.spec), expected)


@pytest.mark.parametrize(
    ("family", "published"),
    [("mixtral", "block_sparse_moe.experts.3.w2"), ("qwen3_moe", "mlp.experts.3.down_proj")],
)
def test_experts_load_apart_or_stacked(checkpoint, family, published):
    apart, stacked = checkpoint(family), checkpoint(family)
    AutoModelForCausalLM.from_pretrained(apart).save_pretrained(stacked, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    models = [resolve_model(str(folder)) for folder in (apart, stacked)]
    assert_same(*(everything(Weights(m, torch.float32, shard=Shard(1, 2)), m.spec) for m in models))
    assert models[0].fingerprint == models[1].fingerprint
    edit_tensors(apart, lambda tensors: tensors.pop(f"model.layers.0.{published}.weight"))
    assert f"lack the tensor model.layers.0.{published}.weight" in refusal(apart)


def test_loaded_weights_do_not_depend_on_their_file(checkpoint):
    path = checkpoint() / "model.safetensors"
    model = resolve_model(str(path.parent))
    embedding = everything(Weights(model, torch.float32), model.spec)["embedding"]
    expected = embedding.clone()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(embedding, expected)  # a mapping would now read zeros


def test_files_that_change_after_resolving_are_a_config_error(checkpoint):
    model = resolve_model(str(checkpoint()))
    with pytest.raises(ConfigError, match="has shape"):
        Weights(replace(model, spec=reshaped(model.spec, head_dim=16)), torch.float32)
    weights = Weights(model, torch.float32)
    path = Path(model.weights_dir) / "model.safetensors"
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ConfigError, match="truncated"):
        layer_tensors(weights, model.spec, 1)
    path.unlink()
    with pytest.raises(ConfigError, match="No such file"):
        layer_tensors(weights, model.spec, 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_dummy_weights_are_the_same_everywhere(device):
    model = resolve_model("shape:tiny", dummy=True)
    tensors = everything(Weights(model, torch.float16, device), model.spec)
    assert zlib.crc32(tensors["1.qkv"].cpu().numpy()) == 1769502873
    assert not torch.equal(tensors["0.qkv"], tensors["1.qkv"])


def test_dummy_weights_keep_the_size_of_activations():
    model = resolve_model("shape:tiny", dummy=True)
    spec = reshaped(SHAPES["shape:qwen3-0.6b"], bias=True)
    layer = layer_tensors(Weights(replace(model, spec=spec), torch.bfloat16), spec, 3)
    for matrix in map(layer.get, ("qkv", "out", "gate_up", "down")):
        outputs = matrix.float() @ torch.ones(matrix.shape[1])
        assert 0.8 < outputs.std() < 1.2
        assert len(matrix[:, :8].unique(dim=0)) == len(matrix)
    assert 0.8 < layer["q_norm"].min() < layer["q_norm"].max() < 1.2
    assert 0 < layer["down_bias"].abs().max() < 0.2


@pytest.mark.parametrize("name", ["shape:qwen3-8b", "shape:llama-3.1-8b"])
def test_the_rope_table_equals_transformers(name):
    spec = SHAPES[name]
    mixer = spec.layers[0].mixer
    rope = {"rope_type": "default", "rope_theta": mixer.rope.theta}
    if scaling := mixer.rope.scaling:
        rope |= {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_max_positions,
        }
    config = LlamaConfig(
        head_dim=mixer.head_dim, max_position_embeddings=spec.max_positions, rope_parameters=rope
    )
    positions = torch.arange(0, spec.max_positions, 37)
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), positions[None])
    half = mixer.head_dim // 2
    expected = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
    table = rope_table(mixer.rope, mixer.head_dim, spec.max_positions)
    torch.testing.assert_close(table[positions], expected, rtol=0, atol=1e-6)


def test_a_position_has_the_same_bits_in_any_table():
    mixer = SHAPES["shape:llama-3.1-8b"].layers[0].mixer
    whole, threads = rope_table(mixer.rope, mixer.head_dim, 5000), torch.get_num_threads()
    try:
        for count, length in enumerate((1, 255, 257, 4099), start=1):
            torch.set_num_threads(count)
            assert torch.equal(rope_table(mixer.rope, mixer.head_dim, length), whole[:length])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints_can_show_a_bug(family):
    """Other tests rely on varied text that depends on the earliest token that it can see."""
    oracle = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family))
    prompts = torch.randint(4, TOKENIZER_SIZE, (1, 100), generator=torch.Generator().manual_seed(0))
    prompts = prompts.repeat(2, 1)
    prompts[1, -(getattr(oracle.config, "sliding_window", None) or 100)] = 0
    logits = oracle(prompts).logits[:, -1]
    assert (logits[0] - logits[1]).abs().max() > 1e-3
    text = oracle.generate(prompts[:1], max_new_tokens=32, do_sample=False)[0, 100:]
    assert len(text.unique()) >= 12
