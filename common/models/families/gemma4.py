"""Gemma 4: Gemma 3's layers, with wider heads in full attention and much that a config turns on."""

from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import gemma3
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import (
    Config,
    count,
    count_or_zero,
    require,
    section,
    unimplemented,
)
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.layers.layer_inputs import InputGate, LayerInputs
from kvrelay.common.models.layers.side_experts import SideExperts
from kvrelay.common.models.spec import ModelSpec, layer_prefix

HONOURS = gemma3.HONOURS | {"proportional", "per_layer_config", "use_bidirectional_attention"}

_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


def read_dense_layer(config: Config, index: int) -> Layer:
    require(config, "use_bidirectional_attention", "vision")  # which leaves text causal
    if config.get("rope_scaling") or config.get("rope_theta"):
        raise unimplemented(
            "rope_scaling or rope_theta in Gemma 4", "Give rope_parameters for each of layer_types."
        )
    attention = gemma3.read_attention({**config, **_own_settings(config, index)}, index)
    attention = replace(
        attention,
        scale=1.0,
        v_norm=True,
        keys_as_values=bool(config.get("attention_k_eq_v")) and not attention.window,
        kv_layer=_kv_layer(config, index),
    )
    doubled = config.get("use_double_wide_mlp") and attention.kv_layer is not None
    width = count(config, "intermediate_size") * (2 if doubled else 1)
    return replace(gemma3.sandwich(config, attention, width), scaled=True)


def finish_dense(config: Config, spec: ModelSpec) -> ModelSpec:
    """Checkpoints have projections of keys and values even in the layers that read another's."""
    unread = (
        f"{layer_prefix(index)}self_attn.{module}."
        for index in range(len(spec.layers))
        if _kv_layer(config, index) is not None
        for module in ("k_proj", "v_proj", "k_norm", "v_norm")
    )
    return replace(gemma3.finish(config, spec), skipped_prefixes=(*spec.skipped_prefixes, *unread))


def _own_settings(config: Config, index: int) -> Config:
    """transformers puts `global_head_dim` and the like into `per_layer_config`."""
    by_layer = section(config, "per_layer_config")
    own = next((section(by_layer, key) for key in by_layer if int(key) == index), {})
    for key in own:
        if key not in _PER_LAYER_KEYS:
            advice = f"Only {' and '.join(_PER_LAYER_KEYS)} are."
            raise unimplemented(f"per_layer_config with {key}", advice)
    return own


def _kv_layer(config: Config, index: int) -> int | None:
    """The last layers read the keys and values of the last earlier one of their kind."""
    types = parts.layer_types(config)
    first = len(types) - count_or_zero(config, "num_kv_shared_layers")
    if index < first:
        return None
    source = max((layer for layer in range(first) if types[layer] == types[index]), default=None)
    if source is None or _own_settings(config, source) != _own_settings(config, index):
        raise ConfigError(
            f"config.json: num_kv_shared_layers leaves layer {index} no earlier layer of its kind "
            "to share keys and values with."
        )
    return source


def _read_layer(config: Config, index: int) -> Layer:
    layer = read_dense_layer(config, index)
    if width := count_or_zero(config, "hidden_size_per_layer_input"):
        norm = parts.norm(config, "post_per_layer_input_norm")
        layer = replace(layer, input_gate=InputGate(width=width, norm=norm))
    if not config.get("enable_moe_block"):
        return layer
    experts = replace(
        parts.experts(config, "moe_intermediate_size", True, per_token_key="top_k_experts"),
        glu=gemma3.GELU,
        router_module="router.proj",
        expert_scales="router.per_expert_scale",
    )
    beside = SideExperts(
        experts=experts,
        input_norm=parts.norm(config, "pre_feedforward_layernorm_2"),
        output_norm=parts.norm(config, "post_feedforward_layernorm_2"),
        dense_norm=parts.norm(config, "post_feedforward_layernorm_1"),
    )
    return replace(layer, side_experts=beside)


def _finish(config: Config, spec: ModelSpec) -> ModelSpec:
    spec = finish_dense(config, spec)
    if not (width := count_or_zero(config, "hidden_size_per_layer_input")):
        return spec
    require(config, "vocab_size_per_layer_input", spec.vocab_size)
    inputs = LayerInputs(layers=len(spec.layers), width=width, eps=spec.final_norm.eps)
    return replace(spec, layer_inputs=inputs)


FAMILY = Family(
    name="gemma4_text",
    architecture="Gemma4ForCausalLM",
    read_layer=_read_layer,
    finish=_finish,
    honours=HONOURS,
    wrappers={"gemma4": ("Gemma4ForConditionalGeneration",)},
    weight_renames=((".mlp.experts.", ".experts."),),
)
