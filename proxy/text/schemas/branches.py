"""Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf` into alternatives that have none of them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.schemas.budget import TOO_COMPLEX
from kvrelay.proxy.text.schemas.sources import Source

AllOf = tuple[Source, ...]  # the schemas that one value must fit
Scalars = dict[tuple[str, Any], Any]  # by kind and value, since Python takes True for 1

# A number is an integer or a fraction.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NO_LIMIT = 1 << 24  # no answer is this long

_MAX_BRANCHES = 20_000
_TYPES = {kind: {kind} for kind in KINDS - {"fraction"}} | {"number": {"integer", "fraction"}}
_PYTHON_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


@dataclass(slots=True, frozen=True)
class Shape:
    """A schema of one type for llguidance, with an `AllOf` in the place of each subschema."""

    schema: dict[str, Any]
    needs: tuple[AllOf, ...] = ()  # if one of these has no value, neither has the shape


@dataclass(slots=True, frozen=True)
class Rival:
    """A schema that the value must not fit, because of `owner`'s `not` or `oneOf`."""

    owner: Source
    keyword: str
    schema: Source


@dataclass(slots=True, frozen=True)
class Branch:
    sources: AllOf = ()
    kinds: frozenset[str] = KINDS
    scalars: Scalars | None = None  # the only values, if `enum` or `const` lists them
    rivals: tuple[Rival, ...] = ()

    def __and__(self, other: "Branch") -> "Branch":
        kinds, scalars = self.kinds & other.kinds, None
        lists = sorted((one for one in (self.scalars, other.scalars) if one is not None), key=len)
        if lists:
            scalars = {k: v for k, v in lists[0].items() if k[0] in kinds and k in lists[-1]}
            kinds = frozenset(kind for kind, _ in scalars)
        sources = tuple(dict.fromkeys(self.sources + other.sources))
        return Branch(sources, kinds, scalars, tuple(dict.fromkeys(self.rivals + other.rivals)))

    def each(self, keyword: str) -> Iterator[tuple[Source, Any]]:
        for source in self.sources:
            if (value := source.get(keyword)) is not None:
                yield source, value

    def counts(self, what: str) -> tuple[int, int | None]:
        """The bounds on "Length", "Items" or "Properties"."""
        low = max((int(value) for _, value in self.each(f"min{what}")), default=0)
        high = min((int(value) for _, value in self.each(f"max{what}")), default=NO_LIMIT)
        return (1, 0) if low >= NO_LIMIT else (low, high if high < NO_LIMIT else None)

    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for _, names in self.each("required") for name in names)

    def property(self, name: str) -> AllOf:
        found = []
        for source in self.sources:
            source.document.budget.check()
            own = [source.child("properties", name)] if name in source.get("properties", ()) else []
            skipped = False
            for pattern in source.get("patternProperties", ()):
                matches = source.matches("patternProperties", pattern, name)
                own += [source.child("patternProperties", pattern)] if matches else []
                skipped |= matches is None
            if not own and not skipped and source.get("additionalProperties") is not None:
                own = [source.child("additionalProperties")]
            found += own
        return all_of(found)

    def prefix_length(self) -> int:
        return max((len(one.get(_tuple_keywords(one)[0], ())) for one in self.sources), default=0)

    def item(self, index: int) -> AllOf:
        found = []
        for source in self.sources:
            source.document.budget.check()
            prefix, rest = _tuple_keywords(source)
            if index < len(source.get(prefix, ())):
                found.append(source.child(prefix, index))
            elif source.get(rest) is not None:
                found.append(source.child(rest))
        return all_of(found)


def all_of(sources: Iterable[Source]) -> AllOf:
    """Bare references are followed, so that all uses of a definition are equal."""
    found: dict[Source, None] = {}
    for source in sources:
        seen = set()
        while source.keywords.keys() == {"$ref"} and source not in seen:
            source.document.budget.check()
            seen.add(source)
            source = source.referred() or source
        if source.keywords:
            found[source] = None
    return tuple(found)


def kind_of(value: Any) -> str:
    return _PYTHON_KINDS.get(type(value)) or ("fraction" if value % 1 else "integer")


def listing(values: Iterable[Any]) -> Branch:
    scalars = {(kind_of(value), value): value for value in values}
    return Branch((), frozenset(kind for kind, _ in scalars), scalars)


def declared_kinds(source: Source) -> frozenset[str]:
    given = source.get("type", list(_TYPES))
    names = [given] if isinstance(given, str) else given
    if unknown := [name for name in names if name not in _TYPES]:
        source.refuse("type", f"{unknown[0]!r} is none of {', '.join(sorted(_TYPES))}")
        return KINDS
    return frozenset(kind for name in names for kind in _TYPES[name])


