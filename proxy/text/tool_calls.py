"""Finds tool calls in a reply's answer, as the text arrives."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvrelay.proxy.text.formats.call_format import CallFormat, Calls
from kvrelay.proxy.text.formats.scanner import Malformed, Scanner, Step
from kvrelay.proxy.text.formats.tool import Tool
from kvrelay.proxy.text.parts import CallDelta, Part, Span, append

# A call is sent once it is whole, since a client may run one that the model never finished. But
# past this many characters of arguments it streams, so that a client sees a long one progress.
HELD_CHARS = 256


@dataclass(slots=True, frozen=True)
class CallRules:
    format: CallFormat
    tools: Mapping[str, Tool]
    parallel: bool = True  # if not, calls after the first are dropped
    earlier_calls: int = 0  # in the conversation
    after_text: bool = True  # if not, a reply that starts with text has no calls


class _Reply(Calls):
    """Collects a reply's text and calls."""

    def __init__(self, rules: CallRules) -> None:
        super().__init__(rules.tools)
        self._rules = rules
        self.scanner = Scanner()
        self.parts: list[Part] = []
        self.count = 0
        self.sure = False  # that the text being read is a call
        self.streaming = False
        self.broken = False  # a call was sent whose arguments were never finished
        self._name = self._held = ""
        self._space: list[str] = []  # held, since a call may follow
        self._after_text = False

    def text(self, text: str) -> None:
        if bare := text.rstrip():
            append(self.parts, Span("text", "".join(self._space) + bare))
            self._space, self._after_text = [], True
        if len(bare) < len(text):
            self._space.append(text[len(bare) :])

    def end_text(self, *, before_call: bool) -> None:
        """Space between calls, or that the template puts before them, is no part of the text."""
        if self._after_text:
            keep = not (before_call and self._rules.format.lead)
        else:
            keep = not (before_call or self.count)
        if keep:
            append(self.parts, Span("text", "".join(self._space)))
        self._space, self._after_text = [], False

    def begin(self, name: str, *, marked: bool = True) -> Tool:
        tool = super().begin(name, marked=marked)
        self._name, self._held, self.sure = name, "", True
        return tool

    def write(self, text: str) -> None:
        if self.streaming:
            self._send(CallDelta(self.count - 1, text))
            return
        self._held += text
        if len(self._held) > HELD_CHARS:
            self._start()

    def end(self) -> None:
        if not self.streaming:
            self._start()
        self.streaming = False
        self.settle()

    def settle(self) -> None:
        self.scanner.mark()

    def give_up(self) -> None:
        """What was being read is no call. It becomes text, unless a part of it has been sent."""
        if not self.streaming:
            self.text(self.scanner.since_mark())
        elif self._rules.parallel or self.count == 1:
            self.broken = True

    def _start(self) -> None:
        self.end_text(before_call=True)
        call_id = self._rules.format.make_id(self._name, self._rules.earlier_calls + self.count)
        self._send(CallDelta(self.count, self._held, call_id, self._name))
        self.count += 1
        self.streaming = True

    def _send(self, delta: CallDelta) -> None:
        if delta.arguments and (self._rules.parallel or not delta.index):
            append(self.parts, delta)


class ToolCallParser:
    """What looked like a call and was none comes out as text. One that is cut off is left out."""

    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self._reply = _Reply(rules)
        self._reader = _read(rules, self._reply)

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and all of them are whole."""
        return self._reply.count > 0 and not self._reply.broken

    def feed(self, text: str, finish: str | None = None) -> list[Part]:
        """The new text and calls, in order. Text after a `finish` is read as a new message."""
        reply = self._reply
        reply.scanner.add(text)
        next(self._reader)
        if finish is not None:
            cut_off = finish == "length" and reply.sure
            if not cut_off:
                reply.scanner.closed = True
                next(self._reader, None)
            reply.end_text(before_call=cut_off)
            reply.scanner = Scanner()
            self._reader = _read(self._rules, reply)
        parts, reply.parts = reply.parts, []
        return parts


def _read(rules: CallRules, reply: _Reply) -> Step[None]:
    call_format, scanner = rules.format, reply.scanner
    if call_format.bare_starts:
        reply.text((yield from scanner.space()))
        if (yield from scanner.ahead(*call_format.bare_starts)):
            yield from _read_calls(call_format, scanner, reply)
    if not (rules.after_text or reply.count or (yield from scanner.ahead(*call_format.openers))):
        while (yield from scanner.peek()):
            reply.text(scanner.take_rest())
    while (yield from scanner.until(call_format.openers, reply.text)):
        reply.sure = True
        yield from _read_calls(call_format, scanner, reply)


def _read_calls(call_format: CallFormat, scanner: Scanner, reply: _Reply) -> Step[None]:
    scanner.mark()
    try:
        yield from call_format.read(scanner, reply)
    except Malformed:
        reply.give_up()
    scanner.since_mark()
    reply.sure = reply.streaming = False
