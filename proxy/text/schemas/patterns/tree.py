"""The nodes of a regular expression. They are compared by identity, which is cheap."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

LAST_CHAR = 0x10FFFF


class BadPattern(Exception):
    """The message says why the pattern cannot be enforced."""


@dataclass(slots=True, frozen=True, eq=False)
class Chars:
    ranges: tuple[tuple[int, int], ...]  # inclusive, sorted and apart

    @staticmethod
    def of(ranges: Iterable[tuple[int, int]]) -> "Chars":
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        return Chars(tuple(merged))

    def inverted(self) -> "Chars":
        lows = [0, *(high + 1 for _, high in self.ranges)]
        highs = [*(low - 1 for low, _ in self.ranges), LAST_CHAR]
        return Chars(tuple(gap for gap in zip(lows, highs, strict=True) if gap[0] <= gap[1]))

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.of([*self.ranges, *other.ranges])

    def __contains__(self, char: int) -> bool:
        after = bisect.bisect(self.ranges, (char, LAST_CHAR))
        return after > 0 and char <= self.ranges[after - 1][1]


@dataclass(slots=True, frozen=True, eq=False)
class Chain:
    items: tuple["Node", ...]


@dataclass(slots=True, frozen=True, eq=False)
class Choice:
    items: tuple["Node", ...]


@dataclass(slots=True, frozen=True, eq=False)
class Repeat:
    item: "Node"
    low: int
    high: int | None


@dataclass(slots=True, frozen=True, eq=False)
class Ahead:
    item: "Node"
    negated: bool = False


@dataclass(slots=True, frozen=True, eq=False)
class Anchor:
    name: str


Node = Chars | Chain | Choice | Repeat | Ahead | Anchor

START, END, BOUNDARY, NO_BOUNDARY = map(Anchor, ("^", "$", r"\b", r"\B"))
SURROGATES = (0xD800, 0xDFFF)
ANY_CHAR = Chars(((0, LAST_CHAR),))
ANY_TEXT = Repeat(ANY_CHAR, 0, None)
WORD = Chars(((48, 57), (65, 90), (95, 95), (97, 122)))


def chain(*items: Node) -> Chain:
    parts = (item.items if isinstance(item, Chain) else (item,) for item in items)
    return Chain(tuple(item for part in parts for item in part))


def literal(text: str) -> Chain:
    return Chain(tuple(Chars(((ord(char), ord(char)),)) for char in text))


def all_of(wanted: Iterable[Node], unwanted: Iterable[Node] = ()) -> Chain:
    """The whole texts that match each of `wanted`, and none of `unwanted`."""
    *others, last = list(wanted) or [ANY_TEXT]
    aheads = [Ahead(chain(node, END)) for node in others]
    return chain(*aheads, *(Ahead(chain(node, END), negated=True) for node in unwanted), last)


def walk(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Chain | Choice):
            stack += node.items
        elif isinstance(node, Repeat | Ahead):
            stack.append(node.item)
