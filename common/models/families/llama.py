"""Llama 2 and 3, and the many models that share their decoder."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    parts.refuse_window(config, FAMILY.architecture)
    bias = bool(config.get("attention_bias"))
    attention = parts.attention(config, qkv_bias=bias, out_bias=bias)
    return parts.layer(config, attention, parts.mlp(config, bias=bool(config.get("mlp_bias"))))


FAMILY = Family(name="llama", architecture="LlamaForCausalLM", read_layer=_read_layer)
