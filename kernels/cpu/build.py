"""Compiles the C core for this processor on first use, and keeps the result."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kvrelay.kernels.cache_dir import cache_dir
from kvrelay.kernels.cpu.bindings import declare_functions

SOURCE_DIR = Path(__file__).parent / "csrc"

_FLAGS = (
    *("-std=gnu11", "-O2", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-pthread"),
    "-ffp-contract=off",  # for exactness: it could fuse some copies of a loop and not others
    "-fno-schedule-insns",  # on arm64, gcc would hoist loads until a tile's sums spill
)
_COMPILERS = ("cc", "gcc", "clang")
_TIMEOUT_S = 300


class CoreUnavailable(Exception):
    """The core cannot be built here. The message is whole and meant for the user."""


def load_core() -> ctypes.CDLL:
    """The core, built by $CC or the system's compiler unless a build for this host is cached."""
    compiler = _find_compiler()
    target = _native_target(compiler)
    name = f"core-{_fingerprint(compiler, target)}.so"
    # The cache can be absent, read-only, or on a file system that forbids running code.
    with suppress(OSError, RuntimeError):
        return _load_cached(compiler, target, cache_dir() / name)
    try:
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            compile_core(compiler, target, Path(folder) / name)
            return _open_core(Path(folder) / name)
    except OSError as error:
        raise CoreUnavailable(f"The CPU core could not be stored or loaded: {error}") from error


def compile_core(compiler: Sequence[str], flags: Sequence[str], library: Path) -> None:
    """Build the shared library, which appears whole or not at all."""
    command = [*compiler, *_FLAGS, *flags]
    with tempfile.TemporaryDirectory(prefix="building-", dir=library.parent) as folder:

        def compile_source(source: Path) -> str:
            output = f"{folder}/{source.stem}.o"
            _run([*command, "-c", str(source), "-o", output])
            return output

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = list(threads.map(compile_source, sorted(SOURCE_DIR.glob("*.c"))))
        _run([*command, "-shared", *objects, "-lm", "-o", f"{folder}/core.so"])
        os.replace(f"{folder}/core.so", library)


def _open_core(library: Path) -> ctypes.CDLL:
    return declare_functions(ctypes.CDLL(str(library)))


def _load_cached(compiler: Sequence[str], target: Sequence[str], library: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return _open_intact(library)
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "core.lock").open("w") as lock:
        # Workers start together: one compiles while the others wait for its result.
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(OSError):
            return _open_intact(library)
        compile_core(compiler, target, library)
        library.with_suffix(".sha256").write_bytes(_checksum(library))
        return _open_core(library)


def _open_intact(library: Path) -> ctypes.CDLL:
    """The loader checks only a library's header, and damage past it crashes the process."""
    if library.with_suffix(".sha256").read_bytes() != _checksum(library):
        raise OSError(f"{library} is damaged")
    return _open_core(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _find_compiler() -> tuple[str, ...]:
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise CoreUnavailable(f"$CC is not a command: {error}.") from error
    for command in [chosen] if chosen else [[name] for name in _COMPILERS]:
        if path := shutil.which(command[0]):
            return (path, *command[1:])
    problem = f"$CC names {chosen[0]}, which was not found" if chosen else "none was found"
    raise CoreUnavailable(f"The CPU core needs a C compiler, and {problem}. Install gcc or clang.")


def _native_target(compiler: Sequence[str]) -> tuple[str, ...]:
    """The flags that turn on this processor's instructions."""
    if platform.machine() in ("x86_64", "AMD64"):
        return ("-march=native",)
    if platform.machine() in ("aarch64", "arm64"):
        with suppress(CoreUnavailable):  # a compiler that refuses this still has plain NEON
            _run([*compiler, "-mcpu=native", "-E", "-x", "c", os.devnull])
            return ("-mcpu=native",)
    return ()


def _fingerprint(compiler: Sequence[str], target: Sequence[str]) -> str:
    """The predefined macros name the compiler's version and each feature of the processor."""
    macros = _run([*compiler, *target, "-dM", "-E", "-x", "c", os.devnull])
    digest = hashlib.sha256(repr((compiler, _FLAGS, target, sorted(macros.splitlines()))).encode())
    digest.update(repr(platform.libc_ver()).encode())
    for source in sorted(SOURCE_DIR.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CoreUnavailable(f"The C compiler {command[0]} did not run: {error}") from error
    if result.returncode:
        reason = result.stderr.strip()[-1000:] or f"exit status {result.returncode}"
        raise CoreUnavailable(f"The C compiler {command[0]} cannot build the CPU core: {reason}")
    return result.stdout
