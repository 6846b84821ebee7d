"""Checks the GPUs, and what kernels and links need of them."""

import itertools
import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from kvrelay.common.config import DEFAULT_GPU_MEMORY_UTILIZATION
from kvrelay.doctor.finding import Finding

_LEAST_CAPABILITY = (8, 0)  # for bfloat16, and for Triton's support
_PAIRS_LISTED = 6


def check_devices(count: int) -> Iterator[Finding]:
    if not count:
        yield _no_gpu()
    for index in range(count):
        subject = f"GPU {index}"
        try:
            device = torch.cuda.get_device_properties(index)
        except RuntimeError as error:
            fix = f"See `nvidia-smi`. This torch needs a driver for CUDA {torch.version.cuda}."
            yield Finding("fault", subject, f"CUDA does not start: {_first_line(error)}", fix)
            continue
        detail = (
            f"{device.name}, {device.total_memory / 2**30:.0f} GiB, compute capability "
            f"{device.major}.{device.minor}, CUDA {torch.version.cuda}"
        )
        if (device.major, device.minor) < _LEAST_CAPABILITY:
            fix = "It is older than Ampere. Serve with `--dtype float16 --kernels reference`."
            yield Finding("warning", subject, detail, fix)
        else:
            yield Finding("ok", subject, detail)


def check_triton() -> Finding:
    try:
        import triton
    except ImportError as error:
        fix = "Install the Triton that this torch names, or workers use the slow reference kernels."
        return Finding("warning", "Triton", f"it cannot be imported: {error}", fix)
    # A virtual environment has no headers of its own.
    headers = Path(sysconfig.get_config_var("INCLUDEPY"))
    if not (headers / "Python.h").exists():
        fix = "Install Python's headers (python3-dev), which Triton compiles its launchers against."
        return Finding("fault", "Triton", f"there is no Python.h in {headers}", fix)
    if os.environ.get("TRITON_INTERPRET") == "1":
        detail = "TRITON_INTERPRET=1 runs every kernel in Python"
        return Finding("fault", "Triton", detail, "Unset it.")
    return Finding("ok", "Triton", f"{triton.__version__} imports, and Python's headers are there")


def check_peer_access(count: int) -> Finding:
    pairs = list(itertools.permutations(range(count), 2))
    lacking = [(a, b) for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]
    if not lacking:
        return Finding("ok", "Peer access", f"between all {count} GPUs")
    listed = ", ".join(f"{a}->{b}" for a, b in lacking[:_PAIRS_LISTED])
    more = f" and {len(lacking) - _PAIRS_LISTED} more" if len(lacking) > _PAIRS_LISTED else ""
    fix = (
        "KV between these goes through host memory, which is slower. `nvidia-smi topo -m` shows "
        "the better pairs; name them with `--gpus`."
    )
    return Finding("warning", "Peer access", f"none for {listed}{more}", fix)


def check_nccl(needed: bool) -> Finding:
    if dist.is_nccl_available():
        return Finding("ok", "NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    if not needed:
        return Finding("ok", "NCCL", "not in this build of torch; one GPU does not need it")
    fix = "Install a build of torch that has it, or serve with `--kv-transport gloo`."
    return Finding("fault", "NCCL", "not in this build of torch", fix)


def check_free_memory(indices: list[int]) -> Iterator[Finding]:
    """Call this last: it opens a context on each GPU, which can lock other processes out."""
    for index in indices:
        subject = f"GPU {index} memory"
        try:
            free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        except RuntimeError as error:
            yield Finding(
                "fault", subject, _first_line(error), "See `nvidia-smi` for what holds it."
            )
            continue
        detail = f"{free_bytes / 2**30:.1f} of {total_bytes / 2**30:.1f} GiB free"
        if free_bytes < DEFAULT_GPU_MEMORY_UTILIZATION * total_bytes:
            fix = "Stop what else uses it, or lower `--gpu-memory-utilization`."
            yield Finding("warning", subject, detail, fix)
        else:
            yield Finding("ok", subject, detail)


def _no_gpu() -> Finding:
    if shutil.which("nvidia-smi") is None:
        return Finding("ok", "GPUs", "none; workers run on the CPU")
    if torch.version.cuda is None:
        fix = "This build of torch is for the CPU only. Install a CUDA build."
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        fix = f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name a GPU that exists."
    else:
        fix = f"See `nvidia-smi`. This torch needs a driver for CUDA {torch.version.cuda}."
    return Finding("warning", "GPUs", "NVIDIA's tools are installed, but torch sees no GPU", fix)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
