"""Sorts the keyword arguments of `LLM` and its methods, under vLLM's names, and checks them."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Struct

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.api.parsing import to_builtins
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.settings import vllm_flags
from kvrelay.settings.model import JSON_FLAGS, ModelOptions, RequestOptions
from kvrelay.settings.operation import HttpOptions, LogOptions
from kvrelay.settings.options import EngineOptions, ProxyOptions, WorkerOptions

Group = TypeVar("Group", bound=Struct)

_OWN = (EngineOptions, ModelOptions, RequestOptions)
_OF_SERVERS = (ProxyOptions, WorkerOptions, HttpOptions, LogOptions)
_SILENT = {"disable_log_stats": True, "disable_log_requests": True, "enable_log_requests": False}

_POOLING = vllm_flags.lacking_reason("runner")
_SLEEP = "close() frees the memory, and a new LLM loads other weights"
LACKING_METHODS: Mapping[str, str | None] = {
    **dict.fromkeys(("encode", "embed", "classify", "score", "reward"), _POOLING),
    **dict.fromkeys(("sleep", "wake_up"), _SLEEP),
    **dict.fromkeys(("llm_engine", "collective_rpc", "apply_model"), "the engine is not exposed"),
    **dict.fromkeys(("start_profile", "stop_profile"), "there is no profiler"),
    "beam_search": "there is no beam search. Draw several answers with SamplingParams(n=...)",
    "get_metrics": "only a server keeps metrics",
    "set_tokenizer": "give tokenizer= to LLM",
}
_LACKING_ARGUMENTS = {
    "chat_template": "give it to LLM",
    "tokenization_kwargs": "tokenize with get_tokenizer(), and pass the ids",
    "prompt_token_ids": "pass the ids as the prompts",
}


def accepted(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are ours, with plain values. Raises ConfigError for any that we lack."""
    ours = [name for group in _OWN for name in group.__struct_fields__]
    options, problems = {}, []
    for spelled, value in given.items():
        name = vllm_flags.RENAMED.get(spelled, spelled)
        if name in ours:
            options[name] = vllm_flags.read_value(name, _plain(name, value), name)
        elif problem := _refusal(name, value, ours):
            problems.append(problem)
    if problems:
        raise ConfigError("\n".join(problems))
    return {name: value for name, value in options.items() if value is not None}


def pick(group: type[Group], options: Mapping[str, Any]) -> Group:
    own = {name: value for name, value in options.items() if name in group.__struct_fields__}
    try:
        picked = msgspec.convert(own, group)
    except msgspec.ValidationError as error:
        raise ConfigError(f"An option is wrong: {error}") from None
    # The bounds are in the flags' descriptions, which only the command line applies.
    hints = get_type_hints(group, include_extras=True)
    for name, value in own.items():
        flag = get_args(hints[name])[-1]
        if value is not None and flag.min is not None and value < flag.min:
            raise ConfigError(f"{name} must be at least {flag.min}, not {value}.")
        if value is not None and flag.max is not None and value > flag.max:
            raise ConfigError(f"{name} must be at most {flag.max}, not {value}.")
    return picked


def check_method_options(given: Mapping[str, Any]) -> None:
    """For the arguments of vLLM's `generate` and `chat` that ours do not name."""
    for name, value in given.items():
        if name in _LACKING_ARGUMENTS:
            if value is not None:
                raise InvalidRequest(f"{name} is not supported: {_LACKING_ARGUMENTS[name]}")
        elif not vllm_flags.is_known(name):
            raise TypeError(f"unexpected keyword argument {name!r}")
        elif problem := vllm_flags.refusal(name, value, name):
            raise InvalidRequest(problem)


def _plain(name: str, value: Any) -> Any:
    """As the command line would give it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "speculative_config" and isinstance(value, Mapping):
        value = {key: _plain(f"{name}.{key}", one) for key, one in value.items()}
    if name == "dtype":  # perhaps one of torch's
        return value and str(value).removeprefix("torch.")
    try:
        value = to_builtins(value)
    except (TypeError, RecursionError) as error:
        raise ConfigError(f"{name}: {error}") from None
    return json.dumps(value) if name in JSON_FLAGS and isinstance(value, dict) else value


def _refusal(name: str, value: Any, ours: list[str]) -> str | None:
    if name in _SILENT and value in (None, _SILENT[name]):
        return None
    if name in _SILENT or any(name in group.__struct_fields__ for group in _OF_SERVERS):
        return f"{name} is an option of a server, not of LLM"
    if vllm_flags.is_known(name):
        return vllm_flags.refusal(name, value, name)
    if meant := vllm_flags.meant(name, ours):
        return f"there is no option {name}, but there is {meant}"
    return f"{name} is not supported. The options are: {', '.join(ours)}."
