"""Qwen3.5 and its successors: Gated DeltaNet in most layers, and gated attention in the rest."""

from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    count,
    positive,
    require,
    unimplemented,
)
from kvrelay.common.models.layers.delta_net import DeltaNet
from kvrelay.common.models.layers.layer import Layer, Mixer
from kvrelay.common.models.layers.mlp import Experts, SharedExpert

NORM_OFFSET = 1.0
# A text token has the same position on all three axes of multimodal RoPE, which is then plain RoPE.
HONOURS = frozenset({"partial_rotary_factor", "mrope_section"})

_LINEAR = "linear_attention"


def read_mixer(config: Config, index: int, grouped_projections: bool = False) -> Mixer:
    require(config, "attn_output_gate", True)
    require(config, "output_gate_type", "swish", "silu")  # that of the DeltaNet
    if config.get("sliding_window") and config.get("use_sliding_window") is not False:
        raise unimplemented("sliding_window beside linear attention", "Attention is full.")
    if parts.layer_types(config, _LINEAR)[index] == _LINEAR:
        return _delta_net(config, grouped_projections)
    bias = bool(config.get("attention_bias"))
    attention = parts.attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True)
    return replace(attention, qk_norm_offset=NORM_OFFSET, output_gate=True)


def read_experts(config: Config, normalise: bool) -> Experts:
    shared = SharedExpert(
        module="mlp.shared_expert",
        width=count(config, "shared_expert_intermediate_size"),
        gate_module="mlp.shared_expert_gate",
    )
    return replace(parts.experts(config, "moe_intermediate_size", normalise), shared=shared)


def _delta_net(config: Config, grouped_projections: bool) -> DeltaNet:
    key_heads = count(config, "linear_num_key_heads")
    value_heads = count(config, "linear_num_value_heads")
    if value_heads % key_heads:
        raise ConfigError(
            f"config.json: linear_num_key_heads ({key_heads}) must divide "
            f"linear_num_value_heads ({value_heads})."
        )
    return DeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=count(config, "linear_key_head_dim"),
        value_dim=count(config, "linear_value_head_dim"),
        taps=count(config, "linear_conv_kernel_dim"),
        eps=positive(config, "rms_norm_eps"),
        grouped_projections=grouped_projections,
    )


def _read_layer(config: Config, index: int) -> Layer:
    return parts.layer(config, read_mixer(config, index), parts.mlp(config), NORM_OFFSET)


FAMILY = Family(
    name="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    read_layer=_read_layer,
    honours=HONOURS,
    wrappers={"qwen3_5": ("Qwen3_5ForConditionalGeneration",)},
)
