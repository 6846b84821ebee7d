"""Where each tensor of a checkpoint lies in its safetensors files.

The safetensors library maps whole files and does not give offsets. With offsets, a tensor is
read straight into its place.
"""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import msgspec

from kvrelay.common.errors import ConfigError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"


class ElementType(NamedTuple):
    torch_name: str
    size_bytes: int


# By safetensors' names.
ELEMENT_TYPES = MappingProxyType(
    {
        "BF16": ElementType("bfloat16", 2),
        "F16": ElementType("float16", 2),
        "F32": ElementType("float32", 4),
        "F8_E4M3": ElementType("float8_e4m3fn", 1),
        "F8_E8M0": ElementType("float8_e8m0fnu", 1),
        "I8": ElementType("int8", 1),
        "I32": ElementType("int32", 4),
        "U8": ElementType("uint8", 1),
    }
)
FLOAT_DTYPES = ("BF16", "F16", "F32")

_MAX_HEADER_BYTES = 100 << 20


class Strides(NamedTuple):
    """Element [row, column] is at `first + row * rows + column * columns`, counted in elements."""

    first: int
    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str  # as the file spells it
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    size_bytes: int
    strides: Strides | None = None  # if it is transposed, or shares those bytes with another


class Headers(Protocol):
    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""

    def dtype(self, name: str) -> str:
        """As safetensors spells it."""


@dataclass(frozen=True, slots=True)
class StoredTensors:
    """A checkpoint's tensors, under the names that the layers declare."""

    by_name: dict[str, StoredTensor]
    stored_name: Callable[[str], str]  # how the files would spell a declared name

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.by_name[name].shape if name in self.by_name else None

    def dtype(self, name: str) -> str:
        return self.by_name[name].dtype

    def find(
        self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None
    ) -> StoredTensor:
        tensor = self.by_name.get(name)
        if tensor is None:
            raise ConfigError(
                f"the weights lack the tensor {self.stored_name(name)}, "
                "which config.json calls for."
            )
        if tensor.dtype not in dtypes:
            raise ConfigError(
                f"the tensor {tensor.name} is stored as {tensor.dtype}. "
                f"Supported with this config.json: {', '.join(dtypes)}."
            )
        size_bytes = math.prod(tensor.shape) * ELEMENT_TYPES[tensor.dtype].size_bytes
        if tensor.strides is None and tensor.size_bytes != size_bytes:
            raise ConfigError(
                f"{tensor.path} is damaged: {tensor.name} has the wrong number of bytes."
            )
        if shape is not None and tensor.shape != shape:
            raise ConfigError(
                f"the tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        return tensor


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


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, by its name."""
    index = read_json(folder / INDEX_FILE).get("weight_map")
    if not (isinstance(index, dict) and index and all(isinstance(v, str) for v in index.values())):
        raise ConfigError(f"{folder / INDEX_FILE} has no weight_map from tensors to files.")
    for name in set(index.values()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{folder / INDEX_FILE} names {name}, which is outside its folder.")
    return index


def weight_files(folder: Path) -> list[str]:
    """The files that hold the weights. A single file wins over an index, as in transformers."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(read_index(folder).values()))


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        tensors |= _read_header(folder / name)
    return tensors


def read_into(
    tensor: StoredTensor, spans: Iterable[memoryview], start: int, stride: int = 0
) -> None:
    """Fill the spans from the tensor's bytes: the first from `start`, each next `stride` later."""
    try:
        with tensor.path.open("rb", buffering=0) as file:
            for index, span in enumerate(spans):
                offset, done = tensor.offset + start + index * stride, 0
                while done < len(span):
                    if not (count := os.preadv(file.fileno(), [span[done:]], offset + done)):
                        raise ConfigError(
                            f"{tensor.path} is truncated: it ends inside {tensor.name}."
                        )
                    done += count
    except OSError as error:
        raise ConfigError(f"cannot read {tensor.path}: {error.strerror}.") from error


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
