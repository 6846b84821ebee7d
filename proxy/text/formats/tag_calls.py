"""The formats that put each argument between tags: Qwen's XML, GLM, MiniMax and DeepSeek's DSML.

A string stands there bare, so the tool's schema says whether `5` is a number.
"""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.proxy.text.formats.call_format import CallFormat, Calls, argument_objects, bare_key
from kvrelay.proxy.text.formats.json_calls import dumps
from kvrelay.proxy.text.formats.lark import ANY_TEXT, Lark, text_terminal
from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step, Write
from kvrelay.proxy.text.formats.tool import Tool, fits, properties
from kvrelay.proxy.text.formats.values import as_json, escaped, quoted

_NAME = re.compile(r'[^<>"\n]*')
_ATTRIBUTES = re.compile(r"[^<>\n]*")
_LONGEST_SCALAR = 64
_ANY_KEY = r"/[A-Za-z0-9_.-]{1,64}/"
_IS_STRING = {True: ' string="true"', False: ' string="false"'}


class _Value:
    """Writes one argument as JSON: as it comes, once it can only be a string."""

    def __init__(self, tool: Tool, key: str, attributes: str, write: Write) -> None:
        self._branches = tool.branches(tool.parameter(key))
        self._types = [branch.get("type") for branch in self._branches]
        if _IS_STRING[True] in attributes:
            self._types = ["string"]
        self._is_json = _IS_STRING[False] in attributes or (
            _IS_STRING[True] not in attributes and not tool.is_bare_text(self._branches)
        )
        self._may_stream = not self._is_json and not any(
            name in self._types for name in (None, "array", "object")
        )
        self._write = write
        self._held: list[str] | None = []
        self._chars = 0

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(escaped(text))
            return
        self._held.append(text)
        self._chars += len(text)
        if self._may_stream and self._chars > _LONGEST_SCALAR:
            self._write('"' + escaped("".join(self._held)))
            self._held = None

    def end(self) -> None:
        if self._held is None:
            self._write('"')
            return
        text = "".join(self._held)
        value = as_json(text)
        self._write(value if value and self._is_meant(value, text) else quoted(text))

    def _is_meant(self, value: str, text: str) -> bool:
        """Whether `text` stands for the JSON `value`, and not for a string."""
        if self._is_json:
            return True
        enums = (branch.get("enum") for branch in self._branches)
        if text == "none" or any(isinstance(values, list) and text in values for values in enums):
            return False
        example = json.loads(value, parse_int=float)
        return not isinstance(example, str) and any(
            name is None or fits(example, name) for name in self._types
        )


