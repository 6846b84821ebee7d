"""The formats whose arguments are literals of a notation other than JSON: Gemma 4's and Python."""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from kvrelay.proxy.text.formats.call_format import (
    CallFormat,
    Calls,
    argument_objects,
    bare_key,
    unlisted_keywords,
)
from kvrelay.proxy.text.formats.json_calls import HeadedCalls, ObjectCalls, dumps, read_objects
from kvrelay.proxy.text.formats.lark import Lark, literal, text_terminal
from kvrelay.proxy.text.formats.scanner import Scanner, Step
from kvrelay.proxy.text.formats.tool import Schema, Tool, is_plain_text, properties
from kvrelay.proxy.text.formats.values import GEMMA_QUOTE, copy_value, quoted

_FUNCTION = re.compile(r"[\w.:/-]*")
_KEYWORD = re.compile(r"[^=(),\n]*")
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_GEMMA_KEY = re.compile(r"""[^:,{}<\s"']+""")
_SEMICOLONS = re.compile(r"[;\s]*")
_PYTHON_STRING = r"""/"([^"\\\n]|\\[\\'"nrt])*"|'([^'\\\n]|\\[\\'"nrt])*'/"""
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_LLAMA_TAG, _LLAMA_BLOCK = "<|python_tag|>", ("<|python_start|>", "<|python_end|>")


class _Notation(ABC):
    """Writes the rules for a value. What it cannot hold to the schema is written as JSON."""

    comma: str
    boolean: str
    null: str

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool

    def value(self, schema: Any) -> str:
        key = f"{self._tool.name} {json.dumps(schema)}"
        return self._lark.named(key, lambda: self._alternatives(schema))

    def object(self, schema: Schema) -> str:
        return f'"{{" {self._lark.members(schema, self._member, literal(self.comma))} "}}"'

    @abstractmethod
    def string(self, schema: Schema) -> str | None: ...

    @abstractmethod
    def key(self, key: str | None) -> str:
        """A key and its colon. None stands for any key."""

    def _member(self, key: str | None, schema: Any) -> str:
        return f"{self.key(key)} {self.value(schema)}"

    def _alternatives(self, schema: Any) -> str:
        branches = self._tool.branches(schema)
        if branches == [{}]:
            branches = [{"type": name} for name in _ALL_TYPES]
        own = [self._own(branch) for branch in branches]
        rest = [branch for branch, rule in zip(branches, own, strict=True) if rule is None]
        if not any(own) or any(one.get("type") in (None, "array", "object") for one in rest):
            # All as JSON: the lexer could not choose between its bracket and this notation's.
            return self._lark.json(self._tool, schema)
        if rest:
            own.append(self._lark.json(self._tool, {"anyOf": rest}))
        return " | ".join(filter(None, own))

    def _own(self, schema: Schema) -> str | None:
        lenient = not self._tool.strict and "enum" not in schema
        match schema.get("type"):
            case "string":
                return self.string(schema)
            case "null":
                return self.null
            case "boolean" if schema.keys() == {"type"}:
                return self.boolean
            case "object" if lenient or not unlisted_keywords(schema):
                return self.object(schema)
            case "array" if schema.keys() <= _ARRAY_KEYWORDS:
                return self._array(schema)
        return None

    def _array(self, schema: Schema) -> str | None:
        items, least, most = (
            schema.get("items", {}),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        counted = type(least) is int and (most is None or (type(most) is int and most >= least))
        if not (isinstance(items, dict) and counted and least >= 0 and most not in (0, 1)):
            return None
        item = self.value(items)
        more = f"({literal(self.comma)} {item}){{{max(0, least - 1)},{most - 1 if most else ''}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


class _Python(_Notation):
    comma = ", "
    boolean, null = "/[tT]rue|[fF]alse/", "/None|null/"

    def string(self, schema: Schema) -> str | None:
        return _PYTHON_STRING if schema.keys() == {"type"} else None

    def key(self, key: str | None) -> str:
        if key is None:
            return f'{_PYTHON_STRING} ": "'
        return f"({literal(f'{key!r}: ')} | {literal(f'{quoted(key)}: ')})"


class _Gemma(_Notation):
    comma = ","
    boolean, null = "/true|false/", '"null"'

    def object(self, schema: Schema) -> str:
        """The template sorts keys, in the tools that the model sees and in its earlier calls."""
        listed = sorted(properties(schema).items(), key=lambda item: item[0].lower())
        return super().object({**schema, "properties": dict(listed)})

    def string(self, schema: Schema) -> str | None:
        if self._tool.strict and not is_plain_text(schema):
            return None
        text = self._lark.text(GEMMA_QUOTE, body=text_terminal(schema, [GEMMA_QUOTE]))
        return f"{self._lark.markup(GEMMA_QUOTE)} {text}"

    def key(self, key: str | None) -> str:
        if key is None:
            return f'{_ANY_KEY} ":"'
        return literal(f"{key if _GEMMA_KEY.fullmatch(key) else quoted(key)}:")


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(HeadedCalls):
    """call:name{key:<|"|>text<|"|>,other:[1,true]}"""

    def write_call(self, name: str, arguments: Any) -> str:
        return name.join(self.head) + _gemma_literal(arguments)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        forms = map(_Gemma(lark, tool).object, argument_objects(tool))
        return f"{lark.markup(self.head[0], tool.name)} {lark.either(forms)}"


def _gemma_literal(value: Any) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma_literal(item)}" for k, item in value.items()) + "}"
    return dumps(value)


