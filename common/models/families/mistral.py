"""Mistral: a window in every layer, in none, or in those that the config names."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    attention = parts.attention(config, window=parts.layer_window(config, index))
    return parts.layer(config, attention, parts.mlp(config))


FAMILY = Family(name="mistral", architecture="MistralForCausalLM", read_layer=_read_layer)
