"""One copy of a model's packed matrices, in a memory file that a host's workers all map.

The file has no path, so the system frees it when the last worker ends. A worker finds it by its
name among the open files of its user's processes, and maps it only if it is sealed against writes,
which is the last thing that the worker that packs it does.
"""

import errno
import fcntl
import glob
import logging
import os
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import CDLL

from kvrelay.kernels.cpu.weight_bindings import Weights

log = logging.getLogger(__name__)

_HUGE_PAGE_BYTES = 2 << 20
# The file is a header, then packed matrices, then the next header. A header fills whole cache
# lines, and holds the number of experts and a `Weights` without its addresses.
_HEADER = struct.Struct("i124s")
_POLL_S = 0.02


class SharedWeights:
    """Written with `append` and then sealed, or sealed from the start and read with `read_next`."""

    def __init__(self, library: CDLL, file: int, size_bytes: int) -> None:
        """Takes over `file`, and holds it open for later workers to find. Raises OSError."""
        held = ExitStack()
        held.callback(os.close, file)
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, held.close).atexit = False
        self._library, self._file, self._size_bytes = library, file, size_bytes
        self._used_bytes = self._backed_bytes = 0
        self.sealed = _is_sealed(file)
        if not self.sealed:
            os.ftruncate(file, size_bytes)
        self._start = self._map(None, file)
        held.callback(library.core_unmap_file, self._start, size_bytes)
        if not (self.sealed or self._back(_HUGE_PAGE_BYTES)):
            held.close()  # now, since the error's traceback may keep this object alive
            raise OSError("this system does not put shared memory on huge pages")

    def append(self, weights: Weights, experts: int) -> None:
        """Make room for the matrices, and point `weights.packed` to it."""
        header_at = self._place(weights)
        if self._used_bytes > self._size_bytes:
            raise MemoryError("The packed weights are larger than the host's memory.")
        self._back(self._used_bytes)
        header = _HEADER.pack(experts, bytes(weights.without_addresses()))
        os.pwrite(self._file, header, header_at)

    def read_next(self) -> tuple[Weights, int]:
        """What `append` was given, in the same order, with no values."""
        experts, fields = _HEADER.unpack(os.pread(self._file, _HEADER.size, self._used_bytes))
        weights = Weights.from_buffer_copy(fields)
        self._place(weights)
        return weights, experts

    def seal(self) -> None:
        """Offer the file to other workers. Nobody can change it from here on."""
        self.sealed = True
        os.ftruncate(self._file, self._backed_bytes)
        # The system seals no file that has a mapping which could be made writable.
        with open(f"/proc/self/fd/{self._file}", "rb") as read_only:
            self._map(self._start, read_only.fileno())
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
        with suppress(OSError):  # a page is pinned, so the next worker packs its own
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, seals)

    def _map(self, start: int | None, file: int) -> int:
        address: int = self._library.core_map_file(start, self._size_bytes, file, not self.sealed)
        if not address:
            raise OSError("shared memory cannot be mapped")
        return address

    def _place(self, weights: Weights) -> int:
        header_at = self._used_bytes
        weights.packed = self._start + header_at + _HEADER.size
        self._used_bytes += _HEADER.size + self._library.core_packed_bytes(weights)
        return header_at

    def _back(self, end: int) -> bool:
        """Before the pages are written, since afterwards they would have to be copied."""
        start, self._backed_bytes = self._backed_bytes, _whole_pages(end)
        size_bytes = self._backed_bytes - start
        return bool(self._library.core_collapse_pages(self._start + start, size_bytes))


@contextmanager
def share_weights(
    library: CDLL, key: str, most_bytes: int, patience_s: float
) -> Iterator[SharedWeights | None]:
    """The sealed file for `key` if a worker has one, or else an empty one, or None if unsupported.

    An empty one is sealed when the block ends without an error. Other workers wait for that, but
    for no longer than their `patience_s`, since the one that packs may have been stopped.
    """
    shared = None
    with ExitStack() as turn:
        if sys.platform == "linux":
            name = f"kvrelay-weights-{os.geteuid()}-{key}"
            try:
                _take_turn(turn.enter_context(socket.socket(socket.AF_UNIX)), name, patience_s)
                shared = _find(library, name) or _create(library, name, most_bytes)
            except OSError as error:
                log.info("this worker keeps its own copy of the weights: %s", error)
        if shared is None or shared.sealed:
            turn.close()
        yield shared
        if shared is not None and not shared.sealed:
            shared.seal()


def _take_turn(lock: socket.socket, name: str, patience_s: float) -> None:
    """An abstract socket's name is a lock that leaves no file, and that ends with its process."""
    deadline_s = time.monotonic() + patience_s
    while time.monotonic() < deadline_s:
        try:
            lock.bind(f"\0{name}")
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        time.sleep(_POLL_S)
    log.warning("stopped waiting for another worker to pack the weights after %.0f s", patience_s)


def _find(library: CDLL, name: str) -> SharedWeights | None:
    link = f"/memfd:{name} (deleted)"
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):  # it has been closed since
            if os.readlink(path) != link:
                continue
            with open(path, "rb") as found:
                file, status = found.fileno(), os.fstat(found.fileno())
                # The path may have come to mean another file, and root sees every user's.
                same = os.readlink(f"/proc/self/fd/{file}") == link
                if same and status.st_uid == os.geteuid() and _is_sealed(file):
                    return SharedWeights(library, os.dup(file), os.fstat(file).st_size)
    return None


def _create(library: CDLL, name: str, most_bytes: int) -> SharedWeights:
    if not (hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
        raise OSError("it needs memfd_create and /proc")
    file = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    return SharedWeights(library, file, _whole_pages(most_bytes))


def _is_sealed(file: int) -> bool:
    return bool(fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE)


def _whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
