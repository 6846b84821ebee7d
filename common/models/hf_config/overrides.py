"""Applies --hf-overrides to a config.json."""

from typing import Any

from kvrelay.common.models.hf_config.keys import Config, section
from kvrelay.common.models.hf_config.rope import THETA_KEYS, by_layer_type

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
# vLLM reads a context length under either name, and transformers a dtype.
_SYNONYMS = {"max_model_len": "max_position_embeddings", "torch_dtype": "dtype"}
_FRACTION = "partial_rotary_factor"
_IDENTITY = ("model_type", "architectures")
_WRAPPER_ONLY = (*_IDENTITY, "quantization_config")
OTHER_SPELLINGS = frozenset({*_ROPE_SECTIONS, "rope_theta", *_SYNONYMS})


def with_overrides(config: Config, overrides: Config) -> dict[str, Any]:
    """In a multimodal wrapper, a key that is not the wrapper's own goes to its text model."""
    if not (text := section(config, "text_config")):
        return _merged(config, overrides)
    overrides = flattened(config, overrides)
    own = {key: overrides[key] for key in overrides if key in config or key in _WRAPPER_ONLY}
    inner = {key: overrides[key] for key in overrides if key in text or key not in own}
    inner = {key: value for key, value in inner.items() if key not in _IDENTITY}
    return _merged(config, own) | {"text_config": _merged(text, inner)}


def flattened(config: Config, overrides: Config) -> dict[str, Any]:
    """A text model's keys may also be given under `text_config`, as vLLM takes them."""
    if not config.get("text_config"):
        return dict(overrides)
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    return {**outer, **section(overrides, "text_config")}


def _merged(config: Config, overrides: Config) -> dict[str, Any]:
    """Each key replaces the config's whole value.

    RoPE's settings replace the config's in whichever spelling it has them, and keep its
    `rope_theta` and `partial_rotary_factor` unless they give their own. Where kinds of layers have
    settings of their own, an override must name the kinds too.
    """
    merged = {**config, **{_SYNONYMS.get(key, key): value for key, value in overrides.items()}}
    if overrides.keys().isdisjoint((*_ROPE_SECTIONS, "rope_theta")):
        return merged
    own, given = _rope(config), _rope(overrides)
    if by_layer_type(given):
        older = [key for key, kind in THETA_KEYS.items() if "rope_theta" in section(given, kind)]
        for key in ("rope_scaling", *older):
            merged.pop(key, None)
        return merged | {"rope_parameters": given}
    if "rope_local_base_freq" in config or by_layer_type(own):
        return merged
    rope = dict(own if overrides.keys().isdisjoint(_ROPE_SECTIONS) else given)
    for source in (config, own, overrides, given):
        if source.get("rope_theta") is not None:
            rope["rope_theta"] = source["rope_theta"]
    if _FRACTION in own and _FRACTION not in overrides:
        rope.setdefault(_FRACTION, own[_FRACTION])
    for key in (*_ROPE_SECTIONS, "rope_theta"):
        merged.pop(key, None)
    return merged | {"rope_parameters": rope or None}


def _rope(config: Config) -> Config:
    return section(config, "rope_scaling") or section(config, "rope_parameters")
