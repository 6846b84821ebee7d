"""Tells one checkpoint from another, and notices when a folder's files have been replaced."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.files import StoredTensor
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import ModelSpec

_READ_BYTES = 1 << 20  # stays in the processor's cache between the read and the hash


def fingerprint(spec: ModelSpec, tensors: Iterable[StoredTensor]) -> str:
    """A hash of the spec and of every byte of the tensors, whichever files hold them."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        digests = b"".join(threads.map(tensor_digest, tensors))
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(spec) + digests)


def tensor_digest(tensor: StoredTensor) -> bytes:
    digest = xxhash.xxh3_128(tensor.dtype.encode())
    buffer = memoryview(bytearray(min(_READ_BYTES, tensor.size_bytes)))
    for start in range(0, tensor.size_bytes, _READ_BYTES):
        span = buffer[: tensor.size_bytes - start]
        files.read_into(tensor, [span], start)
        digest.update(span)
    return digest.digest()


def stamp(folder: Path) -> str:
    """Changes whenever a file of weights is written or replaced. It reads none of them.

    While it stays the same, so does the fingerprint.
    """
    seen = []
    for name in files.weight_files(folder):
        try:
            status = (folder / name).stat()
        except FileNotFoundError as error:
            raise ConfigError(f"the weights file {folder / name} is missing.") from error
        except OSError as error:
            raise ConfigError(f"cannot read {folder / name}: {error.strerror}.") from error
        seen.append((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(seen))


def tokenizer_digest(folder: str | Path) -> str:
    path = Path(folder) / files.TOKENIZER_FILE
    try:
        return xxhash.xxh3_128_hexdigest(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error


def check_tokenizer(model: ModelInfo) -> None:
    """Call after loading it. A restarted process could otherwise read a later file."""
    if tokenizer_digest(model.tokenizer_dir) != model.tokenizer_digest:
        raise ConfigError(
            f"The tokenizer in {model.tokenizer_dir} is no longer the one that the server started "
            "with. Put that back, or restart the server to use the new one."
        )
