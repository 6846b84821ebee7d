"""Works out which objects a branch allows."""

import itertools
from collections.abc import Container, Iterator
from typing import Any

from kvrelay.proxy.text.schemas.branches import AllOf, Branch, Expander, Shape, all_of, listing
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.automaton import Automaton
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Node
from kvrelay.proxy.text.schemas.patterns.writer import write
from kvrelay.proxy.text.schemas.rivals import Rivals
from kvrelay.proxy.text.schemas.scalars import fitting_scalars
from kvrelay.proxy.text.schemas.sources import PATTERN_ADVICE, Source
from kvrelay.proxy.text.schemas.strings import as_pattern, matches_nothing

_MAX_SUBSETS = 256
_MAX_OVERLAPPING_PATTERNS = 3
_ANY_KEY = ""  # as a pattern
_STRINGS = Branch(kinds=frozenset({"string"}))


def object_shapes(
    branch: Branch, expander: Expander, rivals: Rivals, budget: Budget, dead: Container[AllOf]
) -> list[Shape]:
    """dead: values that are known to allow nothing."""
    required = branch.required()
    listed = [name for _, properties in branch.each("properties") for name in properties]
    key_sources = all_of(one.child("propertyNames") for one, _ in branch.each("propertyNames"))
    strings = (one & _STRINGS for one in expander.branches(key_sources))
    keys = [key for one in strings if one.kinds and (key := rivals.avoid(one)) and key.kinds]
    # Listed keys become optional properties, so that none comes twice.
    listed += [name for key in keys for name in fitting_scalars(key, budget)]
    names = [
        name
        for name in dict.fromkeys([*listed, *required])
        if not key_sources or any(fitting_scalars(key & listing([name]), budget) for key in keys)
    ]
    if required.keys() - names:
        return []
    properties = {name: branch.property(name) for name in names}
    for name, value in properties.items():
        if value in dead and name not in required:
            properties[name] = (value[0].implied(False, "nothing"),)
    free = [key for key in keys if key.scalars is None]
    others = _other_keys(branch, free, names, budget) if free else {}
    return list(_counted(branch, properties, others, budget))


def _other_keys(
    branch: Branch, keys: list[Branch], names: list[str], budget: Budget
) -> dict[str, AllOf]:
    """The values of the keys that no property names, by patterns that do not overlap."""
    patterns: dict[tuple[Source, str], Node] = {}
    skipping = set()
    for source, given in branch.each("patternProperties"):
        for text in given:
            try:
                patterns[source, text] = source.document.pattern(text)[0]
            except BadPattern as error:
                source.refuse("patternProperties", f"{error}; {PATTERN_ADVICE}")
                skipping.add(source)
    limited = [one for one, _ in branch.each("additionalProperties") if one not in skipping]
    allowed = [as_pattern(key) for key in keys]
    is_any = any(tree.chain(node).items == (tree.ANY_TEXT,) for node in allowed)
    base = [] if is_any else [tree.Choice(tuple(allowed))]
    # pydantic gives a dict's key pattern alone, and takes no other key.
    fewest = int(any(source.get("additionalProperties") is None for source, _ in patterns))
    most = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
    found = {}
    for size in range(0 if skipping else fewest, most + 1):
        for chosen in itertools.combinations(patterns, size):
            budget.check()
            values = [source.child("patternProperties", text) for source, text in chosen]
            matched = {source for source, _ in chosen}
            values += [one.child("additionalProperties") for one in limited if one not in matched]
            if any(one.value is False for one in values):
                continue
            wanted = base + [patterns[one] for one in chosen]
            unwanted = [node for one, node in patterns.items() if one not in chosen]
            if not (base or patterns or all_of(values)):
                return {_ANY_KEY: ()}
            try:
                pattern = _key_pattern(wanted, unwanted, names, budget)
            except BadPattern as error:
                if base or patterns:
                    keyword = "propertyNames" if base else "patternProperties"
                    _refuse(branch, keyword, f"{error}; {PATTERN_ADVICE}")
                return {_ANY_KEY: () if patterns else all_of(values)}
            if pattern is not None:
                found[pattern] = all_of(values)
    return found


def _key_pattern(
    wanted: list[Node], unwanted: list[Node], names: list[str], budget: Budget
) -> str | None:
    """None if no key is left, which llguidance would find only after a comma.

    The names are left out, since llguidance would hold their values to the pattern's schema too.
    """
    if not (wanted or unwanted or names):
        return _ANY_KEY
    unwanted = [one for one in unwanted if not matches_nothing(tree.all_of([*wanted, one]), budget)]
    automaton = Automaton(tree.all_of(wanted, unwanted), budget)
    node = tree.all_of(wanted, unwanted + [tree.literal(n) for n in names if automaton.matches(n)])
    return None if matches_nothing(node, budget) else write(node, budget)


def _counted(
    branch: Branch, properties: dict[str, AllOf], others: dict[str, AllOf], budget: Budget
) -> Iterator[Shape]:
    """llguidance counts only keys that have no name, so bounds become choices among names.

    No grammar can keep two such keys apart, so one that the model repeats counts twice.
    """
    required = branch.required()
    banned = {name for name, value in properties.items() if any(s.value is False for s in value)}
    optional = [name for name in properties if name not in required and name not in banned]
    low, high = branch.counts("Properties")
    if high is not None and high < max(low, len(required)):
        return
    missing = max(low - len(required), 0)
    room = None if high is None else high - len(required)
    if missing > len(optional) and not others:
        return
    if not optional or missing > len(optional):
        shape = _shape(properties, [*required, *optional], others)
        bounds = {"minProperties": low, "maxProperties": high}
        schema = shape.schema | {name: bound for name, bound in bounds.items() if bound is not None}
        for value in others.values() if missing else [()]:
            yield Shape(schema, (*shape.needs, value))
        return
    sizes = range(missing, (missing if room is None or room >= len(optional) else room) + 1)
    every = (chosen for size in sizes for chosen in itertools.combinations(optional, size))
    subsets = list(itertools.islice(every, _MAX_SUBSETS + 1))
    if len(subsets) > _MAX_SUBSETS:
        keyword = "minProperties" if room is None or room >= len(optional) else "maxProperties"
        _refuse(branch, keyword, "too many properties are optional; use `required` instead")
        subsets, room = [()], None
    for chosen in subsets:
        budget.check()
        names = dict.fromkeys([*required, *chosen])
        if room is None or room >= len(optional):
            yield _shape(properties, list(names), others if room is None else {})
        else:
            yield _shape({k: v for k, v in properties.items() if k in names}, list(names), {})


def _refuse(branch: Branch, keyword: str, reason: str) -> None:
    next(branch.each(keyword))[0].refuse(keyword, reason)


def _shape(properties: dict[str, AllOf], required: list[str], others: dict[str, AllOf]) -> Shape:
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": required}
    if _ANY_KEY in others and (others[_ANY_KEY] or not properties):
        schema["additionalProperties"] = others[_ANY_KEY]
    else:
        # Under `additionalProperties`, llguidance lets a key repeat a property's name with escapes.
        schema |= {"patternProperties": others, "additionalProperties": False}
    needs = tuple(properties[name] for name in required)
    return Shape({name: value for name, value in schema.items() if value not in ({}, [])}, needs)
