"""Qwen3: QK-norm, and a window in the layers that the config names."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    bias, window = bool(config.get("attention_bias")), parts.layer_window(config, index)
    attention = parts.attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
    return parts.layer(config, attention, parts.mlp(config))


FAMILY = Family(name="qwen3", architecture="Qwen3ForCausalLM", read_layer=_read_layer)
