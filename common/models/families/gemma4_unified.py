"""The Gemma 4 models with no vision tower, which have no experts and no per-layer embeddings."""

from kvrelay.common.models.families import gemma4
from kvrelay.common.models.hf_config.family import Family
from kvrelay.common.models.hf_config.keys import Config, require
from kvrelay.common.models.layers.layer import Layer


def _read_layer(config: Config, index: int) -> Layer:
    require(config, "enable_moe_block", False)
    require(config, "hidden_size_per_layer_input", 0)
    return gemma4.read_dense_layer(config, index)


FAMILY = Family(
    name="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    read_layer=_read_layer,
    finish=gemma4.finish_dense,
    honours=gemma4.HONOURS,
    wrappers={"gemma4_unified": ("Gemma4UnifiedForConditionalGeneration",)},
)
