"""Turns a config.json into a `ModelSpec`, or refuses it by name."""

from typing import Any, get_args

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.caches import arrange_pools
from kvrelay.common.models.families import FAMILIES
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, count, require, section, unimplemented
from kvrelay.common.models.hf_config.rope import read_max_positions, refuse_unimplemented_rope
from kvrelay.common.models.spec import DType, ModelSpec

# Keys that would change the output when they are set, and what is done instead. A family that
# implements one names it in `honours`.
_UNIMPLEMENTED_KEYS = {
    "attention_chunk_size": "Attention is full, or has a sliding window.",
    "dual_chunk_attention_config": "Attention is full, or has a sliding window.",
    "index_topk": "Attention is full, or has a sliding window.",
    "use_bidirectional_attention": "Only causal attention is.",
    "attn_logit_softcapping": "Attention scores are not capped.",
    "final_logit_softcapping": "In this architecture, logits are not capped.",
    "n_shared_experts": "In this architecture, every expert is routed.",
    "num_shared_experts": "In this architecture, every expert is routed.",
    "shared_expert_intermediate_size": "In this architecture, every expert is routed.",
    "shared_intermediate_size": "In this architecture, every expert is routed.",
    "per_layer_config": "Layers are described by the other keys.",
}
# Where a wrapper's own config has these, they hold for its text model.
_WRAPPER_KEYS = ("tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")
# The other modules of multimodal models, and heads that predict further tokens.
_OTHER_MODULES = (
    "visual",
    "vision_tower",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
    "mm_projector",
    "mtp",
)


def find_family(config: Config) -> Family:
    """Match a config.json as it is written, before transformers has to understand it."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    supported: dict[str, None] = {}
    for family in FAMILIES.values():
        own = dict.fromkeys((family.name, *family.other_names), (family.architecture,))
        for name, known in {**own, **family.wrappers}.items():
            if model_type == name and architectures in (None, [], *([one] for one in known)):
                return family
            supported[known[0]] = None
    raise ConfigError(
        f"unsupported architecture {architectures or 'unnamed'} with model_type {model_type!r}. "
        f"Supported: {', '.join(supported)}."
    )


def text_config(family: Family, config: Config) -> dict[str, Any]:
    """The config of the model itself, or of a wrapper's text model."""
    if config["model_type"] not in family.wrappers:
        return {**config, "model_type": family.name}
    if not (text := section(config, "text_config")):
        raise ConfigError(f"config.json: a {config['model_type']} model needs a text_config.")
    if text.get("model_type") not in (None, family.name, *family.other_names):
        raise unimplemented(
            f"a text_config with model_type {text['model_type']!r}", f"Only {family.name} is."
        )
    outer = {key: config[key] for key in _WRAPPER_KEYS if config.get(key) is not None}
    return {**text, **outer, "model_type": family.name}


def refuse_unimplemented(family: Family, config: Config) -> None:
    """Refuse settings that would change the output if ignored. config: as it is written."""
    refuse_unimplemented_rope(config, family.honours)
    if "hidden_act" not in family.honours:
        require(config, "hidden_act", "silu", "swish")
    if config.get("is_causal") is False:
        raise unimplemented("is_causal false", "Only causal attention is.")
    for key, advice in _UNIMPLEMENTED_KEYS.items():
        if config.get(key) and key not in family.honours:
            raise unimplemented(key, advice)


def build_spec(family: Family, config: Config, weight_format: StoredFormat) -> ModelSpec:
    """config: the text model's, as transformers gives it back, with its defaults filled in."""
    dtype: Any = config.get("dtype")
    indices = range(count(config, "num_hidden_layers"))
    layers = tuple(family.read_layer(config, index) for index in indices)
    others = (f"{root}{module}." for module in _OTHER_MODULES for root in ("", "model."))
    spec = ModelSpec(
        family=family.name,
        vocab_size=count(config, "vocab_size"),
        hidden_size=count(config, "hidden_size"),
        max_positions=read_max_positions(config),
        layers=layers,
        final_norm=parts.norm(config, "model.norm", layers[-1].mixer_norm.offset),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        skipped_prefixes=tuple(others) if family.wrappers else (),
        checkpoint_dtype=dtype if dtype in get_args(DType) else "bfloat16",
        weight_format=weight_format,
    )
    spec = family.finish(config, spec) if family.finish else spec
    arrange_pools([layer.mixer.cache for layer in layers])  # refuses what fits no two pools
    return spec
