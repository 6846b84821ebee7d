"""Reads vLLM's --speculative-config, and finds the draft model that it names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.common.checkpoint.formats import Quantization, format_in_memory
from kvrelay.common.config import ModelInfo, ModelSource, Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.settings.model import json_object
from kvrelay.settings.options import EngineOptions
from kvrelay.settings.vllm_flags import meant

MAX_DRAFTS = 32
MAX_NGRAM = 32

_NGRAM_NAMES = ("ngram", "[ngram]")  # vLLM takes either, as the method or as the model
_HEAD_MARKS = ("eagle-", "eagle3", "dflash")  # by these, vLLM knows a head from its name
_KEYS_OF = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": (
        *("model", "revision", "quantization", "max_model_len", "draft_tensor_parallel_size"),
    ),
}
_Ngram = Annotated[int, Meta(ge=1, le=MAX_NGRAM)]


class SpeculativeConfig(Struct, frozen=True, kw_only=True):
    """The keys that are honoured. All but `adaptive` are vLLM's."""

    method: Literal["ngram", "draft_model"]
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)]
    adaptive: bool | None = None
    disable_by_batch_size: Annotated[int, Meta(ge=1)] | None = None
    prompt_lookup_min: _Ngram | None = None
    prompt_lookup_max: _Ngram | None = None
    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    quantization: Quantization | None = None
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    draft_tensor_parallel_size: int | None = None


def read_speculative_config(engine: EngineOptions) -> SpeculativeConfig | None:
    """Refuses what is wrong for any model. None: speculation is off."""
    written = json_object(engine, "speculative_config")
    given = {key: value for key, value in written.items() if value is not None}
    if not given:
        return None
    with _naming_the_flag():
        if given.get("model") in _NGRAM_NAMES:
            given.setdefault("method", given.pop("model"))
        given["method"] = _method(given)
        _check_keys(given)
        try:
            asked = msgspec.convert(given, SpeculativeConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error).replace("`$.", "`")) from None
        least, most = asked.prompt_lookup_min, asked.prompt_lookup_max
        if least and most and least > most:
            raise ConfigError(f"prompt_lookup_min {least} is above prompt_lookup_max {most}")
        if asked.draft_tensor_parallel_size not in (None, 1):
            raise ConfigError(
                "draft_tensor_parallel_size is supported only as 1: the draft model runs on a "
                "worker's first rank"
            )
    return asked


def find_speculation(engine: EngineOptions, model: ModelInfo) -> Speculation | None:
    """Downloads the draft model, if there is one. It has dummy weights if `model` has."""
    if (asked := read_speculative_config(engine)) is None:
        return None
    optional: dict[str, Any] = {
        "adaptive": asked.adaptive,
        "min_ngram": asked.prompt_lookup_min or asked.prompt_lookup_max,
        "max_ngram": asked.prompt_lookup_max or asked.prompt_lookup_min,
    }
    settings = Speculation(
        method=asked.method,
        max_drafts=asked.num_speculative_tokens,
        max_streams=asked.disable_by_batch_size,
        drafter_quantization=asked.quantization,
        drafter_max_model_len=asked.max_model_len,
        **{name: value for name, value in optional.items() if value is not None},
    )
    if asked.method == "ngram":
        return settings
    return replace(settings, drafter=_find_drafter(asked, model, model.weights_dir is None))


def check_drafter(asked: SpeculativeConfig, model: ModelInfo) -> None:
    """Refuses a draft model that does not suit `model`, and downloads no weights to see that."""
    if asked.model and not (os.path.isdir(asked.model) and model.weights_dir):
        _find_drafter(asked, model, dummy=True)


def _find_drafter(asked: SpeculativeConfig, model: ModelInfo, dummy: bool) -> ModelInfo:
    from kvrelay.common.checkpoint.resolve import resolve_model  # transformers imports slowly
    from kvrelay.common.checkpoint.vocabulary import check_same_vocabulary

    assert asked.model is not None
    source = ModelSource(revision=asked.revision or None, download_dir=model.source.download_dir)
    with _naming_the_flag():
        drafter = resolve_model(asked.model, dummy=dummy, options=source)
        check_same_vocabulary(model, drafter)
        spec = drafter.spec
        if (asked.max_model_len or 0) > spec.max_positions:
            raise ConfigError(
                f"max_model_len {asked.max_model_len} is past the {spec.max_positions} positions "
                f"of {drafter.name}"
            )
        try:
            format_in_memory(spec.weight_format, asked.quantization)
        except ConfigError:
            raise ConfigError(
                f"quantization {asked.quantization} cannot apply to {drafter.name}, which is in "
                f"{spec.weight_format.label} already. Leave the key out"
            ) from None
    return drafter


def _method(given: dict[str, Any]) -> str:
    method, model = given.get("method"), given.get("model")
    if method in _NGRAM_NAMES:
        return "ngram"
    if method not in (None, "draft_model"):
        raise ConfigError(f"the method {method} is not supported: use ngram or draft_model")
    if model is None:
        raise ConfigError('give a draft model as "model", or set "method" to "ngram"')
    if method is None and any(mark in str(model).lower() for mark in _HEAD_MARKS):
        raise ConfigError(
            f"by its name, {model} is an EAGLE or DFlash head, which is not supported. If it is "
            'a whole model, set "method" to "draft_model"'
        )
    return "draft_model"


def _check_keys(given: dict[str, Any]) -> None:
    keys = SpeculativeConfig.__struct_fields__
    for key in given:
        if key not in keys:
            if close := meant(key.replace("-", "_"), keys):
                raise ConfigError(f"there is no key {key}, but there is {close}")
            raise ConfigError(f"the key {key} is not supported. The keys are: {', '.join(keys)}")
        for method, own in _KEYS_OF.items():
            if key in own and method != given["method"]:
                raise ConfigError(f"{key} is for the method {method}, not for {given['method']}")
    if "num_speculative_tokens" not in given:
        raise ConfigError("give num_speculative_tokens, the most tokens that a draft may have")
    if given.get("quantization") not in (None, "int8", "w8a8", "fp8"):
        raise ConfigError(
            f"quantization {given['quantization']} is not supported: use int8, w8a8 or fp8 with a "
            "16-bit draft model. A quantized one needs no key"
        )


@contextmanager
def _naming_the_flag() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"--speculative-config: {error}") from None
