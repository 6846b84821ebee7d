"""Enforces `oneOf` and `not`, by showing that no value of a branch fits a rival schema."""

from dataclasses import replace

from kvrelay.proxy.text.schemas.branches import (
    AllOf,
    Branch,
    Expander,
    Rival,
    declared_kinds,
    listing,
)
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.numbers import Numbers
from kvrelay.proxy.text.schemas.scalars import fitting_scalars
from kvrelay.proxy.text.schemas.strings import has_no_string

_LEVELS = 4  # how deep in a value a difference is looked for


class Rivals:
    def __init__(self, expander: Expander, budget: Budget) -> None:
        self._expander = expander
        self._budget = budget
        self._known: dict[tuple[AllOf, int], bool] = {}

    def avoid(self, branch: Branch) -> Branch | None:
        """The part of the branch that fits no rival. It has one type, or lists its values."""
        rivals, branch = branch.rivals, replace(branch, rivals=())
        for rival in rivals:
            only_type = rival.schema.keywords.keys() <= {"type"}
            if only_type and branch.kinds <= declared_kinds(rival.schema):
                return None
            for other in self._expander.branches((rival.schema,)):
                if self._may_exist(branch & other, _LEVELS):
                    branch = self._apart(branch, other, rival)
        return branch

    def _apart(self, branch: Branch, other: Branch, rival: Rival) -> Branch:
        if branch.scalars is not None:
            shared = listing(fitting_scalars(branch & other, self._budget)).scalars or {}
            return branch & listing(v for key, v in branch.scalars.items() if key not in shared)
        required = branch.required() if branch.kinds == {"object"} else None
        if required is not None and (names := [n for n in other.required() if n not in required]):
            # An object that lacks a property which the rival requires cannot fit it.
            listed = {name for _, properties in branch.each("properties") for name in properties}
            name = min(names, key=listed.__contains__)
            lacking = rival.schema.implied({"properties": {name: False}}, f"required[{name}]")
            return branch & Branch((lacking,))
        if rival.keyword == "not":
            rival.owner.refuse("not", "say what is allowed instead, with `enum` or a `pattern`")
        else:
            rival.owner.refuse(
                "oneOf",
                f"a value could fit both {rival.schema.pointer} and another option; "
                "use `anyOf`, or give each option a required property with its own `const`",
            )
        return branch

    def _may_exist(self, branch: Branch, levels: int) -> bool:
        """False only if no value fits."""
        self._budget.check()
        if branch.scalars is not None:
            return bool(fitting_scalars(branch, self._budget))
        kinds = branch.kinds
        if kinds & {"null", "boolean"}:
            return True
        if kinds & {"integer", "fraction"} and not Numbers.of(branch).is_empty():
            return True
        if "string" in kinds and not has_no_string(branch, self._budget):
            return True
        if "array" in kinds:
            low, high = branch.counts("Items")
            items = map(branch.item, range(min(low, branch.prefix_length() + 1)))
            if (high is None or low <= high) and all(self._may_fit(i, levels) for i in items):
                return True
        return "object" in kinds and all(
            self._may_fit(branch.property(name), levels) for name in branch.required()
        )

    def _may_fit(self, sources: AllOf, levels: int) -> bool:
        if levels and (sources, levels) not in self._known:
            branches = self._expander.branches(sources)
            self._known[sources, levels] = any(self._may_exist(b, levels - 1) for b in branches)
        return self._known.get((sources, levels), True)
