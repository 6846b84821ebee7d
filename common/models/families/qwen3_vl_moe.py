"""Qwen3-VL-MoE's text model: Qwen3-MoE with no windows."""

from kvrelay.common.models.families import qwen3_vl
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, require
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    require(config, "norm_topk_prob", True)
    attention = qwen3_vl.read_attention(config)
    if parts.is_dense(config, index):
        return parts.layer(config, attention, parts.mlp(config))
    experts = parts.experts(config, "moe_intermediate_size", normalise=True)
    return parts.layer(config, attention, experts)


FAMILY = Family(
    name="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    read_layer=_read_layer,
    honours=qwen3_vl.HONOURS,
    wrappers={"qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration",)},
)
