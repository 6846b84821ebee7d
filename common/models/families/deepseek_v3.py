"""DeepSeek V3 and R1, and Kimi K2: latent attention, a sigmoid router and shared experts."""

from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    count,
    count_or_zero,
    positive,
    require,
)
from kvrelay.common.models.hf_config.rope import (
    read_rope,
    read_score_gain,
)
from kvrelay.common.models.layers.latent_attention import LatentAttention
from kvrelay.common.models.layers.layer import Layer, Mlp
from kvrelay.common.models.layers.mlp import Experts, SharedExpert
from kvrelay.common.models.spec import ModelSpec

HONOURS = frozenset({"n_shared_experts"})

_COMPRESSION_EPS = 1e-6  # in DeepSeek's code and in transformers, whatever rms_norm_eps is


def read_attention(config: Config) -> LatentAttention:
    parts.refuse_window(config, "latent attention")
    key_dim, rope_dim = count(config, "qk_nope_head_dim"), count(config, "qk_rope_head_dim")
    if rope_dim % 2:
        raise ConfigError(f"config.json: qk_rope_head_dim ({rope_dim}) must be even for RoPE.")
    return LatentAttention(
        heads=count(config, "num_attention_heads"),
        query_rank=count_or_zero(config, "q_lora_rank"),
        latent_rank=count(config, "kv_lora_rank"),
        key_dim=key_dim,
        rope_dim=rope_dim,
        value_dim=count(config, "v_head_dim"),
        rope=read_rope(config),
        interleaved=bool(config.get("rope_interleave")),
        scale=(key_dim + rope_dim) ** -0.5 * read_score_gain(config),
        eps=_COMPRESSION_EPS,
        bias=bool(config.get("attention_bias")),
    )


def read_mlp(config: Config, index: int) -> Mlp:
    if index < count_or_zero(config, "first_k_dense_replace"):
        return parts.mlp(config)
    return read_experts(config)


def read_experts(config: Config) -> Experts:
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    require(config, "moe_layer_freq", 1)
    experts = parts.experts(config, "moe_intermediate_size", bool(config.get("norm_topk_prob")))
    groups, top_groups = count(config, "n_group"), count(config, "topk_group")
    in_group, rest = divmod(experts.count, groups)
    if rest or in_group < 2 or top_groups > groups or top_groups * in_group < experts.per_token:
        raise ConfigError(
            f"config.json: n_group ({groups}) and topk_group ({top_groups}) do not fit "
            f"{experts.per_token} of {experts.count} experts."
        )
    shared_width = experts.width * count_or_zero(config, "n_shared_experts")
    shared = SharedExpert(module="mlp.shared_experts", width=shared_width)
    return replace(
        experts,
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        routing_scale=positive(config, "routed_scaling_factor"),
        selection_bias="mlp.gate.e_score_correction_bias",
        shared=shared if shared_width else None,
    )


def finish(config: Config, spec: ModelSpec) -> ModelSpec:
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in config else "num_mtp_layers"
    return parts.skipping_mtp_layers(spec, count_or_zero(config, key))


def _read_layer(config: Config, index: int) -> Layer:
    return parts.layer(config, read_attention(config), read_mlp(config, index))


FAMILY = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    read_layer=_read_layer,
    finish=finish,
    honours=HONOURS,
    other_names=("kimi_k2",),
    # As it is published, and as transformers saves it.
    wrappers={"kimi_k25": ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")},
)
