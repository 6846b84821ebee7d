"""The rules that Responses and Messages share as they translate to the neutral request."""

from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.proxy.api.requests import CalledFunction, ChatRequest, EarlierCall, Message
from kvrelay.proxy.api.unsupported import UNSUPPORTED, Neutral

# Longer than a tool's name may be: the model can call any name, and its call must be taken back.
CalledName = Annotated[str, Meta(min_length=1)]


def chat_fields_not_in(request: type[Struct]) -> Neutral:
    """The fields to refuse, as they would otherwise be skipped like unknown ones."""
    fields = {**dict.fromkeys(ChatRequest.__struct_fields__, ()), **UNSUPPORTED[ChatRequest]}
    return {name: fields[name] for name in fields if name not in request.__struct_fields__}


class AssistantParts:
    """All that the assistant wrote in one turn, which chat has as one message."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self._calls: list[EarlierCall] = []

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, object]) -> None:
        function = CalledFunction(name=name, arguments=arguments)
        self._calls.append(EarlierCall(id=call_id, type="function", function=function))

    def message(self) -> Message:
        return Message(
            role="assistant",
            content="".join(self.texts),
            reasoning_content="".join(self.thoughts) or None,
            tool_calls=self._calls or None,
        )
