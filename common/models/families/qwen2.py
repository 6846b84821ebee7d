"""Qwen2 and 2.5: biases on q, k and v, and a window in the layers that the config names."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    attention = parts.attention(config, qkv_bias=True, window=parts.layer_window(config, index))
    return parts.layer(config, attention, parts.mlp(config))


FAMILY = Family(name="qwen2", architecture="Qwen2ForCausalLM", read_layer=_read_layer)
