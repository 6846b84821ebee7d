"""The response bodies. A field that is UNSET is left out."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from kvrelay.proxy.api.bodies import ChatLogprobs, CompletionLogprobs, Rows
from kvrelay.proxy.backend import Breakdown


class PromptTokensDetails(Struct, gc=False):
    cached_tokens: int


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class CompletionChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Rows = UNSET


class FunctionDelta(Struct, gc=False, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(Struct, gc=False, kw_only=True):
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionDelta


class Reply(Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct, gc=False):
    index: int
    message: Reply | UnsetType = UNSET
    delta: Reply | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET


class Envelope(Struct, gc=False):
    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Usage | UnsetType | None = UNSET
    breakdown: list[Breakdown] | UnsetType = UNSET


class Completion(Envelope, gc=False):
    """A whole response, or one chunk of a stream."""

    choices: list[CompletionChoice]


class ChatCompletion(Envelope, gc=False):
    """A whole response, whose choices have `message`, or a chunk, whose choices have `delta`."""

    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Rows = UNSET
