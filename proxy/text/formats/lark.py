"""Builds an llguidance grammar from rules in its Lark syntax."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from kvrelay.proxy.text.formats.tool import Schema, Tool, properties
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas import json_part

Part = dict[str, Any]  # one entry of llguidance's list of grammars

ANY_TEXT = "/(?s:.*)/"
MAX_CHARS = 256 << 10

# Unlike ANY_TEXT, this lets llguidance see at once that nothing can follow a banned marker. It
# would otherwise try every length that `maxLength` allows, and fail in the middle of a reply.
_ANY_BYTES = r"(~/[^\s\S]/)"


class Lark:
    """Its methods return expressions, and add the rules that those refer to."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """A marker that is one of `control_tokens` is matched by its id, and never spelled."""
        self._tokens = control_tokens
        by_length = sorted(control_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, by_length)) or '(?!)'})")
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._parts: list[Part] = []
        self._chars = 0

    def serialised(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._rules])
        return serialise([{"lark_grammar": source}, *self._parts])

    def rule(self, body: str) -> str:
        return self.named(body, lambda: body)

    def named(self, key: str, make_body: Callable[[], str], prefix: str = "r") -> str:
        """One rule for each key. `make_body` may ask for the same key, which makes it recursive."""
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            body = make_body()
            self._count(body)
            self._rules.append(f"{name}: {body}")
        return self._names[key]

    def either(self, alternatives: Iterable[str]) -> str:
        if not (body := " | ".join(alternatives)):
            raise InvalidRequest("allows no value")
        return self.rule(body)

    def part(self, part: Part) -> str:
        key = json.dumps(part)
        if key not in self._names:
            self._count(key)
            self._names[key] = f"@p{len(self._parts)}"
            self._parts.append({**part, "name": self._names[key][1:]})
        return self._names[key]

    def json(self, tool: Tool, schema: Any = None) -> str:
        """JSON that fits a part of the tool's schema, or else the whole."""
        return self.part(json_part(tool.schema if schema is None else tool.standalone(schema)))

    def markup(self, before: str, text: str = "", after: str = "") -> str:
        """A format's own markers, around a name of the client's that is never a marker.

        llguidance's lexer takes the longest match and cannot go back, so adjacent text is joined
        into one literal. A leading line break stays apart, as a shorter alternative may end there.
        """
        if before.startswith("\n"):
            return rf'"\n" {self.markup(before[1:], text, after)}'
        head, tail = self._splitter.split(before), self._splitter.split(after)
        pieces = [*head[:-1], head[-1] + text + tail[0], *tail[1:]]
        return " ".join(
            f"<[{self._tokens[piece]}]>" if place % 2 else literal(piece)
            for place, piece in enumerate(pieces)
            if piece
        )

    def text(self, closer: str = "", avoid: Sequence[str] = (), body: str = ANY_TEXT) -> str:
        """Text that matches the terminal `body` and holds nothing to `avoid`, then `closer`."""
        spelled, *rest = self._splitter.split(closer, maxsplit=1)
        if banned := [marker for marker in (closer.strip(), *avoid) if marker]:
            body = f"({body}) & ~({ANY_TEXT} ({' | '.join(map(literal, banned))}) {_ANY_BYTES})"
        terminal = f"({body}) {literal(spelled) if spelled else ''}"
        return f"{self.named(terminal, lambda: terminal, 'T')} {self.markup(''.join(rest))}"

    def members(
        self, schema: Schema, member: Callable[[str | None, Any], str], comma: str = ""
    ) -> str:
        """An object's listed properties, in order. If it lists none, it may have any.

        `member` is given a key, or None for any key, and the schema of the value.
        """
        required, other = schema.get("required"), schema.get("additionalProperties", {})
        required = [k for k in required if isinstance(k, str)] if isinstance(required, list) else []
        listed = properties(schema) | {k: other for k in required if k not in properties(schema)}
        if not listed and other is not False:
            one = self.rule(member(None, other))
            return f"({one} ({comma} {one})*)?"
        first = rest = ""  # from this key on: when no member came before, and when one did
        needed = set(required)
        for key, value in reversed(listed.items()):
            if value is False and key not in needed:
                continue
            one = self.rule(member(key, value))
            if key in needed:
                first, rest = self.rule(f"{one} {rest}"), self.rule(f"{comma} {one} {rest}")
            elif comma:
                first = self.rule(f"{one} {rest} | {first}" if first else f"({one} {rest})?")
                rest = self.rule(f"({comma} {one})? {rest}")
            else:
                first = rest = self.rule(f"{one}? {rest}")
        return first

    def _count(self, text: str) -> None:
        """Parts repeat the definitions that they refer to, so a small schema can grow a lot."""
        self._chars += len(text)
        if self._chars > MAX_CHARS:
            raise InvalidRequest(f"makes a grammar longer than {MAX_CHARS} characters")


def text_terminal(branch: Schema, ends: Sequence[str]) -> str:
    """The strings that a schema's `enum` and lengths allow, with no quotes or escapes."""
    least, most = (
        value if type(value := branch.get(keyword)) is int else ""
        for keyword in ("minLength", "maxLength")
    )
    length = ANY_TEXT if least == most == "" else f"/(?s:.{{{least or 0},{most}}})/"
    values = branch.get("enum")
    if not (isinstance(values, list) and values):
        return length
    for end in ends:
        if any(end in str(value) for value in values):
            raise InvalidRequest(f"a value with {end!r} cannot be written in this model's format")
    return f"({' | '.join(literal(str(value)) for value in values)}) & {length}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def serialise(parts: list[Part]) -> str:
    return json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))
