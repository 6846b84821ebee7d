"""Tensor-parallel ranks as threads of one process, for testing a model without a cluster."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvrelay.common.models.cuts import Shard


class ThreadRanks:
    """Implements `Ranks`. One rank runs at a time, as Triton's interpreter is not thread-safe."""

    def __init__(self, rank, slots, barrier, turn):
        self._rank, self._slots, self._barrier, self._turn = rank, slots, barrier, turn

    def sum(self, x):
        return functools.reduce(torch.add, self.gather(x).float()).to(x.dtype)

    def gather(self, x):
        assert x.is_contiguous()
        self._slots[self._rank] = x
        self._turn.release()
        try:
            self._barrier.wait()
            gathered = torch.stack(self._slots)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return gathered


def on_ranks(size, work):
    """The results of `work(shard, ranks)` on each rank."""
    slots, barrier, turn = [None] * size, threading.Barrier(size), threading.Lock()

    def run(rank):
        with turn:
            try:
                return work(Shard(rank, size), ThreadRanks(rank, slots, barrier, turn))
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    for future in futures:  # the cause first, not the broken barrier that it left the others
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]
