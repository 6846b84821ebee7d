"""Finds tool calls in a reply, as the text arrives."""

import re
import secrets
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import msgspec

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"

# "hermes", which Qwen uses: {"name": ..., "arguments": ...} between the tags, anywhere.
# "llama": the reply is {"name": ..., "parameters": ...}, or several with semicolons between.
CallFormat = Literal["hermes", "llama"]

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')


@dataclass(slots=True, frozen=True)
class CallRules:
    format: CallFormat
    names: frozenset[str]
    parallel: bool  # if not, calls after the first are dropped


@dataclass(slots=True)
class CallDelta:
    """A call's first delta has its id and name. The arguments of all its deltas join to JSON."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class _Nesting:
    """Follows the depth of JSON text, from just inside its first brace."""

    __slots__ = ("_escaped", "depth", "in_string")

    def __init__(self) -> None:
        self.depth = 1
        self.in_string = False
        self._escaped = False

    def step(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self.in_string:
            self._escaped = char == "\\"
            self.in_string = char != '"'
        elif char == '"':
            self.in_string = True
        elif char in "{[":
            self.depth += 1
        elif char in "}]":
            self.depth -= 1


class ToolCallParser:
    """Reads a character at a time, so the result cannot depend on where the text was split.

    Whatever looked like the start of a call and was none comes out as content.
    """

    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self._held: list[str] = []  # not yet known to be content or part of a call
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self._after_call = False  # no content has come since the last call
        self.calls = 0
        self._reader = self._read_hermes() if rules.format == "hermes" else self._read_llama()
        next(self._reader)

    def feed(self, text: str, *, final: bool) -> tuple[str, list[CallDelta]]:
        """The new content, and at most one delta a call."""
        for char in text:
            self._reader.send(char)
        if final:
            self._reader.close()
            if not (self._after_call and CALL_CLOSE.startswith("".join(self._held).strip("; \n"))):
                self._release()
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas

    def _read_hermes(self) -> Generator[None, str, None]:
        tag = ""  # the end of the held text, while it may be a tag
        while True:
            char = yield
            self._held.append(char)
            if tag and not self._may_be_tag(tag + char):
                self._release(keep=1)
                tag = ""
            if tag or char == "<":
                tag += char
            elif not char.isspace():
                self._release()
            if tag == CALL_CLOSE:
                self._held.clear()
                tag = ""
            elif tag == CALL_OPEN:
                char = yield from self._skip(" \t\r\n")
                if char == "{":
                    char = yield from self._read_object()
                tag = "<" if char == "<" else ""
                if len(self._held) > len(tag):
                    self._release(keep=len(tag))

    def _read_llama(self) -> Generator[None, str, None]:
        while (yield from self._skip("; \t\r\n" if self.calls else " \t\r\n")) == "{":
            yield from self._read_object()
            if self._held:
                break
        self._release()
        while True:
            char = yield
            self._content.append(char)

    def _may_be_tag(self, text: str) -> bool:
        return CALL_OPEN.startswith(text) or (self._after_call and CALL_CLOSE.startswith(text))

    def _skip(self, chars: str) -> Generator[None, str, str]:
        """Hold characters up to and including the first that is not in `chars`, and return it."""
        while True:
            char = yield
            self._held.append(char)
            if char not in chars:
                return char

    def _read_object(self) -> Generator[None, str, str]:
        """Read on from a held brace and return the last character. What is no call stays held."""
        start, nesting = len(self._held) - 1, _Nesting()
        key_seen = value_seen = False
        while nesting.depth:
            char = yield
            self._held.append(char)
            nesting.step(char)
            if nesting.in_string:
                continue
            if char == "<":
                return char
            if char == ":" and not key_seen and self._rules.format == "llama":
                # An answer that is merely JSON should not wait for its last brace.
                key_seen = True
                if not _FIRST_KEY.fullmatch("".join(self._held[start:])):
                    return char
            elif nesting.depth == 2 and not value_seen:
                value_seen = True
                head = _HEAD.fullmatch("".join(self._held[start:]))
                if head and self._is_tool(head[1]):
                    self._begin(head[1], "{")
                    return (yield from self._stream_arguments(nesting))
        self._take_whole_call("".join(self._held[start:]))
        return "}"

    def _stream_arguments(self, nesting: _Nesting) -> Generator[None, str, str]:
        inside = True
        while nesting.depth:
            char = yield
            nesting.step(char)
            if char == "<" and not nesting.in_string:  # the model left a brace open
                self._held.append(char)
                return char
            if inside and (self._rules.parallel or self.calls == 1):
                if not self._deltas:
                    self._deltas.append(CallDelta(self.calls - 1))
                self._deltas[-1].arguments += char
            inside = inside and nesting.depth > 1
        return "}"

    def _take_whole_call(self, text: str) -> None:
        """Calls whose name comes last, or whose arguments are missing or quoted."""
        try:
            call = msgspec.json.decode(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if not isinstance(arguments, str):
                arguments = msgspec.json.encode({} if arguments is None else arguments).decode()
        except (msgspec.DecodeError, RecursionError):
            return
        if isinstance(name, str) and self._is_tool(name):
            self._begin(name, arguments or "{}")

    def _is_tool(self, name: str) -> bool:
        # Without tags, only the name tells a call from an answer in JSON.
        return name in self._rules.names or (bool(name) and self._rules.format == "hermes")

    def _begin(self, name: str, arguments: str) -> None:
        if self._rules.parallel or not self.calls:
            call_id = f"call_{secrets.token_hex(12)}"
            self._deltas.append(CallDelta(self.calls, arguments, call_id, name))
        self.calls += 1
        self._held.clear()
        self._after_call = True

    def _release(self, keep: int = 0) -> None:
        cut = len(self._held) - keep
        self._content += self._held[:cut]
        del self._held[:cut]
        self._after_call = False
