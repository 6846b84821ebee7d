"""Separates a reply's reasoning from its answer, as the text arrives."""

from kvrelay.proxy.text.formats.reasoning import ReasoningFormat, Thoughts
from kvrelay.proxy.text.formats.scanner import Scanner
from kvrelay.proxy.text.parts import Part
from kvrelay.proxy.text.tool_calls import CallRules


class ReasoningSplitter:
    __slots__ = ("_reader", "_scanner", "_thoughts", "done")

    def __init__(
        self,
        kind: ReasoningFormat,
        calls: CallRules | None,
        *,
        opened: bool,
        has_grammar: bool = False,
    ) -> None:
        self._scanner = Scanner()
        call_format, tools = (calls.format, calls.tools) if calls else (None, {})
        self._thoughts = Thoughts(call_format, tools, has_grammar=has_grammar)
        self._reader = kind.read(self._scanner, self._thoughts, opened=opened)
        self._thoughts.inside = opened
        self.done = False  # all further text is the answer

    @property
    def inside(self) -> bool:
        return self._thoughts.inside

    def feed(self, text: str, finish: str | None = None) -> list[Part]:
        """Spans of reasoning, and of the answer with any calls still in it."""
        thoughts = self._thoughts
        self._scanner.add(text)
        if finish is not None:
            self._scanner.closed, thoughts.cut = True, finish == "length"
        self.done = next(self._reader, True) is True
        if self.done:
            thoughts.answer(self._scanner.take_rest())
        parts, thoughts.parts = thoughts.parts, []
        return parts
