"""Reads a config's RoPE settings, in the old spelling (`rope_scaling`, `type`) or the new."""

import math
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config, count, positive, section, unimplemented
from kvrelay.common.models.rope import (
    LinearRope,
    Llama3Rope,
    ProportionalRope,
    Rope,
    Scaling,
    YarnRope,
)

ROPE_BY_LAYER_TYPE = "rope_parameters by layer type"  # for `Family.honours`
# How older configs with such settings spell each kind's theta.
THETA_KEYS = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}

_FRACTION = "partial_rotary_factor"
_TYPES = ("default", "linear", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"
# transformers passes over these, while the code that such models were made with does not.
_FOREIGN_KEYS = {
    "extrapolation_factor": "Remove it for plain YaRN.",
    "llama_4_scaling_beta": "Queries are not scaled by their position.",
    "mrope_section": "A position is one number.",
}


def refuse_repeated_rope(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a JSON object. Scaling that is pasted above a `"rope_scaling": null` would be lost."""
    config = dict(pairs)
    for key, value in pairs:
        if key.startswith("rope_") and value and value != config[key]:
            raise ConfigError(f"config.json has {key} twice. Remove the one that is not meant.")
    return config


def by_layer_type(rope: Config) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def refuse_unimplemented_rope(config: Config, honoured: frozenset[str]) -> None:
    """config: as it is written. honoured: as `Family.honours`."""
    old, new = section(config, "rope_scaling"), section(config, "rope_parameters")
    if ROPE_BY_LAYER_TYPE not in honoured:
        _refuse_settings(config, old or new, honoured)
        theta = new.get("rope_theta")
        if old and theta and old.get("rope_theta", config.get("rope_theta")) != theta:
            raise ConfigError(
                "config.json: rope_scaling replaces rope_parameters, and with it the rope_theta "
                f"of {theta}. Move the keys of rope_scaling into rope_parameters."
            )
        return
    if not all(isinstance(rope, dict) for rope in new.values()):
        raise ConfigError(
            "config.json: in this architecture, rope_parameters holds an object for each of "
            "layer_types."
        )
    for key, kind in THETA_KEYS.items():
        theta = section(new, kind).get("rope_theta")
        if theta and config.get(key) not in (None, theta):
            raise ConfigError(
                f"config.json: {key} is {config[key]}, but rope_parameters gives {kind} {theta}."
            )
    for rope in (old, *new.values()):
        _refuse_settings(config, rope, honoured)


def _refuse_settings(config: Config, rope: Config, honoured: frozenset[str]) -> None:
    types = (*_TYPES, "proportional") if "proportional" in honoured else _TYPES
    if _type(rope) not in types:
        raise unimplemented(f"the RoPE type {_type(rope)!r}", f"These are: {', '.join(types)}.")
    own = None if _type(rope) == "proportional" else rope.get(_FRACTION)
    for fraction in (config.get(_FRACTION), own):
        if fraction not in (None, 1) and _FRACTION not in honoured:
            raise unimplemented(
                f"{_FRACTION} {fraction}", "In this architecture, only whole heads rotate."
            )
    for key, value in rope.items():
        if isinstance(value, dict):
            raise unimplemented(f"RoPE settings for one kind of layer ({key})", "All share them.")
        if key in _FOREIGN_KEYS and key not in honoured and value not in (None, 1):
            raise unimplemented(f"the RoPE setting {key}", _FOREIGN_KEYS[key])
    if "factor" in rope and not rope.keys() & {"rope_type", "type"}:
        raise ConfigError("config.json: the RoPE settings have a factor but no rope_type.")


def read_rope(config: Config) -> Rope:
    """config: as transformers gives it back, where both spellings are `rope_parameters`."""
    return Rope(positive(section(config, "rope_parameters"), "rope_theta"), _scaling(config))


def for_layer_type(config: Config, layer_type: str) -> Config:
    """The config, as if all its layers had the RoPE settings of this kind."""
    return {**config, "rope_parameters": section(section(config, "rope_parameters"), layer_type)}


def read_rotary_dim(config: Config, head_dim: int) -> int:
    """How much of a head's start the table spans."""
    rope = section(config, "rope_parameters")
    if _type(rope) == "proportional":
        return head_dim
    fraction = _fraction(rope)
    if config.get(_FRACTION) not in (None, fraction):
        raise ConfigError(
            f"config.json: {_FRACTION} is {config[_FRACTION]}, but {fraction} in rope_parameters."
        )
    rotary_dim = int(head_dim * fraction)
    if rotary_dim % 2 or not rotary_dim:
        raise ConfigError(
            f"config.json: {_FRACTION} {fraction} of head_dim {head_dim} must be even for RoPE."
        )
    return rotary_dim


def read_score_gain(config: Config) -> float:
    """What `mscale_all_dim` multiplies the scores of latent attention by."""
    rope = section(config, "rope_parameters")
    if _type(rope) == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _magnitude(positive(rope, "factor"), positive(rope, "mscale_all_dim")) ** 2


def read_max_positions(config: Config) -> int:
    if by_layer_type(section(config, "rope_parameters")):
        config = for_layer_type(config, "full_attention")
    scaling, positions = _scaling(config), count(config, "max_position_embeddings")
    if isinstance(scaling, YarnRope):  # Qwen's model cards add YaRN and leave the length as it was
        return max(positions, int(scaling.factor * scaling.original_max_positions))
    return positions


def _fraction(rope: Config) -> float:
    if (fraction := positive(rope, _FRACTION, default=1.0)) > 1:
        raise ConfigError(f"config.json: {_FRACTION} must be at most 1, not {fraction}.")
    return fraction


def _scaling(config: Config) -> Scaling | None:
    rope = section(config, "rope_parameters")
    if _type(rope) == "default":
        return None
    if _type(rope) == "proportional":
        return ProportionalRope(_fraction(rope), positive(rope, "factor", default=1.0))
    if _type(rope) == "linear":
        return LinearRope(positive(rope, "factor"))
    original = count(config if config.get(_ORIGINAL) else rope, _ORIGINAL)
    if _type(rope) == "yarn":
        return _yarn(rope, original, count(config, "max_position_embeddings"))
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high < low:
        raise ConfigError("config.json: high_freq_factor must not be below low_freq_factor.")
    return Llama3Rope(positive(rope, "factor"), low, high, original)


def _yarn(rope: Config, original: int, max_positions: int) -> YarnRope:
    factor = positive(rope, "factor", default=max_positions / original)
    suggested = _magnitude(factor, 1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, all_dim = positive(rope, "mscale"), positive(rope, "mscale_all_dim")
        suggested = _magnitude(factor, mscale) / _magnitude(factor, all_dim)
    # From YaRN's own code. transformers drops it, but DeepSeek's Qwen3 distillation relies on it.
    suggested *= positive(rope, "attn_factor", default=1.0)
    if not isinstance(truncate := rope.get("truncate", True), int | None):
        raise ConfigError(f"config.json: truncate must be true or false, not {truncate!r}.")
    return YarnRope(
        factor=factor,
        original_max_positions=original,
        attention_factor=positive(rope, "attention_factor", default=suggested),
        beta_fast=positive(rope, "beta_fast", default=32.0),
        beta_slow=positive(rope, "beta_slow", default=1.0),
        truncate=bool(truncate),
    )


def _magnitude(factor: float, weight: float) -> float:
    return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0


def _type(rope: Config) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"
