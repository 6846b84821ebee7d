"""Reads how much CPU time the proxy and its host have used."""

import os
import socket
import time
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """The times count up."""

    host: str
    cores: int  # that the proxy may run on, without their hyperthreads
    host_cpu_s: float  # of every process on those cores
    process_cpu_s: float
    loop_cpu_s: float


class UsageReader:
    """Call it on the event loop's thread."""

    def __init__(self) -> None:
        self._host = socket.gethostname()
        pinned = hasattr(os, "sched_getaffinity")
        self._cpus = os.sched_getaffinity(0) if pinned else set(range(os.cpu_count() or 1))
        self._cores = min(len(self._cpus), psutil.cpu_count(logical=False) or len(self._cpus))

    def __call__(self) -> Usage:
        host_cpu_s = sum(
            getattr(times, name, 0.0)
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if cpu in self._cpus
            for name in ("user", "nice", "system", "irq", "softirq", "steal")
        )
        return Usage(self._host, self._cores, host_cpu_s, time.process_time(), time.thread_time())
