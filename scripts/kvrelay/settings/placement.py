"""Gives each worker on this host its devices and its threads."""

import os
import subprocess
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import psutil
from msgspec import Struct

from kvrelay.common.errors import ConfigError
from kvrelay.settings.driver import check_driver

_ASK_MEMORY = """
from torch import cuda
for index in range(cuda.device_count()):
    print(cuda.get_device_properties(index).total_memory)
"""


class Place(Struct, frozen=True):
    """Where one worker runs."""

    device: str  # of rank 0
    workers_on_device: int = 1  # the most ranks, its own included, on any one of its devices
    threads: int = 1  # for each rank
    followers: tuple[str, ...] = ()  # the devices of ranks 1 and up
    shared_cores: int = 0  # the host's cores, if its workers may lend them to one another

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device, *self.followers)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


def count_gpus() -> int:
    """Raises DriverError if there are GPUs and torch cannot start CUDA on them."""
    import torch

    if count := torch.cuda.device_count():
        check_driver()
    return count


def gpu_memory_bytes() -> list[int]:
    """Each GPU's total memory. A subprocess asks, so that this process opens no CUDA context."""
    asked = subprocess.run(
        [sys.executable, "-P", "-c", _ASK_MEMORY], capture_output=True, text=True
    )
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"cannot read the GPUs' memory: {reason}. See `kvrelay doctor`")
    return [int(line) for line in asked.stdout.splitlines() if line.isdecimal()]


def count_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # no such file, or "max"
        return cores


def place_workers(
    workers: int, device: str, gpus: str | None, sizes: Sequence[int] = ()
) -> list[Place]:
    """`sizes` has each worker's count of ranks. Without it, each has one."""
    sizes = sizes or [1] * workers
    if not wants_gpus(device, gpus):
        return _on_cores(sizes)
    found = count_gpus()
    chosen = _spread(sizes, found) if gpus is None else _named(gpus, sizes, found)
    places, rest = [], iter(chosen)
    for size in sizes:
        own = list(islice(rest, size))
        leader, *followers = (f"cuda:{index}" for index in own)
        places.append(Place(leader, max(map(chosen.count, own)), followers=tuple(followers)))
    return places


def wants_gpus(device: str, gpus: str | None) -> bool:
    """Whether this host's workers go on GPUs. If they must and it has none, that is an error."""
    if device == "cpu":
        if gpus is not None:
            raise ConfigError("--gpus contradicts --device cpu")
        return False
    if count_gpus():
        return True
    if device == "cuda" or gpus is not None:
        raise ConfigError(
            "too few GPUs: torch sees none. Use --device cpu, or see `kvrelay doctor`"
        )
    return False


def count_all_gpus(device: str, size: int | None) -> int:
    """The parallel size of a worker with a rank on every GPU. `size` is what a flag asked for."""
    wants_gpus(device, "all")
    if size not in (None, found := count_gpus()):
        raise ConfigError(
            f"--gpus all puts a rank on each of {found} GPUs, which contradicts a tensor-parallel "
            f"size of {size}. Name the GPUs instead"
        )
    return found


def _on_cores(sizes: Sequence[int]) -> list[Place]:
    """A worker's ranks wait for one another, so spare cores go to all of them or to none."""
    cores = count_cores()
    each, spare = divmod(cores, sum(sizes))
    shared = cores if max(sizes) == 1 < cores else 0  # a stream would claim all of one core
    places = []
    for size in sizes:
        extra = size <= spare
        spare -= size * extra
        places.append(Place("cpu", sum(sizes), max(1, each + extra), ("cpu",) * (size - 1), shared))
    return places


def _spread(sizes: Sequence[int], found: int) -> list[int]:
    if max(sizes) > found:
        raise ConfigError(
            f"too few GPUs: a tensor-parallel size of {max(sizes)} needs that many, "
            f"and torch sees {found}"
        )
    in_turn = [i % found for i in range(sum(sizes))]
    if len(in_turn) <= found or len(sizes) == 2:
        return in_turn
    raise ConfigError(
        f"too few GPUs: {_ranks(sizes)} need one each, and torch sees {found}. "
        f"To let them share, pass --gpus {','.join(map(str, in_turn))}"
    )


def _named(gpus: str, sizes: Sequence[int], found: int) -> list[int]:
    names = [name.strip() for name in gpus.split(",")]
    if not all(name.isdecimal() for name in names):
        raise ConfigError(f"--gpus takes numbers separated by commas, such as 0,1, not {gpus!r}")
    chosen = [int(name) for name in names]
    if max(chosen) >= found:
        raise ConfigError(f"too few GPUs: --gpus names GPU {max(chosen)}, and torch sees {found}")
    if len(chosen) == 1:
        return chosen * sum(sizes)
    if len(chosen) != sum(sizes):
        raise ConfigError(
            f"--gpus names {len(chosen)} GPUs for {_ranks(sizes)}: name one for each "
            "(prefill, then decode, then colocated; a GPU may repeat), or one for all"
        )
    return chosen


def _ranks(sizes: Sequence[int]) -> str:
    workers = "1 worker" if len(sizes) == 1 else f"{len(sizes)} workers"
    return workers if max(sizes) == 1 else f"the {sum(sizes)} ranks of {workers}"
