"""Writes patterns for llguidance, which intersects them but knows no look-ahead or inner anchor."""

import itertools
from collections import defaultdict

from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.automaton import TOO_COMPLEX, Automaton, Table
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Chars, Node, chain

_MAX_CHARS = 1 << 17
_MAX_REWRITTEN_CHARS = 1 << 15
_MAX_DEPTH = 70  # Rust's parser allows 250 levels, and a group takes up to three
_NOTHING = r"[^\x00-\x{10FFFF}]"
_ENTRY, _EXIT = -1, -2


def write_all(node: Node, budget: Budget) -> list[str]:
    """Patterns that must all match. Leading look-aheads stay apart, which keeps each one small."""
    items = chain(node).items
    if len(items) > 1 and items[0] is tree.ANY_TEXT and isinstance(items[1], tree.Ahead):
        items = items[1:]  # of the places where a search could match, this keeps the start
    aheads = list(itertools.takewhile(lambda item: isinstance(item, tree.Ahead), items))
    parts: list[Node] = [chain(*items[len(aheads) :])]
    for ahead in aheads:
        assert isinstance(ahead, tree.Ahead)
        inner = chain(ahead.item).items
        if ahead.negated:
            parts.append(chain(ahead, tree.ANY_TEXT))
        else:
            ends = inner[-1:] == (tree.END,)
            parts.append(chain(*inner[:-1]) if ends else chain(*inner, tree.ANY_TEXT))
    return [write(part, budget) for part in parts]


def write(node: Node, budget: Budget) -> str:
    """One pattern for the same whole texts. Raises BadPattern."""
    if any(isinstance(one, tree.Ahead | tree.Anchor) for one in tree.walk(node)):
        text = _eliminate_states(_edges(Automaton(node, budget).table(), budget), budget)
    else:
        text = _plain(node, budget)
    depths = itertools.accumulate((char == "(") - (char == ")") for char in text)
    if len(text) > _MAX_CHARS or max(depths, default=0) > _MAX_DEPTH:
        raise BadPattern(TOO_COMPLEX)
    return f"^{text}$"


def _plain(node: Node, budget: Budget) -> str:
    budget.check()
    if isinstance(node, Chars):
        return _class(node)
    if isinstance(node, tree.Repeat):
        item = _plain(node.item, budget)
        item = item if isinstance(node.item, Chars | tree.Choice) else f"({item})"
        return f"{item}{{{node.low},{'' if node.high is None else node.high}}}"
    assert isinstance(node, tree.Chain | tree.Choice)
    items = [_plain(item, budget) for item in node.items]
    return "".join(items) if isinstance(node, tree.Chain) else f"({'|'.join(items)})"


def _class(chars: Chars) -> str:
    excluded = Chars.of([*chars.inverted().ranges, tree.SURROGATES])
    ranges = excluded.inverted().ranges
    spans = [_char(low) + (f"-{_char(high)}" if high > low else "") for low, high in ranges]
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return spans[0]
    return f"[{''.join(spans)}]" if spans else _NOTHING


def _char(code: int) -> str:
    char = chr(code)
    return char if char.isalnum() or code > 0xFF else rf"\x{code:02X}"


def _edges(table: Table, budget: Budget) -> dict[tuple[int, int], str]:
    """The moves of the smallest equal automaton, by their two ends."""
    groups = [int(accepts) for accepts in table.accepts]
    count = 0
    while count < (count := len(set(groups))):
        budget.check()
        numbers: dict[tuple[int, ...], int] = {}
        groups = [
            numbers.setdefault((group, *(groups[after] for after in row)), len(numbers))
            for group, row in zip(groups, table.moves, strict=True)
        ]
    edges = {(_ENTRY, groups[0]): ""}
    for group, state in {group: state for state, group in enumerate(groups)}.items():
        ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for chars, after in zip(table.classes, table.moves[state], strict=True):
            ranges[groups[after]] += chars.ranges
        budget.check()
        edges |= {(group, after): _class(Chars.of(some)) for after, some in ranges.items()}
        if table.accepts[state]:
            edges[group, _EXIT] = ""
    return edges


def _eliminate_states(edges: dict[tuple[int, int], str], budget: Budget) -> str:
    """Removes one state at a time, the one whose removal copies the least text first."""
    sources: dict[int, dict[int, str]] = defaultdict(dict)
    targets: dict[int, dict[int, str]] = defaultdict(dict)
    for (source, target), text in edges.items():
        sources[target][source] = targets[source][target] = text

    def cost(state: int) -> int:
        before = [len(text) for other, text in sources[state].items() if other != state]
        after = [len(text) for other, text in targets[state].items() if other != state]
        return sum(before) * (len(after) - 1) + sum(after) * (len(before) - 1)

    states = sorted(targets.keys() - {_ENTRY})
    while states:
        states.remove(state := min(states, key=cost))
        sources[state].pop(state, None)
        loop = f"({targets[state].pop(state)})*" if state in targets[state] else ""
        for target in targets[state]:
            del sources[target][state]
        for source, before in sources[state].items():
            budget.check()
            del targets[source][state]
            for target, after in targets[state].items():
                text = before + loop + after
                if target in targets[source]:
                    text = f"({targets[source][target]}|{text})"
                if len(text) > _MAX_REWRITTEN_CHARS:
                    raise BadPattern(TOO_COMPLEX)
                sources[target][source] = targets[source][target] = text
    return targets[_ENTRY].get(_EXIT, _NOTHING)
