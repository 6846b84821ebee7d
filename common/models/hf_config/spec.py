"""Turns a config.json into a `ModelSpec`, or refuses it by name."""

from typing import Any, get_args

from kvrelay.common.checkpoint.formats.config import read_format
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import FAMILIES
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, count, unimplemented
from kvrelay.common.models.hf_config.rope import read_max_positions, refuse_unimplemented_rope
from kvrelay.common.models.spec import DType, ModelSpec

# Keys that would change the output when they are set, and what is done instead.
_UNIMPLEMENTED_KEYS = {
    "attention_chunk_size": "Attention is full, or has a sliding window.",
    "dual_chunk_attention_config": "Attention is full, or has a sliding window.",
    "attn_logit_softcapping": "Logits are not capped.",
    "final_logit_softcapping": "Logits are not capped.",
    "n_shared_experts": "Every expert is routed.",
    "num_shared_experts": "Every expert is routed.",
    "shared_expert_intermediate_size": "Every expert is routed.",
    "per_layer_config": "Layers are described by the other keys.",
}


def find_family(config: Config) -> Family:
    """Match a config.json as it is written, before transformers has to understand it."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for family in FAMILIES.values():
        if model_type == family.name and architectures in (None, [], [family.architecture]):
            return family
    supported = ", ".join(family.architecture for family in FAMILIES.values())
    raise ConfigError(
        f"unsupported architecture {architectures or 'unnamed'} with model_type {model_type!r}. "
        f"Supported: {supported}."
    )


def refuse_unimplemented(config: Config) -> None:
    """Refuse settings that would change the output if ignored. config: as it is written."""
    read_format(config)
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
    dtype: Any = config.get("dtype")
    indices = range(count(config, "num_hidden_layers"))
    return ModelSpec(
        family=family.name,
        vocab_size=count(config, "vocab_size"),
        hidden_size=count(config, "hidden_size"),
        max_positions=read_max_positions(config),
        layers=tuple(family.read_layer(config, index) for index in indices),
        final_norm=parts.norm(config, "model.norm"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        checkpoint_dtype=dtype if dtype in get_args(DType) else "bfloat16",
        weight_format=read_format(config),
    )
