"""Lets a parser read a reply as if it were whole, while it is still arriving.

A parser is a generator that yields when it needs more text. No method decides anything before
the text that settles it has come, so the result cannot depend on where the reply was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Write = Callable[[str], object]

_SPACE = re.compile(r"[^\S\x1c-\x1f]*")  # what \s means in a grammar; Python's has four more


class Malformed(Exception):
    """The text is not what the format has at this place."""


class Scanner:
    __slots__ = ("_at", "_mark", "_marked", "_text", "closed")

    def __init__(self, text: str = "", *, closed: bool = False) -> None:
        self.closed = closed  # no more text will come
        self._text = text
        self._at = 0
        self._mark: int | None = None
        self._marked: list[str] = []

    def add(self, text: str) -> None:
        if self._mark is not None:
            self._marked.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> None:
        """Keep what is read from here on, in case it turns out to be ordinary text."""
        self._mark, self._marked = self._at, []

    def since_mark(self) -> str:
        """Also stops keeping the text."""
        text = "".join(self._marked) + self._text[self._mark : self._at]
        self._mark, self._marked = None, []
        return text

    def unread(self, text: str) -> None:
        """Go back over `text`, which is the last that was read."""
        self.add("")
        extra = len(text)
        while extra > 0 and self._marked:
            last = self._marked.pop()
            if len(last) > extra:
                self._marked.append(last[:-extra])
            extra -= len(last)
        self._text = text + self._text

    def take_rest(self) -> str:
        """All that has come and is not read yet."""
        rest, self._at = self._text[self._at :], len(self._text)
        return rest

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.closed:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Step[str]:
        if not (char := (yield from self.peek())):
            raise Malformed
        self._at += 1
        return char

    def ahead(self, *literals: str) -> Step[str]:
        """The first of these that comes next, or nothing. It is left unread."""
        for literal in filter(None, literals):
            while self._ends_inside(literal) and not self.closed:
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def accept(self, *literals: str) -> Step[str]:
        found = yield from self.ahead(*literals)
        self._at += len(found)
        return found

    def expect(self, *literals: str) -> Step[str]:
        if not (found := (yield from self.accept(*literals))):
            raise Malformed
        return found

    def skip_closer(self, closer: str) -> Step[None]:
        """Pass a closing marker if it comes, or as much of it as a stop string has left."""
        if closer := closer.strip():
            yield from self.space()
            if not (yield from self.accept(closer)) and self._ends_inside(closer):
                self.take_rest()

    def space(self) -> Step[str]:
        return self.span(_SPACE)

    def span(self, chars: re.Pattern[str]) -> Step[str]:
        """The longest run that `chars`, a starred class of characters, matches."""
        run: list[str] = []
        yield from self.copy(chars, run.append)
        return "".join(run)

    def copy(self, chars: re.Pattern[str], write: Write) -> Step[None]:
        """As `span`, but the run is written as it comes."""
        while True:
            run = chars.match(self._text, self._at)
            assert run is not None
            self._at = run.end()
            write(run[0])
            if self._at < len(self._text) or self.closed:
                return
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Step[str]:
        """Write the text before the first marker, and return that marker, which is left unread.

        Without one, all the text is written, and nothing is returned.
        """
        whole, begun, longest = _patterns(markers)
        while True:
            text, start = self._text, self._at
            found = whole.search(text, start)
            end = found.start() if found else len(text)
            maybe = None if self.closed else begun.search(text, max(start, len(text) - longest))
            if maybe and maybe.start() <= end:
                end, found = maybe.start(), None
            self._at = end
            if end > start:
                write(text[start:end])
            if found or self.closed:
                return found[0] if found else ""
            yield

    def before(self, *markers: str) -> Step[str]:
        """The text before the first marker, which must come, and is left unread."""
        text: list[str] = []
        if not (yield from self.until(markers, text.append)):
            raise Malformed
        return "".join(text)

    def _ends_inside(self, literal: str) -> bool:
        left = len(self._text) - self._at
        return left < len(literal) and literal.startswith(self._text[self._at :])


def finish(step: Step[Result]) -> Result:
    """Run a parser whose scanner is closed, and which therefore never waits."""
    try:
        next(step)
    except StopIteration as done:
        result: Result = done.value
        return result
    raise AssertionError("a parser waited for text after the end")


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    begun = "|".join(map(re.escape, starts)) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers))
