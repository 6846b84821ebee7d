"""Tells one checkpoint from another, and notices when a folder's files have been replaced."""

import logging
import re
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.files import StoredTensor
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.kernels.cache_dir import cache_dir

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 20  # stays in the processor's cache between the read and the hash
_REMEMBERED_BYTES = 64 << 20  # smaller weights are hashed every time
_ANNOUNCED_BYTES = 16 << 30
# A file that is written twice within this time may show the same times after both writes.
_TIMESTAMP_STEP_S = 1.0
_DIGESTS = "weight-digests-v1"  # a file for each checkpoint: its key as the name, its digest inside


class FileState(NamedTuple):
    """Whatever writes or replaces a file changes one of these."""

    path: str
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int  # cannot be set back, but a chmod or a new hard link moves it too


def file_states(tensors: Collection[StoredTensor]) -> list[FileState]:
    states = []
    for path in sorted({tensor.path for tensor in tensors}):
        try:
            now = path.stat()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
        states.append(
            FileState(str(path), now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
        )
    return states


def weights_digest(tensors: Collection[StoredTensor]) -> str:
    """A hash of every byte of the tensors, whichever files hold them.

    A host reads large weights for it only once, for as long as their files stay as they are.
    """
    size_bytes = sum(tensor.size_bytes for tensor in tensors)
    if size_bytes < _REMEMBERED_BYTES:
        return _hash_tensors(tensors)
    states = file_states(tensors)
    places = [(str(t.path), t.offset, t.size_bytes, t.dtype) for t in tensors]
    entry = (
        cache_dir() / _DIGESTS / xxhash.xxh3_128_hexdigest(msgspec.json.encode([states, places]))
    )
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{32}", digest := entry.read_text()):  # not if it is half written
            return digest
    if size_bytes >= _ANNOUNCED_BYTES:
        log.warning("Reading %.0f GB of weights once, to fingerprint them.", size_bytes / 1e9)
    age_s = time.time() - max(state.changed_ns for state in states) / 1e9
    time.sleep(_TIMESTAMP_STEP_S - min(max(age_s, 0), _TIMESTAMP_STEP_S))
    digest = _hash_tensors(tensors)
    with suppress(OSError):  # with a cache that cannot be written, the next start reads them again
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def _hash_tensors(tensors: Collection[StoredTensor]) -> str:
    with ThreadPoolExecutor() as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(_hash_tensor, tensors)))


def _hash_tensor(tensor: StoredTensor) -> bytes:
    digest = xxhash.xxh3_128(tensor.dtype.encode())
    buffer = memoryview(bytearray(min(_READ_BYTES, tensor.size_bytes)))

    def spans() -> Iterator[memoryview]:
        for start in range(0, tensor.size_bytes, _READ_BYTES):
            yield (span := buffer[: tensor.size_bytes - start])
            digest.update(span)  # it has been filled by now

    files.read_into(tensor, spans(), 0, stride=_READ_BYTES)
    return digest.digest()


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
