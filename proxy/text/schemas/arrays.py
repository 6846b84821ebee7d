"""Works out which arrays a branch allows."""

import itertools
from typing import Any

from kvrelay.proxy.text.schemas.branches import Branch, Expander, Shape, listing
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.numbers import Numbers, is_writable
from kvrelay.proxy.text.schemas.scalars import fitting_scalars

_MAX_SETS = 512  # llguidance's parser holds about 2,000 alternatives at one place


def array_shapes(branch: Branch, expander: Expander, budget: Budget) -> list[Shape]:
    low, high = branch.counts("Items")
    if high is not None and low > high:
        return []
    length = branch.prefix_length()
    items = [branch.item(i) for i in range(length + 1)]
    unique = [source for source, wanted in branch.each("uniqueItems") if wanted]
    if unique and (high is None or high > 1):
        members = None if length else _members(expander.branches(items[0]), budget)
        if members is not None and (sets := _sets(members, low, high)) is not None:
            return [Shape({"enum": sets})] if sets else []
        unique[0].refuse(
            "uniqueItems",
            "that needs items from a short `enum`; use a list in place of the set, "
            "and drop repeats from the answer",
        )
    schema: dict[str, Any] = {"type": "array", "items": items[-1]}
    if length:
        schema["prefixItems"] = items[:-1]
    if low:
        schema["minItems"] = low
    if high is not None:
        schema["maxItems"] = high
    return [Shape(schema, tuple(items[:low]))]


def _members(branches: list[Branch], budget: Budget) -> list[Any] | None:
    """Every value of the branches, or None unless those are a few scalars."""
    values: list[Any] = []
    for branch in branches:
        if branch.rivals:
            return None
        if branch.scalars is None:
            candidates: list[Any] = [None, False, True]
            if branch.kinds - {"null", "boolean"} == {"integer"}:
                low, high = Numbers.of(branch).ends()
                if low is None or high is None or high - low > _MAX_SETS:
                    return None
                candidates += range(int(low), int(high) + 1)
            elif not branch.kinds <= {"null", "boolean"}:
                return None
            branch &= listing(candidates)
        values += fitting_scalars(branch, budget)
    if not all(is_writable(one) for one in values if type(one) in (int, float)):
        return None
    return list((listing(values).scalars or {}).values())


def _sets(members: list[Any], low: int, high: int | None) -> list[list[Any]] | None:
    """In any order if those are few enough, or else in the members' order."""
    sizes = range(low, min(len(members), len(members) if high is None else high) + 1)
    for pick in (itertools.permutations, itertools.combinations) if low <= _MAX_SETS else ():
        every = (list(one) for size in sizes for one in pick(members, size))
        if len(sets := list(itertools.islice(every, _MAX_SETS + 1))) <= _MAX_SETS:
            return sets
    return None