@dataclass(slots=True)
class Expander:
    _known: dict[Source, list[Branch]] = field(default_factory=dict)
    _open: set[Source] = field(default_factory=set)

    def branches(self, sources: AllOf) -> list[Branch]:
        if len(sources) == 1:
            return self._of(sources[0])
        return _product([self._of(source) for source in sources], sources)

    def _of(self, source: Source) -> list[Branch]:
        if source not in self._known:
            self._open.add(source)
            rivals: tuple[Rival, ...] = ()
            if source.get("not") is not None:
                rivals = (Rival(source, "not", source.child("not")),)
            factors = [[Branch((source,), declared_kinds(source), None, rivals)]]
            for keyword in list(source.keywords):
                if keyword == "properties":  # so that properties keep the order of the text
                    factors.append(factors.pop(0))
                factors += self._factors(source, keyword)
            self._known[source] = _product(factors, (source,))
            self._open.remove(source)
        return self._known[source]

    def _factors(self, source: Source, keyword: str) -> list[list[Branch]]:
        if keyword == "const":
            return [self._listed(source, [source.get("const")], keyword)]
        if (
            keyword not in ("enum", "$ref", "allOf", "anyOf", "oneOf")
            or source.get(keyword) is None
        ):
            return []
        if keyword == "enum":
            return [self._listed(source, source.get("enum"), keyword)]
        if keyword == "$ref":
            parts = [target] if (target := source.referred()) else []
        else:
            parts = [source.child(keyword, i) for i in range(len(source.get(keyword)))]
        if not self._open.isdisjoint(parts):
            source.refuse(keyword, "it leads back to itself; recur through a property or an item")
            return []
        options = [self._of(part) for part in parts]
        if keyword in ("$ref", "allOf"):
            return options
        if keyword == "oneOf":
            options = self._exclusive(source, parts, options)
        _check_count(sum(map(len, options)))
        return [list(itertools.chain.from_iterable(options))]

    def _listed(self, source: Source, values: list[Any], keyword: str) -> list[Branch]:
        found = [listing(value for value in values if not isinstance(value, dict | list))]
        for i, value in enumerate(values):
            if isinstance(value, dict | list):
                found += self._of(source.implied(_exactly(value), f"{keyword}[{i}]"))
        return found

    def _exclusive(
        self, source: Source, parts: list[Source], options: list[list[Branch]]
    ) -> list[list[Branch]]:
        hint = source.value.get("discriminator")
        if isinstance(hint, dict) and isinstance(tag := hint.get("propertyName"), str):
            # pydantic leaves a tag that has a default out of `required`, but cannot do without it.
            tagged = self._of(source.implied({"required": [tag]}, "discriminator"))
            options = [_product([option, tagged], (source,)) for option in options]
        if source.document.lenient or self._plainly_apart(options):
            return options
        rivals = [Rival(source, "oneOf", part) for part in parts]
        return [
            _product([option, [Branch(rivals=(*rivals[:i], *rivals[i + 1 :]))]], (source,))
            for i, option in enumerate(options)
        ]

    def _plainly_apart(self, options: list[list[Branch]]) -> bool:
        """Whether the options list different values, or different tags. It takes linear time."""
        owned = [(i, branch) for i, option in enumerate(options) for branch in option]
        if _list_different_values(owned):
            return True
        if any(branch.kinds != {"object"} for _, branch in owned):
            return False
        for name in owned[0][1].required():
            if all(name in branch.required() for _, branch in owned):
                tags = [(i, tag) for i, branch in owned for tag in _tags(branch, name)]
                if _list_different_values(tags):
                    return True
        return False


def _tags(branch: Branch, name: str) -> list[Branch]:
    """The values that the property's own `const` or `enum` allows, or else any value."""
    for source in branch.property(name):
        values = [source.get("const")] if "const" in source.keywords else source.get("enum")
        if values is not None and not any(isinstance(one, dict | list) for one in values):
            return [listing(values)]
    return [Branch()]


def _list_different_values(owned: list[tuple[int, Branch]]) -> bool:
    owners: dict[object, int] = {}
    return all(
        branch.scalars is not None and all(owners.setdefault(k, i) == i for k in branch.scalars)
        for i, branch in owned
    )


def _product(factors: list[list[Branch]], sources: AllOf) -> list[Branch]:
    found = [Branch()]
    for factor in factors:
        pairs, found = itertools.product(found, factor), []
        for first, second in pairs:
            sources[0].document.budget.check()
            if (both := first & second).kinds:
                found.append(both)
                _check_count(len(found))
    return found


def _check_count(branches: int) -> None:
    if branches > _MAX_BRANCHES:
        raise InvalidRequest(TOO_COMPLEX)


def _exactly(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _tuple_keywords(source: Source) -> tuple[str, str]:
    """The keywords for the first items and for the rest, which changed in draft 2020-12."""
    old = isinstance(source.get("items"), list)
    return ("items", "additionalItems") if old else ("prefixItems", "items")
