"""Estimates the proxy's memory that a request holds, for the budget of all open requests."""

from msgspec.structs import replace

from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.requests import GenerationRequest
from kvrelay.proxy.logprob_rows import row_bytes
from kvrelay.proxy.text.invalid import InvalidRequest

TOKEN_BYTES = 40  # an int and its place in a list
_PROMPT_TOKEN_BYTES = TOKEN_BYTES + 8  # with its part of the block keys
_TEXT_BYTES = 24  # of a token in a transcript
_CHOICE_BYTES = 2048
_MARK_BYTES = 64
ANSWER_SHARE = 0.5  # of the budget: the most that an answer which is not streamed may ask for


def parsed_bytes(body: bytes, marks: int) -> int:
    """The body and its objects. Each number in an array takes a comma."""
    return 3 * len(body) + _MARK_BYTES * marks + TOKEN_BYTES * body.count(b",")


def planned_bytes(plan: Plan, body_bytes: int) -> int:
    held = 3 * body_bytes
    for prompt in plan.prompts:
        scored = prompt.sampling.prompt_logprobs
        token_bytes = _PROMPT_TOKEN_BYTES + (0 if scored is None else row_bytes(scored))
        held += len(prompt.tokens) * token_bytes + prompt.n * _CHOICE_BYTES
    return held


def unsent_token_bytes(plan: Plan) -> int:
    """What a generated token holds until it is sent, beside the `TOKEN_BYTES` for failover."""
    alternatives = plan.prompts[0].sampling.logprobs
    return _TEXT_BYTES + (0 if alternatives is None else TOKEN_BYTES + row_bytes(alternatives))


def fit_answer(plan: Plan, request: GenerationRequest, budget_bytes: int) -> None:
    """Refuse an answer that could not be held until its end. A default length is lowered."""
    if request.stream:
        return
    most = int(ANSWER_SHARE * budget_bytes) // (TOKEN_BYTES + unsent_token_bytes(plan))
    asked = sum(prompt.n * prompt.sampling.max_tokens for prompt in plan.prompts)
    if asked <= most:
        return
    each = most // sum(prompt.n for prompt in plan.prompts)
    given = [n for n in ("max_completion_tokens", "max_tokens") if getattr(request, n) is not None]
    if given or each < max(1, request.min_tokens or 0):
        raise InvalidRequest(
            f"the answer could have {asked} tokens in all, and with these logprobs one that is "
            f"not streamed may have {most}. Stream it, or ask for less",
            given[0] if given else "n",
            "response_too_large",
        )
    for prompt in plan.prompts:
        prompt.sampling = replace(prompt.sampling, max_tokens=min(prompt.sampling.max_tokens, each))
