"""Reads the parts of a layer from the config keys that most families share."""

from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config, count, positive, unimplemented
from kvrelay.common.models.hf_config.rope import read_max_positions, read_rope, read_rotary_dim
from kvrelay.common.models.layers.attention import Attention
from kvrelay.common.models.layers.layer import Layer, Mixer, Mlp
from kvrelay.common.models.layers.mlp import Experts, GatedMlp
from kvrelay.common.models.layers.norm import RmsNorm
from kvrelay.common.models.spec import ModelSpec, layer_prefix

FULL, SLIDING = "full_attention", "sliding_attention"


def layer(config: Config, mixer: Mixer, mlp: Mlp, norm_offset: float = 0.0) -> Layer:
    """A layer with Llama's two norms."""
    return Layer(
        mixer_norm=norm(config, "input_layernorm", norm_offset),
        mixer=mixer,
        mlp_norm=norm(config, "post_attention_layernorm", norm_offset),
        mlp=mlp,
    )


def norm(config: Config, module: str, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(module, positive(config, "rms_norm_eps"), offset)


def attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    window: int = 0,
) -> Attention:
    heads = count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", default=heads)
    head_dim = count(config, "head_dim", default=count(config, "hidden_size") // heads)
    if heads % kv_heads:
        raise ConfigError(
            f"config.json: num_key_value_heads ({kv_heads}) must divide "
            f"num_attention_heads ({heads})."
        )
    if head_dim % 2:
        raise ConfigError(f"config.json: head_dim ({head_dim}) must be even for RoPE.")
    rotary_dim = read_rotary_dim(config, head_dim)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=read_rope(config),
        rotary_dim=0 if rotary_dim == head_dim else rotary_dim,
        window=window,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        qk_norm_eps=positive(config, "rms_norm_eps") if qk_norm else 0.0,
    )


def mlp(config: Config, bias: bool = False) -> GatedMlp:
    return GatedMlp(width=count(config, "intermediate_size"), bias=bias)


def expert_count_key(config: Config) -> str:
    keys = ("n_routed_experts", "num_local_experts")
    return next((key for key in keys if key in config), "num_experts")


def experts(
    config: Config, width_key: str, normalise: bool, per_token_key: str = "num_experts_per_tok"
) -> Experts:
    total, per_token = count(config, expert_count_key(config)), count(config, per_token_key)
    if per_token > total:
        raise ConfigError(
            f"config.json: {per_token_key} ({per_token}) is more than its {total} experts."
        )
    width = count(config, width_key)
    return Experts(count=total, per_token=per_token, width=width, normalise=normalise)


def is_dense(config: Config, index: int) -> bool:
    """Whether the keys of Qwen's models with experts leave this layer without any."""
    return bool(
        (index + 1) % count(config, "decoder_sparse_step")
        or index in (config.get("mlp_only_layers") or ())
        or config.get(expert_count_key(config)) == 0
    )


def skipping_mtp_layers(spec: ModelSpec, layers: int) -> ModelSpec:
    """Layers that predict further tokens are stored after the model's own."""
    prefixes = (layer_prefix(len(spec.layers) + index) for index in range(layers))
    return replace(spec, skipped_prefixes=(*spec.skipped_prefixes, *prefixes))


def layer_window(config: Config, index: int) -> int:
    """The window of a layer that `layer_types` marks as sliding, or of any layer without it."""
    types = layer_types(config)
    return 0 if types and types[index] == FULL else _window(config)


def uniform_window(config: Config) -> int:
    """For an architecture in which transformers gives every layer the window."""
    window = _window(config)
    if window and FULL in layer_types(config):
        raise unimplemented(
            "a sliding window in only some layers (layer_types)",
            "In this architecture every layer has the window, or none has.",
        )
    return window


def refuse_window(config: Config, architecture: str) -> None:
    """For an architecture that has none. Some configs name a window that they turn off."""
    if set(layer_types(config)) == {FULL} or config.get("use_sliding_window") is False:
        return
    if window := _window(config):
        raise unimplemented(
            f"a sliding window (sliding_window {window}) in {architecture}",
            "That architecture has none.",
        )


def _window(config: Config) -> int:
    """Qwen configs name a window that they do not use, which transformers has set to None."""
    if not config.get("sliding_window") and SLIDING not in layer_types(config):
        return 0
    window = count(config, "sliding_window")
    return window if window < read_max_positions(config) else 0


def layer_types(config: Config, other: str = SLIDING) -> list[str]:
    types, layers = list(config.get("layer_types") or ()), count(config, "num_hidden_layers")
    for kind in types:
        if kind not in (FULL, other):
            raise unimplemented(
                f"layer_types {kind!r}", f"This architecture has {FULL} and {other}."
            )
    if len(types) not in (0, layers):
        raise ConfigError(f"config.json: layer_types has {len(types)} entries for {layers} layers.")
    return types
