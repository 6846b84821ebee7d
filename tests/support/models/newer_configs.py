"""The configs of the tiny checkpoints whose layers differ much from Llama's.

| family | what it exercises |
|---|---|
| qwen3_5 | a wrapper; DeltaNet around gated attention; partial, multimodal RoPE; a tied head |
| qwen3_5_moe | a wrapper; experts and a gated shared one; one value head for each key head |
| qwen3_next | projections grouped by key head; a dense layer; biases; a convolution of 3 |
| gemma3 | a wrapper; linear RoPE in full layers only; a scale of its own for the scores |
| gemma4 | a wrapper; experts beside the MLP; K as V in wider heads; capped logits |
| gemma4_shared | no wrapper; KV shared between layers; per-layer embeddings; double-wide MLPs |
| gemma4_unified | a wrapper with no tower |
| gpt_oss | sinks; biases everywhere; a GLU whose limit is reached; YaRN |
| glm4_moe | half of a head rotates; QK-norm; experts in groups; two shared ones |
| minimax_m2 | `rotary_dim`; QK-norm across heads; Mixtral's names |
| deepseek_v3 | compressed queries; YaRN that scales the scores; experts in groups |
| kimi_k25 | a wrapper; biases; halves that rotate together |
| glm4_moe_lite | queries that are not compressed; routing weights that are not normalised |
| qwen3_vl, qwen3_vl_moe | wrappers; multimodal RoPE |

A family's place in the list is its seed.
"""

from typing import Any

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"

_QWEN_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_QWEN3_NEXT = {
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.25},
}
_MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _QWEN3_NEXT | {"rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.25} | _MROPE}
_QWEN3_VL = {"head_dim": 16, "rope_parameters": _QWEN_ROPE | _MROPE | {"mrope_section": [4, 2, 2]}}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "sliding_window": 24,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 6.0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
_LATENT = _ROUTED | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}

NEWER_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3_5": {"model_type": "qwen3_5_text", **_QWEN3_5, "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        **_QWEN3_5,
        **_QWEN_EXPERTS,
        "layer_types": [_LINEAR, _LINEAR, _FULL],
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_next": {
        "model_type": "qwen3_next",
        **_QWEN3_NEXT,
        **_QWEN_EXPERTS,
        "shared_expert_intermediate_size": 64,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "attention_bias": True,
        "linear_conv_kernel_dim": 3,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **_GEMMA,
        "layer_types": [_SLIDING, _FULL, _SLIDING],
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gemma4": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        **_KEYS_AS_VALUES,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 128,
    },
    "gemma4_shared": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 384,
    },
    "gemma4_unified": {"model_type": "gemma4_unified_text", **_GEMMA4, **_KEYS_AS_VALUES},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 128,
        "sliding_window": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "glm4_moe": {
        "model_type": "glm4_moe",
        **_ROUTED,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_shared_experts": 2,
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    },
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "kimi_k25": _LATENT
    | {"n_group": 1, "topk_group": 1, "attention_bias": True, "rope_interleave": False},
    "glm4_moe_lite": _LATENT
    | {"model_type": "glm4_moe_lite", "q_lora_rank": None, "norm_topk_prob": False},
    "qwen3_vl": {"model_type": "qwen3_vl_text", **_QWEN3_VL, "tie_word_embeddings": True},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text", **_QWEN3_VL, **_QWEN_EXPERTS},
}

_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "patch_size": 2,
}
_VISION: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN_TOWER),
    "gemma3": _TOWER | {"image_size": 32},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    "gemma4_unified": {
        "patch_size": 2,
        "mm_embed_dim": 16,
        "mm_posemb_size": 4,
        "output_proj_dims": 16,
    },
    "kimi_k25": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
}
WRAPPERS: dict[str, dict[str, Any]] = {
    name: {"model_type": name, "vision_config": vision} for name, vision in _VISION.items()
}
WRAPPERS["kimi_k25"]["projection_hidden_size"] = 16
