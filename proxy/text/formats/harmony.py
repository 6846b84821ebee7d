"""Harmony, gpt-oss's format: a reply is several messages, each with a channel or a recipient."""

import re
from dataclasses import dataclass

from kvrelay.proxy.text.formats.json_calls import HeadedCalls
from kvrelay.proxy.text.formats.lark import Lark
from kvrelay.proxy.text.formats.reasoning import ReasoningFormat, Thinking, Thoughts
from kvrelay.proxy.text.formats.scanner import Scanner, Step
from kvrelay.proxy.text.formats.tool import Tool

_START, _CHANNEL, _MESSAGE, _CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"
_END, _CALL = "<|end|>", "<|call|>"
_NEXT = f"{_END}{_START}assistant"
_FINAL, _COMMENTARY = f"{_CHANNEL}final{_MESSAGE}", f"{_CHANNEL}commentary"
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_ENDS = (_END, _CALL + _START)
_IN_STRING = (r"\\", r"\"", '"')
_CALL_OPENER = f"{_START}assistant to=functions."


@dataclass(frozen=True, kw_only=True)
class HarmonyChannels(ReasoningFormat):
    """Analysis is reasoning. A message to a function joins the answer, under one form of header."""

    opener: str = f"{_CHANNEL}analysis{_MESSAGE}"
    closer: str = _END

    @property
    def markers(self) -> tuple[str, ...]:
        return _START, _CHANNEL, _MESSAGE, _CONSTRAIN, _END, _CALL

    def state_after(self, prompt: str, continued: str | None) -> Thinking:
        return "off" if continued else "possible"

    def grammar(self, lark: Lark, thinking: Thinking) -> str:
        return f"({lark.markup(self.opener)} {lark.text(_NEXT, _ENDS)})?"

    def answer_grammar(self, lark: Lark, answer: str) -> str:
        return f"{lark.markup(_FINAL)} {answer}"

    def read(self, scanner: Scanner, thoughts: Thoughts, *, opened: bool) -> Step[None]:
        space = yield from scanner.space()
        if not (yield from scanner.ahead(_CHANNEL, _START, _MESSAGE, "to=")):
            thoughts.answer(space)
            return
        while (yield from scanner.peek()):
            header: list[str] = []
            found = yield from scanner.until((_MESSAGE, _END), header.append)
            yield from scanner.accept(found)
            if found == _MESSAGE:
                yield from _read_body(scanner, "".join(header), thoughts)
            elif found or not thoughts.cut:
                _keep_headless("".join(header), thoughts)


def _read_body(scanner: Scanner, header: str, thoughts: Thoughts) -> Step[None]:
    recipient = found[1] if (found := _RECIPIENT.search(header)) else "assistant"
    name = recipient.removeprefix("functions.")
    channel = _CHANNEL_NAME.findall(header)[-1:]
    if thoughts.has_grammar and channel == ["final"]:
        # The grammar allows no later message, so a marker in this one is only spelled-out text.
        while (yield from scanner.peek()):
            thoughts.answer(scanner.take_rest())
        return
    if thoughts.call_format and (name != recipient or name in thoughts.tools):
        thoughts.answer(f"{_CALL_OPENER}{name}{_MESSAGE}")
        while (end := (yield from scanner.until((*_ENDS, '"'), thoughts.answer))) == '"':
            yield from _copy_string(scanner, thoughts)
    else:
        # A message to a tool that was not offered, such as `python`, is not for the user.
        thoughts.inside = channel == ["analysis"] or recipient != "assistant"
        write = thoughts.reasoning if thoughts.inside else thoughts.answer
        end = yield from scanner.until(_ENDS, write)
        thoughts.inside = False
    yield from scanner.accept(end)


def _copy_string(scanner: Scanner, thoughts: Thoughts) -> Step[None]:
    """A marker inside a string of the arguments ends nothing."""
    found = yield from scanner.accept('"')
    while found:
        thoughts.answer(found)
        found = yield from scanner.accept((yield from scanner.until(_IN_STRING, thoughts.answer)))
        if found == '"':
            thoughts.answer(found)
            return


def _keep_headless(text: str, thoughts: Thoughts) -> None:
    """A message in which the model left out the marker after the header."""
    channel = _CHANNEL_NAME.search(text)
    body = re.sub(r"<\|\w+\|>", "", text[channel.end() :]).strip() if channel else ""
    (thoughts.answer if channel and channel[1] == "final" else thoughts.reasoning)(body)


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(HeadedCalls):
    """It reads calls as `HarmonyChannels` passes them on. A call ends the model's turn."""

    call: tuple[str, str] = (_CALL_OPENER, "")
    head: tuple[str, str] = ("", _MESSAGE)

    def tool_name(self, written: str) -> str:
        """In a message's header, a space ends the recipient."""
        return "".join(written.split()[:1])

    def grammar(self, lark: Lark, call: str, *, parallel: bool, free_text: bool) -> str:
        if not free_text:
            return call
        preamble = (
            f"{lark.markup(_COMMENTARY + _MESSAGE)} {lark.text(_NEXT, (*_ENDS, *self.openers))}"
        )
        return f"({preamble})? ({call} | {lark.markup(_FINAL)} {lark.text(avoid=self.openers)})"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """The model puts the recipient after the channel, and its template before."""
        to = " to=functions."
        own = lark.markup(_COMMENTARY + to, tool.name, f" {_CONSTRAIN}json{_MESSAGE}")
        templates = lark.markup(to, tool.name, f"{_COMMENTARY} json{_MESSAGE}")
        return f"({own} | {templates}) {lark.json(tool)}"
