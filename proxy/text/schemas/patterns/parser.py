"""Parses a pattern as JavaScript does, with the flags and names that Python and Rust add."""

import functools
import re

import numpy as np
import regex  # type: ignore[import-untyped]

from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Chars, Choice, Node, chain

_MAX_DEPTH = 40
_MAX_COUNT = 1 << 24
_MAX_CLASS_RANGES = 1 << 16
_MAX_FOLDED_RANGE = 256

_SPACE = Chars.of(
    [(9, 13), (0x2000, 0x200A)]
    + [(ord(char), ord(char)) for char in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000"]
)
# Only some engines take these for spaces, so neither `\s` nor its opposite gives them.
_ANY_SPACE = Chars.of([*_SPACE.ranges, (0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF)])
_DOT = Chars(((10, 10), (13, 13), (0x2028, 0x2029))).inverted()
_CLASSES = {"d": Chars(((48, 57),)), "w": tree.WORD, "s": _SPACE}
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_ANCHORS = {
    **dict.fromkeys(("^", r"\A"), tree.START),
    **dict.fromkeys(("$", r"\z", r"\Z"), tree.END),
    r"\b": tree.BOUNDARY,
    r"\B": tree.NO_BOUNDARY,
}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_ANCHOR = re.compile(r"[$^]|\\[AzZbB]")
_COUNT = re.compile(r"(?:([*+?])|\{([0-9]{1,20})(,?)([0-9]{0,20})\})\??")
_GROUP = re.compile(
    r"\((?:\?(?:([=!])|P?<\w[\w.\[\]]*>|([imsRuUx]*)(?:-([imsRuUx]+))?([:)]))|(?!\?))"
)
_COMMENT = re.compile(r"(?:\s|#.*)*")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w =:!.-]{1,64})\}|([A-Z]))")
_POSIX_CLASS = re.compile(r"\[:([a-z]{4,6}):\]")
# First in a class, `]` ends it in JavaScript. Where a lone `]` follows, Python and Rust are meant.
_FIRST_BRACKET = re.compile(r"\](?=(?:[^\[\]\\]|\\.)*\])")
_PAIR = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CODE = re.compile(r"\\(?:[xu]\{(H{1,6})\}|x(HH)|u(H{4})|U(H{8}))".replace("H", "[0-9a-fA-F]"))


def parse(pattern: str, budget: Budget) -> Node:
    """The whole texts in which a search finds the pattern. Raises BadPattern."""
    parser = _Parser(pattern, budget)
    node = parser.choice(0)
    if parser.at < len(pattern):
        raise BadPattern("it has a `)` with no `(`")
    return _whole(node)


def _whole(node: Node) -> Node:
    options = []
    for option in node.items if isinstance(node, Choice) else (node,):
        items = chain(option).items
        if len(items) == 1 and isinstance(items[0], Choice):
            options.append(_whole(items[0]))
            continue
        items = items[1:] if items[:1] == (tree.START,) else (tree.ANY_TEXT, *items)
        items = items[:-1] if items[-1:] == (tree.END,) else (*items, tree.ANY_TEXT)
        options.append(chain(*items))
    return options[0] if len(options) == 1 else Choice(tuple(options))


