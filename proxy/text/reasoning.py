"""Separates a reply's `<think>` block from its content, as the text arrives."""

from typing import Literal

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# "possible": the model may open a block. "open": the prompt has opened one.
Thinking = Literal["off", "possible", "open"]


class ReasoningSplitter:
    """Only a block at the very start counts. The line breaks around its tags are dropped."""

    __slots__ = ("_held", "_state")

    def __init__(self, *, opened: bool) -> None:
        self._state = "opened" if opened else "start"
        self._held = ""

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """The new reasoning and the new content."""
        if self._state == "content":
            return "", text
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            bare = text.lstrip()
            if bare.startswith(THINK_OPEN):
                text, self._state = bare[len(THINK_OPEN) :], "opened"
            elif THINK_OPEN.startswith(bare) and not final:
                text, self._held = "", text
            else:
                self._state = "content"
        if self._state == "opened" and (text := text.lstrip("\n")):
            self._state = "thinking"
        if self._state == "thinking":
            reasoning, closed, text = text.partition(THINK_CLOSE)
            if closed:
                reasoning, self._state = reasoning.removesuffix("\n"), "closed"
            elif not final:
                start = _possible_close(reasoning)
                reasoning, self._held = reasoning[:start], reasoning[start:]
        if self._state == "closed" and (text := text.lstrip("\n")):
            self._state = "content"
        return reasoning, text


def _possible_close(text: str) -> int:
    """Where a tail starts that could grow into the closing tag and the line break before it."""
    start = text.rfind("<")
    if start < 0 or not THINK_CLOSE.startswith(text[start:]):
        start = len(text)
    return start - 1 if text.endswith("\n", 0, start) else start
