"""Connects to a running Ray cluster, and never starts one."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
from collections.abc import Iterator

from kvrelay.common.errors import ConfigError

CONNECT_TIMEOUT_S = 5
_HOW = "Start one with `ray start --head`, or name its head with --ray-address HOST:PORT"
# Ray reads these when it is imported.
_RAY_SETTINGS = (
    ("RAY_ENABLE_AUTO_CONNECT", "0"),  # or a call after the end would start a cluster
    ("RAY_NUM_REDIS_GET_RETRIES", "2"),  # or it tries a dead cluster for minutes
    ("RAY_gcs_server_request_timeout_seconds", "15"),
)


@contextlib.contextmanager
def connected(given: str | None) -> Iterator[None]:
    address = (given if given != "auto" else None) or os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        _check_address(address)
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "--launcher ray needs Ray: install kvrelay with its extra, as in `pip install '.[ray]'`"
        )
    for name, value in _RAY_SETTINGS:
        os.environ.setdefault(name, value)
    import ray
    from ray._private.services import canonicalize_bootstrap_address

    if address == "auto":  # it may be a dead cluster's, which `ray.init` is slow to give up
        try:
            address = str(canonicalize_bootstrap_address("auto"))
        except ConnectionError:
            raise ConfigError(f"found no running Ray cluster. {_HOW}") from None
        _check_address(address)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:  # which does not tell these two causes apart
        raise ConfigError(
            f"cannot join the Ray cluster at {address}. This host must be one of its nodes "
            f"(`ray start --address {address}`), and have its token if it has one"
        ) from None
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
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"found no running Ray cluster at {address}: {reason}. {_HOW}") from None
