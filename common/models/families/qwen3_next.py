"""Qwen3-Next: Qwen3.5's layers, with the DeltaNet's projections stored by key head."""

from msgspec.structs import replace

from kvrelay.common.models.families import qwen3_5
from kvrelay.common.models.hf_config import parts
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.spec import ModelSpec


def _read_layer(config: Config, index: int) -> Layer:
    mixer = qwen3_5.read_mixer(config, index, grouped_projections=True)
    if parts.is_dense(config, index):
        return parts.layer(config, mixer, parts.mlp(config), qwen3_5.NORM_OFFSET)
    experts = qwen3_5.read_experts(config, normalise=bool(config.get("norm_topk_prob")))
    return parts.layer(config, mixer, experts, qwen3_5.NORM_OFFSET)


def _finish(config: Config, spec: ModelSpec) -> ModelSpec:
    return replace(spec, skipped_prefixes=("mtp.",))


FAMILY = Family(
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    read_layer=_read_layer,
    finish=_finish,
    honours=frozenset({"partial_rotary_factor", "shared_expert_intermediate_size"}),
)
