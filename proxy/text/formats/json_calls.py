"""The formats whose arguments are one JSON object: Hermes, Mistral, DeepSeek V3 and Kimi K2."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from kvrelay.proxy.text.formats.call_format import CallFormat, Calls
from kvrelay.proxy.text.formats.lark import Lark
from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.formats.values import as_json, copy_object, quoted, read_value

_NAME = re.compile(r"[^<\[{\n]*")
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")
_KIMI_NUMBER = re.compile(r":\d+$")


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_objects(scanner: Scanner, calls: Calls, *, marked: bool = True) -> Step[None]:
    """An object with a name and arguments, or a list of them."""
    if not (yield from scanner.accept("[")):
        yield from _read_object(scanner, calls, marked)
        return
    while True:
        yield from scanner.space()
        yield from _read_object(scanner, calls, marked)
        yield from scanner.space()
        if not (yield from scanner.accept(",")):
            yield from scanner.accept("]")
            return
        calls.settle()


def _read_object(scanner: Scanner, calls: Calls, marked: bool) -> Step[None]:
    yield from scanner.expect("{")
    named, arguments = False, "{}"
    while True:
        key = yield from _read_string(scanner)
        yield from scanner.expect(":")
        yield from scanner.space()
        if key == "name" and not named:
            calls.begin((yield from _read_string(scanner)), marked=marked)
            named = True
        elif key in ("arguments", "parameters") and arguments:
            if named and (yield from scanner.ahead("{")):
                yield from copy_object(scanner, calls.write)
                arguments = ""
            else:
                arguments = _as_object((yield from read_value(scanner)))
        elif marked or key in ("type", "id"):
            yield from read_value(scanner)
        else:
            raise Malformed  # at once, so that an answer in JSON streams
        yield from scanner.space()
        if not (yield from scanner.accept(",")):
            break
    # Models often leave the last brace out.
    closed = (yield from scanner.accept("}")) or (
        not arguments and (yield from scanner.peek()) in "<"
    )
    if not (named and closed):
        raise Malformed
    calls.write(arguments)
    calls.end()


def _read_string(scanner: Scanner) -> Step[str]:
    yield from scanner.space()
    if not (yield from scanner.ahead('"', "'")):
        raise Malformed
    text: str = json.loads((yield from read_value(scanner)))
    yield from scanner.space()
    return text


def _as_object(value: str) -> str:
    """Arguments that are null or in quotes."""
    if value.startswith('"'):
        value = as_json(json.loads(value) or "{}") or ""
    if not value.startswith(("{", "null")):
        raise Malformed
    return "{}" if value == "null" else value


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    """{"name": ..., "arguments": {...}}"""

    key: str = "arguments"

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        if (yield from scanner.ahead(*self.bare_starts)):
            yield from read_objects(scanner, calls, marked=False)
        else:
            yield from super().read(scanner, calls)

    def read_call(self, scanner: Scanner, calls: Calls) -> Step[None]:
        return read_objects(scanner, calls)

    def write_call(self, name: str, arguments: Any) -> str:
        return dumps({"name": name, self.key: arguments})

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = lark.markup('{"name": ', quoted(tool.name), f', "{self.key}": ')
        return f'{head} {lark.json(tool)} "}}"'


@dataclass(frozen=True, kw_only=True)
class HeadedCalls(CallFormat):
    """The name between `head`'s markers, and then the arguments."""

    head: tuple[str, str]

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, *self.head)

    def read_call(self, scanner: Scanner, calls: Calls) -> Step[None]:
        yield from scanner.accept(self.head[0])
        calls.begin(self.tool_name((yield from scanner.span(_NAME)).strip()))
        yield from self.read_separator(scanner)
        yield from copy_object(scanner, calls.write)
        calls.end()

    def tool_name(self, written: str) -> str:
        return written

    def read_separator(self, scanner: Scanner) -> Step[None]:
        yield from scanner.space()
        yield from scanner.accept(self.head[1].strip())

    def write_call(self, name: str, arguments: Any) -> str:
        return name.join(self.head) + dumps(arguments)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.markup(self.head[0], tool.name, self.head[1])} {lark.json(tool)}"


@dataclass(frozen=True, kw_only=True)
class DeepSeekCalls(HeadedCalls):
    """V3 and R1 put the arguments in a fenced block."""

    def _read_framed(self, scanner: Scanner, calls: Calls) -> Step[None]:
        yield from scanner.expect(self.call[0])
        yield from self.read_call(scanner, calls)
        for closer in ("```", self.call[1].removeprefix("\n```")):
            yield from scanner.skip_closer(closer)
        calls.settle()


@dataclass(frozen=True, kw_only=True)
class KimiCalls(HeadedCalls):
    """The model writes a call's id, and the name is only a part of that."""

    def make_id(self, name: str, number: int) -> str:
        return f"{self.head[0]}{name}:{number}"

    def fit_id(self, given: str, name: str, number: int) -> str:
        return self.make_id(name, number)

    def tool_name(self, written: str) -> str:
        return _KIMI_NUMBER.sub("", written)

    def write_call(self, name: str, arguments: Any) -> str:
        return super().write_call(f"{name}:0", arguments)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = lark.markup(self.head[0], f"{tool.name}:")
        return f"{head} /[0-9]{{1,5}}/ {lark.markup(self.head[1])} {lark.json(tool)}"


@dataclass(frozen=True, kw_only=True)
class MistralCalls(HeadedCalls):
    """Both of Mistral's forms are read. Its templates take only ids of nine letters or digits."""

    writes_id: bool = False

    def make_id(self, name: str, number: int) -> str:
        return secrets.token_hex(5)[:9]

    def fit_id(self, given: str, name: str, number: int) -> str:
        if _MISTRAL_ID.fullmatch(given):
            return given
        return hashlib.sha256(f"{number}".encode()).hexdigest()[:9]

    @property
    def openers(self) -> tuple[str, ...]:
        return ("[TOOL_CALLS]",)

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        yield from scanner.expect(*self.openers)
        yield from scanner.space()
        if (yield from scanner.ahead("[", "{")):
            yield from read_objects(scanner, calls)
        else:
            yield from self.read_call(scanner, calls)

    def read_separator(self, scanner: Scanner) -> Step[None]:
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.span(_NAME)
        yield from super().read_separator(scanner)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        if not self.writes_id:
            return super().call_grammar(lark, tool)
        head = f"{lark.markup('', tool.name, '[CALL_ID]')} /{_MISTRAL_ID.pattern}/"
        return f"{head} {lark.markup(self.head[1])} {lark.json(tool)}"


@dataclass(frozen=True, kw_only=True)
class MistralList(MistralCalls):
    """The older form: one marker, and a list of objects."""

    def write_call(self, name: str, arguments: Any) -> str:
        return dumps({"name": name, "arguments": arguments})

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = lark.markup('{"name": ', quoted(tool.name), ', "arguments": ')
        return rf'{head} {lark.json(tool)} /(, "id": "{_MISTRAL_ID.pattern}")?\}}/'
