"""Qwen3-MoE: QK-norm, and experts in all layers but those that the config leaves dense."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    bias, window = bool(config.get("attention_bias")), parts.uniform_window(config)
    attention = parts.attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
    if parts.is_dense(config, index):
        return parts.layer(config, attention, parts.mlp(config))
    normalise = bool(config.get("norm_topk_prob"))
    return parts.layer(config, attention, parts.experts(config, "moe_intermediate_size", normalise))


FAMILY = Family(name="qwen3_moe", architecture="Qwen3MoeForCausalLM", read_layer=_read_layer)
