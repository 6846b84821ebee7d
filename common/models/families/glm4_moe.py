"""GLM-4.5 to 4.7: DeepSeek V3's experts, and attention in which half of a head rotates."""

from kvrelay.common.models.families import deepseek_v3
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    parts.refuse_window(config, FAMILY.architecture)
    bias, qk_norm = bool(config.get("attention_bias")), bool(config.get("use_qk_norm"))
    attention = parts.attention(config, qkv_bias=bias, qk_norm=qk_norm)
    return parts.layer(config, attention, deepseek_v3.read_mlp(config, index))


FAMILY = Family(
    name="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    read_layer=_read_layer,
    finish=deepseek_v3.finish,
    honours=deepseek_v3.HONOURS | {"partial_rotary_factor"},
)
