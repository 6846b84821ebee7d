"""What a checkpoint says about generating: its EOS ids and its sampling defaults."""

import math
from pathlib import Path
from typing import Any

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.sources import CONFIG_FILE, Source
from kvrelay.common.checkpoint.tokenizer import TokenizerIds
from kvrelay.common.config import OWN_GENERATION_CONFIG
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.spec import ModelSpec

GENERATION_FILE = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def read_generation_config(source: Source, choice: str) -> dict[str, Any]:
    """Empty if the checkpoint has no such file. choice: the value of --generation-config."""
    if choice not in OWN_GENERATION_CONFIG:
        path = Path(choice).expanduser() / GENERATION_FILE
        if not path.is_file():
            raise ConfigError(
                f"--generation-config takes auto, vllm or a folder, and there is no {path}."
            )
        return files.read_json(path)
    if GENERATION_FILE not in source.files:
        return {}
    source.fetch([GENERATION_FILE])
    return files.read_json(source.folder / GENERATION_FILE)


def eos_ids(
    generation: dict[str, Any], config: dict[str, Any], tokenizer: TokenizerIds, spec: ModelSpec
) -> tuple[int, ...]:
    """The EOS ids of generation_config.json, config.json and the tokenizer together."""
    if ids := _checked_eos_ids(generation, GENERATION_FILE, spec):
        # transformers then ignores config.json's, which may be left over from another tokenizer.
        # Only an added token is believed, so that no ordinary word ends a reply.
        ids += tuple(token for token in tokenizer.added if token in _listed_eos_ids(config))
    else:
        ids = _checked_eos_ids(config, CONFIG_FILE, spec)
    return tuple(dict.fromkeys(ids + tokenizer.eos))


def _listed_eos_ids(settings: dict[str, Any]) -> list[Any]:
    value = settings.get("eos_token_id")
    return [] if value is None else value if isinstance(value, list) else [value]


def _checked_eos_ids(settings: dict[str, Any], file: str, spec: ModelSpec) -> tuple[int, ...]:
    ids, value = _listed_eos_ids(settings), settings.get("eos_token_id")
    if not all(type(token) is int and 0 <= token < spec.vocab_size for token in ids):
        raise ConfigError(
            f"{file}: eos_token_id must be token ids below {spec.vocab_size}, not {value!r}."
        )
    return tuple(ids)


def sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ConfigError(f"{GENERATION_FILE}: {key} must be a number, not {value!r}.")
    do_sample = generation.get("do_sample")
    if do_sample is False:
        defaults["temperature"] = 0.0
    elif do_sample is not None and do_sample is not True:
        raise ConfigError(f"{GENERATION_FILE}: do_sample must be true or false, not {do_sample!r}.")
    return defaults
