"""Applies --hf-overrides to a config.json."""

from typing import Any

from kvrelay.common.models.hf_config.keys import Config, section

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
# vLLM reads a context length under either name, and transformers a dtype.
_SYNONYMS = {"max_model_len": "max_position_embeddings", "torch_dtype": "dtype"}
OTHER_SPELLINGS = frozenset({*_ROPE_SECTIONS, "rope_theta", *_SYNONYMS})


def with_overrides(config: Config, overrides: Config) -> dict[str, Any]:
    """Each key replaces the config's whole value.

    RoPE's settings replace the config's in whichever spelling it has them, and keep its
    `rope_theta` unless they give one.
    """
    merged = {**config, **{_SYNONYMS.get(key, key): value for key, value in overrides.items()}}
    if overrides.keys().isdisjoint((*_ROPE_SECTIONS, "rope_theta")):
        return merged
    own, given = _rope(config), _rope(overrides)
    rope = dict(own if overrides.keys().isdisjoint(_ROPE_SECTIONS) else given)
    for source in (config, own, overrides, given):
        if source.get("rope_theta") is not None:
            rope["rope_theta"] = source["rope_theta"]
    for key in (*_ROPE_SECTIONS, "rope_theta"):
        merged.pop(key, None)
    return merged | {"rope_parameters": rope or None}


def _rope(config: Config) -> Config:
    return section(config, "rope_scaling") or section(config, "rope_parameters")
