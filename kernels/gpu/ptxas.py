"""Chooses the assembler for Hopper, where wrong results are reported with Triton's ptxas 12.8."""

import ctypes
import os
from pathlib import Path

import triton
from triton import knobs

_SHIPPED = Path(triton.__file__).parent / "backends/nvidia/bin"


def driver_cuda_major() -> int:
    """The newest major version of CUDA that the loaded driver runs."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def use_newest(cuda_major: int) -> None:
    """Have Triton assemble with the newest ptxas it ships. Call this before any kernel compiles.

    A driver loads the machine code of any toolkit up to its own major version, whatever the minor.
    """
    if os.environ.get("TRITON_PTXAS_PATH"):
        return
    loadable = []
    for path in _SHIPPED.glob("ptxas*"):
        if tool := knobs.NvidiaTool.from_path(str(path)):
            major, minor = map(int, tool.version.split("."))
            if major <= cuda_major:
                loadable.append((major, minor, tool.path))
    if loadable:
        knobs.nvidia.ptxas = max(loadable)[2]
