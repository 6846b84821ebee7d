"""The response bodies. A field that is UNSET is left out."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from kvrelay.proxy.backend import Breakdown

# An array that may be long is held as the msgspec.Raw that LongJson.array gives.
Rows = Annotated[Any, Meta(extra_json_schema={"type": "array"})]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail


class PromptTokensDetails(Struct, gc=False):
    cached_tokens: int


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class CompletionLogprobs(Struct, gc=False):
    tokens: Rows
    token_logprobs: Rows
    top_logprobs: Rows
    text_offset: Rows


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


class ChatLogprobs(Struct, gc=False):
    content: Rows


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


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "kvrelay"
    root: str
    max_model_len: int


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str
