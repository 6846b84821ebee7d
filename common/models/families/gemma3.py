"""Gemma 3: windows in most layers, RoPE by kind of layer, GELU, and norms around each block."""

from msgspec.structs import replace

from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    count,
    positive,
    require,
)
from kvrelay.common.models.hf_config.rope import (
    ROPE_BY_LAYER_TYPE,
    for_layer_type,
)
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.layers.mlp import GatedMlp
from kvrelay.common.models.spec import ModelSpec
from kvrelay.kernels.operations import Glu

GELU = Glu("gelu")
HONOURS = frozenset({ROPE_BY_LAYER_TYPE, "final_logit_softcapping", "hidden_act"})

_NORM_OFFSET = 1.0


def read_attention(config: Config, index: int) -> Attention:
    kind, bias = parts.layer_types(config)[index], bool(config.get("attention_bias"))
    window = count(config, "sliding_window") if kind == parts.SLIDING else 0
    own = for_layer_type(config, kind)
    return parts.attention(own, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)


def sandwich(config: Config, attention: Attention, width: int, norm_offset: float = 0.0) -> Layer:
    for key in ("hidden_activation", "hidden_act"):
        require(config, key, "gelu_pytorch_tanh")
    return Layer(
        mixer_norm=parts.norm(config, "input_layernorm", norm_offset),
        mixer=replace(attention, qk_norm_offset=norm_offset),
        mixer_output_norm=parts.norm(config, "post_attention_layernorm", norm_offset),
        mlp_norm=parts.norm(config, "pre_feedforward_layernorm", norm_offset),
        mlp=GatedMlp(width=width, glu=GELU),
        mlp_output_norm=parts.norm(config, "post_feedforward_layernorm", norm_offset),
    )


def finish(config: Config, spec: ModelSpec) -> ModelSpec:
    key = "final_logit_softcapping"
    cap = 0.0 if config.get(key) is None else positive(config, key)
    return replace(spec, embedding_scale=spec.hidden_size**0.5, logit_cap=cap)


def _read_layer(config: Config, index: int) -> Layer:
    scale = positive(config, "query_pre_attn_scalar") ** -0.5
    attention = replace(read_attention(config, index), scale=scale)
    return sandwich(config, attention, count(config, "intermediate_size"), _NORM_OFFSET)


FAMILY = Family(
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    read_layer=_read_layer,
    finish=finish,
    honours=HONOURS,
    wrappers={"gemma3": ("Gemma3ForConditionalGeneration",)},
)
