"""Windows, experts and RoPE scaling, as configs spell them and as transformers reads them."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.models.layers.mlp import Experts, GatedMlp
from kvrelay.common.models.rope_table import rope_table
from support.models.editing import refusal

SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "layer_types": None}
ORIGINAL = "original_max_position_embeddings"


def spec_of(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()  # loading it would take most of the time
    return resolve_model(str(folder), dummy=True).spec


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {"sliding_window": 5}, [5, 5]),
        ("mistral", {"sliding_window": 2048}, [0, 0]),
        ("mistral", {"sliding_window": 5, "layer_types": [SLIDING, SLIDING]}, [5, 5]),
        ("mistral", {"sliding_window": 5, "layer_types": [FULL, FULL]}, [0, 0]),
        ("mistral", {"sliding_window": 5, "layer_types": [SLIDING, FULL]}, [5, 0]),
        ("mixtral", {"sliding_window": 5}, [5, 5]),
        ("qwen2", {**QWEN_WINDOW, "max_window_layers": 0}, [5, 5]),
        ("qwen2", {**QWEN_WINDOW, "max_window_layers": 1}, [0, 5]),
        ("qwen3", {**QWEN_WINDOW, "max_window_layers": 2}, [0, 0]),
        ("qwen3", {**QWEN_WINDOW, "layer_types": [SLIDING, FULL]}, [5, 0]),
        ("qwen3_moe", {**QWEN_WINDOW, "max_window_layers": 3}, [5, 5, 5]),
        ("qwen3_moe", {"sliding_window": 5}, [0, 0, 0]),
        ("llama", {"sliding_window": 5, "use_sliding_window": False}, [0, 0]),
    ],
)
def test_each_layers_window_is_the_one_that_transformers_applies(
    checkpoint, family, changes, windows
):
    folder = checkpoint(family, **changes)
    assert [layer.mixer.window for layer in spec_of(folder).layers] == windows
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    layers = oracle(torch.arange(9)[None], output_attentions=True, use_cache=False).attentions
    assert [layer[0, 0, -1].count_nonzero() for layer in layers] == [n or 9 for n in windows]


def test_later_mistrals_have_no_window(checkpoint):
    path = checkpoint("mistral") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": None}))
    mixer = spec_of(path.parent).layers[0].mixer
    assert (mixer.window, mixer.head_dim) == (0, 16)


@pytest.mark.parametrize(
    ("changes", "dense"),
    [
        ({}, (1,)),
        ({"mlp_only_layers": None, "num_local_experts": None, "num_experts": 8}, ()),
        ({"mlp_only_layers": [3], "decoder_sparse_step": 2, "num_hidden_layers": 6}, (0, 2, 3, 4)),
        ({"num_local_experts": 0}, (0, 1, 2)),
    ],
)
def test_which_layers_have_experts(checkpoint, changes, dense):
    spec = spec_of(checkpoint("qwen3_moe", norm_topk_prob=True, **changes))
    experts = Experts(count=8, per_token=3, width=64, normalise=True)
    for index, layer in enumerate(spec.layers):
        assert layer.mlp == (GatedMlp(width=160) if index in dense else experts)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"layer_types": [SLIDING]}, "layer_types"),
        ("mixtral", {"sliding_window": 5, "layer_types": [FULL, FULL]}, "only some layers"),
        ("llama", {"sliding_window": 5}, "sliding_window 5"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"moe_intermediate_size": 32}, "calls for [32, 64]"),
    ],
)
def test_layers_that_cannot_be_served_are_refused(checkpoint, family, changes, cause):
    assert cause in refusal(checkpoint(family, **changes))


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 3}, 40_960),
        ({"type": "yarn", "factor": 4.0, ORIGINAL: 32_768}, 131_072),
        ({"rope_type": "yarn", "factor": 3.0}, 122_880),
        ({"rope_type": "yarn", "factor": None, ORIGINAL: 4096}, 40_960),
        ({"rope_type": "yarn", "factor": 2.0, ORIGINAL: 4096, "attention_factor": 0.9}, 40_960),
        (
            {"type": "yarn", "factor": 10, ORIGINAL: 4096, "mscale": 1, "mscale_all_dim": 0.7},
            40_960,
        ),
        ({"type": "yarn", "factor": 10, ORIGINAL: 4096, "mscale": 0.7, "truncate": False}, 40_960),
        ({"type": "yarn", "factor": 10, ORIGINAL: 4096, "beta_fast": 9, "beta_slow": 3}, 40_960),
    ],
)
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_scaled_rope_equals_transformers(checkpoint, scaling, context, spelling):
    rope = {"rope_parameters": {**scaling, "rope_theta": 1e6}}
    if spelling == "old":
        rope = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 1e6}
    folder = checkpoint(max_position_embeddings=40_960, **rope)
    spec = spec_of(folder)
    assert spec.max_positions == context
    positions = torch.arange(0, 20_000, 37)
    oracle = Qwen3RotaryEmbedding(AutoConfig.from_pretrained(folder))
    cos, sin = oracle(torch.zeros(1), positions[None])
    expected = torch.cat([cos[0, :, :16], sin[0, :, :16]], dim=1)
    table = rope_table(spec.layers[0].mixer.rope, 32, 20_000)
    torch.testing.assert_close(table[positions], expected, rtol=0, atol=1e-6)


def test_attn_factor_can_cancel_yarns_own(checkpoint):
    rope = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}
    scaling = spec_of(checkpoint(rope_parameters=rope)).layers[0].mixer.rope.scaling
    assert scaling.attention_factor == pytest.approx(1)


def test_scaling_that_a_later_null_would_undo_is_refused(checkpoint):
    path = checkpoint(rope_parameters=None) / "config.json"
    pasted = '{"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_scaling": null,'
    path.write_text(path.read_text().replace("{", pasted, 1))
    assert "rope_scaling twice" in refusal(path.parent)
