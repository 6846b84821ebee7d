"""Reads a config's RoPE settings, in the old spelling (`rope_scaling`, `type`) or the new."""

import math
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config, count, positive, section, unimplemented
from kvrelay.common.models.rope import LinearRope, Llama3Rope, Rope, YarnRope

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


def refuse_unimplemented_rope(config: Config) -> None:
    """config: as it is written."""
    old, new = section(config, "rope_scaling"), section(config, "rope_parameters")
    rope = old or new
    for fraction in (config.get("partial_rotary_factor"), rope.get("partial_rotary_factor")):
        if fraction not in (None, 1):
            raise unimplemented(f"partial_rotary_factor {fraction}", "Only whole heads rotate.")
    for key, value in rope.items():
        if isinstance(value, dict):
            raise unimplemented(f"RoPE settings for one kind of layer ({key})", "All share them.")
        if key in _FOREIGN_KEYS and value not in (None, 1):
            raise unimplemented(f"the RoPE setting {key}", _FOREIGN_KEYS[key])
    if _type(rope) not in _TYPES:
        raise unimplemented(f"the RoPE type {_type(rope)!r}", f"These are: {', '.join(_TYPES)}.")
    if "factor" in rope and not rope.keys() & {"rope_type", "type"}:
        raise ConfigError("config.json: the RoPE settings have a factor but no rope_type.")
    theta = new.get("rope_theta")
    if old and theta and old.get("rope_theta", config.get("rope_theta")) != theta:
        raise ConfigError(
            "config.json: rope_scaling replaces rope_parameters, and with it the rope_theta of "
            f"{theta}. Move the keys of rope_scaling into rope_parameters."
        )


def read_rope(config: Config) -> Rope:
    """config: as transformers gives it back, where both spellings are `rope_parameters`."""
    return Rope(positive(section(config, "rope_parameters"), "rope_theta"), _scaling(config))


def read_max_positions(config: Config) -> int:
    scaling, positions = _scaling(config), count(config, "max_position_embeddings")
    if isinstance(scaling, YarnRope):  # Qwen's model cards add YaRN and leave the length as it was
        return max(positions, int(scaling.factor * scaling.original_max_positions))
    return positions


def _scaling(config: Config) -> Llama3Rope | LinearRope | YarnRope | None:
    rope = section(config, "rope_parameters")
    if _type(rope) == "default":
        return None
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

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0

    suggested = magnitude(1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, all_dim = positive(rope, "mscale"), positive(rope, "mscale_all_dim")
        suggested = magnitude(mscale) / magnitude(all_dim)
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


def _type(rope: Config) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"
