"""A stand-in for NVIDIA's libcuda.so.1, which the product loads as it would the real one."""

import subprocess
from pathlib import Path

_SOURCE = """
#include <stdlib.h>
static int setting(const char *name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_VERSION"); return 0; }
int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 100 : setting("FAKE_ERROR");
}
int cuGetErrorString(int code, const char **text) { *text = "system not ready"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 40 + index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 && device == 41 ? setting("FAKE_CAPABILITY") : 8;
    return 0;
}
"""


def build_driver(folder: Path) -> Path:
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return folder


def driver_env(folder: Path, version=12080, capability=9, error=0) -> dict[str, str]:
    """For a driver of that CUDA version, with two GPUs. `capability` is the second's."""
    settings = {"VERSION": version, "CAPABILITY": capability, "ERROR": error}
    return {"LD_LIBRARY_PATH": str(folder)} | {f"FAKE_{k}": str(v) for k, v in settings.items()}


def write_torch(packages: Path, version: str, cuda: str) -> None:
    """As much of a build of torch as the check reads."""
    (packages / "torch").mkdir(exist_ok=True)
    (packages / "torch/__init__.py").touch()
    (packages / "torch/version.py").write_text(f"__version__ = {version!r}; cuda = {cuda!r}")
