"""Bounds the CPU time that one request's schemas may take."""

import time

from kvrelay.proxy.text.invalid import InvalidRequest

REWRITE_CPU_S = 2.0
MAX_SCHEMA_CHARS = 256 << 10  # which keeps the work between two checks short
TOO_COMPLEX = "the schema is too complex; use fewer alternatives, patterns or definitions"


class Budget:
    """To be used on the thread that made it. Every loop whose length a client sets checks it."""

    def __init__(self, cpu_s: float = REWRITE_CPU_S) -> None:
        self._cpu_s = cpu_s
        self._began_s = time.thread_time()

    def check(self) -> None:
        if time.thread_time() - self._began_s > self._cpu_s:
            raise InvalidRequest(TOO_COMPLEX)

    @property
    def has_spare(self) -> bool:
        """Whether there is time for work that the result can do without."""
        return time.thread_time() - self._began_s < self._cpu_s / 4
