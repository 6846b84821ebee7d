"""What an architecture must say of itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer
from kvrelay.common.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # the config's `model_type`
    architecture: str
    # Describes the layer at an index, from a config whose defaults transformers has filled in.
    read_layer: Callable[[Config, int], Layer]
    # Adds what surrounds the layers, where that is not as in Llama.
    finish: Callable[[Config, ModelSpec], ModelSpec] | None = None
    # The settings that it reads, of those which are refused in any other family.
    honours: frozenset[str] = frozenset()
    other_names: tuple[str, ...] = ()  # further values of `model_type`
    # The multimodal models that have it as their `text_config`: each type's architectures.
    wrappers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    interleaved_experts: bool = False  # in a stored stack, gate's and up's outputs alternate
    # A part of a tensor's name as the layers declare it, and as this family's checkpoints have it.
    weight_renames: tuple[tuple[str, str], ...] = ()
