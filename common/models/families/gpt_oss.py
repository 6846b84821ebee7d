"""gpt-oss: a window in every other layer, sinks, and experts with biases and a clamped GLU."""

from msgspec.structs import replace

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    positive,
    require,
)
from kvrelay.common.models.layers.layer import Layer
from kvrelay.kernels.operations import Glu


def _read_layer(config: Config, index: int) -> Layer:
    require(config, "swiglu_alpha", 1.702)
    bias, window = bool(config.get("attention_bias")), parts.layer_window(config, index)
    attention = parts.attention(config, qkv_bias=bias, out_bias=bias, window=window)
    experts = replace(
        parts.experts(config, "intermediate_size", normalise=True),
        glu=Glu("clamped", positive(config, "swiglu_limit")),
        bias=True,
        router_module="mlp.router",
    )
    return parts.layer(config, replace(attention, sinks=True), experts)


FAMILY = Family(
    name="gpt_oss",
    architecture="GptOssForCausalLM",
    read_layer=_read_layer,
    interleaved_experts=True,
)
