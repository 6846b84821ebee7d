"""How each of our long-running processes ends."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from kvrelay.common.errors import ConfigError
from kvrelay.process.logs import logs_json

log = logging.getLogger(__name__)


def print_error(message: str) -> None:
    if logs_json():
        log.error("%s", message)
    else:
        print(f"kvrelay: error: {message}", file=sys.stderr)


def run_then_exit(body: Callable[[], None], report: Callable[[str], None]) -> NoReturn:
    """Exit without joining threads: one may be stuck on a frozen peer or a hung device."""
    status = 1
    try:
        body()
        status = 0
    except KeyboardInterrupt:
        status = 0
    except ConfigError as error:
        report(str(error))
    except Exception:
        log.exception("failed")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
