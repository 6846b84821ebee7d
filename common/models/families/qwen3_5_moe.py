"""Qwen3.5 with experts in every layer, and a gated shared expert."""

from kvrelay.common.models.families import qwen3_5
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, require
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    require(config, "norm_topk_prob", True)
    require(config, "mlp_only_layers", [])
    require(config, "decoder_sparse_step", 1)
    mixer, experts = qwen3_5.read_mixer(config, index), qwen3_5.read_experts(config, normalise=True)
    return parts.layer(config, mixer, experts, qwen3_5.NORM_OFFSET)


FAMILY = Family(
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    read_layer=_read_layer,
    honours=qwen3_5.HONOURS | {"shared_expert_intermediate_size"},
    wrappers={"qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration",)},
)
