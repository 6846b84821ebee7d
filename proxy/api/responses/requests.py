"""The request body, and the fields that it refuses."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.neutral import chat_fields_not_in
from kvrelay.proxy.api.openapi import reference
from kvrelay.proxy.api.requests import (
    Alternatives,
    Effort,
    Int64,
    Label,
    SamplingFields,
    StreamOptions,
    Variables,
)
from kvrelay.proxy.api.responses.items import ITEM_KINDS, ItemReference, Typed
from kvrelay.proxy.api.unsupported import Neutral

LOGPROBS = "message.output_text.logprobs"
PACKED_REASONING = "reasoning.encrypted_content"
# All but the first two add to items of hosted tools and images, which no response here has.
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]
Summary = Literal["auto", "concise", "detailed"]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class FunctionTool(Typed, tag="function", kw_only=True):
    name: Label
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    output_schema: dict[str, Any] | None = None
    asynchronous: bool | None = field(default=None, name="async")


class ToolSelector(Struct, kw_only=True, omit_defaults=True):
    type: Label
    name: Label | None = None


class ResponsesToolChoice(ToolSelector, kw_only=True):
    """A `function` by its name, or `allowed_tools` with a mode and tools."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ToolSelector], Meta(max_length=limits.MAX_TOOLS)] | None = None


class TextFormat(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct, kw_only=True):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Struct, kw_only=True, omit_defaults=True):
    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None


# Items and tools are decoded in a second step, which refuses other types by name, and finds the
# type of an item that states none.
NESTED_KINDS = (*ITEM_KINDS, ItemReference, FunctionTool)
_UNTYPED_ITEMS = [
    {"properties": {"type": {"type": "null"}}, "required": required}
    for required in (["role", "content"], ["id"])
]
_ITEM_SCHEMA = {"anyOf": [*map(reference, (*ITEM_KINDS, ItemReference)), *_UNTYPED_ITEMS]}
RawItem = Annotated[dict[str, Any], Meta(extra_json_schema=_ITEM_SCHEMA)]
RawTool = Annotated[dict[str, Any], Meta(extra_json_schema=reference(FunctionTool))]


class ResponsesRequest(SamplingFields, kw_only=True):
    model: str | None = None
    input: str | list[RawItem] | None = None
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    tools: Annotated[list[RawTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[Includable] | None = None
    top_logprobs: Alternatives | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    metadata: Metadata | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    priority: Int64 | None = None
    cache_salt: Label | None = None
    request_id: Label | None = None
    chat_template_kwargs: Variables | None = None
    include_reasoning: bool | None = None
    return_breakdown: bool | None = None


REFUSED: Neutral = {
    **chat_fields_not_in(ResponsesRequest),
    "access_programs": ({}, {"cyber": "standard"}),
    "background": (False,),
    "background_options": ({},),
    "context_management": ([],),
    "conversation": (),
    "image": ({},),
    "max_tokens": (),
    "n": (1,),
    "personality": (),
    "prompt": (),
    "prompt_logprobs": (),
    "storage_routing": ({},),
}
