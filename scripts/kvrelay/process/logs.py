"""How each of our long-running processes logs: as text or as JSON, one line for each record."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from kvrelay.settings.operation import LOG_FORMAT_VARIABLE, LOG_LEVEL_VARIABLE, LogOptions

_PLAIN = re.compile(r"[\w./:,+@-]+", re.ASCII)
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class LineFormatter(logging.Formatter):
    """A record's `fields`, given as `extra={"fields": {...}}`, follow its message."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time = time.replace("+00:00", "Z")
        fields: dict[str, Any] = getattr(record, "fields", {})
        message = record.getMessage()
        trace = record.exc_info and self.formatException(record.exc_info)
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "process": self._process}
            line |= {"message": message, **fields, **({"exception": trace} if trace else {})}
            return json.dumps(line, separators=(",", ":"))
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], f"{message}\n{trace or ''}")
        # Further lines are indented, so that quoted text cannot pass for a record.
        text = text.rstrip("\n").replace("\n", "\n    ")
        pairs = "".join(f" {name}={_as_text(value)}" for name, value in fields.items())
        return f"{time} {record.levelname} {self._process}: {text}{pairs}"


def start_logging(process: str, options: LogOptions | None = None, *, quiet: bool = False) -> None:
    """Child processes inherit the options. `quiet` hides INFO until `end_quiet` is called."""
    if options is not None:
        os.environ[LOG_LEVEL_VARIABLE] = options.log_level
        os.environ[LOG_FORMAT_VARIABLE] = options.log_format
    options = current_options()
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(process, options.log_format == "json"))
    handler.setLevel(options.log_level.upper())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    hidden = quiet and options.log_level == "info"
    logging.getLogger("kvrelay").setLevel("WARNING" if hidden else options.log_level.upper())


def end_quiet() -> None:
    logging.getLogger("kvrelay").setLevel(current_options().log_level.upper())


def tell(text: str) -> None:
    """Print for the person at the terminal, or log if every line must be JSON."""
    if current_options().log_format == "json":
        logging.getLogger(__name__).info("%s", text)
    else:
        print(text, flush=True)


def current_options() -> LogOptions:
    variables = {"log_level": LOG_LEVEL_VARIABLE, "log_format": LOG_FORMAT_VARIABLE}
    given = {name: os.environ.get(variable, "").lower() for name, variable in variables.items()}
    return msgspec.convert({name: value for name, value in given.items() if value}, LogOptions)


def _as_text(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
