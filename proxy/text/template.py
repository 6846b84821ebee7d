"""Renders a conversation with the model's chat template."""

import inspect
import json
import re
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from kvrelay.proxy.text.tokenizer import TextTokenizer
from kvrelay.proxy.text.tool_calls import CALL_CLOSE, CALL_OPEN, CallFormat

Json = dict[str, Any]

_PROBE = "kvrelay_probe"


class ChatTemplate:
    """What a template can do is found by rendering with it, once."""

    def __init__(self, tokenizer: TextTokenizer, source: str | None, defaults: Json) -> None:
        """`source` replaces the checkpoint's template. One of the two must exist."""
        self._pretrained = tokenizer.pretrained
        self._override = source
        self.defaults = defaults
        # These would steer transformers itself, or even replace the template.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self.reserved = frozenset({*arguments, "self", "messages", "conversations"})
        if reserved := sorted(self.reserved & defaults.keys()):
            raise ConfigError(
                f"--default-chat-template-kwargs: {reserved[0]!r} is not a template's to set"
            )
        messages = [{"role": "user", "content": _PROBE}]
        try:
            self._source: str = self._pretrained.get_chat_template(source)
            shown = _PROBE in self._apply(messages, add_generation_prompt=True)
        except Exception as error:
            raise ConfigError(f"The chat template does not render: {error}") from error
        if not shown:
            raise ConfigError("The chat template leaves out the user's message.")
        described = self._render_probe_tool()
        self._takes_tools = _PROBE in described
        untagged = self._takes_tools and CALL_OPEN not in described + self._source
        self.call_format: CallFormat = "llama" if untagged else "hermes"
        self.thinks = THINK_CLOSE in tokenizer.vocabulary.added or any(
            sign in self._source for sign in (THINK_OPEN, THINK_CLOSE, "enable_thinking")
        )

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{variable}\b", self._source) is not None

    def render(self, messages: list[Json], tools: list[Json], options: Json, *, offer: bool) -> str:
        """Without `offer`, the model sees the calls made so far but is told of no tool."""
        if tools and not self._takes_tools:
            messages = _calls_as_text(messages)
            if offer:
                messages = _with_instructions(messages, _describe(tools))
        elif tools and offer:
            options = {**options, "tools": tools}
        try:
            return self._apply(messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template refused them: {error}", "messages") from error

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """The state in which a prompt leaves the reply. `continued` is the reply so far."""
        if not self.thinks:
            return "off"
        if continued:
            unclosed = continued.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in continued
            return "open" if unclosed else "off"
        end = prompt[-64:].rstrip()
        if end.endswith(THINK_OPEN):
            return "open"
        return "off" if end.endswith(THINK_CLOSE) else "possible"

    def _apply(self, messages: list[Json], **options: Any) -> str:
        text: str = self._pretrained.apply_chat_template(
            messages, chat_template=self._override, tokenize=False, **self.defaults | options
        )
        return text

    def _render_probe_tool(self) -> str:
        parameters = {"type": "object", "properties": {}}
        function = {"name": _PROBE, "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        try:
            return self._apply([{"role": "user", "content": "Hello"}], tools=tools)
        except Exception:  # a template that fails on tools has no place for them
            return ""


def find_template(
    tokenizer: TextTokenizer, source: str | None, defaults: Json
) -> ChatTemplate | None:
    """`source`, or else the checkpoint's template if it has one."""
    if source is None and not tokenizer.pretrained.chat_template:
        return None
    return ChatTemplate(tokenizer, source, defaults)


def _describe(tools: list[Json]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _written_call("NAME", {"PARAMETER": "VALUE"})
    return (
        f"These functions are available, one on each line:\n{listing}\n\n"
        f"To use one, reply in exactly this form:\n{example}\n"
        "Its result comes back in the next message. If none is needed, answer in plain text."
    )


def _written_call(name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}"


def _with_instructions(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _calls_as_text(messages: list[Json]) -> list[Json]:
    """Earlier calls and their results, for a template that would drop them."""
    turns: list[tuple[Json, list[str]]] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            if previous_role != "tool":  # some templates insist that turns alternate
                turns.append(({"role": "user"}, []))
            turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            turn = dict(message)
            calls = [_written_call(**call["function"]) for call in turn.pop("tool_calls", ())]
            turns.append((turn, [turn["content"], *calls]))
        previous_role = message["role"]
    return [{**turn, "content": "\n".join(filter(None, parts))} for turn, parts in turns]
