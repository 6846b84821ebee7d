"""The configs of the built-in shapes that their families describe, with no default left out."""

from typing import Any

_Config = dict[str, Any]

_FULL = "full_attention"
_TINY = {"max_position_embeddings": 4096, "dtype": "float16"}  # the interpreter has no bfloat16


def _sizes(
    family: str, vocab: int, hidden: int, layers: int, heads: int, kv_heads: int, head_dim: int
) -> _Config:
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": 1e-6,
    }


def _every(period: int, layers: int, others: str) -> list[str]:
    return [others if (index + 1) % period else _FULL for index in range(layers)]


def _yarn(theta: float, factor: float, **settings: Any) -> _Config:
    rope = {"rope_type": "yarn", "rope_theta": theta, "factor": factor}
    return rope | {"original_max_position_embeddings": 4096, **settings}


def _qwen3_5(hidden: int, layers: int, heads: int, kv_heads: int, value_heads: int) -> _Config:
    return _sizes("qwen3_5_text", 248_320, hidden, layers, heads, kv_heads, 256) | {
        "max_position_embeddings": 262_144,
        "layer_types": _every(4, layers, "linear_attention"),
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


def _gemma4(sizes: _Config, width: int, full_kv_heads: int, window: int = 1024) -> _Config:
    types = _every(6, sizes["num_hidden_layers"], "sliding_attention")
    full = {"head_dim": 2 * sizes["head_dim"], "num_key_value_heads": full_kv_heads}
    return sizes | {
        "intermediate_size": width,
        "max_position_embeddings": 262_144,
        "layer_types": types,
        "sliding_window": window,
        "per_layer_config": {index: full for index, kind in enumerate(types) if kind == _FULL},
        "rope_parameters": {
            _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_theta": 1e4},
        },
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }


def _gpt_oss(layers: int, experts: int) -> _Config:
    return _sizes("gpt_oss", 201_088, 2880, layers, 64, 8, 64) | {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "layer_types": _every(2, layers, "sliding_attention"),
        "sliding_window": 128,
        "rope_parameters": _yarn(150_000, 32, truncate=False),
        "attention_bias": True,
        "intermediate_size": 2880,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    }


def _routed(experts: int, per_token: int, width: int, dense_layers: int, dense: int) -> _Config:
    return {
        "n_routed_experts": experts,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": width,
        "first_k_dense_replace": dense_layers,
        "intermediate_size": dense,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    }


def _latent(query_rank: int, rank: int, head_dim: int, rope_dim: int) -> _Config:
    return {
        "q_lora_rank": query_rank,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": head_dim,
        "v_head_dim": head_dim,
        "qk_rope_head_dim": rope_dim,
        "rope_interleave": True,
    }


CONFIGS: dict[str, _Config] = {
    "tiny-recurrent": {
        **_qwen3_5(hidden=64, layers=4, heads=4, kv_heads=2, value_heads=8),
        **_TINY,
        "vocab_size": 512,
        "intermediate_size": 128,
        "head_dim": 32,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "tiny-windowed": _gemma4(_sizes("gemma4_text", 512, 64, 6, 4, 2, 16), 128, 1, 64) | _TINY,
    "tiny-latent": {
        **_sizes("deepseek_v3", 512, 64, 2, 4, 4, 16),
        **_latent(query_rank=32, rank=32, head_dim=16, rope_dim=16),
        **_routed(4, per_token=2, width=64, dense_layers=1, dense=128),
        **_TINY,
        "rope_parameters": {"rope_theta": 1e4},
    },
    "qwen3.5-0.8b": {
        **_qwen3_5(hidden=1024, layers=24, heads=8, kv_heads=2, value_heads=16),
        "intermediate_size": 3584,
        "tie_word_embeddings": True,
    },
    "qwen3.5-27b": {
        **_qwen3_5(hidden=5120, layers=64, heads=24, kv_heads=4, value_heads=48),
        "intermediate_size": 17_408,
    },
    "qwen3.5-35b-a3b": {
        **_qwen3_5(hidden=2048, layers=40, heads=16, kv_heads=2, value_heads=32),
        "model_type": "qwen3_5_moe_text",
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gemma-4-26b-a4b": {
        **_gemma4(_sizes("gemma4_text", 262_144, 2816, 30, 16, 8, 256), 2112, full_kv_heads=2),
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gemma-4-31b": _gemma4(_sizes("gemma4_text", 262_144, 5376, 60, 32, 16, 256), 21_504, 4),
    "gpt-oss-20b": _gpt_oss(layers=24, experts=32),
    "gpt-oss-120b": _gpt_oss(layers=36, experts=128),
    "glm-4.5-air": {
        **_sizes("glm4_moe", 151_552, 4096, 46, 96, 8, 128),
        **_routed(128, per_token=8, width=1408, dense_layers=1, dense=10_944),
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_parameters": {"rope_theta": 1e6, "partial_rotary_factor": 0.5},
        "attention_bias": True,
    },
    "minimax-m2": {
        **_sizes("minimax_m2", 200_064, 3072, 62, 48, 8, 128),
        "max_position_embeddings": 196_608,
        "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "intermediate_size": 1536,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    "deepseek-v3": {
        **_sizes("deepseek_v3", 129_280, 7168, 61, 128, 128, 64),
        **_latent(query_rank=1536, rank=512, head_dim=128, rope_dim=64),
        **_routed(256, per_token=8, width=2048, dense_layers=3, dense=18_432),
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 163_840,
        "rope_parameters": _yarn(10_000, 40, mscale=1.0, mscale_all_dim=1.0),
    },
}
