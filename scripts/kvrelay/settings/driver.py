"""Checks that this host's NVIDIA driver can run torch, without importing torch or starting CUDA.

`scripts/setup.sh` runs this module before the install, so it needs only the standard library.
"""

import functools
import json
import runpy
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from kvrelay.common.errors import ConfigError

# Of each release on PyPI that pyproject.toml allows. A driver for any 13.x runs any 13.x build.
_PYPI_CUDA_MAJOR = 13
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
# The one CUDA 12 build that all of those releases have. It has no kernels for Blackwell.
_CUDA_12_BUILD, _CUDA_12_LAST_CAPABILITY = "cu126", 9
_TIMEOUT_S = 120

# NVML counts GPUs even where CUDA cannot start, so this asks CUDA's own library. That also sees a
# forward-compatibility package. It runs in a subprocess, since starting CUDA fixes the settings
# that CUDA takes from the environment, and a worker has yet to make those.
_ASK_DRIVER = """
import ctypes, json
version, count, device, major = (ctypes.c_int() for _ in range(4))
capability, error = 0, None
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as missing:
    error = str(missing)
else:
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(code, ctypes.byref(text))
        error = f"{(text.value or b'unknown').decode()} (error {code})"
    for index in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # the compute capability's major
        capability = max(capability, major.value)
print("\\nanswer:", json.dumps([version.value, capability, error]))
"""


class DriverError(ConfigError):
    def __init__(self, problem: str, cure: str) -> None:
        super().__init__(problem, cure)
        self.problem, self.cure = problem, cure

    def __str__(self) -> str:
        return f"{self.problem}. To run on the CPU, pass --device cpu. {self.cure}"


class TorchBuild(NamedTuple):
    release: str  # such as 2.13.0
    cuda_major: int | None  # None: not a CUDA build


class Driver(NamedTuple):
    cuda_version: int  # the newest that it runs, such as 12080 for 12.8. 0: unknown
    capability: int  # the major compute capability of the newest GPU
    error: str | None  # why CUDA does not start, which includes having no visible GPU


def check_driver() -> None:
    """Raises DriverError unless the installed torch can start CUDA. For a host that has a GPU."""
    build = installed_torch()
    if build is None or build.cuda_major is None:
        return
    driver = ask_driver()
    _check_age(driver, build)
    if driver.error is not None:
        raise DriverError(
            f"this host has a GPU, but CUDA does not start: {driver.error}",
            "See `nvidia-smi`. After a driver upgrade, reboot. With NVSwitch, start "
            "nvidia-fabricmanager. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        )


def check_before_install(release: str) -> None:
    """Checks the build of that release which pip would keep, or else take from PyPI."""
    build = installed_torch()
    if build is None or build.release != release:
        build = TorchBuild(release, _PYPI_CUDA_MAJOR)
    if (driver := ask_driver()).error is None:  # otherwise the host may have no GPU at all
        _check_age(driver, build)


def installed_torch() -> TorchBuild | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    cuda_major = int(version["cuda"].partition(".")[0]) if version["cuda"] else None
    return TorchBuild(version["__version__"].partition("+")[0], cuda_major)


@functools.cache
def ask_driver() -> Driver:
    command = [sys.executable, "-I", "-S", "-c", _ASK_DRIVER]
    try:
        asked = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Driver(0, 0, f"the driver did not answer within {_TIMEOUT_S} s")
    if asked.returncode:
        return Driver(0, 0, f"the process that asked it ended with status {asked.returncode}")
    # A library that wraps the driver may print too.
    answer = asked.stdout.partition("\nanswer:")[2].partition("\n")[0]
    return Driver(*json.loads(answer))


def _check_age(driver: Driver, build: TorchBuild) -> None:
    major, minor = driver.cuda_version // 1000, driver.cuda_version % 1000 // 10
    if build.cuda_major is None or not 0 < major < build.cuda_major:
        return
    first = _FIRST_DRIVERS.get(build.cuda_major)
    cure = "Upgrade the driver to " + (f"{first} or later" if first else "one for that CUDA")
    if major == 12 and driver.capability <= _CUDA_12_LAST_CAPABILITY:
        cure += (
            ", or install torch's CUDA 12 build:\n"
            f"  {shlex.quote(sys.executable)} -m pip install "
            f"torch=={build.release}+{_CUDA_12_BUILD} "
            f"--index-url https://download.pytorch.org/whl/{_CUDA_12_BUILD}"
        )
    else:
        cure += ": no build of this torch runs these GPUs on the present one."
    raise DriverError(
        f"the NVIDIA driver is too old: it runs CUDA up to {major}.{minor}, and torch "
        f"{build.release} is built for CUDA {build.cuda_major}",
        cure,
    )


def main() -> None:
    """Takes the release of torch that is about to be installed."""
    try:
        check_before_install(sys.argv[1])
    except DriverError as error:
        sys.exit(
            f"kvrelay: error: {error.problem}. {error.cure}\nThen run this again. To go on "
            "without the GPU, give launch.sh --device cpu, or set CUDA_VISIBLE_DEVICES=''."
        )


if __name__ == "__main__":
    main()
