"""The request bodies, and the fields that are refused.

`cache_control` and `metadata` are skipped like any unknown field: every prefix is cached, and a
label changes no answer.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.neutral import CalledName, chat_fields_not_in
from kvrelay.proxy.api.requests import Count, Fraction, Int64, Label, StopStrings, Variables
from kvrelay.proxy.api.unsupported import Neutral

Positive = Annotated[int, Meta(ge=1)]
EffortLevel = Literal["low", "medium", "high", "xhigh", "max"]


class Block(Struct, tag_field="type", kw_only=True):
    pass


class TextBlockParam(Block, tag="text"):
    text: str
    citations: list[Any] | None = None


class OnlyTextParam(Struct):
    """A text block where no other kind may be. There, msgspec would let a tag be left out."""

    type: Literal["text"]
    text: str
    citations: list[Any] | None = None


class ThinkingBlockParam(Block, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlockParam(Block, tag="redacted_thinking"):
    data: str


class DirectCaller(Struct):
    type: Literal["direct"]


class ToolUseBlockParam(Block, tag="tool_use"):
    id: str
    name: CalledName
    input: dict[str, Any]
    caller: DirectCaller | None = None
    toolset_name: None = None


class ToolResultBlockParam(Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[OnlyTextParam] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    toolset_name: None = None


AssistantBlock = (
    TextBlockParam | ThinkingBlockParam | RedactedThinkingBlockParam | ToolUseBlockParam
)


class UserTurn(Struct, tag="user", tag_field="role"):
    content: str | list[TextBlockParam | ToolResultBlockParam]


class AssistantTurn(Struct, tag="assistant", tag_field="role"):
    content: str | list[AssistantBlock]


class TurnOutputConfig(Struct):
    effort: EffortLevel | None = None


class SystemTurn(Struct, tag="system", tag_field="role"):
    content: str | list[OnlyTextParam] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnOutputConfig | None = None


Turn = UserTurn | AssistantTurn | SystemTurn


class ClientTool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: Label
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    defer_loading: bool | None = None
    allowed_callers: Annotated[list[Literal["direct"]], Meta(min_length=1)] | None = None


class ToolUseChoice(Struct, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: Label | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct, kw_only=True):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Positive | None = None
    display: Literal["summarized", "omitted"] | None = None


class JsonOutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, kw_only=True):
    effort: EffortLevel | None = None
    format: JsonOutputFormat | None = None
    task_budget: None = None


class SomeThinkingTurns(Struct, tag="thinking_turns", tag_field="type"):
    value: Positive


class AllThinkingTurns(Struct, tag="all", tag_field="type"):
    pass


class ClearThinking(Struct):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | SomeThinkingTurns | AllThinkingTurns | None = None


class ContextEdits(Struct):
    edits: Annotated[list[ClearThinking], Meta(max_length=1)] | None = None


class CountTokensRequest(Struct, kw_only=True):
    """All that decides the prompt."""

    model: str | None = None
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[OnlyTextParam] | None = None
    tools: Annotated[list[ClientTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: JsonOutputFormat | None = None
    context_management: ContextEdits | None = None
    chat_template_kwargs: Variables | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: Int64 | None = None
    priority: Int64 | None = None
    cache_salt: Label | None = None


REFUSED: Neutral = {
    **chat_fields_not_in(MessagesRequest),
    "billing_policy": (),
    "compaction": (),
    "container": (),
    "diagnostics": ({}, {"previous_message_id": None}),
    "fallback_credit_token": (),
    "fallbacks": ([],),
    "inference_geo": ("global",),
    "mcp_servers": ([],),
    "n": (1,),
    "resumption": ({"type": "disabled"},),
    "server_timeout_minutes": (),
    "service_tier": ("auto", "standard_only"),
    "speed": ("standard",),
    "thread": (),
}
