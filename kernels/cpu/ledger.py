"""The file in which the workers on one host say what they want of its cores."""

import ctypes
import fcntl
import mmap
import os
import time
from pathlib import Path

FORMAT_VERSION = 1  # in the file's name; csrc/ledger.h describes the format
ENTRIES = 511
LAPSE_MS = 500  # twice a worker's longest sleep. A failover can wait this long for cores
_PREFILLING, _STREAMING, _CLAIM_SHIFT, _CLAIM_MASK, _TIME_SHIFT = 1, 2, 2, 0x3FFF, 16
_WORD_BYTES = 8


def _now_ms() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1_000_000


class Ledger:
    """A process owns an entry by locking its bytes, so the system frees it when that one ends."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if the file cannot be used, or has no free entry."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = _WORD_BYTES * (1 + ENTRIES)
        fcntl.lockf(self._file, fcntl.LOCK_EX, _WORD_BYTES)  # the count's
        try:
            os.ftruncate(self._file, size)
            self._words = (ctypes.c_uint64 * (1 + ENTRIES)).from_buffer(mmap.mmap(self._file, size))
            self.entry = self._take_entry()
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, _WORD_BYTES)

    @property
    def address(self) -> int:
        return ctypes.addressof(self._words)

    def post(self, streaming: bool, prefilling: bool, claimed: int) -> None:
        word = _STREAMING * streaming | _PREFILLING * prefilling | claimed << _CLAIM_SHIFT
        self._words[1 + self.entry] = word and word | (_now_ms() + LAPSE_MS) << _TIME_SHIFT

    def others(self) -> list[tuple[bool, bool, int]]:
        """What the other workers have posted and has not lapsed."""
        now_ms, words = _now_ms(), self._words[1 : 1 + self._words[0]]
        return [
            (bool(word & _STREAMING), bool(word & _PREFILLING), word >> _CLAIM_SHIFT & _CLAIM_MASK)
            for entry, word in enumerate(words)
            if word >> _TIME_SHIFT > now_ms and entry != self.entry
        ]

    def _take_entry(self) -> int:
        """Also clears the entries that nobody owns: a time from before a reboot may never lapse."""
        free, owned = [], []
        for entry in range(ENTRIES):
            try:
                self._lock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                owned.append(entry)
                continue
            self._words[1 + entry] = 0
            free.append(entry)
            if len(free) > 1:
                self._lock(entry, fcntl.LOCK_UN)
        if not free:
            raise OSError(f"all of its {ENTRIES} entries are taken")
        self._words[0] = 1 + max([free[0], *owned])
        return free[0]

    def _lock(self, entry: int, operation: int) -> None:
        fcntl.lockf(self._file, operation, _WORD_BYTES, _WORD_BYTES * (1 + entry))
