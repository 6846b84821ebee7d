"""GLM-4.7-Flash: DeepSeek V3's decoder, with a list that says which layers have experts."""

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import deepseek_v3
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, count, count_or_zero
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    types = config["mlp_layer_types"]
    if len(types) != count(config, "num_hidden_layers") or not {*types} <= {"dense", "sparse"}:
        raise ConfigError("config.json: mlp_layer_types must say dense or sparse for each layer.")
    key = "first_k_dense_replace"  # transformers passes over it
    if key in config and (index < count_or_zero(config, key)) != (types[index] == "dense"):
        raise ConfigError(f"config.json: {key} and mlp_layer_types disagree.")
    mlp = deepseek_v3.read_experts(config) if types[index] == "sparse" else parts.mlp(config)
    return parts.layer(config, deepseek_v3.read_attention(config), mlp)


FAMILY = Family(
    name="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    read_layer=_read_layer,
    finish=deepseek_v3.finish,
    honours=deepseek_v3.HONOURS,
)
