"""The formats of reasoning that stand between two markers at the start of a reply."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvrelay.proxy.text.formats.call_format import CallFormat, Calls
from kvrelay.proxy.text.formats.lark import Lark
from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.parts import Part, Span, append

# "possible": the model may open a block. "open": the prompt has opened one.
Thinking = Literal["off", "possible", "open"]

_LINE_BREAKS = re.compile(r"\n*")


class Thoughts:
    """Takes a reply's reasoning, and its answer with any calls still in it."""

    def __init__(
        self, call_format: CallFormat | None, tools: Mapping[str, Tool], *, has_grammar: bool
    ) -> None:
        self.call_format = call_format
        self.tools = tools
        self.has_grammar = has_grammar
        self.parts: list[Part] = []
        self.inside = False  # of reasoning
        self.cut = False  # the reply has ended at its limit of tokens

    def reasoning(self, text: str) -> None:
        append(self.parts, Span("reasoning", text))

    def answer(self, text: str) -> None:
        append(self.parts, Span("text", text))


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Only a block at the very start counts. The line breaks around its markers are dropped."""

    names: tuple[str, ...]  # for --reasoning-parser, as vLLM has them
    opener: str
    closer: str
    label: str = ""  # follows the opener
    always: bool = False  # no template can stop such a model from thinking
    efforts: tuple[str, ...] | None = None  # the model's levels, if its template takes any text

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def state_after(self, prompt: str, continued: str | None) -> Thinking:
        """The state in which a prompt leaves the reply. `continued` is the reply so far."""
        if continued:
            unclosed = continued.lstrip().startswith(self.opener) and self.closer not in continued
            return "open" if unclosed else "off"
        end = prompt[-64:].rstrip()
        if end.endswith((self.opener + self.label).rstrip()):
            return "open"
        return "off" if end.endswith(self.closer) else "possible"

    def grammar(self, lark: Lark, thinking: Thinking) -> str:
        """What may come before the answer or the calls."""
        thought = rf"{lark.text(self.closer)} /\n{{1,3}}/?"
        return thought if thinking == "open" else rf'("\n"? {lark.markup(self.opener)} {thought})?'

    def answer_grammar(self, lark: Lark, answer: str) -> str:
        return answer

    def read(self, scanner: Scanner, thoughts: Thoughts, *, opened: bool) -> Step[None]:
        """Whatever is left unread is the answer."""
        if not opened:
            space = yield from scanner.space()
            if not (yield from scanner.accept(self.opener)):
                thoughts.answer(space)
                return
            thoughts.inside = True
            yield from scanner.accept(self.label)
        thoughts.inside = True
        yield from scanner.span(_LINE_BREAKS)
        markers = (self.closer, *(thoughts.call_format.openers if thoughts.call_format else ()))
        ends = (*markers, *(f"\n{marker}" for marker in markers))
        while end := (yield from scanner.until(ends, thoughts.reasoning)):
            if end.endswith(self.closer):
                yield from scanner.accept(end)
                break
            yield from self._read_calls(scanner, thoughts, end)
        thoughts.inside = False
        yield from scanner.span(_LINE_BREAKS)

    def _read_calls(self, scanner: Scanner, thoughts: Thoughts, opener: str) -> Step[None]:
        """Calls that end the reply are real, though the block is open. Others are only thought."""
        assert thoughts.call_format is not None
        scanner.mark()
        try:
            yield from scanner.space()
            while (yield from scanner.ahead(*thoughts.call_format.openers)):
                yield from thoughts.call_format.read(scanner, Calls(thoughts.tools))
                yield from scanner.space()
            real = not (yield from scanner.peek()) and not thoughts.cut
        except Malformed:
            real = False
        text = scanner.since_mark()
        if real and self.closer not in text:
            thoughts.answer(text.lstrip("\n"))
            return
        # The failed attempt may have read the closer, or a part of it. If so, give that back.
        closer_at = text.find(self.closer) if self.closer in text else len(text) - len(self.closer)
        if len(text) < len(opener):
            text += yield from scanner.expect(opener[len(text) :])
        keep = max(len(opener), closer_at - 1)
        thoughts.reasoning(text[:keep])
        scanner.unread(text[keep:])
