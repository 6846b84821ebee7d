"""The response bodies, and the events of a stream. Each one's tag is its `type`."""

from typing import Any, Literal

from msgspec import Struct

StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct, kw_only=True):
    """The three counts of input tokens add up to the prompt's length."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Ending(Struct):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class AssistantReply(Struct, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int


class ModelEntry(Struct, tag="model", kw_only=True):
    id: str
    display_name: str
    created_at: str
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int
    max_tokens: int


class ModelPage(Struct):
    data: list[ModelEntry]
    has_more: bool
    first_id: str | None
    last_id: str | None


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


class MessageStart(Struct, tag="message_start"):
    message: AssistantReply


class BlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class BlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class BlockStop(Struct, tag="content_block_stop"):
    index: int


class MessageDelta(Struct, tag="message_delta"):
    delta: Ending
    usage: MessageUsage


class MessageStop(Struct, tag="message_stop"):
    pass
