"""The response bodies, and parts of them, that belong to no one dialect."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

# An array that may be long is held as the msgspec.Raw that LongJson.array gives.
Rows = Annotated[Any, Meta(extra_json_schema={"type": "array"})]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail


class CompletionLogprobs(Struct, gc=False):
    tokens: Rows
    token_logprobs: Rows
    top_logprobs: Rows
    text_offset: Rows


class ChatLogprobs(Struct, gc=False):
    content: Rows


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
