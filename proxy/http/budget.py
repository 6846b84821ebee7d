"""One budget for the memory of all open requests and connections. Who holds the most gives way."""

from typing import Protocol

STALLED_S = 1.0  # a client that has sent or read nothing for this long counts as stalled
STALLED_WEIGHT = 16


class Holder(Protocol):
    def weight(self, held_bytes: int, now_s: float) -> float:
        """Its claim to be evicted: its bytes, or more if ending it would lose little."""

    def evict(self) -> None:
        """End it. The budget has already released its bytes."""


class MemoryBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self.released_bytes = 0  # since the start
        self._held: dict[Holder, int] = {}

    def charge(self, holder: Holder, held_bytes: int, now_s: float) -> None:
        """Record all that a holder has now. That can evict it, or others."""
        self.held_bytes += held_bytes - self._held.get(holder, 0)
        self._held[holder] = held_bytes
        while self.held_bytes > self.limit_bytes:
            heaviest = max(self._held, key=lambda one: one.weight(self._held[one], now_s))
            self.release(heaviest)
            heaviest.evict()

    def release(self, holder: Holder) -> None:
        released = self._held.pop(holder, 0)
        self.held_bytes -= released
        self.released_bytes += released
