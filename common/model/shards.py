"""Where each tensor of a checkpoint lies in its safetensors files.

The safetensors library maps whole files and does not give offsets. With offsets, a tensor is
read straight into its place, and a fingerprint needs only a few pages of each.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from kvrelay.common.config import ConfigError, DType, ModelSpec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

DTYPES = MappingProxyType[str, DType]({"BF16": "bfloat16", "F16": "float16", "F32": "float32"})

_MAX_HEADER_BYTES = 100 << 20
_SAMPLE_BYTES = 1024

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    size_bytes: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def layer_parts(spec: ModelSpec, index: int) -> dict[str, Shapes]:
    """For each fused tensor of a layer, the checkpoint's tensors that are stacked to make it."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    q, kv = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    prefix = f"model.layers.{index}"
    parts: dict[str, Shapes] = {}

    def linear(field: str, columns: int, bias: bool, rows: dict[str, int]) -> None:
        parts[field] = {f"{prefix}.{name}.weight": (n, columns) for name, n in rows.items()}
        if bias:
            parts[f"{field}_bias"] = {f"{prefix}.{name}.bias": (n,) for name, n in rows.items()}

    parts["attention_norm"] = {f"{prefix}.input_layernorm.weight": (hidden,)}
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    linear("qkv", hidden, spec.qkv_bias, qkv)
    if spec.qk_norm:
        for norm in ("q_norm", "k_norm"):
            parts[norm] = {f"{prefix}.self_attn.{norm}.weight": (spec.head_dim,)}
    linear("out", q, spec.out_bias, {"self_attn.o_proj": hidden})
    parts["mlp_norm"] = {f"{prefix}.post_attention_layernorm.weight": (hidden,)}
    linear("gate_up", hidden, spec.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
    linear("down", inner, spec.mlp_bias, {"mlp.down_proj": hidden})
    return parts


def tensor_shapes(spec: ModelSpec) -> Shapes:
    """Every tensor that a checkpoint of this shape holds."""
    shapes: Shapes = {
        EMBEDDING: (spec.vocab_size, spec.hidden_size),
        FINAL_NORM: (spec.hidden_size,),
    }
    if not spec.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for index in range(spec.num_layers):
        for parts in layer_parts(spec, index).values():
            shapes.update(parts)
    return shapes


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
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
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{folder / INDEX_FILE} has no weight_map from tensors to files.")
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{folder / INDEX_FILE} names {name}, which is outside its folder.")
    return sorted(set(names))


def locate_tensors(folder: Path, spec: ModelSpec) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(folder):
        tensors.update(_read_header(folder / name))
    if spec.tied_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])  # a tied pair may be saved under either name
    return tensors


def check_tensors(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> None:
    """Refuse weights that are not exactly those which the config describes."""
    shapes = tensor_shapes(spec)
    for name, shape in shapes.items():
        tensor = tensors.get(name)
        if tensor is None:
            raise ConfigError(f"the weights lack the tensor {name}, which config.json calls for.")
        if tensor.dtype not in DTYPES:
            raise ConfigError(
                f"the tensor {name} is stored as {tensor.dtype}. Supported: {', '.join(DTYPES)}."
            )
        if tensor.shape != shape:
            raise ConfigError(
                f"the tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        if tensor.size_bytes != math.prod(shape) * (4 if tensor.dtype == "F32" else 2):
            raise ConfigError(f"{tensor.path} is damaged: {name} has the wrong number of bytes.")
    for name in sorted(tensors.keys() - shapes.keys()):
        # Old checkpoints store RoPE's frequencies, and some repeat a tied embedding as the head.
        if name.startswith("model.") and ".rotary_emb." not in name:
            raise ConfigError(
                f"the weights hold the tensor {name}, which config.json has no place for."
            )


def sample_digest(tensor: StoredTensor) -> bytes:
    """A hash of the tensor's start, middle and end. Fine-tuning moves nearly every element."""
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    length = min(_SAMPLE_BYTES, tensor.size_bytes)
    spare = tensor.size_bytes - length
    with tensor.path.open("rb", buffering=0) as file:
        for start in (0, spare // 2, spare):
            file.seek(tensor.offset + start)
            digest.update(file.read(length))
    return digest.digest()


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
            path, entry.dtype, entry.shape, data_start + begin, end - begin
        )
    return tensors
