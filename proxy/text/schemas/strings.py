"""Works out which strings a branch allows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from kvrelay.proxy.text.schemas import formats
from kvrelay.proxy.text.schemas.branches import Branch, Shape
from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.automaton import Automaton
from kvrelay.proxy.text.schemas.patterns.parser import parse
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Node
from kvrelay.proxy.text.schemas.patterns.writer import write_all
from kvrelay.proxy.text.schemas.sources import PATTERN_ADVICE, Source

# Beside a pattern, llguidance may give up on finding a longer text, and refuse the grammar.
_MAX_SURE_MIN_LENGTH = 32
_MAX_SURE_ENCODED_LENGTH = 80


def string_shapes(branch: Branch, budget: Budget) -> list[Shape]:
    if has_no_string(branch, budget):
        return []
    patterns = []
    for source, node in own_patterns(branch):
        try:
            patterns += write_all(node, budget)
        except BadPattern as error:
            source.refuse("pattern", f"{error}; {PATTERN_ADVICE}")
    schema: dict[str, Any] = {"type": "string"}
    low, high = branch.counts("Length")
    formatted = list(_format_patterns(branch))
    if formatted and _format_is_in_the_way(branch, budget):
        formatted = []
    for _, name in branch.each("format") if formatted and not patterns else ():
        if longest := formats.MAX_LENGTHS.get(name):
            high = longest if high is None else min(high, longest)
    if low > _MAX_SURE_MIN_LENGTH and (patterns or formatted) and _is_lenient(branch):
        low = 0
    if low:
        schema["minLength"] = low
    if high is not None:
        schema["maxLength"] = high
    patterns += [f"^({pattern})$" for pattern in formatted]
    if patterns:
        schema["allOf"] = [{"pattern": pattern} for pattern in dict.fromkeys(patterns)]
    return [Shape(schema)]


def string_fits(branch: Branch, text: str) -> bool:
    """A listed value is taken to have its format."""
    low, high = branch.counts("Length")
    return low <= len(text) <= (len(text) if high is None else high) and all(
        source.matches("pattern", pattern, text) is not False
        for source, pattern in branch.each("pattern")
    )


def has_no_string(branch: Branch, budget: Budget) -> bool:
    """False where it cannot be told. Formats are left out."""
    low, high = branch.counts("Length")
    if high is not None and low > high:
        return True
    nodes = [node for _, node in own_patterns(branch)]
    return bool(nodes) and matches_nothing(tree.all_of(nodes), budget, low, high)


def matches_nothing(node: Node, budget: Budget, low: int = 0, high: int | None = None) -> bool:
    """False where it cannot be told."""
    with contextlib.suppress(BadPattern):
        return budget.has_spare and not Automaton(node, budget).has_match(low, high)
    return False


def as_pattern(branch: Branch) -> Node:
    """The branch's strings as one pattern."""
    if branch.scalars is not None:
        texts = (text for text in branch.scalars.values() if isinstance(text, str))
        return tree.Choice(tuple(tree.literal(one) for one in texts if string_fits(branch, one)))
    nodes = [node for _, node in own_patterns(branch)]
    nodes += map(_parsed_format, _format_patterns(branch))
    if (lengths := branch.counts("Length")) != (0, None):
        nodes.append(tree.Repeat(tree.ANY_CHAR, *lengths))
    return tree.all_of(nodes)


def own_patterns(branch: Branch) -> Iterator[tuple[Source, Node]]:
    for source, pattern in branch.each("pattern"):
        try:
            yield source, source.document.pattern(pattern)[0]
        except BadPattern as error:
            source.refuse("pattern", f"{error}; {PATTERN_ADVICE}")


def _format_is_in_the_way(branch: Branch, budget: Budget) -> bool:
    """As `time` is beside a pattern for hours and minutes. Only a lenient schema may drop it."""
    limited = any(branch.each("pattern")) or branch.counts("Length") != (0, None)
    return limited and _is_lenient(branch) and matches_nothing(as_pattern(branch), budget)


def _is_lenient(branch: Branch) -> bool:
    return branch.sources[0].document.lenient


def _format_patterns(branch: Branch) -> Iterator[str]:
    """A format that is not known is an annotation, as the standard says."""
    low, high = branch.counts("Length")
    for source, name in (*branch.each("format"), *_encoding(branch)):
        shortest, longest, odd = formats.AT_ODD_LENGTHS.get(name, (0, low, ""))
        if name in formats.UNENFORCEABLE:
            source.refuse("format", f"no pattern describes {name!r}; give a `pattern` in its place")
        elif name == "uri" and branch.counts("Length") == formats.HTTP_URL_LENGTHS:
            yield formats.HTTP_URL
        elif name in formats.BESIDE_A_PATTERN and any(branch.each("pattern")):
            yield formats.BESIDE_A_PATTERN[name]
        elif name == "base64url" and source.get("pattern"):
            continue  # zod's pattern forbids the padding that pydantic needs
        elif low > longest or (high is not None and high < shortest):
            yield odd
        elif name in formats.PATTERNS:
            yield formats.PATTERNS[name]


def _encoding(branch: Branch) -> list[tuple[Source, str]]:
    """An encoding is only a hint, so it gives way to the keywords that it could contradict.

    A pattern may wrap the encoded text, as a data URL does.
    """
    low, high = branch.counts("Length")
    if (
        any(branch.each("pattern"))
        or any(name in formats.PATTERNS for _, name in branch.each("format"))
        or low > _MAX_SURE_ENCODED_LENGTH
        or (high is not None and high - high % 4 < low)
    ):
        return []
    return [one for one in branch.each("contentEncoding") if one[1] in formats.ENCODINGS][:1]


@functools.cache
def _parsed_format(pattern: str) -> Node:
    return parse(f"^({pattern})$", Budget())