def _read_python_list(scanner: Scanner, calls: Calls, marked: bool) -> Step[None]:
    yield from scanner.expect("[")
    space = yield from scanner.space()
    if (yield from scanner.ahead("{")):
        scanner.unread(f"[{space}")
        yield from read_objects(scanner, calls, marked=marked)
        return
    while True:
        yield from _read_python_call(scanner, calls, marked)
        yield from scanner.space()
        more = yield from scanner.accept(",")
        yield from scanner.space()
        if (yield from scanner.accept("]")) or not more:
            return
        calls.settle()


def _read_python_call(scanner: Scanner, calls: Calls, marked: bool) -> Step[None]:
    calls.begin((yield from scanner.span(_FUNCTION)), marked=marked)
    yield from scanner.expect("(")
    calls.write("{")
    comma = ""
    while True:
        yield from scanner.space()
        if (yield from scanner.accept(")")):
            break
        key = yield from scanner.span(_KEYWORD)
        yield from scanner.expect("=")
        yield from scanner.space()
        calls.write(f"{comma}{quoted(key.strip())}: ")
        yield from copy_value(scanner, calls.write)
        yield from scanner.space()
        if (yield from scanner.expect(",", ")")) == ")":
            break
        comma = ", "
    calls.write("}")
    calls.end()


@dataclass(frozen=True, kw_only=True)
class PythonCalls(CallFormat):
    """[name(key='text', other=[1, True]), ...], with any markers in `section`."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.section[0].removesuffix("["),)

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        yield from scanner.expect(*self.openers)
        yield from scanner.space()
        yield from self.read_call(scanner, calls)
        yield from scanner.skip_closer(self.section[1].removeprefix("]"))

    def read_call(self, scanner: Scanner, calls: Calls) -> Step[None]:
        return _read_python_list(scanner, calls, marked=True)

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        python = _Python(lark, tool)

        def member(key: str | None, schema: Any) -> str:
            head = f'{_ANY_KEY} "="' if key is None else literal(f"{bare_key(key, _KEYWORD)}=")
            return f"{head} {python.value(schema)}"

        forms = (
            f'{lark.members(one, member, literal(", "))} ")"' for one in argument_objects(tool)
        )
        return f"{literal(f'{tool.name}(')} {lark.either(forms)}"


@dataclass(frozen=True, kw_only=True)
class _LlamaCalls(CallFormat):
    """Llama 3.2 writes a Python list even when asked for JSON, so either format reads both.

    Usually no marker comes first, and only a tool's name tells a call from an answer.
    """

    bare_starts: tuple[str, ...] = ("{", "[")
    inner_markers: tuple[str, ...] = _LLAMA_BLOCK

    @property
    def openers(self) -> tuple[str, ...]:
        return (_LLAMA_TAG, _LLAMA_BLOCK[0])

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        if opener := (yield from scanner.accept(*self.openers)):
            calls.settle()
            yield from scanner.space()
        if (yield from scanner.ahead("[")):
            yield from _read_python_list(scanner, calls, marked=False)
        else:
            while True:
                yield from read_objects(scanner, calls, marked=False)
                space = yield from scanner.span(_SEMICOLONS)
                if not (yield from scanner.ahead("{")):
                    scanner.unread(space.rpartition(";")[2])
                    break
                calls.settle()
        if opener == _LLAMA_BLOCK[0]:
            yield from scanner.skip_closer(_LLAMA_BLOCK[1])

    def grammar(self, lark: Lark, call: str, *, parallel: bool, free_text: bool) -> str:
        calls = super().grammar(lark, call, parallel=parallel, free_text=False)
        if (tag := lark.markup(_LLAMA_TAG)) != literal(_LLAMA_TAG):
            calls = f"{tag}? {calls}"
        if not free_text:
            return calls
        text = lark.text(avoid=self.openers, body=r"/\s*[^{\[\s](?s:.*)/")
        return f"{calls} | {text}"


@dataclass(frozen=True, kw_only=True)
class LlamaJson(_LlamaCalls, ObjectCalls):
    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """Split as JSON is lexed. One literal would take the `{"` of an answer in JSON too."""
        head = ("{", '"name"', ": ", quoted(tool.name), ", ", quoted(self.key), ": ")
        return f'{" ".join(map(literal, head))} {lark.json(tool)} "}}"'


@dataclass(frozen=True, kw_only=True)
class LlamaPython(_LlamaCalls, PythonCalls):
    pass
