"""What an architecture must say of itself."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.layers.layer import Layer


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # the config's `model_type`
    architecture: str
    # Describes the layer at an index, from a config whose defaults transformers has filled in.
    read_layer: Callable[[Config, int], Layer]
    # A part of a tensor's name as the layers declare it, and as this family's checkpoints have it.
    weight_renames: tuple[tuple[str, str], ...] = ()
