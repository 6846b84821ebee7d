"""The flags that choose a model's files and its requests' defaults, and what they come to."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.common.config import OWN_GENERATION_CONFIG, ModelInfo, ModelSource
from kvrelay.common.errors import ConfigError
from kvrelay.proxy.api.parsing import check_nesting, convert
from kvrelay.proxy.api.requests import SamplingFields
from kvrelay.proxy.text.formats.registry import CALL_PARSERS, REASONING_PARSERS
from kvrelay.proxy.text.invalid import InvalidRequest
from kvrelay.proxy.text.template import find_template
from kvrelay.proxy.text.tokenizer import TextTokenizer
from kvrelay.settings.options import flag

JSON_FLAGS = frozenset(
    {
        *("hf_overrides", "rope_scaling", "speculative_config"),
        *("override_generation_config", "default_chat_template_kwargs"),
    }
)
_OVERRIDABLE = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "do_sample"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class ModelOptions(Struct, frozen=True, kw_only=True):
    """A proxy and the workers that join it need the same values, but for `download_dir`."""

    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the hub.")] = None
    download_dir: Annotated[
        str | None, flag("Model", "The folder for downloads. Default: the hub's cache.")
    ] = None
    tokenizer: Annotated[
        str | None, flag("Model", "Take the tokenizer from this hub name or folder.")
    ] = None
    tokenizer_revision: Annotated[
        str | None, flag("Model", "The tokenizer's branch, tag or commit.")
    ] = None
    hf_overrides: Annotated[
        str | None, flag("Model", "A JSON object whose keys replace those of config.json.")
    ] = None
    # Earlier versions of vLLM had a flag for each of these keys, and model cards still use them.
    rope_scaling: Annotated[str | None, flag("Model", "", hidden=True)] = None
    rope_theta: Annotated[float | None, flag("Model", "", hidden=True)] = None
    generation_config: Annotated[
        str,
        flag(
            "Model",
            "Where sampling defaults come from. auto: the checkpoint. vllm: nowhere. "
            "Or a folder with a generation_config.json.",
        ),
    ] = "auto"


class RequestOptions(Struct, frozen=True, kw_only=True):
    override_generation_config: Annotated[
        str | None,
        flag("Requests", "A JSON object of sampling defaults. Its max_new_tokens is a limit."),
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, flag("Requests", "A JSON object of variables for the chat template.")
    ] = None
    seed: Annotated[
        int | None,
        flag(
            "Requests",
            "Seeds the draws of requests that give no seed.",
            min=-(2**63),
            max=2**63 - 1,
            metavar="INTEGER",
        ),
    ] = None
    tool_call_parser: Annotated[
        str | None,
        flag("Requests", f"{', '.join(CALL_PARSERS)}. Default: the template's."),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        flag("Requests", f"{', '.join(REASONING_PARSERS)}. Default: the template's."),
    ] = None


_NO_REQUEST_OPTIONS = RequestOptions()


def find_model(
    name: str,
    load_format: str,
    options: ModelOptions,
    requests: RequestOptions = _NO_REQUEST_OPTIONS,
    chat_template: str | None = None,
    check: Callable[[ModelInfo], None] | None = None,
) -> ModelInfo:
    """Whatever the flags or `check` can refuse is refused before any weights are downloaded."""
    source = _source(options)
    sampling = _sampling_overrides(requests)
    variables = json_object(requests, "default_chat_template_kwargs")
    _check_parsers(requests)
    reads_template = bool(variables or requests.tool_call_parser or requests.reasoning_parser)

    from kvrelay.common.checkpoint.resolve import resolve_model  # transformers imports slowly

    dummy = load_format == "dummy"
    checks_first = bool(check or reads_template) and not os.path.isdir(name)
    model = resolve_model(name, dummy=dummy or checks_first, options=source)
    if check:
        check(model)
    for_template = {
        "template_defaults": variables,
        "tool_call_parser": requests.tool_call_parser or "",
        "reasoning_parser": requests.reasoning_parser or "",
    }
    if reads_template and not find_template(
        TextTokenizer(model), chat_template, replace(model, **for_template)
    ):
        raise ConfigError(
            f"{name} has no chat template for --default-chat-template-kwargs, "
            "--tool-call-parser or --reasoning-parser to apply to. Give --chat-template"
        )
    if checks_first and not dummy:
        model = resolve_model(name, options=source)

    # A checkpoint's own max_new_tokens is only a default. The operator's is a limit too.
    defaults = model.sampling_defaults | sampling
    chosen = sampling if options.generation_config in OWN_GENERATION_CONFIG else defaults
    return replace(
        model,
        sampling_defaults=defaults,
        max_output_tokens=int(chosen.get("max_new_tokens", 0)) or None,
        seed=requests.seed,
        **for_template,
    )


def _check_parsers(options: RequestOptions) -> None:
    for flag_name, name, known in (
        ("--tool-call-parser", options.tool_call_parser, CALL_PARSERS),
        ("--reasoning-parser", options.reasoning_parser, REASONING_PARSERS),
    ):
        if name and name not in known:
            raise ConfigError(
                f"{flag_name} {name} is not supported: kvrelay does not parse that format. "
                f"It has {', '.join(known)}"
            )


def _source(options: ModelOptions) -> ModelSource:
    rope = {"rope_scaling": json_object(options, "rope_scaling"), "rope_theta": options.rope_theta}
    overrides = {key: value for key, value in rope.items() if value not in (None, {})}
    return ModelSource(
        revision=options.revision or None,
        download_dir=options.download_dir or None,
        tokenizer=options.tokenizer or None,
        tokenizer_revision=options.tokenizer_revision or None,
        hf_overrides=json_object(options, "hf_overrides") | overrides,
        generation_config=options.generation_config,
    )


def _sampling_overrides(options: RequestOptions) -> dict[str, float]:
    """Their ranges are those of a request's fields."""
    spelled = "--override-generation-config"
    given = json_object(options, "override_generation_config")
    given = {key: value for key, value in given.items() if value is not None}
    if unknown := sorted(given.keys() - set(_OVERRIDABLE)):
        raise ConfigError(f"{spelled} cannot set {unknown[0]}, only {', '.join(_OVERRIDABLE)}")
    if not isinstance(do_sample := given.pop("do_sample", True), bool):
        raise ConfigError(f"{spelled}: do_sample must be true or false")
    if type(most := given.get("max_new_tokens", 1)) is not int or most < 1:
        raise ConfigError(f"{spelled}: max_new_tokens must be a positive integer, not {most!r}")
    try:
        convert(given, SamplingFields)
    except InvalidRequest as error:
        raise ConfigError(f"{spelled}: {error}") from None
    return given if do_sample else given | {"temperature": 0.0}


def json_object(options: Struct, name: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(getattr(options, name) or "{}", type=dict[str, Any])
        check_nesting(value, "it")
    except (msgspec.DecodeError, InvalidRequest, RecursionError, UnicodeError) as error:
        raise ConfigError(
            f"""--{name.replace("_", "-")} takes a JSON object, such as '{{"key": 1}}': {error}"""
        ) from None
    return value
