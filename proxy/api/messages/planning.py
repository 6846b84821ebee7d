"""Plans a translated request as chat does, apart from the rules that are Anthropic's own."""

from dataclasses import replace

from msgspec import structs

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.planner import Capacity, Plan, Planner
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.text.invalid import InvalidRequest

_TOO_LONG = "context_length_exceeded"
_FIELD_NAMES = {
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
    "continue_final_message": "messages",
    "messages": "messages",  # without its index, which counts the neutral messages
    "stop": "stop_sequences",
}


def plan_reply(planner: Planner, chat: ChatRequest, capacity: Capacity) -> Plan:
    try:
        return _plan(planner, chat, capacity)
    except InvalidRequest as error:
        if error.code != _TOO_LONG:
            raise
    count = count_tokens(planner, chat, capacity.context)
    raise _too_long(f"{count} tokens > {capacity.context - 1} maximum")


def count_tokens(planner: Planner, chat: ChatRequest, context: int) -> int:
    """The length of the prompt that a reply would have, even if it is past the context."""
    most = max(context, limits.MAX_TOKENIZE_TOKENS)
    chat = structs.replace(chat, seed=0)  # or it would use up one of the server's seeds
    try:
        plan = _plan(planner, chat, Capacity(most + 1, honours_priority=True))
    except InvalidRequest as error:
        if error.code != _TOO_LONG:
            raise
        raise _too_long(f"at least {most + 1} tokens > {context - 1} maximum") from None
    return len(plan.prompts[0].tokens)


def _plan(planner: Planner, chat: ChatRequest, capacity: Capacity) -> Plan:
    """Clients send a `max_tokens` and a `thinking` that suit Claude, whatever the model is."""
    at_least_one = structs.replace(chat, max_tokens=chat.max_tokens or 1)
    try:
        plan = planner.chat(at_least_one, replace(capacity, shortens=True))
    except InvalidRequest as error:
        if error.param == "reasoning_effort" and chat.reasoning_effort not in (None, "none"):
            # Thinking is allowed, never demanded, so a model that cannot think just answers.
            return _plan(planner, structs.replace(chat, reasoning_effort=None), capacity)
        raise _in_own_names(error) from None
    if chat.max_tokens == 0:  # it only fills the prefix cache
        (prompt,) = plan.prompts
        prompt.sampling = structs.replace(prompt.sampling, max_tokens=0, grammar=None)
    return plan


def _in_own_names(error: InvalidRequest) -> InvalidRequest:
    param = (error.param or "").replace(".function.parameters", ".input_schema")
    param = _FIELD_NAMES.get(param.partition(".")[0].partition("[")[0], param)
    return InvalidRequest(error.reason, param.replace(".function", "") or None, error.code)


def _too_long(counts: str) -> InvalidRequest:
    """Agents compact their history on Anthropic's wording, and read the two numbers from it."""
    return InvalidRequest(f"prompt is too long: {counts}", code=_TOO_LONG)
