"""The supported architectures, one to a module."""

from kvrelay.common.models.families import (
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)
from kvrelay.common.models.hf_config.family import Family

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (llama, mistral, mixtral, qwen2, qwen3, qwen3_moe)
}
