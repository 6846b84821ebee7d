"""How each of our long-running processes logs: as text or as JSON, one line for each record."""

import contextlib
import json
import logging
import os
import queue
import re
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from kvrelay.settings.operation import LOG_FORMAT_VARIABLE, LOG_LEVEL_VARIABLE, LogOptions

MAX_UNWRITTEN_LINES = 10_000
_LAST_LINES_S = 1.0
_PLAIN = re.compile(r"[\w./:,+@-]+", re.ASCII)
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class LineFormatter(logging.Formatter):
    """A record's `fields`, given as `extra={"fields": {...}}`, follow its message."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time = time.replace("+00:00", "Z")
        fields: dict[str, Any] = getattr(record, "fields", {})
        message = record.getMessage()
        trace = record.exc_info and self.formatException(record.exc_info)
        if self.as_json:
            line = {"time": time, "level": record.levelname.lower(), "process": self._process}
            line |= {"message": message, **fields, **({"exception": trace} if trace else {})}
            return json.dumps(line, separators=(",", ":"))
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], f"{message}\n{trace or ''}")
        # Further lines are indented, so that quoted text cannot pass for a record.
        text = text.rstrip("\n").replace("\n", "\n    ")
        pairs = "".join(f" {name}={_as_text(value)}" for name, value in fields.items())
        return f"{time} {record.levelname} {self._process}: {text}{pairs}"


class BackgroundWriter(logging.Handler):
    """Writes from a thread. While that is blocked, lines past a limit are counted and dropped."""

    def __init__(self, descriptor: int, max_lines: int = MAX_UNWRITTEN_LINES) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._max_lines = max_lines
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= self._max_lines:
            self._dropped += 1
            return
        if self._dropped:
            message = f"{self._dropped} lines were dropped, as nothing read the log"
            notice = logging.makeLogRecord({"msg": message, "levelname": "WARNING"})
            self._lines.put(self.format(notice))
            self._dropped = 0
        self._lines.put(self.format(record))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_LAST_LINES_S)
        super().close()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # a full disk or a closed pipe costs only the log
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def never_block() -> Iterator[None]:
    """Meanwhile, a reader of the log that falls behind cannot stall this process."""
    root, writer = logging.getLogger(), BackgroundWriter(sys.stderr.fileno())
    handlers, root.handlers = root.handlers, [writer]
    for handler in handlers:
        writer.setFormatter(handler.formatter)
        writer.setLevel(handler.level)
    try:
        yield
    finally:
        root.handlers = handlers
        writer.close()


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


def logs_json() -> bool:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return any(isinstance(one, LineFormatter) and one.as_json for one in formatters)


def tell(text: str) -> None:
    """Print for the person at the terminal, or log if every line must be JSON."""
    if logs_json():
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
