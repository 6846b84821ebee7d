"""The threads that do requests' slow work, apart by kind, so that it delays no ordinary request."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

SMALL_BODY_BYTES = 16 << 10
LARGE_BODY_BYTES = 256 << 10


class Threads:
    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(2, "plan-small")
        self._plain = ThreadPoolExecutor(4, "plan")
        self._grammar = ThreadPoolExecutor(4, "plan-grammar")
        self._large = ThreadPoolExecutor(2, "plan-large")
        # These two hold the GIL as they work, so more of them would only take it from the loop.
        self._parse = ThreadPoolExecutor(1, "parse")
        self._render = ThreadPoolExecutor(1, "render")
        self._rested_s = 0.0  # when the next large body may be parsed

    def close(self) -> None:
        planning = (self._small, self._plain, self._grammar, self._large)
        for pool in (*planning, self._parse, self._render):
            pool.shutdown(wait=False, cancel_futures=True)

    async def parse(self, work: Callable[[], Result], body_bytes: int) -> Result:
        """The decoder cannot be interrupted, so large bodies get at most half of the time."""
        if body_bytes <= LARGE_BODY_BYTES:
            return work()

        def work_and_rest() -> Result:
            time.sleep(max(0.0, self._rested_s - time.monotonic()))
            began_s = time.monotonic()
            try:
                return work()
            finally:
                self._rested_s = 2 * time.monotonic() - began_s

        return await _run(self._parse, work_and_rest)

    async def plan(
        self, work: Callable[[], Result], body_bytes: int, *, grammar: bool = False
    ) -> Result:
        plain = self._small if body_bytes <= SMALL_BODY_BYTES else self._plain
        usual = self._grammar if grammar else plain
        return await _run(self._large if body_bytes > LARGE_BODY_BYTES else usual, work)

    async def render(self, work: Callable[[], Result]) -> Result:
        return await _run(self._render, work)


async def _run(pool: Executor, work: Callable[[], Result]) -> Result:
    """A pool keeps cancelled work in its queue, so it is given only a way to fetch the work."""
    waiting = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: waiting.pop()())
    finally:
        waiting.clear()
