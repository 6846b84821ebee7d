"""Keeps NVLink multicast (NVLS) out of the links' communicators, and in the tensor-parallel one.

Only collectives use multicast, but NCCL sets it up for every communicator, and from 2.29 fails the
communicator if it cannot. Torch offers no switch for one communicator, so the process's switch is
turned off after the tensor-parallel communicator is made and before any link is.
"""

import os
from contextlib import suppress
from pathlib import Path

_SWITCH = "NCCL_NVLS_ENABLE"
_SYSTEM_FILE = "/etc/nccl.conf"
_FIRST_TO_FAIL = (2, 29, 0)
_FIRST_WITH_NO_CACHE = (2, 29, 7)


def prepare_multicast(nccl_version: tuple[int, ...]) -> None:
    """Call it before any communicator is made. NCCL otherwise keeps the first value it reads."""
    _set_default("NCCL_NO_CACHE", _SWITCH)
    if _FIRST_TO_FAIL <= nccl_version < _FIRST_WITH_NO_CACHE:  # as in torch's CUDA 12.6 builds
        disable_multicast_from_now_on()


def disable_multicast_from_now_on() -> None:
    _set_default(_SWITCH, "0")


def _set_default(name: str, value: str) -> None:
    """The environment wins over NCCL's configuration files, so it is left alone if they set it."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own_file, _SYSTEM_FILE):
        with suppress(OSError):
            if f"\n{name}=".encode() in b"\n" + Path(path).read_bytes():
                return
    os.environ.setdefault(name, value)
