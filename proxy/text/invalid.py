"""The error for a request that cannot be served as it is written."""

import contextlib
from collections.abc import Iterator, Mapping


class InvalidRequest(ValueError):
    """`param` is the path of the field at fault, such as `messages[0].role`."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.reason = message
        self.param = param
        self.code = code


@contextlib.contextmanager
def renamed(field_names: Mapping[str, str]) -> Iterator[None]:
    """An error in one of these fields, or in any part of it, names the other field instead."""
    try:
        yield
    except InvalidRequest as error:
        name = field_names.get((error.param or "").partition(".")[0].partition("[")[0])
        if name is None:
            raise
        raise InvalidRequest(error.reason, name, error.code) from error


@contextlib.contextmanager
def in_batch(name: str, index: int, count: int) -> Iterator[None]:
    """An error says which item of the list `name` it is about, if there are several."""
    try:
        yield
    except InvalidRequest as error:
        if count == 1:
            raise
        place, param = f"{name}[{index}]", error.param or ""
        if param in ("prompt", "messages") or param.startswith(("prompt[", "messages[")):
            inner = param.removeprefix("prompt").removeprefix("messages")
            raise InvalidRequest(error.reason, place + inner, error.code) from None
        raise InvalidRequest(f"{error.reason} (for {place})", error.param, error.code) from None
