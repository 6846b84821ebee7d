"""What every format of tool calls has: a parser, a writer, a grammar and a kind of id."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.proxy.text.formats.lark import Lark
from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step
from kvrelay.proxy.text.formats.tool import Schema, Tool
from kvrelay.proxy.text.invalid import InvalidRequest

Call = tuple[str, Any]  # a name and its arguments

MAX_FORCED_CALLS = 16
USUAL_NAME = re.compile(r"[\w.-]{1,1024}")  # no longer than a request may send back

_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})


class Calls:
    """Takes what a parser finds. This class keeps none of it, and so only recognises calls."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools

    def begin(self, name: str, *, marked: bool = True) -> Tool:
        """Starts a call. Raises Malformed for an unknown name, unless a marker came before it.

        A marked call to an unknown tool is passed on, so that the client can correct the model.
        """
        if name not in self.tools and not (marked and USUAL_NAME.fullmatch(name)):
            raise Malformed
        return self.tools.get(name) or Tool(name, {})

    def write(self, text: str) -> None:
        """The next part of the arguments, as JSON."""

    def end(self) -> None:
        """The call is whole."""

    def settle(self) -> None:
        """The text read so far is markup, and must not come back as text if the rest is broken."""


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """Each call stands between `call`'s markers, and all of them between `section`'s.

    The markers have the spaces that the model's template writes, which reading does not insist on.
    """

    names: tuple[str, ...]  # for --tool-call-parser, as vLLM has them
    sign: str  # a pattern for what a template of this format makes of a call to `probe`
    section: tuple[str, str] = ("", "")
    call: tuple[str, str] = ("", "")
    between: str = ""
    lead: str = ""  # what the template puts between text and calls
    inner_markers: tuple[str, ...] = ()
    bare_starts: tuple[str, ...] = ()  # a reply that starts with one may be a call with no marker
    parallel: bool = True  # whether a grammar may force several calls

    @property
    def openers(self) -> tuple[str, ...]:
        return ((self.section[0] or self.call[0]).strip(),)

    @property
    def markers(self) -> tuple[str, ...]:
        """The parser must see these, even where the tokenizer calls them special."""
        return (*self.openers, *self.section, *self.call, *self.inner_markers)

    def make_id(self, name: str, number: int) -> str:
        """`number` counts the calls of the whole conversation."""
        return f"call_{secrets.token_hex(12)}"

    def fit_id(self, given: str, name: str, number: int) -> str:
        """The id of an earlier call, which may be another server's, as the template takes it."""
        return given

    def read(self, scanner: Scanner, calls: Calls) -> Step[None]:
        """Read from an opener through its closer. Raises Malformed."""
        if not (yield from scanner.accept(self.section[0].strip())):
            yield from self._read_framed(scanner, calls)
            return
        # Where a call has no markers of its own, the last opener is the start of its name's tag.
        opener = self.call[0].strip() or self.openers[-1]
        closer = self.section[1].strip()
        # Words among the calls are dropped. Without a call or the closer after them, they are text.
        stray: list[str] = []
        found = False
        while (end := (yield from scanner.until((opener, closer), stray.append))) == opener:
            yield from self._read_framed(scanner, calls)
            stray, found = [], True
        yield from scanner.accept(end)
        text = "".join(stray).strip()
        if text and not (found and (end or closer.startswith(text))):
            raise Malformed

    def write(self, calls: Sequence[Call]) -> str:
        written = (self.write_call(*call).join(self.call) for call in calls)
        return self.between.join(written).join(self.section)

    def grammar(self, lark: Lark, call: str, *, parallel: bool, free_text: bool) -> str:
        """A reply of calls that match the rule `call`, or with `free_text`, any with such calls."""
        opening = self.section[0] + self.call[0]
        rest = f"{call} {lark.markup(self.call[1])}"
        if parallel and self.parallel:
            more = f"{lark.markup(self.between + self.call[0])} {rest}"
            rest += f" ({more}){{0,{MAX_FORCED_CALLS - 1}}}"
        if not free_text:
            return f"{lark.markup(opening)} {rest} {lark.markup(self.section[1])}"
        if not self.section[0]:  # free text may stand between them, so each call is by itself
            rest = f"{call} {lark.markup(self.call[1])}"
        calls = f"{lark.text(opening, self.openers)} {rest} {lark.markup(self.section[1])}"
        return f"({calls})* {lark.text(avoid=self.openers)}"

    @abstractmethod
    def read_call(self, scanner: Scanner, calls: Calls) -> Step[None]:
        """Read what stands between a call's markers."""

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str: ...

    @abstractmethod
    def call_grammar(self, lark: Lark, tool: Tool) -> str: ...

    def _read_framed(self, scanner: Scanner, calls: Calls) -> Step[None]:
        yield from scanner.accept(self.call[0].strip())
        yield from scanner.space()
        yield from self.read_call(scanner, calls)
        yield from scanner.skip_closer(self.call[1])
        calls.settle()


def argument_objects(tool: Tool) -> list[Schema]:
    """The forms that a tool's arguments may take, for a format that writes them one by one."""
    branches = tool.branches(tool.schema)
    for branch in branches:
        if tool.strict and (other := unlisted_keywords(branch)):
            raise InvalidRequest(
                f"{other[0]} cannot be enforced at the top of the parameters in this model's "
                "format of calls. Move it into a property, or turn `strict` off"
            )
    return branches


def bare_key(key: str, chars: re.Pattern[str]) -> str:
    """A parameter's name, for a format that has no quotes and reads it as a run of `chars`."""
    if key != key.strip() or not chars.fullmatch(key):
        raise InvalidRequest(f"the parameter {key!r} cannot be written in this model's format")
    return key


def unlisted_keywords(schema: Schema) -> list[str]:
    """The keywords of an object's schema that `Lark.members` does not enforce."""
    other = schema.keys() - _OBJECT_KEYWORDS
    if schema.get("minProperties", 0) <= len(schema.get("required", ())):
        other -= {"minProperties"}
    return sorted(other)
