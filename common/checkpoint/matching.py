"""Matches a checkpoint's tensors with those that its spec declares, and refuses any other."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.files import StoredTensor, StoredTensors
from kvrelay.common.checkpoint.kv_scales import is_attention_scale, rename_kv_scales
from kvrelay.common.checkpoint.stacks import unstack_experts
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import FAMILIES
from kvrelay.common.models.spec import EMBEDDING_MODULE, HEAD_MODULE, ModelSpec

EMBEDDING, HEAD = f"{EMBEDDING_MODULE}.weight", f"{HEAD_MODULE}.weight"

# How a name starts in a text model, and in a multimodal checkpoint that wraps one.
_WRAPPED = (
    ("model.layers.", "language_model.model.blocks."),  # as transformers saves Kimi K2.5
    ("model.", "model.language_model."),
    ("model.", "language_model.model."),
    (f"{HEAD_MODULE}.", f"language_model.{HEAD_MODULE}."),
)


def locate_tensors(folder: Path, spec: ModelSpec) -> StoredTensors:
    """Gives the text model's tensors their declared names, however they are stored."""
    family, weight_format = FAMILIES[spec.family], spec.weight_format
    to_declared = [(theirs, ours) for ours, theirs in family.weight_renames]
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in files.read_headers(folder).items():
        name = _rename(to_declared, _unwrap(name))
        if name in tensors:
            raise ConfigError(
                f"the tensors {tensors[name].name} and {tensor.name} are both {name}."
            )
        if not spec.skips(name):
            tensors[name] = tensor
    interleaved = family.interleaved_experts
    tensors = rename_kv_scales(weight_format.normalise(tensors, interleaved))
    tensors = unstack_experts(tensors, weight_format.suffixes, interleaved)
    if spec.tied_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])  # a tied pair may be saved under either name
    return StoredTensors(tensors, partial(_rename, family.weight_renames))


def check_tensors(spec: ModelSpec, stored: StoredTensors) -> dict[str, StoredTensor]:
    """Refuse weights that are not exactly those which the config describes. Returns those used."""
    used: dict[str, StoredTensor] = {}
    for fused in spec.held_tensors():
        for part in fused.slices:
            used |= spec.weight_format.find(part, stored)
    for name in sorted(stored.by_name.keys() - used.keys()):
        # Old checkpoints store RoPE's frequencies, and some repeat a tied embedding as the head.
        spare = ".rotary_emb." in name or name == HEAD or is_attention_scale(name)
        in_the_model = name.startswith(("model.", f"{HEAD_MODULE}.", "language_model."))
        if in_the_model and not spare and not spec.weight_format.ignores(name):
            raise ConfigError(
                f"the weights hold the tensor {stored.by_name[name].name}, "
                "which config.json has no place for."
            )
    return used


def module_spellings(spec: ModelSpec, weight_name: str) -> set[str]:
    """The names that a config's lists of modules may have for a declared weight's module."""
    name = _rename(FAMILIES[spec.family].weight_renames, weight_name)
    prefixes = ((bare, wrapped) for bare, wrapped in _WRAPPED if name.startswith(bare))
    names = [name, *(wrapped + name.removeprefix(bare) for bare, wrapped in prefixes)]
    return {one.removesuffix(".weight") for one in names}


def _unwrap(name: str) -> str:
    for bare, wrapped in _WRAPPED:
        if name.startswith(wrapped):
            return bare + name.removeprefix(wrapped)
    return name


def _rename(renames: Iterable[tuple[str, str]], name: str) -> str:
    for old, new in renames:
        name = name.replace(old, new)
    return name
