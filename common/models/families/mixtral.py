"""Mixtral: experts in every layer, under names of its own."""

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer

WEIGHT_RENAMES = (
    (".mlp.", ".block_sparse_moe."),
    (".gate_proj.", ".w1."),
    (".down_proj.", ".w2."),
    (".up_proj.", ".w3."),
)


def _read_layer(config: Config, index: int) -> Layer:
    attention = parts.attention(config, window=parts.uniform_window(config))
    experts = parts.experts(config, "intermediate_size", normalise=True)
    return parts.layer(config, attention, experts)


FAMILY = Family(
    name="mixtral",
    architecture="MixtralForCausalLM",
    read_layer=_read_layer,
    weight_renames=WEIGHT_RENAMES,
)
