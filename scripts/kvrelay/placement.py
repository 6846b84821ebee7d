"""Gives each worker on this host its device and its share of the cores."""

import os
from pathlib import Path

import psutil
from msgspec import Struct

from kvrelay.common.config import ConfigError


class Place(Struct, frozen=True):
    """Where one worker runs."""

    device: str  # its leader's
    workers_on_device: int = 1  # the most ranks, its own included, on any one of its devices
    threads: int = 1  # for each rank
    followers: tuple[str, ...] = ()  # the devices of ranks 1 and up

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device, *self.followers)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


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


def place_workers(workers: int, device: str, gpus: str | None) -> list[Place]:
    if device == "cpu" and gpus is not None:
        raise ConfigError("--gpus contradicts --device cpu")
    found = 0 if device == "cpu" else count_gpus()
    if not found and device != "cuda" and gpus is None:
        share, spare = divmod(count_cores(), workers)
        return [Place("cpu", workers, max(1, share + (i < spare))) for i in range(workers)]
    if not found:
        raise ConfigError(
            "too few GPUs: torch sees none. Use --device cpu, or see `kvrelay doctor`"
        )
    chosen = _spread(workers, found) if gpus is None else _named(gpus, workers, found)
    return [Place(f"cuda:{index}", chosen.count(index)) for index in chosen]


def _spread(workers: int, found: int) -> list[int]:
    if workers <= found:
        return list(range(workers))
    if workers == 2:
        return [0, 0]
    shared = ",".join(str(i % found) for i in range(workers))
    raise ConfigError(
        f"too few GPUs: {workers} workers need one each, and torch sees {found}. "
        f"To let them share, pass --gpus {shared}"
    )


def _named(gpus: str, workers: int, found: int) -> list[int]:
    names = [name.strip() for name in gpus.split(",")]
    if not all(name.isdecimal() for name in names):
        raise ConfigError(f"--gpus takes numbers separated by commas, such as 0,1, not {gpus!r}")
    chosen = [int(name) for name in names]
    if max(chosen) >= found:
        raise ConfigError(f"too few GPUs: --gpus names GPU {max(chosen)}, and torch sees {found}")
    if len(chosen) == 1:
        return chosen * workers
    if len(chosen) != workers:
        raise ConfigError(
            f"--gpus names {len(chosen)} GPUs for {workers} workers: name one for each "
            "(prefill, then decode, then colocated; a GPU may repeat), or one for all"
        )
    return chosen
