"""A client's schema and its subschemas: their keywords, their places and their references."""

from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import unquote, urldefrag, urljoin

import msgspec

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns.automaton import Automaton
from kvrelay.proxy.text.schemas.patterns.parser import parse
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Node

Place = tuple[str | int, ...]

PATTERN_ADVICE = "simplify the pattern, or remove it and check the answer yourself"

_SCHEMA = bool | dict[str, Any]
_COUNT = Annotated[int, msgspec.Meta(ge=0)] | Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
# Every keyword that rules values out. Any other is an annotation.
_KEYWORDS: dict[str, tuple[Any, str]] = {
    name: (kind, description)
    for names, kind, description in [
        ("$ref pattern format", str, "a string"),
        ("type", str | list[str], "a type's name, or a list of them"),
        ("required", list[str], "a list of property names"),
        ("enum allOf anyOf oneOf prefixItems", list, "a list"),
        ("properties patternProperties", dict, "an object"),
        ("additionalProperties additionalItems propertyNames not", _SCHEMA, "a schema"),
        ("items", _SCHEMA | list[Any], "a schema"),
        ("uniqueItems", bool, "true or false"),
        ("minLength maxLength minItems maxItems minProperties maxProperties", _COUNT, "a count"),
        ("minimum maximum multipleOf", int | float, "a number"),
        ("exclusiveMinimum exclusiveMaximum", int | float | bool, "a number"),
        ("const if contains dependencies dependentRequired dependentSchemas", Any, ""),
        ("unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef", Any, ""),
        ("contentEncoding", Any, ""),
    ]
    for name in names.split()
}


class Document:
    """What all the subschemas of one schema share."""

    def __init__(self, schema: Any, *, lenient: bool, budget: Budget) -> None:
        self.schema = schema
        self.lenient = lenient
        self.budget = budget
        self._sources: dict[Place, Source] = {}
        self._patterns: dict[str, tuple[Node, Automaton]] = {}
        self._named: dict[str, Place] | None = None

    def source(self, place: Place, value: Any) -> "Source":
        if place not in self._sources:
            self._sources[place] = Source(self, place, value)
        return self._sources[place]

    def pattern(self, text: str) -> tuple[Node, Automaton]:
        """Raises BadPattern."""
        if text not in self._patterns:
            node = parse(text, self.budget)
            self._patterns[text] = node, Automaton(node, self.budget)
        return self._patterns[text]

    def resolve(self, reference: str, origin: Place) -> "Source":
        """Raises LookupError or ValueError if the schema itself has no such part."""
        base, resource = "", origin[:0]
        for depth, (_, value) in enumerate(self._along(origin)):
            if name := _identifier(value).partition("#")[0]:
                base, resource = urljoin(base, name), origin[:depth]
        uri, fragment = urldefrag(reference)
        if uri:
            resource = self._find(base := urljoin(base, uri))
        if fragment and not fragment.startswith("/"):
            resource, fragment = self._find(f"{base}#{fragment}"), ""
        keys = [k.replace("~1", "/").replace("~0", "~") for k in unquote(fragment).split("/")[1:]]
        return self.source(*list(self._along((*resource, *keys)))[-1])

    def _along(self, place: Place) -> Iterator[tuple[Place, Any]]:
        value, passed = self.schema, place[:0]
        yield passed, value
        for key in place:
            if not isinstance(value, dict | list):
                raise LookupError(key)
            index: Any = int(key) if isinstance(value, list) else key
            value, passed = value[index], (*passed, index)
            yield passed, value

    def _find(self, uri: str) -> Place:
        if self._named is None:
            self._named = {}
            stack: list[tuple[Place, str, Any]] = [((), "", self.schema)]
            while stack:
                self.budget.check()
                place, base, value = stack.pop()
                if name := _identifier(value):
                    self._named[urljoin(base, name).removesuffix("#")] = place
                    base = urldefrag(urljoin(base, name)).url
                if isinstance(value, dict) and isinstance(value.get("$anchor"), str):
                    self._named[f"{base}#{value['$anchor']}"] = place
                items = value.items() if isinstance(value, dict) else enumerate(value)
                stack += [((*place, k), base, v) for k, v in items if isinstance(v, dict | list)]
        return self._named[uri]


class Source:
    """One subschema. `false` is held as an empty `enum`."""

    def __init__(self, document: Document, place: Place, value: Any) -> None:
        document.budget.check()
        self.document = document
        self.place = place
        self.value = value
        self.keywords: dict[str, Any] = {"enum": []} if value is False else {}
        self._checked: set[str] = set()
        if isinstance(value, dict):
            self.keywords = {name: one for name, one in value.items() if name in _KEYWORDS}
        elif not isinstance(value, bool) and not document.lenient:
            raise InvalidRequest(f"the schema at {self.pointer} must be an object or a boolean")

    @property
    def pointer(self) -> str:
        keys = (str(key).replace("~", "~0").replace("/", "~1") for key in self.place)
        return "/".join(["#", *keys])

    def get(self, keyword: str, default: Any = None) -> Any:
        """A keyword's form is checked only if a value's type makes it matter."""
        if keyword in self.keywords and keyword not in self._checked:
            self._checked.add(keyword)
            kind, description = _KEYWORDS[keyword]
            try:
                msgspec.convert(self.keywords[keyword], kind)
            except msgspec.ValidationError:
                self.refuse(keyword, f"it must be {description}")
                del self.keywords[keyword]
        return self.keywords.get(keyword, default)

    def refuse(self, keyword: str, reason: str) -> None:
        """Returns only if the schema is lenient. The caller then skips the keyword."""
        if not self.document.lenient:
            raise InvalidRequest(f"`{keyword}` at {self.pointer} cannot be enforced: {reason}")

    def child(self, *keys: str | int) -> "Source":
        value: Any = self.keywords
        for key in keys:
            value = value[key]
        return self.document.source((*self.place, *keys), value)

    def implied(self, schema: dict[str, Any] | bool, label: str) -> "Source":
        """A schema that says in other keywords what a part of this one says."""
        return self.document.source((*self.place, label), schema)

    def referred(self) -> "Source | None":
        if (reference := self.get("$ref")) is None:
            return None
        try:
            return self.document.resolve(reference, self.place)
        except InvalidRequest:
            raise
        except (LookupError, ValueError):
            self.refuse("$ref", f"the schema has no {reference!r}; define it under `$defs`")
            return None

    def matches(self, keyword: str, pattern: str, text: str) -> bool | None:
        """None if the pattern is skipped."""
        try:
            return self.document.pattern(pattern)[1].matches(text)
        except BadPattern as error:
            self.refuse(keyword, f"{error}; {PATTERN_ADVICE}")
            return None


def _identifier(value: Any) -> str:
    name = value.get("$id") if isinstance(value, dict) else None
    return name if isinstance(name, str) else ""
