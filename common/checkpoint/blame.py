"""Turns a library's failure to read a file into a ConfigError."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.common.errors import ConfigError


@contextmanager
def blame(what: str) -> Iterator[None]:
    """transformers and tokenizers report a bad file with any kind of exception."""
    try:
        yield
    except Exception as error:
        detail = " ".join(str(error).split())
        raise ConfigError(f"{what} ({type(error).__name__}: {detail})") from error
