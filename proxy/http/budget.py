"""One budget for the memory of all open requests and connections. Who holds the most gives way."""

from typing import Protocol

STALLED_S = 1.0  # a client that has sent or read nothing for this long counts as stalled
STALLED_WEIGHT = 16
# Holders nearly as heavy as the heaviest go too, down to this share of the budget. Otherwise a
# flood would have all holders ranked again for each one that is evicted.
ALIKE, LOW_WATER = 0.75, 0.95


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
        if self.held_bytes <= self.limit_bytes:
            return
        weights = {one: one.weight(held, now_s) for one, held in self._held.items()}
        ranked = sorted(weights, key=weights.__getitem__, reverse=True)
        for one in ranked:
            alike = weights[one] > ALIKE * weights[ranked[0]]
            if self.held_bytes <= self.limit_bytes * (LOW_WATER if alike else 1):
                return
            self.release(one)
            one.evict()

    def release(self, holder: Holder) -> None:
        released = self._held.pop(holder, 0)
        self.held_bytes -= released
        self.released_bytes += released
