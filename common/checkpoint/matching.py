"""Matches a checkpoint's tensors with those that its spec declares, and refuses any other."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.files import StoredTensor, StoredTensors
from kvrelay.common.checkpoint.formats.config import refuse_kv_scales
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.families import FAMILIES
from kvrelay.common.models.spec import EMBEDDING_MODULE, HEAD_MODULE, ModelSpec

EMBEDDING, HEAD = f"{EMBEDDING_MODULE}.weight", f"{HEAD_MODULE}.weight"

_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(.*)")


def locate_tensors(folder: Path, spec: ModelSpec) -> StoredTensors:
    """Gives the tensors their declared names, however the files spell and stack them."""
    renames, weight_format = FAMILIES[spec.family].weight_renames, spec.weight_format
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in weight_format.normalise(files.read_headers(folder)).items():
        name = _rename(((theirs, ours) for ours, theirs in renames), name)
        stacked = _STACKED_EXPERTS.fullmatch(name)
        if stacked and stacked[3] in ("", *weight_format.suffixes):
            tensors.update(_unstack(tensor, *stacked.groups()))
        else:
            tensors[name] = tensor
    if spec.tied_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])  # a tied pair may be saved under either name
    return StoredTensors(tensors, partial(_rename, renames))


def check_tensors(spec: ModelSpec, stored: StoredTensors) -> dict[str, StoredTensor]:
    """Refuse weights that are not exactly those which the config describes. Returns those used."""
    refuse_kv_scales(stored.by_name)
    used: dict[str, StoredTensor] = {}
    for fused in spec.held_tensors():
        for part in fused.slices:
            used |= spec.weight_format.find(part, stored)
    for name in sorted(stored.by_name.keys() - used.keys()):
        # Old checkpoints store RoPE's frequencies, and some repeat a tied embedding as the head.
        spare = ".rotary_emb." in name or name == HEAD or spec.weight_format.ignores(name)
        if not spare and name.startswith(("model.", f"{HEAD_MODULE}.")):
            raise ConfigError(
                f"the weights hold the tensor {stored.by_name[name].name}, "
                "which config.json has no place for."
            )
    return used


def _rename(renames: Iterable[tuple[str, str]], name: str) -> str:
    for old, new in renames:
        name = name.replace(old, new)
    return name


def _unstack(
    stack: StoredTensor, prefix: str, kind: str, suffix: str
) -> Iterator[tuple[str, StoredTensor]]:
    """transformers can save a layer's experts as one [experts, gate then up, in] tensor."""
    halves = kind.split("_")
    count, rows, columns = stack.shape if len(stack.shape) == 3 else (0, 0, 0)
    shared = bool(suffix) and rows == 1  # gate and up have one scale between them
    cuts = 1 if shared else len(halves)
    if not count or rows % cuts:
        raise ConfigError(
            f"the tensor {stack.name} has shape {list(stack.shape)}, "
            "which is not a stack of experts."
        )
    shape, size_bytes = (rows // cuts, columns), stack.size_bytes // (count * cuts)
    for expert in range(count):
        for index, half in enumerate(halves):
            offset = stack.offset + (expert * cuts + index % cuts) * size_bytes
            part = StoredTensor(stack.name, stack.path, stack.dtype, shape, offset, size_bytes)
            yield f"{prefix}.{expert}.{half}_proj.weight{suffix}", part
