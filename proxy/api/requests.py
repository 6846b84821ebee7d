"""The request bodies. Their types and ranges are both the validation and the OpenAPI schema.

Null means the same as leaving a field out, and unknown fields are skipped.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay.proxy.api import limits

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenId = Count
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
Label = Annotated[str, Meta(min_length=1, max_length=limits.MAX_LABEL_CHARS)]
StopString = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_CHARS)]
StopStrings = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]
TokenIds = Annotated[list[TokenId], Meta(max_length=limits.MAX_LISTED_TOKENS)]
LogitBias = Annotated[
    dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]],
    Meta(
        max_length=limits.MAX_LISTED_TOKENS,
        extra_json_schema={"propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"}},
    ),
]
Choices = Annotated[list[str], Meta(min_length=1)]
PromptText = Annotated[str, Meta(min_length=1)]
PromptTokens = Annotated[list[TokenId], Meta(min_length=1)]
# msgspec allows one array type in a union, so that the items are alike is checked later.
PromptList = Annotated[
    list[TokenId | PromptText | PromptTokens],
    Meta(
        min_length=1,
        extra_json_schema={
            "anyOf": [
                {"items": {"type": "integer"}},
                {"items": {"type": "string"}, "maxItems": limits.MAX_PROMPTS},
                {"items": {"type": "array"}, "maxItems": limits.MAX_PROMPTS},
            ]
        },
    ),
]


class StructuredOutputs(Struct, kw_only=True):
    """Exactly one of json, json_object, regex, choice and grammar."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: Label | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    structural_tag: None = None


class NamedSchema(Struct, kw_only=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class SamplingFields(Struct, kw_only=True):
    """How to generate. None takes the checkpoint's default, or else the neutral value."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: LogitBias | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    structured_outputs: StructuredOutputs | None = None


class StreamOptions(Struct, kw_only=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    model: str | None = None
    max_completion_tokens: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    best_of: Count | None = None
    priority: Int64 | None = None
    cache_salt: Label | None = None
    request_id: Label | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_breakdown: bool | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: PromptText | PromptList
    echo: bool | None = None
    logprobs: Alternatives | None = None


class TextPart(Struct, tag="text", tag_field="type"):
    text: str


class RefusalPart(Struct, tag="refusal", tag_field="type"):
    refusal: str


class CalledFunction(Struct, kw_only=True):
    name: Label
    arguments: str | dict[str, Any] | None = None


class EarlierCall(Struct, kw_only=True):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Struct, kw_only=True, omit_defaults=True):
    name: Label
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    function: Function
    type: Literal["function"] | None = None


class FunctionName(Struct):
    name: Label


class NamedTool(Struct, kw_only=True):
    function: FunctionName
    type: Literal["function"] | None = None


class AllowedTools(Struct, kw_only=True):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Meta(max_length=limits.MAX_TOOLS)]


class ToolChoice(Struct, kw_only=True):
    """One function that must be called, or the tools that may be."""

    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Variables = Annotated[dict[str, Any], Meta(max_length=limits.MAX_TEMPLATE_VARIABLES)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Variables | None = None


class TokenizeRequest(Struct, kw_only=True):
    """Exactly one of prompt and messages."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Variables | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct, kw_only=True):
    tokens: list[TokenId]
    model: str | None = None
    skip_special_tokens: bool | None = None
