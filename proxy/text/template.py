"""Renders a conversation with the model's chat template, and finds the formats that it has."""

import inspect
import json
from typing import Any

from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError
from kvrelay.proxy.text import history
from kvrelay.proxy.text.effort import Effort
from kvrelay.proxy.text.formats import registry
from kvrelay.proxy.text.formats.call_format import CallFormat
from kvrelay.proxy.text.formats.reasoning import Thinking
from kvrelay.proxy.text.history import Abilities, Json
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.tokenizer import TextTokenizer

_PROBE = "kvrelay_probe"
_BARE_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    """What a template can do is found by rendering with it, once."""

    def __init__(self, tokenizer: TextTokenizer, source: str | None, model: ModelInfo) -> None:
        """`source` replaces the checkpoint's template. One of the two must exist."""
        self._pretrained = tokenizer.pretrained
        self._override = source
        self.defaults = model.template_defaults
        # These would steer transformers itself, or even replace the template.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self.reserved = frozenset({*arguments, "self", "messages", "conversations"})
        if reserved := sorted(self.reserved & self.defaults.keys()):
            raise ConfigError(
                f"--default-chat-template-kwargs: {reserved[0]!r} is not a template's to set"
            )
        messages = [{"role": "user", "content": _PROBE}]
        try:
            source = str(self._pretrained.get_chat_template(source))
            shown = _PROBE in self._apply(messages, add_generation_prompt=True)
        except Exception as error:
            raise ConfigError(f"The chat template does not render: {error}") from error
        if not shown:
            raise ConfigError("The chat template leaves out the user's message.")
        self._can = Abilities.of(self._try)
        added = tokenizer.vocabulary.added
        self.call_format, self.warning = self._choose_calls(source, added, model.tool_call_parser)
        self.reasoning = registry.recognise_reasoning(source, added, model.reasoning_parser)
        if self.call_format is registry.HARMONY_CALLS and self.reasoning is not registry.HARMONY:
            if model.reasoning_parser:
                raise ConfigError(
                    f"--reasoning-parser {model.reasoning_parser} cannot read Harmony's channels, "
                    "which hold this model's tool calls too. Leave the flag out"
                )
            self.reasoning = registry.HARMONY
        own = registry.recognise_reasoning(source, added)
        self.effort = Effort(self._try, self.reasoning or own, source, added)

    @property
    def formats(self) -> dict[str, str]:
        """By the names that the flags take."""
        reasoning = self.reasoning.names[0] if self.reasoning else registry.NO_REASONING
        return {"tool_calls": self.call_format.names[0], "reasoning": reasoning}

    def render(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        """`tools` are the functions to tell the model of."""
        if tools and not self._can.tools:
            messages = history.with_instructions(messages, _describe(tools, self.call_format))
        elif tools:
            missing = {} if self._can.bare_tools else _BARE_TOOL
            functions = [tool | (missing | tool) for tool in tools]
            options = {**options, "tools": [{"type": "function", "function": f} for f in functions]}
        messages = history.fit(messages, self._can, self.call_format)
        try:
            return self._apply(messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template refused them: {error}", "messages") from error

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """The state in which a prompt leaves the reply. `continued` is the reply so far."""
        return self.reasoning.state_after(prompt, continued) if self.reasoning else "off"

    def _choose_calls(
        self, source: str, added: dict[str, int], parser: str
    ) -> tuple[CallFormat, str | None]:
        """The format, and a warning if the template does not show it."""
        written = self._can.written_call
        own = registry.recognise_calls(written, added)
        # A template that asks for these tags but does not write calls itself.
        asks_for_tags = self._can.tools and "<tool_call>" in source + written
        if own is None and asks_for_tags and not self._can.calls:
            own = registry.HERMES
        if parser:
            chosen = registry.recognise_calls(written, added, parser)
            assert chosen is not None
            if own in (None, chosen):
                return chosen, None
            assert own is not None
            return chosen, (
                f"--tool-call-parser is {parser}, but the chat template writes calls as "
                f"{own.names[0]}. Calls in that format will come back as text."
            )
        if own is not None:
            return own, None
        if self._can.tools:
            guess = registry.HERMES if asks_for_tags else registry.LLAMA_JSON
            return guess, (
                "The chat template's format of tool calls is not recognised. Replies are read as "
                f"{guess.names[0]}, and other calls come back as text. See --tool-call-parser."
            )
        return registry.DESCRIBED, (
            "The chat template has no format of tool calls, so tools are described in the system "
            "message, and the model is asked for hermes calls."
        )

    def _apply(self, messages: list[Json], **options: Any) -> str:
        text: str = self._pretrained.apply_chat_template(
            messages, chat_template=self._override, tokenize=False, **self.defaults | options
        )
        return text

    def _try(self, messages: list[Json], **options: Any) -> str:
        try:
            return self._apply(messages, add_generation_prompt=True, **options)
        except Exception:
            return ""


def find_template(
    tokenizer: TextTokenizer, source: str | None, model: ModelInfo
) -> ChatTemplate | None:
    """`source`, or else the checkpoint's template if it has one."""
    if source is None and not tokenizer.pretrained.chat_template:
        return None
    return ChatTemplate(tokenizer, source, model)


def _describe(tools: list[Json], call_format: CallFormat) -> str:
    """Small models are touchy about this wording. Try a change on SmolLM2-1.7B's tool loops."""
    # Where `properties` leads a schema, they write it into their arguments too.
    tools = [
        {**tool, "parameters": {"type": "object", **tool["parameters"]}}
        if "parameters" in tool
        else tool
        for tool in tools
    ]
    example = call_format.write([("function_name", {"parameter": "value"})])
    return (
        "You are an assistant that can call functions. You have these tools:\n"
        f"<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        "If no tool fits the request, answer in plain text. "
        f"Otherwise call the tool, in exactly this form:\n{example}"
    )
