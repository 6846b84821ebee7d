"""Picks the values of an `enum` or a `const` that a branch's other keywords allow."""

from typing import Any

from kvrelay.proxy.text.schemas.branches import Branch
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.numbers import Numbers, exact
from kvrelay.proxy.text.schemas.strings import string_fits


def fitting_scalars(branch: Branch, budget: Budget) -> list[Any]:
    numbers = Numbers.of(branch) if branch.kinds & {"integer", "fraction"} else Numbers()
    found = []
    for (kind, _), value in (branch.scalars or {}).items():
        budget.check()
        if kind in ("null", "boolean") or (
            string_fits(branch, value) if kind == "string" else exact(value) in numbers
        ):
            found.append(value)
    return found
