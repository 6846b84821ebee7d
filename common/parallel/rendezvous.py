"""Notes that every rank of a worker can read. They find one another here, with no port."""

import threading
from collections.abc import Callable

from kvrelay.common.parallel.messages import Entry


class RankLost(RuntimeError):
    """The worker cannot go on. The message is for the user."""


class RendezvousStore:
    """One rank's copy. A wait has no deadline: it ends when the worker does."""

    def __init__(self, share: Callable[[Entry], None]) -> None:
        self.failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None  # ends waits that are not ours to wake
        self._share = share
        self._changed = threading.Condition()
        self._entries: dict[str, bytes] = {}

    def publish(self, key: str, value: bytes) -> None:
        entry = Entry(key, value)
        self.note(entry)
        self._share(entry)

    def note(self, entry: Entry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def holds(self, key: str) -> bool:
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
