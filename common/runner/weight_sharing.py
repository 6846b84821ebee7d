"""Decides which workers on a host have the same packed weights, and so map one copy."""

import os
from contextlib import AbstractContextManager, nullcontext
from ctypes import CDLL
from pathlib import Path

import torch
import xxhash

from kvrelay.common.config import RunnerConfig
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.runner.pool_size import host_memory_bytes
from kvrelay.common.runner.precision import Precision
from kvrelay.kernels.cpu.shared_weights import SharedWeights, share_weights

LEAST_SHARED_BYTES = 32 << 20  # less is nothing beside what importing torch takes

# How long a worker waits for another to pack: a fixed time, and that of a slow disk.
_PATIENCE_S = 30.0
_SLOW_BYTES_PER_S = 20e6
# The code that decides what is packed, and in which order.
_PACKING_CODE = ("common/checkpoint", "common/models", "common/runner", "kernels")


def open_shared_weights(
    config: RunnerConfig, precision: Precision, core: CDLL
) -> AbstractContextManager[SharedWeights | None]:
    spec, size = config.model.spec, config.shard.size
    size_bytes = weight_bytes(spec, precision.weights, config.quantization, size)
    if size_bytes < LEAST_SHARED_BYTES:
        return nullcontext()
    patience_s = _PATIENCE_S + size_bytes / _SLOW_BYTES_PER_S
    return share_weights(core, _key(config, precision, core), host_memory_bytes(), patience_s)


def _key(config: RunnerConfig, precision: Precision, core: CDLL) -> str:
    weights = config.model.fingerprint, config.shard, config.quantization
    types = precision.dtype, precision.weights, precision.arithmetic
    builds = Path(core._name).name, torch.__version__  # the core's name has its fingerprint
    digest = xxhash.xxh3_128(repr((weights, types, builds, _numa_nodes())).encode())
    for folder in _PACKING_CODE:
        for source in sorted((Path(__file__).parents[2] / folder).rglob("[a-z_]*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _numa_nodes() -> list[str]:
    """Workers that are pinned to different nodes are faster with a copy on each."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cpus = Path("/sys/devices/system/cpu")
    return sorted({node.name for cpu in allowed for node in cpus.glob(f"cpu{cpu}/node*")})
