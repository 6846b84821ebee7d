"""Runs a pattern by its derivatives, which allow for look-aheads and never backtrack."""

import itertools
from collections import deque
from dataclasses import dataclass

from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Chars, Node

TOO_COMPLEX = "it is too complex"

_MAX_STATES = 400
_MAX_STEPS = 300_000
_PAST_END = -1  # read as one more character, after which every rest is True or False


@dataclass(slots=True, frozen=True)
class _Gate:
    needs_all: bool
    parts: frozenset["_Rest"]


@dataclass(slots=True, frozen=True)
class _Not:
    part: "_Rest"


# What the rest of the text must match. A tuple is nodes in a row.
_Rest = bool | tuple[Node, ...] | _Gate | _Not
# With whether the last character was of a word, which is None at the start.
_State = tuple[_Rest, bool | None]


@dataclass(slots=True)
class Table:
    """A deterministic automaton, whose first state is the start."""

    classes: list[Chars]
    moves: list[list[int]]  # by state and class
    accepts: list[bool]


class Automaton:
    """Its methods raise BadPattern when the pattern needs too many steps."""

    def __init__(self, node: Node, budget: Budget) -> None:
        self._start: _State = ((node,), None)
        self._budget = budget
        self._nodes = set(tree.walk(node))
        self._sees_words = not self._nodes.isdisjoint((tree.BOUNDARY, tree.NO_BOUNDARY))
        self._known: dict[tuple[_Rest, int, bool | None], _Rest] = {}
        self._repeats: dict[tuple[Node, int, int | None], Node] = {}
        self._steps = 0

    def matches(self, text: str) -> bool:
        state, self._steps = self._start, 0
        for char in text:
            if isinstance(state[0], bool):
                break
            state = self._move(state, ord(char))
        return self._accepts(state)

    def has_match(self, shortest: int = 0, longest: int | None = None) -> bool:
        """Whether any text with a length in this range matches."""
        chars = [one.ranges[0][0] for one in self._classes()]
        queue, seen = deque([(self._start, 0)]), set()
        while queue:
            state, length = queue.popleft()
            if length >= shortest and self._accepts(state):
                return True
            for after in [self._move(state, char) for char in chars if length != longest]:
                if (
                    after[0] is not False
                    and (key := (after, min(length + 1, shortest))) not in seen
                ):
                    seen.add(key)
                    queue.append((after, length + 1))
            if len(seen) > _MAX_STATES:
                raise BadPattern(TOO_COMPLEX)
        return False

    def table(self) -> Table:
        table = Table(self._classes(), [], [])
        states, numbers = [self._start], {self._start: 0}
        for state in states:
            row = [self._move(state, chars.ranges[0][0]) for chars in table.classes]
            for after in row:
                if numbers.setdefault(after, len(states)) == len(states):
                    states.append(after)
            if len(states) > _MAX_STATES:
                raise BadPattern(TOO_COMPLEX)
            table.moves.append([numbers[after] for after in row])
            table.accepts.append(self._accepts(state))
        return table

    def _classes(self) -> list[Chars]:
        """Sets of characters that the pattern does not tell apart."""
        sets = {node.ranges: node for node in self._nodes if isinstance(node, Chars)}
        if self._sees_words:
            sets[tree.WORD.ranges] = tree.WORD
        cuts = {0, tree.LAST_CHAR + 1}
        for ranges in (*sets, (tree.SURROGATES,)):
            self._budget.check()
            cuts.update(cut for low, high in ranges for cut in (low, high + 1))
        classes: dict[bytes, list[tuple[int, int]]] = {}
        for low, end in itertools.pairwise(sorted(cuts)):
            self._budget.check()
            if not tree.SURROGATES[0] <= low <= tree.SURROGATES[1]:
                members = bytes(low in chars for chars in sets.values())
                classes.setdefault(members, []).append((low, end - 1))
        return [Chars.of(ranges) for ranges in classes.values()]

    def _accepts(self, state: _State) -> bool:
        return self._move(state, _PAST_END)[0] is True

    def _move(self, state: _State, char: int) -> _State:
        self._budget.check()
        try:
            rest = self._derive(state[0], char, state[1])
        except RecursionError:
            raise BadPattern(TOO_COMPLEX) from None
        return rest, self._sees_words and char in tree.WORD

    def _derive(self, rest: _Rest, char: int, in_word: bool | None) -> _Rest:
        if isinstance(rest, bool):
            return rest
        if (key := (rest, char, in_word)) not in self._known:
            if isinstance(rest, _Gate):
                parts = [self._derive(part, char, in_word) for part in rest.parts]
                self._known[key] = _gate(rest.needs_all, parts)
            elif isinstance(rest, _Not):
                self._known[key] = _negated(self._derive(rest.part, char, in_word))
            else:
                self._known[key] = self._read(rest, char, in_word, ())
        return self._known[key]

    def _read(
        self, row: tuple[Node, ...], char: int, in_word: bool | None, loops: tuple[object, ...]
    ) -> _Rest:
        """`loops` has the rows that led here with no character read, which must not recur."""
        self._steps += 1 + len(row) // 16
        self._budget.check()
        if self._steps > _MAX_STEPS:
            raise BadPattern(TOO_COMPLEX)
        if not row or row == (tree.ANY_TEXT,):
            return bool(row) or char == _PAST_END
        head, tail = row[0], row[1:]
        if isinstance(head, Chars):
            return char in head and (tail == (tree.ANY_TEXT,) or tail)
        if isinstance(head, tree.Anchor):
            return _holds(head, char, in_word) and self._read(tail, char, in_word, loops)
        if isinstance(head, tree.Ahead):
            ahead = self._read((head.item, tree.ANY_TEXT), char, in_word, ())
            after = self._read(tail, char, in_word, loops)
            return _gate(True, [_negated(ahead) if head.negated else ahead, after])
        if isinstance(head, tree.Chain):
            return self._read(head.items + tail, char, in_word, loops)
        if isinstance(head, tree.Choice):
            rows = [(item, *tail) for item in head.items]
        else:
            rows = [tail] if head.low == 0 else []
            if head.high != 0 and row not in loops:
                rows.append((head.item, self._one_less(head), *tail))
            loops = (*loops, row)
        return _gate(False, [self._read(one, char, in_word, loops) for one in rows])

    def _one_less(self, repeat: tree.Repeat) -> Node:
        if (repeat.low, repeat.high) == (0, None):
            return repeat
        key = (repeat.item, max(repeat.low - 1, 0), repeat.high and repeat.high - 1)
        return self._repeats.setdefault(key, tree.Repeat(*key))


def _holds(anchor: tree.Anchor, char: int, in_word: bool | None) -> bool:
    if anchor is tree.START:
        return in_word is None
    if anchor is tree.END:
        return char == _PAST_END
    return (bool(in_word) != (char in tree.WORD)) == (anchor is tree.BOUNDARY)


def _negated(rest: _Rest) -> _Rest:
    return not rest if isinstance(rest, bool) else _Not(rest)


def _gate(needs_all: bool, parts: list[_Rest]) -> _Rest:
    flat: set[_Rest] = set()
    for part in parts:
        if isinstance(part, _Gate) and part.needs_all == needs_all:
            flat |= part.parts
        elif not isinstance(part, bool):
            flat.add(part)
        elif part != needs_all:
            return part
    if len(flat) > 1:
        return _Gate(needs_all, frozenset(flat))
    return flat.pop() if flat else needs_all
