"""Fills in and checks the sampling settings that go to workers."""

import random
from collections.abc import Iterable

from msgspec.structs import replace

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.request import Sampling
from kvrelay.proxy.api.requests import GenerationRequest
from kvrelay.proxy.text.invalid import InvalidRequest

_VANISHING = 1e-5  # a temperature or top_p below this is greedy


def check_token_ids(tokens: Iterable[int], limit: int, param: str) -> None:
    if (largest := max(tokens, default=0)) >= limit:
        raise InvalidRequest(f"token id {largest} is out of range; ids are below {limit}", param)


def shared_sampling(
    request: GenerationRequest,
    model: ModelInfo,
    *,
    logprobs: int | None,
    prompt_logprobs: int | None,
    grammar: str | None,
) -> Sampling:
    """All but `max_tokens` and `seed`, which `sampling_for_prompt` sets."""

    def setting(name: str, neutral: float) -> float:
        given: float | None = getattr(request, name)
        return model.sampling_defaults.get(name, neutral) if given is None else given

    for name in ("min_tokens", "ignore_eos"):
        if grammar is not None and getattr(request, name):
            raise InvalidRequest("cannot be used with a grammar, which decides the end", name)
    if request.best_of not in (None, request.n or 1):
        raise InvalidRequest("not supported; it may only equal n", "best_of")
    check_token_ids(request.logit_bias or (), model.token_limit, "logit_bias")
    temperature, top_p, top_k = setting("temperature", 1), setting("top_p", 1), setting("top_k", 0)
    greedy = temperature < _VANISHING or top_p < _VANISHING
    return Sampling(
        max_tokens=0,
        temperature=0.0 if greedy else float(temperature),
        top_k=int(top_k) if 0 < top_k < model.token_limit and not greedy else 0,
        top_p=1.0 if greedy else float(top_p),
        min_p=0.0 if greedy else float(setting("min_p", 0)),
        repetition_penalty=float(setting("repetition_penalty", 1)),
        presence_penalty=float(setting("presence_penalty", 0)),
        frequency_penalty=float(setting("frequency_penalty", 0)),
        logit_bias=request.logit_bias or {},
        stop_token_ids=_stop_token_ids(request, model),
        min_tokens=request.min_tokens or 0,
        logprobs=logprobs and min(logprobs, model.token_limit),
        prompt_logprobs=prompt_logprobs and min(prompt_logprobs, model.token_limit),
        grammar=grammar,
    )


def sampling_for_prompt(
    shared: Sampling,
    request: GenerationRequest,
    *,
    prompt_tokens: int,
    context: int,
    default_max_tokens: int,
    shorten: bool,
    most_tokens: int | None,
    seeds: random.Random,
) -> Sampling:
    """A default limit shrinks to fit the context; one that was asked for, only with `shorten`."""
    param = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    max_tokens: int | None = getattr(request, param)
    room = context - prompt_tokens
    if max_tokens is not None and most_tokens is not None:
        max_tokens = min(max_tokens, most_tokens)
    if max_tokens is None:
        max_tokens = max(default_max_tokens, shared.min_tokens)
    elif max_tokens > room and not shorten:
        raise InvalidRequest(
            f"this model's maximum context length is {context} tokens, and the prompt's "
            f"{prompt_tokens} leave room for {room}, not {max_tokens}",
            param,
            "context_length_exceeded",
        )
    max_tokens = min(max_tokens, room, most_tokens or room)
    if shared.min_tokens > max_tokens:
        raise InvalidRequest(f"is more than the {max_tokens} tokens allowed", "min_tokens")
    seed = seeds.getrandbits(63) if request.seed is None else request.seed
    return replace(shared, max_tokens=max_tokens, seed=seed)


def _stop_token_ids(request: GenerationRequest, model: ModelInfo) -> tuple[int, ...]:
    stop_ids = set(request.stop_token_ids or ())
    check_token_ids(stop_ids, model.spec.vocab_size, "stop_token_ids")
    if not request.ignore_eos:
        stop_ids.update(model.eos_token_ids)
    banned = sum(token < model.token_limit for token in stop_ids)
    if request.min_tokens and banned == model.token_limit:
        raise InvalidRequest("with these stop_token_ids, no token is left to sample", "min_tokens")
    return tuple(sorted(stop_ids))
