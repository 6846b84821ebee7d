"""The newer families' configs: published spellings, wrappers, overrides and refusals."""

import json

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.read import read_config
from kvrelay.common.models.rope import LinearRope, Rope, YarnRope
from support.models.checkpoints import tiny_checkpoint

FULL, SLIDING = "full_attention", "sliding_attention"
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def config_of(family, **changes):
    """The changes go to the text model. None removes a key."""
    config = json.loads((tiny_checkpoint(family) / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in [key for key, value in changes.items() if value is None]:
        del text[key]
    return config


def spec_of(config, **overrides):
    return read_config(config, overrides)[0]


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("minimax_m2", {"rope_parameters": None, "partial_rotary_factor": None, "rotary_dim": 16}),
        ("deepseek_v3", {"model_type": "kimi_k2", "scoring_func": "sigmoid"}),
        ("kimi_k25", {"model_type": "kimi_k2", "topk_method": "noaux_tc"}),
        ("qwen3_5", {"output_gate_type": "swish", "attn_output_gate": True}),
        (
            "gemma4",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        (
            "gemma3",
            {
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_parameters": None,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
            },
        ),
    ],
)
def test_a_published_spelling_gives_the_same_model(family, published):
    assert spec_of(config_of(family, **published)) == spec_of(config_of(family))


def test_a_wrapper_decides_the_tied_head_and_the_eos_ids():
    config = config_of("qwen3_5") | {"tie_word_embeddings": False, "eos_token_id": [7, 8]}
    spec, text = read_config(config, {})
    assert (spec.tied_embeddings, text["eos_token_id"]) == (False, [7, 8])
    assert read_config(config_of("qwen3_5"), {})[1]["eos_token_id"] == 2


def test_a_text_model_alone_has_the_layers_that_it_has_in_its_wrapper():
    wrapped = config_of("qwen3_5_moe")
    alone = wrapped["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    assert spec_of(alone).layers == spec_of(wrapped).layers


@pytest.mark.parametrize("nested", [False, True])
def test_overrides_reach_a_wrappers_text_model(nested):
    overrides = {"rope_parameters": YARN, "rms_norm_eps": 0.5}
    half = PLAIN_ROPE | {"rope_theta": 9.0, "partial_rotary_factor": 0.5}
    config = config_of("qwen3_5", rope_parameters=half, partial_rotary_factor=None)
    spec = spec_of(config, **{"text_config": overrides} if nested else overrides)
    attention = spec.layers[1].mixer
    assert (spec.max_positions, spec.final_norm.eps) == (8192, 0.5)
    assert isinstance(attention.rope.scaling, YarnRope)
    assert (attention.rope.theta, attention.rotary_dim) == (9.0, 16)
    with pytest.raises(ConfigError, match="rope_thetta is not a setting"):
        spec_of(config, **{"text_config": {"rope_thetta": 1}} if nested else {"rope_thetta": 1})


def test_an_override_of_gemmas_rope_names_the_kind_of_layer():
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}
    older = {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": linear | {"factor": 8.0}}
    for config in (config_of("gemma3"), config_of("gemma3", **older)):
        spec = spec_of(config, rope_parameters={FULL: linear, SLIDING: PLAIN_ROPE})
        ropes = [layer.mixer.rope for layer in spec.layers[:2]]
        assert ropes == [Rope(1e4), Rope(5, LinearRope(2))]
    for flat in ({"rope_parameters": linear}, {"rope_theta": 5.0}):
        with pytest.raises(ConfigError, match="rope_parameters"):
            spec_of(config_of("gemma3"), **flat)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_5", {"layer_types": [SLIDING, FULL, FULL]}),
        ("qwen3_5", {"linear_num_value_heads": 6}),
        ("qwen3_5", {"partial_rotary_factor": 0.5}),
        ("qwen3_5", {"shared_expert_intermediate_size": 64}),
        ("qwen3_5", {"model_type": "llama"}),
        ("qwen3_5_moe", {"norm_topk_prob": False}),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}),
        ("qwen3_next", {"sliding_window": 8}),
        ("qwen3_vl", {"partial_rotary_factor": 0.5}),
        ("qwen3_vl_moe", {"norm_topk_prob": False}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "gelu"}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 32}}}),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma4", {"top_k_experts": 9}),
        ("gemma4_shared", {"vocab_size_per_layer_input": 256}),
        ("gemma4_shared", {"num_kv_shared_layers": 5}),
        ("gemma4_unified", {"enable_moe_block": True}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"final_logit_softcapping": 30.0}),
        ("glm4_moe", {"n_group": 3}),
        ("glm4_moe", {"topk_group": 1}),
        ("minimax_m2", {"rotary_dim": 8}),
        ("minimax_m2", {"shared_intermediate_size": 64}),
        ("minimax_m2", {"attn_type_list": [0, 1]}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"index_topk": 2048}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, changes):
    with pytest.raises(ConfigError, match=next(iter(changes))):
        spec_of(config_of(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "more than one kind"),
        ("qwen3", {"rope_parameters": PLAIN_ROPE | {"rope_type": "proportional"}}, "proportional"),
    ],
)
def test_layers_that_fit_no_pools_or_another_familys_rope_are_refused(family, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        spec_of(config_of(family, **changes))
