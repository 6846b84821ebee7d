"""What a stage works with: its device, a stopwatch, the GPU's peak rates, and its journal."""

import asyncio
import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from gpu_check.processes import StageEnded
from gpu_check.report import Check, Figure
from gpu_check.schedule import CPU_SIZES, GPU_SIZES
from kvrelay.bench.client.requests import Address
from kvrelay.bench.served import serving

_START_TIMEOUT_S = 3600.0  # the stage's deadline comes first
_CALLS_IN_A_GRAPH = 10


class Skipped(Exception):
    """The stage cannot run on this machine."""


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row, so that no wrong token is averaged away."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


class Rig:
    def __init__(self, gpus: int, journal: BinaryIO) -> None:
        self.gpus = gpus
        self.sizes = GPU_SIZES if gpus else CPU_SIZES
        self.device = torch.device("cuda:0" if gpus else "cpu")
        # Triton's interpreter cannot compute in bfloat16.
        self.dtype = torch.bfloat16 if gpus else torch.float16
        self.stage = ""
        self.loop = asyncio.Runner()
        self._journal = journal
        self._random = random.Random(0)
        self._servers = contextlib.AsyncExitStack()
        self._addresses: dict[tuple[str, ...], Address] = {}

    def tell(self, event: Check | Figure | StageEnded) -> None:
        """Writes to the journal at once, so that the event outlasts a crash or a hang."""
        self._journal.write(msgspec.json.encode((self.stage, event)) + b"\n")
        self._journal.flush()

    def check_close(self, what: str, actual: Tensor, expected: Tensor, limit: float) -> None:
        error = worst_row_error(actual, expected)
        self.tell(Check(what, error <= limit, f"relative error {error:.1e}, at most {limit:g}"))

    def prompt(self, length: int) -> list[int]:
        """Random ids that fit every built-in shape, and share no prefix with an earlier prompt."""
        return self._random.choices(range(500), k=length)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def time_s(self, work: Callable[[], object], calls: int | None = None) -> float:
        """One call's time, among calls that are queued back to back after one that warms."""
        calls = calls or self.sizes.calls
        work()
        times_s = []
        for _ in range(self.sizes.runs):
            began_s = self._idle_at_s()
            for _ in range(calls):
                work()
            times_s.append((self._idle_at_s() - began_s) / calls)
        return statistics.median(times_s)

    def replay_time_s(self, work: Callable[[], object]) -> float:
        """One call's time in a CUDA graph, which leaves out the host's. It must have run before."""
        if not self.gpus:
            began_s = time.perf_counter()
            work()
            return time.perf_counter() - began_s
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(_CALLS_IN_A_GRAPH):
                work()
        return self.time_s(graph.replay, calls=2) / _CALLS_IN_A_GRAPH

    @functools.cached_property
    def copy_bytes_per_s(self) -> float:
        """The memory bandwidth of a copy, counting the bytes read and the bytes written."""
        source = self.randn(self.sizes.copy_bytes // self.dtype.itemsize)
        target = torch.empty_like(source)
        rate = 2 * source.nbytes / self.time_s(lambda: target.copy_(source))
        self.tell(Figure(f"copy bandwidth, in the {self.stage} stage", rate / 1e9, "GB/s"))
        return rate

    @functools.cached_property
    def matrix_flops(self) -> float:
        """The FLOP/s of a matmul on random numbers: zeros draw less power, and run faster."""
        side = self.sizes.matrix_side
        left, right = self.randn(side, side), self.randn(side, side)
        rate = 2 * side**3 / self.time_s(lambda: left @ right.T)
        self.tell(Figure(f"matrix rate, in the {self.stage} stage", rate / 1e12, "TFLOP/s"))
        return rate

    async def cluster(self, *arguments: str) -> Address:
        """A cluster that runs until `close`, and serves later stages with the same arguments."""
        if arguments not in self._addresses:
            server = serving(list(arguments), _START_TIMEOUT_S)
            self._addresses[arguments] = await self._servers.enter_async_context(server)
        return self._addresses[arguments]

    def close(self) -> None:
        with self.loop:
            self.loop.run(self._servers.aclose())

    def _idle_at_s(self) -> float:
        if self.gpus:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
