"""The supported architectures, and how a transformers config of each becomes a `ModelSpec`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from kvrelay.common.config import ConfigError, DType, Llama3Rope, ModelSpec

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """Where an architecture departs from the plain decoder. A string names a config key."""

    name: str  # the config's `model_type`
    architecture: str
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False


FAMILIES = (
    Family(
        name="llama",
        architecture="LlamaForCausalLM",
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    Family(name="qwen2", architecture="Qwen2ForCausalLM", qkv_bias=True),
    Family(
        name="qwen3",
        architecture="Qwen3ForCausalLM",
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        qk_norm=True,
    ),
)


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


def refuse_unimplemented(config: Config) -> None:
    """Refuse settings that would change the output if ignored. The config may be as written."""
    if config.get("quantization_config"):
        raise _unimplemented("quantization_config", "Use the 16-bit checkpoint of this model.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unimplemented(f"hidden_act {config['hidden_act']!r}", "Only silu is.")
    if config.get("is_causal") is False:
        raise _unimplemented("is_causal false", "Only causal attention is.")
    if config.get("dual_chunk_attention_config"):
        raise _unimplemented("dual_chunk_attention_config", "Only full attention is.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ConfigError(f"config.json: the RoPE settings must be an object, not {rope!r}.")
    for fraction in (config.get("partial_rotary_factor"), rope.get("partial_rotary_factor")):
        if fraction not in (None, 1):
            raise _unimplemented(f"partial_rotary_factor {fraction}", "Only whole heads rotate.")
    if _rope_type(rope) not in ("default", "llama3"):
        raise _unimplemented(f"the RoPE type {_rope_type(rope)!r}", "Only default and llama3 are.")


def build_spec(family: Family, config: Config) -> ModelSpec:
    """config: as transformers gives it back, with the family's defaults filled in."""
    refuse_unimplemented(config)
    _refuse_windows(config)
    hidden_size = _count(config, "hidden_size")
    num_heads = _count(config, "num_attention_heads")
    num_kv_heads = _count(config, "num_key_value_heads", default=num_heads)
    head_dim = _count(config, "head_dim", default=hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ConfigError(
            f"config.json: num_key_value_heads ({num_kv_heads}) must divide "
            f"num_attention_heads ({num_heads})."
        )
    if head_dim % 2:
        raise ConfigError(f"config.json: head_dim ({head_dim}) must be even for RoPE.")

    def switch(setting: bool | str) -> bool:
        return bool(config.get(setting)) if isinstance(setting, str) else setting

    rope = config.get("rope_parameters") or {}
    dtype: Any = config.get("dtype")
    return ModelSpec(
        family=family.name,
        vocab_size=_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(config, "intermediate_size"),
        num_layers=_count(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=_count(config, "max_position_embeddings"),
        rms_eps=_positive(config, "rms_norm_eps"),
        rope_theta=_positive(rope, "rope_theta"),
        rope_scaling=_llama3_rope(rope) if _rope_type(rope) == "llama3" else None,
        qkv_bias=switch(family.qkv_bias),
        out_bias=switch(family.out_bias),
        mlp_bias=switch(family.mlp_bias),
        qk_norm=family.qk_norm,
        tied_embeddings=switch("tie_word_embeddings"),
        checkpoint_dtype=dtype if dtype in get_args(DType) else "bfloat16",
    )


def _refuse_windows(config: Config) -> None:
    """Qwen configs name a window that they do not use, so this needs the defaults filled in."""
    for kind in config.get("layer_types") or ():
        if kind != "full_attention":
            what = "a sliding window" if kind == "sliding_attention" else "a kind of layer"
            raise _unimplemented(f"{what} (layer_types {kind!r})", "Only full attention is.")
    window = config.get("sliding_window")
    in_use = config.get("use_sliding_window", True) and not config.get("layer_types")
    if window and in_use and window < config.get("max_position_embeddings", math.inf):
        raise _unimplemented(
            f"a sliding window (sliding_window {window})", "Only full attention is."
        )


def _rope_type(rope: Config) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"


def _llama3_rope(rope: Config) -> Llama3Rope:
    scaling = Llama3Rope(
        factor=_positive(rope, "factor"),
        low_freq_factor=_positive(rope, "low_freq_factor"),
        high_freq_factor=_positive(rope, "high_freq_factor"),
        original_max_positions=_count(rope, "original_max_position_embeddings"),
    )
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise ConfigError("config.json: high_freq_factor must not be below low_freq_factor.")
    return scaling


def _count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"config.json: {key} must be a positive integer, not {value!r}.")
    return value


def _positive(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"config.json: {key} must be a positive number, not {value!r}.")
    return float(value)


def _unimplemented(feature: str, advice: str) -> ConfigError:
    return ConfigError(f"config.json asks for {feature}, which is not implemented. {advice}")
