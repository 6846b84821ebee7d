"""MiniMax M2: QK-norm across heads, partial RoPE, and a sigmoid router with a selection bias."""

from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import mixtral
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    count,
    count_or_zero,
    require,
    unimplemented,
)
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.spec import ModelSpec


def _read_layer(config: Config, index: int) -> Layer:
    parts.refuse_window(config, FAMILY.architecture)
    require(config, "use_qk_norm", True)
    require(config, "qk_norm_type", "per_layer")
    require(config, "use_routing_bias", True)
    require(config, "scoring_func", "sigmoid")
    if any(kind != 1 for kind in config.get("attn_type_list") or ()):
        raise unimplemented("lightning attention (attn_type_list)", "Attention is full.")
    attention = replace(parts.attention(config, qk_norm=True), qk_norm_across_heads=True)
    # transformers turns the published rotary_dim into a fraction, unless there is one already.
    rotating = attention.rotary_dim or attention.head_dim
    if count(config, "rotary_dim", default=rotating) != rotating:
        raise ConfigError(
            f"config.json: rotary_dim is {config['rotary_dim']}, but partial_rotary_factor makes "
            f"it {rotating}."
        )
    experts = parts.experts(config, "intermediate_size", normalise=True)
    experts = replace(experts, sigmoid=True, selection_bias="mlp.e_score_correction_bias")
    return parts.layer(config, attention, experts)


def _finish(config: Config, spec: ModelSpec) -> ModelSpec:
    return parts.skipping_mtp_layers(spec, count_or_zero(config, "num_mtp_modules"))


FAMILY = Family(
    name="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    read_layer=_read_layer,
    finish=_finish,
    honours=frozenset({"partial_rotary_factor"}),
    weight_renames=mixtral.WEIGHT_RENAMES,
)
