"""Checks Python, the libraries, the processor, the compiler and the system's limits."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from kvrelay.common.config import DEFAULT_MAX_REQUESTS
from kvrelay.doctor.finding import Finding
from kvrelay.settings.placement import count_cores

_NAMED_LIBRARIES = ("torch", "triton", "transformers", "pyzmq", "llguidance")
_WANTED_FILES = 2 * DEFAULT_MAX_REQUESTS  # a socket for each request, and as many to spare
_WANTED_SHARED_BYTES = 1 << 30
_SHARED_MEMORY = "/dev/shm"


def check_python() -> Finding:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return Finding("ok", "Python", f"{python} on {platform.system()} {platform.machine()}")


def check_libraries() -> Iterator[Finding]:
    """Checks their versions against the ranges that the installed kvrelay requires."""
    named, all_met = [f"kvrelay {metadata.version('kvrelay')}"], True
    for wanted in map(Requirement, metadata.requires("kvrelay") or []):
        if wanted.marker is not None and not wanted.marker.evaluate({"extra": ""}):
            continue
        fix = f"Run `pip install '{wanted.name}{wanted.specifier}'`."
        try:
            found = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            all_met = False
            yield Finding("fault", "Libraries", f"{wanted.name} is not installed", fix)
            continue
        if not wanted.specifier.contains(found, prereleases=True):
            all_met = False
            detail = f"{wanted.name} is {found}, and kvrelay needs {wanted.specifier}"
            yield Finding("fault", "Libraries", detail, fix)
        elif wanted.name in _NAMED_LIBRARIES:
            named.append(f"{wanted.name} {found}")
    yield Finding("ok", "Libraries" if all_met else "Other libraries", ", ".join(named))


def check_processor(on_gpu: bool) -> Finding:
    cores, vectors = count_cores(), _vector_instructions()
    memory = psutil.virtual_memory()
    detail = (
        f"{cores} usable {'core' if cores == 1 else 'cores'}, {vectors or 'no AVX2 or NEON'}, "
        f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
    )
    if cores < 2:
        fix = "Two workers would share one core. Serve with `--colocated 1`."
        return Finding("warning", "Processor", detail, fix)
    if vectors is None and not on_gpu:
        fix = "The CPU core may be slow. In a virtual machine, pass the host's processor through."
        return Finding("warning", "Processor", detail, fix)
    return Finding("ok", "Processor", detail)


def check_core(on_gpu: bool) -> Finding:
    from kvrelay.kernels.cpu.build import CoreUnavailable, load_core

    try:
        load_core()
    except CoreUnavailable as error:
        if on_gpu:  # Triton compiles its launchers with the same compiler
            return Finding("fault", "C compiler", str(error), "Triton needs a working one too.")
        fix = "Until then, workers use the reference kernels, which are slow and not exact."
        return Finding("warning", "C compiler", str(error), fix)
    installed = filter(None, map(shutil.which, ("cc", "gcc", "clang")))
    compiler = os.environ.get("CC") or next(installed)
    return Finding("ok", "C compiler", f"{compiler}; the CPU core builds and loads")


def check_open_files() -> Finding:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # the proxy raises its own limit to this
    if most == resource.RLIM_INFINITY:
        return Finding("ok", "Open files", "no limit")
    if most >= _WANTED_FILES:
        return Finding("ok", "Open files", f"up to {most:,}")
    fix = "Raise the hard limit: LimitNOFILE in systemd, or `--ulimit nofile=65536` in Docker."
    return Finding("warning", "Open files", f"up to {most:,}, and each stream takes one", fix)


def check_shared_memory(uses_nccl: bool) -> Finding:
    try:
        free_bytes = shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        free_bytes = 0
    detail = f"{free_bytes / 2**20:,.0f} MiB free in {_SHARED_MEMORY}"
    if not uses_nccl:
        return Finding("ok", "Shared memory", f"{detail}; only NCCL needs it")
    if free_bytes >= _WANTED_SHARED_BYTES:
        return Finding("ok", "Shared memory", detail)
    fix = "NCCL can run out of it. In Docker, pass `--shm-size 2g` or `--ipc host`."
    return Finding("warning", "Shared memory", detail, fix)


def _vector_instructions() -> str | None:
    """The processor's best instruction set among those that the CPU core has code for."""
    if platform.machine() in ("aarch64", "arm64"):
        return "NEON"
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return None
    if "avx512f" in flags:
        return "AVX-512"
    return "AVX2" if flags >= {"avx2", "fma", "f16c"} else None
