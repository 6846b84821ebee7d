"""Where each tensor of a checkpoint lies in its safetensors files.

The safetensors library maps whole files and does not give offsets. With offsets, a tensor is
read straight into its place, and a fingerprint needs only a few pages of each.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from kvrelay.common.checkpoint.fp8_config import refuse_kv_scales
from kvrelay.common.checkpoint.layout import EMBEDDING, HEAD, tensor_shapes
from kvrelay.common.config import ConfigError, DType, ModelSpec
from kvrelay.common.models.families import spellings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SCALES = "_scale"  # follows the name of an FP8 matrix

DTYPES = MappingProxyType[str, DType]({"BF16": "bfloat16", "F16": "float16", "F32": "float32"})
_FP8, _EXPONENT = "F8_E4M3", "F8_E8M0"
TORCH_DTYPES = MappingProxyType({**DTYPES, _FP8: "float8_e4m3fn", _EXPONENT: "float8_e8m0fnu"})
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, _FP8: 1, _EXPONENT: 1}

# Activations are never quantized, so their scales have no use.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale")
_STACKED_EXPERTS = re.compile(rf"(.+\.experts)\.(gate_up|down)_proj({SCALES})?")

_MAX_HEADER_BYTES = 100 << 20
_SAMPLE_BYTES = 1024


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str  # as the file spells it
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    size_bytes: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_json(
    path: Path, make_object: Callable[[list[tuple[str, Any]]], dict[str, Any]] | None = None
) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=make_object)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return value


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. A single file wins over an index, as in transformers."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    weight_map = weight_map if isinstance(weight_map, dict) else {}
    names = list(weight_map.values())
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{folder / INDEX_FILE} has no weight_map from tensors to files.")
    refuse_kv_scales(weight_map)
    for name in set(names):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{folder / INDEX_FILE} names {name}, which is outside its folder.")
    return sorted(set(names))


def locate_tensors(folder: Path, spec: ModelSpec) -> dict[str, StoredTensor]:
    """The tensors under the names that `layout` uses, however the files spell and stack them."""
    tensors: dict[str, StoredTensor] = {}
    renames = spellings(spec.family)
    for file in shard_names(folder):
        for name, tensor in _read_header(folder / file).items():
            for ours, theirs in renames:
                name = name.replace(theirs, ours)
            if name.endswith(f"{SCALES}_inv"):  # despite its name, it multiplies too
                name = name.removesuffix("_inv")
            if stacked := _STACKED_EXPERTS.fullmatch(name):
                tensors.update(_unstack(spec, tensor, *stacked.groups("")))
            else:
                tensors[name] = tensor
    if spec.tied_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])  # a tied pair may be saved under either name
    return tensors


def _unstack(
    spec: ModelSpec, stack: StoredTensor, prefix: str, kind: str, scales: str
) -> Iterator[tuple[str, StoredTensor]]:
    """transformers can save a layer's experts as one [experts, gate then up, in] tensor."""
    halves = kind.split("_")
    count, rows, columns = stack.shape if len(stack.shape) == 3 else (0, 0, 0)
    shared = bool(scales) and rows == 1  # gate and up have one scale between them
    cuts = 1 if shared else len(halves)
    if not count or rows % cuts:
        raise ConfigError(
            f"the tensor {stack.name} has shape {list(stack.shape)}, "
            "which is not a stack of experts."
        )
    block = spec.fp8.block if spec.fp8 else None
    if scales and cuts > 1 and block and spec.experts and spec.experts.width % block[0]:
        raise ConfigError(
            f"a block of {stack.name} spans both gate and up, which is not implemented. "
            "Use a checkpoint with a tensor for each expert."
        )
    shape, size_bytes = (rows // cuts, columns), stack.size_bytes // (count * cuts)
    for expert in range(count):
        for index, half in enumerate(halves):
            offset = stack.offset + (expert * cuts + index % cuts) * size_bytes
            part = StoredTensor(stack.name, stack.path, stack.dtype, shape, offset, size_bytes)
            yield f"{prefix}.{expert}.{half}_proj.weight{scales}", part


def check_tensors(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> list[StoredTensor]:
    """Refuse weights that are not exactly those which the config describes. Returns those used."""
    refuse_kv_scales(tensors)
    used = {}
    for name, shape in tensor_shapes(spec).items():
        dtypes = (*DTYPES, _FP8) if spec.fp8 and len(shape) == 2 else DTYPES
        tensor = used[name] = _find(spec, tensors, name, dtypes)
        if tensor.shape != shape:
            raise ConfigError(
                f"the tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        if tensor.dtype == _FP8:
            used[name + SCALES] = _find(spec, tensors, name + SCALES, (*DTYPES, _EXPONENT))
            scale_block(spec, shape, used[name + SCALES])
    for name in sorted(tensors.keys() - used.keys()):
        # Old checkpoints store RoPE's frequencies, and some repeat a tied embedding as the head.
        spare = ".rotary_emb." in name or (spec.fp8 and name.endswith(_ACTIVATION_SCALES))
        if not spare and (name.startswith("model.") or name == HEAD + SCALES):
            raise ConfigError(
                f"the weights hold the tensor {tensors[name].name}, "
                "which config.json has no place for."
            )
    return list(used.values())


def _find(
    spec: ModelSpec, tensors: dict[str, StoredTensor], name: str, dtypes: Iterable[str]
) -> StoredTensor:
    tensor = tensors.get(name)
    if tensor is None:
        for ours, theirs in spellings(spec.family):
            name = name.replace(ours, theirs)
        raise ConfigError(f"the weights lack the tensor {name}, which config.json calls for.")
    if tensor.dtype not in dtypes:
        raise ConfigError(
            f"the tensor {tensor.name} is stored as {tensor.dtype}. "
            f"Supported with this config.json: {', '.join(dtypes)}."
        )
    if tensor.size_bytes != math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]:
        raise ConfigError(f"{tensor.path} is damaged: {tensor.name} has the wrong number of bytes.")
    return tensor


def scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """How many blocks cover a matrix. The last of each row and column may be ragged."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def scale_block(spec: ModelSpec, shape: tuple[int, ...], scales: StoredTensor) -> tuple[int, int]:
    """The rows and columns of an FP8 matrix that share each of its scales."""
    rows, columns = shape
    if spec.fp8 and spec.fp8.block and scales.shape == scale_grid(shape, spec.fp8.block):
        return spec.fp8.block
    if scales.shape in ((), (1,), (1, 1)):
        return rows, columns
    if scales.shape in ((rows,), (rows, 1)):
        return 1, columns
    raise ConfigError(
        f"the tensor {scales.name} has shape {list(scales.shape)}, which is not a scale for its "
        f"{list(shape)} matrix, for each row, or for each block that config.json names."
    )


def sample_digest(tensors: list[StoredTensor]) -> bytes:
    """A hash of a few samples of each tensor. Fine-tuning moves nearly every element."""
    digest = hashlib.sha256()
    try:
        with ExitStack() as stack:
            paths = {tensor.path for tensor in tensors}
            files = {path: stack.enter_context(path.open("rb", buffering=0)) for path in paths}
            spans = [(files[t.path].fileno(), *span) for t in tensors for span in _samples(t)]
            # A cold disk then has all of the reads at once, and does not read ahead of each.
            for file, offset, length in spans if hasattr(os, "posix_fadvise") else ():
                os.posix_fadvise(file, offset, length, os.POSIX_FADV_WILLNEED)
            for file, offset, length in spans:
                digest.update(os.pread(file, length, offset))
    except OSError as error:
        raise ConfigError(f"cannot read its weights: {error.strerror}.") from error
    digest.update(" ".join(tensor.dtype for tensor in tensors).encode())
    return digest.digest()


def _samples(tensor: StoredTensor) -> list[tuple[int, int]]:
    """Offsets and lengths: the start, middle and end, or the middle alone of an expert's."""
    if tensor.size_bytes <= 3 * _SAMPLE_BYTES:
        return [(tensor.offset, tensor.size_bytes)]
    spare = tensor.size_bytes - _SAMPLE_BYTES
    starts = (spare // 2,) if ".experts." in tensor.name else (0, spare // 2, spare)
    return [(tensor.offset + start, _SAMPLE_BYTES) for start in starts]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            header_bytes = int.from_bytes(prefix, "little")
            header = file.read(header_bytes) if header_bytes <= _MAX_HEADER_BYTES else b""
    except FileNotFoundError as error:
        raise ConfigError(f"the weights file {path} is missing.") from error
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
    if prefix == b"version ":
        raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        fields = msgspec.json.decode(header, type=dict[str, Any])
        fields.pop("__metadata__", None)
        entries = msgspec.convert(fields, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{path} is truncated or is not a safetensors file. Download it again."
        ) from error
    data_start = 8 + header_bytes
    needed = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if file_bytes < needed:
        raise ConfigError(
            f"{path} is truncated: it has {file_bytes:,} of {needed:,} bytes. Download it again."
        )
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        if not 0 <= begin <= end:
            raise ConfigError(f"{path} is damaged: {name} has impossible offsets.")
        tensors[name] = StoredTensor(
            name, path, entry.dtype, entry.shape, data_start + begin, end - begin
        )
    return tensors
