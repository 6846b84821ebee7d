"""The response bodies."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from kvrelay.proxy.api.responses.items import Item
from kvrelay.proxy.api.responses.requests import ReasoningOptions, ResponsesToolChoice, TextOptions
from kvrelay.proxy.backend import Breakdown


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(Struct, kw_only=True):
    """The fields from `model` on repeat the request's, with their defaults filled in."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: ResponseFailure | None = None
    incomplete_details: IncompleteDetails | None = None
    output: list[Item] = []
    usage: ResponseUsage | None = None
    breakdown: list[Breakdown] | UnsetType = UNSET
    model: str
    instructions: str | None
    previous_response_id: str | None
    store: bool
    truncation: Literal["auto", "disabled"]
    tools: list[dict[str, Any]]
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice
    parallel_tool_calls: bool
    max_tool_calls: int | None
    text: TextOptions
    reasoning: ReasoningOptions
    top_logprobs: int
    max_output_tokens: int | None
    temperature: float
    top_p: float
    metadata: dict[str, str]
    user: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None
    background: bool = False
    service_tier: Literal["default"] = "default"


class ItemList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


class DeletedResponse(Struct):
    id: str
    object: Literal["response.deleted"] = "response.deleted"
    deleted: bool = True


class InputTokenCount(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"
