"""Copies a value from a reply as JSON, whether the model wrote JSON, Python or Gemma's notation.

Valid JSON is copied unchanged, with its spaces, since some templates show it to the model again.
"""

import contextlib
import json
import re
from string import hexdigits

import msgspec

from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step, Write, finish

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 63  # with the call's own object, as deep as a request may send back

_SLOW_CHARS = 4096  # copying more in one go would hold up other streams
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "0": "\0", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]*""")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}<\n]*")
_LOW_SURROGATE = re.compile(r"[dD][c-fC-F][0-9a-fA-F]{2}")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def copy_value(scanner: Scanner, write: Write, depth: int = 0) -> Step[None]:
    if opener := (yield from scanner.accept(*_CLOSERS)):
        yield from _copy_container(scanner, write, opener, depth)
    elif quote := (yield from scanner.accept(*_QUOTES)):
        yield from _copy_string(scanner, write, quote)
    else:
        word = yield from scanner.span(_WORD)
        if not (_NUMBER.fullmatch(word) or word.lower() in _WORDS):
            raise Malformed
        write(_WORDS.get(word.lower(), word))


def copy_object(scanner: Scanner, write: Write) -> Step[None]:
    yield from scanner.space()
    yield from scanner.expect("{")
    yield from _copy_container(scanner, write, "{", -1)


def read_value(scanner: Scanner) -> Step[str]:
    text: list[str] = []
    yield from copy_value(scanner, text.append, -1)
    return "".join(text)


def as_json(text: str) -> str | None:
    """The JSON of a text that is one value and nothing else."""
    text = text.strip()
    if len(text) > _SLOW_CHARS:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            msgspec.json.decode(text)
            return text
    scanner, copied = Scanner(text, closed=True), list[str]()
    try:
        finish(copy_value(scanner, copied.append))
    except Malformed:
        return None
    return None if scanner.take_rest() else "".join(copied)


def _copy_container(scanner: Scanner, write: Write, opener: str, depth: int) -> Step[None]:
    if depth == MAX_DEPTH:
        raise Malformed
    write("{" if opener == "{" else "[")
    comma = ""  # written only once another item follows it
    while True:
        space = yield from scanner.span(_JSON_SPACE)
        if (yield from scanner.accept(_CLOSERS[opener])):
            write(space)
            break
        write(comma + space)
        if opener == "{":
            yield from _copy_key(scanner, write)
        yield from copy_value(scanner, write, depth + 1)
        yield from scanner.copy(_JSON_SPACE, write)
        comma = yield from scanner.expect(",", _CLOSERS[opener])
        if comma != ",":
            break
    write("}" if opener == "{" else "]")


def _copy_key(scanner: Scanner, write: Write) -> Step[None]:
    if quote := (yield from scanner.accept(*_QUOTES)):
        yield from _copy_string(scanner, write, quote)
    else:
        write(quoted((yield from scanner.span(_BARE_KEY)).rstrip()))
    yield from scanner.copy(_JSON_SPACE, write)
    write((yield from scanner.expect(":")))
    yield from scanner.copy(_JSON_SPACE, write)


def _copy_string(scanner: Scanner, write: Write, quote: str) -> Step[None]:
    write('"')
    if quote == GEMMA_QUOTE:  # it has no escapes
        yield from scanner.until((quote,), lambda text: write(escaped(text)))
        yield from scanner.expect(quote)
    else:
        while True:
            yield from scanner.copy(_PLAIN, write)
            if (yield from scanner.accept(quote)):
                break
            char = yield from scanner.take()
            write((yield from _read_escape(scanner)) if char == "\\" else escaped(char))
    write('"')


def _read_escape(scanner: Scanner) -> Step[str]:
    """As in Python, a backslash that starts no escape stands for itself."""
    char = yield from scanner.take()
    if char in '"\\/bfnrt':
        return f"\\{char}"
    if char in _PYTHON_ESCAPES:
        return escaped(_PYTHON_ESCAPES[char])
    length = _HEX_DIGITS.get(char, 0)
    digits = yield from _read_hex(scanner, length)
    if not 0 < len(digits) == length or (code := int(digits, 16)) > 0x10FFFF:
        return escaped(f"\\{char}{digits}")
    if not 0xD800 <= code <= 0xDFFF:
        return f"\\u{digits}" if char == "u" else json.dumps(chr(code))[1:-1]
    if char == "u" and code < 0xDC00 and (yield from scanner.accept("\\u")):
        if _LOW_SURROGATE.fullmatch(low := (yield from _read_hex(scanner, 4))):
            return f"\\u{digits}\\u{low}"
        scanner.unread(f"\\u{low}")
    return "\ufffd"  # most JSON parsers refuse half of a surrogate pair


def _read_hex(scanner: Scanner, most: int) -> Step[str]:
    digits = ""
    while len(digits) < most and (char := (yield from scanner.peek())) and char in hexdigits:
        digits += yield from scanner.take()
    return digits
