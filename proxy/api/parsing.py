"""Turns JSON, or Python values, into a request, with errors that name the field."""

import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import asdict

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.unsupported import UNSUPPORTED, Neutral
from kvrelay.proxy.text.invalid import InvalidRequest

Body = TypeVar("Body")

_LOCATED = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_NOT_LISTED = re.compile(r"Invalid (?:enum )?value (.*)", re.DOTALL)
_ONLY_NULL = re.compile(r"Expected `null`, got .*")
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_NEVER_UTF8 = b"\xff"


class BodyParser(Generic[Body]):
    """No NaN or infinity gets past this, and half a surrogate pair becomes U+FFFD."""

    def __init__(self, kind: type[Body], refused: Neutral | None = None) -> None:
        """`refused` is for a dialect that keeps its own table of unsupported fields."""
        self._decoder = msgspec.json.Decoder(kind)
        self._refused = refused or UNSUPPORTED.get(kind, {})
        fields = [(name, Any, None) for name in self._refused]
        self._unsupported = msgspec.json.Decoder(msgspec.defstruct("Unsupported", fields))

    def parse(self, data: bytes) -> Body:
        try:
            return _mending(self._decode, data)
        except msgspec.ValidationError as error:
            raise _located(error) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None
        except RecursionError:
            raise InvalidRequest("The body is nested too deeply.") from None

    def _decode(self, data: bytes) -> Body:
        # First, so that a field that stands in for a required one is the one named.
        refuse(asdict(self._unsupported.decode(data)), self._refused)
        return self._decoder.decode(data)


def refuse_unsupported(fields: dict[str, Any], kind: type) -> None:
    refuse(fields, UNSUPPORTED.get(kind, {}))


def refuse(fields: dict[str, Any], refused: Neutral) -> None:
    for name, neutral in refused.items():
        value = fields.get(name)
        if value is not None and not any(_same_json(value, other) for other in neutral):
            allowed = " or ".join(msgspec.json.encode(v).decode() for v in (*neutral, None))
            raise InvalidRequest(
                f"not supported; it may only be {allowed}", name, "unsupported_parameter"
            )


def convert(values: dict[str, Any], kind: type[Body]) -> Body:
    """Validate Python values as their JSON would be."""
    try:
        plain = to_builtins(values)
        try:
            msgspec.json.encode(plain)
        except UnicodeEncodeError:
            plain = _without_surrogates(plain)
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise _located(error) from None
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise InvalidRequest(f"The request cannot be written as JSON: {error}") from None


def to_builtins(value: Any) -> Any:
    """NumPy's numbers and arrays, and torch's tensors, become Python's. Raises TypeError."""

    def unwrap(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise TypeError(f"values of type {type(other).__name__} are not supported")
        return other.tolist()

    return msgspec.to_builtins(value, enc_hook=unwrap)


def count_marks(data: bytes) -> int:
    """Opening brackets and unescaped quotes: a quick bound on the objects that decoding makes."""
    return data.count(b"[") + data.count(b"{") + data.count(b'"') - data.count(b'\\"')


def parse_embedded(text: str, param: str) -> Any:
    """JSON that a request carries inside a string."""
    if count_marks(text.encode()) > limits.MAX_BODY_MARKS:
        raise InvalidRequest("has too many arrays, objects and strings", param)
    try:
        value = _mending(msgspec.json.decode, text.encode())
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"is not valid JSON: {error}", param) from None
    check_nesting(value, param)
    return value


def check_nesting(value: Any, param: str) -> None:
    """Free-form JSON goes on to templates and compilers that recurse."""
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise InvalidRequest(f"is nested more than {limits.MAX_NESTING} deep", param)


def _mending(decode: Callable[[bytes], Body], data: bytes) -> Body:
    """A client that cuts text by UTF-16 units sends half an emoji, which msgspec refuses."""
    try:
        return decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # With escaped backslashes out of the way, each one that is left starts an escape.
        # The replacement is a function, because calling it lets other threads have the GIL.
        mended, count = _HALF_PAIR.subn(lambda _: rb"\ufffd", data.replace(b"\\\\", _NEVER_UTF8))
        if not count or _NEVER_UTF8 in data:
            raise
    return decode(mended.replace(_NEVER_UTF8, b"\\\\"))


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(one) for key, one in value.items()}
    return list(map(_without_surrogates, value)) if isinstance(value, list | tuple) else value


def _same_json(value: object, other: object) -> bool:
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _located(error: msgspec.ValidationError) -> InvalidRequest:
    located = _LOCATED.fullmatch(str(error))
    message, path = located.groups() if located else (str(error), "")
    if missing := _MISSING.fullmatch(message):
        return InvalidRequest("is required", f"{path}.{missing[1]}".lstrip("."))
    if unknown := _NOT_LISTED.fullmatch(message):
        reason = f"{unknown[1][:100]} is not supported"
        return InvalidRequest(reason, path or None, "unsupported_parameter")
    if message.endswith(", got `null`"):
        message = f"null is not supported here. {message.removesuffix(', got `null`')}"
    if _ONLY_NULL.fullmatch(message):
        return InvalidRequest("not supported; it may only be null", path, "unsupported_parameter")
    return InvalidRequest(message, path.removesuffix("[...]") or None)
