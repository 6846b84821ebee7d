"""The key-value store through which a worker's ranks find one another. It opens no port."""

import threading
from collections.abc import Callable

from kvrelay.common.parallel.messages import StoreEntry


class RankLost(RuntimeError):
    """The worker cannot go on. The message is for the user."""


class RendezvousStore:
    """One rank's replica of the store. A look-up has no timeout, but fails if the worker does."""

    def __init__(self, broadcast: Callable[[StoreEntry], None]) -> None:
        self.failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None  # aborts waits inside NCCL
        self._broadcast = broadcast
        self._changed = threading.Condition()
        self._entries: dict[str, bytes] = {}

    def publish(self, key: str, value: bytes) -> None:
        entry = StoreEntry(key, value)
        self.set_local(entry)
        self._broadcast(entry)

    def set_local(self, entry: StoreEntry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def contains(self, key: str) -> bool:
        return key in self._entries

    def look_up(self, key: str) -> bytes:
        with self._changed:
            while key not in self._entries:
                self.check()
                self._changed.wait()
            return self._entries[key]

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def fail(self, error: Exception) -> None:
        with self._changed:
            self.failure = error
            self._changed.notify_all()

    def await_failure(self, timeout_s: float) -> Exception | None:
        with self._changed:
            return self._changed.wait_for(lambda: self.failure, timeout_s)