class _Parser:
    def __init__(self, text: str, budget: Budget) -> None:
        self._text = text
        self._budget = budget
        self._flags: set[str] = set()
        self.at = 0

    def choice(self, depth: int) -> Node:
        _check_depth(depth)
        options = [self._chain(depth)]
        while self._skip("|"):
            options.append(self._chain(depth))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _chain(self, depth: int) -> Node:
        items: list[Node] = []
        while True:
            self._budget.check()
            self._skip_comments()
            if self._text[self.at : self.at + 1] in ("", "|", ")"):
                return chain(*items)
            items.append(self._repeated(self._atom(depth), depth))

    def _repeated(self, item: Node, depth: int) -> Node:
        """As in Rust, a second count repeats the first: `a{2}{3}` is `(a{2}){3}`."""
        self._skip_comments()
        if not (count := self._take(_COUNT)):
            return item
        _check_depth(depth)
        return self._repeated(tree.Repeat(item, *_bounds(count)), depth + 1)

    def _atom(self, depth: int) -> Node:
        if anchor := self._take(_ANCHOR):
            return _ANCHORS[anchor[0]]
        if group := self._take(_GROUP):
            return self._group(group, depth)
        if self._skip("(?<=") or self._skip("(?<!"):
            raise BadPattern("it has a look-behind")
        if self._skip("(?"):
            raise BadPattern(f"it has an unknown kind of group at character {self.at - 1}")
        if self._take(_COUNT):
            raise BadPattern(f"it has nothing to repeat at character {self.at}")
        if self._skip("."):
            return tree.ANY_CHAR if "s" in self._flags else _DOT
        if self._skip(r"\S"):
            return _ANY_SPACE.inverted()
        return self._class(depth) if self._skip("[") else self._folded(self._char())

    def _group(self, opening: re.Match[str], depth: int) -> Node:
        ahead, flags_on, flags_off, ending = opening.groups("")
        outer = self._flags
        self._flags = (outer | set(flags_on)) - set(flags_off)
        if ending == ")":
            return chain()
        node = self.choice(depth + 1)
        self._flags = outer
        if not self._skip(")"):
            raise BadPattern("it has a `(` with no `)`")
        return tree.Ahead(node, negated=ahead == "!") if ahead else node

    def _class(self, depth: int) -> Chars:
        _check_depth(depth)
        negated = self._skip("^")
        excluded = Chars(())  # by what came before Rust's `&&`
        ranges = [(ord("]"), ord("]"))] if self._take(_FIRST_BRACKET) else []
        while not self._skip("]"):
            self._budget.check()
            if len(ranges) > _MAX_CLASS_RANGES:
                raise BadPattern("it has too large a class")
            if self._skip("&&["):
                excluded = excluded | self._folded(Chars.of(ranges)).inverted()
                ranges = list(self._class(depth + 1).ranges)
                continue
            if negated and self._skip(r"\s"):
                ranges += _ANY_SPACE.ranges
                continue
            posix = self._take(_POSIX_CLASS)
            first = _named(f"(?a)[{posix[0]}]") if posix else self._char()
            if _is_one(first) and not self._text.startswith("-]", self.at) and self._skip("-"):
                last = self._char()
                if not _is_one(last):
                    ranges += (*first.ranges, (ord("-"), ord("-")), *last.ranges)
                elif first.ranges > last.ranges:
                    raise BadPattern(f"it has a backward range at character {self.at}")
                else:
                    ranges.append((first.ranges[0][0], last.ranges[0][0]))
            else:
                ranges += first.ranges
        excluded = excluded | self._folded(Chars.of(ranges)).inverted()
        return excluded if negated else excluded.inverted()

    def _char(self) -> Chars:
        if named := self._take(_PROPERTY):
            name = named[2] or named[3]
            chars = _named(rf"\{named[1]}{{{name.replace('!=', '=')}}}")
            return chars.inverted() if "!=" in name else chars
        if pair := self._take(_PAIR):
            code = ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        elif number := self._take(_CODE):
            code = min(int("".join(number.groups("")), 16), tree.LAST_CHAR)
        else:
            escaped = self._skip("\\")
            char = self._text[self.at : self.at + 1]
            self.at += 1
            if not char:
                raise BadPattern("it ends inside a class or an escape")
            code = ord(char)
            if escaped and char.isascii() and char.isalnum():
                if known := _CLASSES.get(char.lower()):
                    return known if char.islower() else known.inverted()
                if char not in _CONTROLS:
                    what = "a back-reference" if char in "123456789k" else "an unknown escape"
                    raise BadPattern(f"it has {what}, `\\{char}`")
                code = _CONTROLS[char]
        return Chars(((code, code),))

    def _folded(self, chars: Chars) -> Chars:
        if "i" not in self._flags:
            return chars
        others = set()
        for low, high in chars.ranges:
            self._budget.check()
            for char in map(chr, range(low, min(high, low + _MAX_FOLDED_RANGE) + 1)):
                if len(other := char.swapcase()) == 1 and other.swapcase() == char:
                    others.add((ord(other), ord(other)))
        return Chars.of([*chars.ranges, *others])

    def _skip_comments(self) -> None:
        if "x" in self._flags:
            self._take(_COMMENT)

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self.at):
            self.at = found.end()
        return found


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise BadPattern("it is nested too deeply")


def _is_one(chars: Chars) -> bool:
    return len(chars.ranges) == 1 and chars.ranges[0][0] == chars.ranges[0][1]


def _bounds(count: re.Match[str]) -> tuple[int, int | None]:
    sign, first, comma, last = count.groups()
    if sign:
        return _COUNTS[sign]
    low = int(first)
    high = int(last) if last else None if comma else low
    if low > _MAX_COUNT or (high is not None and high < low):
        raise BadPattern(f"its count `{count[0]}` is out of range")
    return low, None if high is None or high > _MAX_COUNT else high


@functools.lru_cache(64)
def _named(name: str) -> Chars:
    """The characters of a Unicode property or a POSIX class."""
    codes = np.arange(tree.LAST_CHAR + 1, dtype="<u4")
    every_char = codes.tobytes().decode("utf-32-le", "replace")
    try:
        runs = regex.finditer(f"{name}+", every_char, concurrent=True)
    except regex.error:
        raise BadPattern(f"it has an unknown class, `{name}`") from None
    return Chars.of((run.start(), run.end() - 1) for run in runs)
