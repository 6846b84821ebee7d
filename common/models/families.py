"""The supported architectures, and how a transformers config of each becomes a `ModelSpec`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from kvrelay.common.checkpoint.fp8_config import read_fp8
from kvrelay.common.config import ConfigError, DType, Experts, ModelSpec, YarnRope
from kvrelay.common.models.config_keys import Config, count, positive, section, unimplemented
from kvrelay.common.models.rope_config import read_scaling, refuse_unimplemented_rope

Spellings = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Family:
    """Where an architecture departs from the plain decoder. A string names a config key."""

    name: str  # the config's `model_type`
    architecture: str
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    # Where transformers applies `sliding_window`. With no `layer_types`, "by type" is everywhere.
    window: Literal["nowhere", "everywhere", "by type"] = "nowhere"
    expert_width: str | None = None  # None: no experts
    normalise_experts: bool | str = False
    skips_experts: bool = False  # reads `mlp_only_layers` and `decoder_sparse_step`
    spellings: Spellings = ()  # a part of a tensor's name in `layout`, and in its checkpoints


FAMILIES = (
    Family(
        name="llama",
        architecture="LlamaForCausalLM",
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    Family(name="qwen2", architecture="Qwen2ForCausalLM", qkv_bias=True, window="by type"),
    Family(
        name="qwen3",
        architecture="Qwen3ForCausalLM",
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        qk_norm=True,
        window="by type",
    ),
    Family(
        name="qwen3_moe",
        architecture="Qwen3MoeForCausalLM",
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        qk_norm=True,
        window="everywhere",
        expert_width="moe_intermediate_size",
        normalise_experts="norm_topk_prob",
        skips_experts=True,
    ),
    Family(name="mistral", architecture="MistralForCausalLM", window="by type"),
    Family(
        name="mixtral",
        architecture="MixtralForCausalLM",
        window="everywhere",
        expert_width="intermediate_size",
        normalise_experts=True,
        spellings=(
            (".mlp.", ".block_sparse_moe."),
            (".gate_proj.", ".w1."),
            (".down_proj.", ".w2."),
            (".up_proj.", ".w3."),
        ),
    ),
)

# Keys that would change the output when they are set, and what is done instead.
_UNIMPLEMENTED_KEYS = {
    "attention_chunk_size": "Attention is full, or has a sliding window.",
    "dual_chunk_attention_config": "Attention is full, or has a sliding window.",
    "attn_logit_softcapping": "Logits are not capped.",
    "final_logit_softcapping": "Logits are not capped.",
    "n_shared_experts": "Every expert is routed.",
    "num_shared_experts": "Every expert is routed.",
    "shared_expert_intermediate_size": "Every expert is routed.",
    "per_layer_config": "Every layer has the same settings.",
}


def find_family(config: Config) -> Family:
    """Match a config.json as it is written, before transformers has to understand it."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for family in FAMILIES:
        if model_type == family.name and architectures in (None, [], [family.architecture]):
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise ConfigError(
        f"unsupported architecture {architectures or 'unnamed'} with model_type {model_type!r}. "
        f"Supported: {supported}."
    )


def spellings(family_name: str) -> Spellings:
    return next((family.spellings for family in FAMILIES if family.name == family_name), ())


def refuse_unimplemented(config: Config) -> None:
    """Refuse settings that would change the output if ignored. config: as it is written."""
    read_fp8(config)
    refuse_unimplemented_rope(config)
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise unimplemented(f"hidden_act {config['hidden_act']!r}", "Only silu is.")
    if config.get("is_causal") is False:
        raise unimplemented("is_causal false", "Only causal attention is.")
    for key, advice in _UNIMPLEMENTED_KEYS.items():
        if config.get(key):
            raise unimplemented(key, advice)


def build_spec(family: Family, config: Config) -> ModelSpec:
    """config: as transformers gives it back, with the family's defaults filled in."""
    hidden_size = count(config, "hidden_size")
    num_heads = count(config, "num_attention_heads")
    num_kv_heads = count(config, "num_key_value_heads", default=num_heads)
    head_dim = count(config, "head_dim", default=hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ConfigError(
            f"config.json: num_key_value_heads ({num_kv_heads}) must divide "
            f"num_attention_heads ({num_heads})."
        )
    if head_dim % 2:
        raise ConfigError(f"config.json: head_dim ({head_dim}) must be even for RoPE.")
    scaling = read_scaling(config)
    max_positions = count(config, "max_position_embeddings")
    if isinstance(scaling, YarnRope):  # Qwen's model cards add YaRN and leave the length as it was
        max_positions = max(max_positions, int(scaling.factor * scaling.original_max_positions))
    dtype: Any = config.get("dtype")
    return ModelSpec(
        family=family.name,
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        num_layers=count(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        rms_eps=positive(config, "rms_norm_eps"),
        rope_theta=positive(section(config, "rope_parameters"), "rope_theta"),
        rope_scaling=scaling,
        qkv_bias=_switch(config, family.qkv_bias),
        out_bias=_switch(config, family.out_bias),
        mlp_bias=_switch(config, family.mlp_bias),
        qk_norm=family.qk_norm,
        tied_embeddings=_switch(config, "tie_word_embeddings"),
        checkpoint_dtype=dtype if dtype in get_args(DType) else "bfloat16",
        sliding_window=_window(family, config, max_positions),
        experts=_experts(family, config),
        fp8=read_fp8(config),
    )


def _switch(config: Config, setting: bool | str) -> bool:
    return bool(config.get(setting)) if isinstance(setting, str) else setting


def _window(family: Family, config: Config, max_positions: int) -> int:
    """Qwen configs name a window that they do not use, which transformers has set to None."""
    kinds = set(config.get("layer_types") or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        raise unimplemented(f"layer_types {min(unknown)!r}", "Only full and sliding attention are.")
    if kinds == {"full_attention"} and family.window != "everywhere":
        return 0
    if not config.get("sliding_window") and "sliding_attention" not in kinds:
        return 0
    if family.window == "nowhere" and config.get("use_sliding_window") is False:
        return 0
    window = count(config, "sliding_window")
    if window >= max_positions:
        return 0
    if family.window == "nowhere":
        raise unimplemented(
            f"a sliding window (sliding_window {window}) in {family.architecture}",
            "That architecture has none.",
        )
    if "full_attention" in kinds:
        raise unimplemented(
            "a sliding window in only some layers (layer_types, max_window_layers)",
            "Either every layer has the window, or none has.",
        )
    return window


def _experts(family: Family, config: Config) -> Experts | None:
    if family.expert_width is None:
        return None
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    layers = range(count(config, "num_hidden_layers"))
    dense: tuple[int, ...] = ()
    if family.skips_experts:
        step, named = count(config, "decoder_sparse_step"), config.get("mlp_only_layers") or ()
        dense = tuple(i for i in layers if i in named or (i + 1) % step or config.get(key) == 0)
    if len(dense) == len(layers):
        return None
    experts = Experts(
        count=count(config, key),
        per_token=count(config, "num_experts_per_tok"),
        width=count(config, family.expert_width),
        normalise=_switch(config, family.normalise_experts),
        dense_layers=dense,
    )
    if experts.per_token > experts.count:
        raise ConfigError(
            f"config.json: num_experts_per_tok ({experts.per_token}) is more than its "
            f"{experts.count} experts."
        )
    return experts
