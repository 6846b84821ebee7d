"""Virtual time: a heap of calls, each due at some moment."""

import itertools
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any


class Events:
    """Calls that are due at the same moment run in the order in which they were posted."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._heap: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now_s

    def at(self, due_s: float, call: Callable[..., object], *arguments: Any) -> None:
        heappush(self._heap, (due_s, next(self._order), call, arguments))

    def after(self, delay_s: float, call: Callable[..., object], *arguments: Any) -> None:
        heappush(self._heap, (self.now_s + delay_s, next(self._order), call, arguments))

    def run(self, most: int) -> bool:
        """Make up to that many calls, and say whether any is left."""
        heap = self._heap
        for _ in range(most):
            if not heap:
                break
            self.now_s, _, call, arguments = heappop(heap)
            call(*arguments)
        return bool(heap)
