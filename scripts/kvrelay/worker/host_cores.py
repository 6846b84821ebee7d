"""The `SharedCores` of real workers: a ledger for each user, host and set of cores."""

import hashlib
import logging
import os
import socket

from kvrelay.common.engine.cores import Demand
from kvrelay.kernels.cache_dir import cache_dir
from kvrelay.kernels.cpu.ledger import FORMAT_VERSION, Ledger

log = logging.getLogger(__name__)


class HostCores:
    def __init__(self, count: int, ledger: Ledger) -> None:
        self.count = count
        self.ledger = ledger

    def post(self, demand: Demand) -> None:
        self.ledger.post(*demand)

    def neighbours(self) -> list[Demand]:
        return [Demand(*posted) for posted in self.ledger.others()]


def share_cores(count: int) -> HostCores | None:
    """None, with a warning, if the ledger cannot be used."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    # Hosts can share a home folder, and workers that are pinned apart have nothing to lend.
    digest = hashlib.sha256(repr((socket.gethostname(), count, allowed)).encode()).hexdigest()
    try:
        return HostCores(count, Ledger(cache_dir() / f"cores-v{FORMAT_VERSION}-{digest[:16]}"))
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder
        log.warning("this worker keeps a fixed share of the cores, with no ledger: %s", error)
        return None
