"""Writes result files in such a way that no measurement is lost."""

import itertools
import os
import tempfile
from pathlib import Path

import msgspec

from kvrelay.common.errors import ConfigError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_paths(
    output: Path | None, plot: Path | None, *sources: Path | None, profile: Path | None = None
) -> None:
    """Find out before a run, not after it, that its results have nowhere to go."""
    if plot is not None and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ConfigError(f"--plot {plot}: the name must end in {', '.join(PLOT_SUFFIXES)}")
    taken = [os.path.realpath(source) for source in sources if source]
    for flag, path in (("--output", output), ("--plot", plot), ("--save-profile", profile)):
        if path is None:
            continue
        real = Path(os.path.realpath(path))
        if str(real) in taken:
            raise ConfigError(f"{flag} {path} is a file that this command already uses")
        taken.append(str(real))
        try:
            if real.exists() and not real.is_file():
                raise ConfigError(f"{flag} {path} is not a regular file")
            tempfile.TemporaryFile(dir=real.parent).close()
        except OSError as error:
            raise ConfigError(
                f"{flag} {path}: cannot write in {real.parent}: {error.strerror}"
            ) from None


class ResultFile:
    """Saved again after each run of a series, so that even a kill keeps the finished ones."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.notes: list[str] = []
        self._saved = False

    def save(self, result: msgspec.Struct) -> None:
        data = msgspec.json.encode(result) + b"\n"
        try:
            self._replace(data)
        except OSError as error:
            self.notes.append(f"Cannot write {self.path}: {error.strerror}.")
            try:
                with tempfile.NamedTemporaryFile(
                    prefix="kvrelay-bench-", suffix=".json", delete=False
                ) as spare:
                    spare.write(data)
            except OSError:
                raise ConfigError(f"cannot write {self.path}: {error.strerror}") from None
            self.path = Path(spare.name)
        self._saved = True

    def _replace(self, data: bytes) -> None:
        partial = self.path.with_name(f".kvrelay-{os.getpid()}.partial")
        try:
            partial.write_bytes(data)
            if not self._saved and self.path.exists() and self.path.stat().st_size:
                names = (self.path.with_stem(f"{self.path.stem}.{n}") for n in itertools.count(1))
                kept = self.path.rename(next(name for name in names if not name.exists()))
                self.notes.append(f"The earlier {self.path.name} is now {kept.name}.")
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
