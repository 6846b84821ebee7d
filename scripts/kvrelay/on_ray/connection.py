"""Connects to a running Ray cluster, and never starts one."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Iterator

from kvrelay.common.config import ConfigError

CONNECT_TIMEOUT_S = 5
_HOW = "Start one with `ray start --head`, or name its head with --ray-address HOST:PORT"


@contextlib.contextmanager
def connected(given: str | None) -> Iterator[None]:
    address = given if given not in (None, "auto") else os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        _check_address(address)
    # Ray would go on trying a dead cluster for minutes. It reads these when it is imported.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    try:
        import ray
    except ImportError:
        raise ConfigError(
            "--launcher ray needs Ray: install kvrelay with its extra, as in "
            "`pip install -e '.[ray]'`"
        ) from None
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        ray.init(address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:
        where = f" at {address}" if address and address != "auto" else ""
        raise ConfigError(f"found no running Ray cluster{where}. {_HOW}") from None
    except Exception as error:  # such as another version of Ray, or a missing token
        raise ConfigError(f"cannot join the Ray cluster: {' '.join(str(error).split())}") from None
    finally:
        for number, handler in handlers.items():  # Ray puts in its own
            signal.signal(number, handler)
    try:
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(
            f"the Ray address must be the head's HOST:PORT, not {address!r}. Run kvrelay on a "
            "node of a running cluster: it neither starts one nor goes through Ray Client"
        )
    try:
        socket.create_connection((host, int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"found no running Ray cluster at {address}: {reason}. {_HOW}") from None