@dataclass(frozen=True, kw_only=True)
class TagCalls(CallFormat):
    """`name` and `key` are the markers around those. A value runs from there to `value_close`."""

    name: tuple[str, str]
    key: tuple[str, str]
    value_close: str
    close: str  # of the call
    padding: str = ""  # on both sides of a value, and no part of it
    gap: str = "\n"  # after a value's closing tag
    says_string: bool = False  # an attribute tells a string from JSON

    @property
    def openers(self) -> tuple[str, ...]:
        """Qwen3-Coder often leaves the outer tag out."""
        return (*super().openers, *filter(None, self.name[:1]))

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, *self.key, self.value_close, self.close)

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        if (yield from scanner.ahead(self.name[0])):
            yield from self.read_call(scanner, calls, marked=False)
            yield from scanner.skip_closer(self.call[1])
        else:
            yield from super().read(scanner, calls)

    def read_call(self, scanner: Scanner, calls: Calls, *, marked: bool = True) -> Step[None]:
        if self.name[0]:
            yield from scanner.expect(self.name[0])
        tool = calls.begin((yield from scanner.span(_NAME)).strip(), marked=marked)
        empty = self.name[1].strip() and (yield from self._read_tag_end(scanner)).endswith("/")
        calls.write("{")
        seen: set[str] = set()
        while not empty:
            yield from scanner.space()
            if not (yield from scanner.accept(self.key[0])):
                # A stop string may have taken the closing tag.
                if (yield from scanner.peek()) or tool.name not in calls.tools:
                    yield from scanner.expect(self.close)
                break
            key = (yield from scanner.span(_NAME)).strip()
            attributes = yield from self._read_key_end(scanner)
            calls.write(f"{', ' if seen else ''}{quoted(key)}: ")
            seen.add(key)
            value = _Value(tool, key, attributes, calls.write)
            yield from self._read_value(scanner, value.add, tool, seen)
            value.end()
        calls.write("}")
        calls.end()

    def write_call(self, name: str, arguments: Any) -> str:
        written = name.join(self.name)
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else dumps(value)
            written += f"{self.key[0]}{key}{self._key_end(is_string)}{text}{self._value_end}"
        return written + self.close

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        member = partial(self._member_grammar, lark, tool)
        close = lark.markup(self.close)
        if self.says_string:  # a call with no arguments has a blank line
            close = rf'"\n"? {close}'
        forms = (f"{lark.members(one, member)} {close}" for one in argument_objects(tool))
        return f"{lark.markup(self.name[0], tool.name, self.name[1])} {lark.either(forms)}"

    @property
    def _value_end(self) -> str:
        return self.padding + self.value_close + self.gap

    def _key_end(self, is_string: bool) -> str:
        attribute = _IS_STRING[is_string] if self.says_string else ""
        return f"{self.key[1][:-1]}{attribute}>{self.padding}"

    def _member_grammar(self, lark: Lark, tool: Tool, key: str | None, schema: Any) -> str:
        def head(is_string: bool) -> str:
            if key is not None:
                return lark.markup(self.key[0], bare_key(key, _NAME), self._key_end(is_string))
            return f"{lark.markup(self.key[0])} {_ANY_KEY} {lark.markup(self._key_end(is_string))}"

        def as_json_grammar(part: Any) -> str:
            return f"{head(False)} {lark.json(tool, part)} {lark.markup(self._value_end)}"

        branches = tool.branches(schema)
        if self.padding and branches == [{"type": "boolean"}]:  # some of Qwen's models write True
            return f"{head(False)} /[tT]rue|[fF]alse/ {lark.markup(self._value_end)}"
        if not tool.is_bare_text(branches):
            return as_json_grammar(schema)
        strings = [one for one in branches if one.get("type", "string") == "string"]
        others = [one for one in branches if one.get("type") != "string"]
        ends = [end for end in self._value_ends if end]
        terminals = [f"({text_terminal(one, ends)})" for one in strings]
        if not self.says_string:
            terminals += ['"null"' if one.get("type") == "null" else ANY_TEXT for one in others]
        forms = []
        if terminals:
            forms.append(f"{head(True)} {lark.text(self._value_end, ends, ' | '.join(terminals))}")
        if self.says_string and others:
            forms.append(as_json_grammar({"anyOf": others}))
        return lark.either(forms)

    @property
    def _value_ends(self) -> tuple[str, str, str]:
        """A value's closer. If the model forgets it, the call's closer or the next key serves."""
        return self.value_close, self.padding + self.close, self.padding and f"\n{self.key[0]}"

    def _read_tag_end(self, scanner: Scanner) -> Step[str]:
        attributes = yield from scanner.span(_ATTRIBUTES)
        yield from scanner.expect(">")
        return attributes

    def _read_key_end(self, scanner: Scanner) -> Step[str]:
        if not (tags := re.findall(r"<[^>]+>", self.key[1])):
            return (yield from self._read_tag_end(scanner))
        for tag in tags:
            yield from scanner.space()
            yield from scanner.expect(tag)
        return ""

    def _read_value(self, scanner: Scanner, write: Write, tool: Tool, seen: set[str]) -> Step[None]:
        """A value has no escapes, so a closing tag ends it only if a fitting tag follows."""
        closer, call_closer, next_key = self._value_ends
        ends = tuple(filter(None, (self.padding + closer, *self._value_ends)))
        yield from scanner.accept(self.padding)
        while end := (yield from scanner.until(ends, write)):
            if end == next_key:
                yield from scanner.accept(end)
                key = yield from scanner.span(_NAME)
                is_new = key in properties(tool.schema) and key not in seen
                if is_new and (yield from scanner.ahead(">")):
                    scanner.unread(end + key)
                    return
                write(end + key)
                continue
            text = (yield from scanner.accept(end)) + (yield from scanner.space())
            after: tuple[str, ...] = (self.key[0], self.close)
            if end == call_closer:
                after = (self.call[1].strip(), self.section[1].strip(), *self.openers)
            if (yield from scanner.ahead(*after)) or not (yield from scanner.peek()):
                if end == call_closer:
                    scanner.unread(text)
                return
            # A line break here may be the padding before the true end.
            padded = bool(self.padding) and text.endswith(self.padding)
            write(text.removesuffix(self.padding))
            scanner.unread(self.padding * padded)
        raise Malformed
