"""What a checkpoint says about generating: its EOS ids and its sampling defaults."""

import math
from typing import Any

from kvrelay.common.checkpoint import files
from kvrelay.common.checkpoint.sources import Source
from kvrelay.common.config import ConfigError, ModelSpec

GENERATION_FILE = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def read_generation_config(source: Source) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    if GENERATION_FILE not in source.files:
        return {}
    source.fetch([GENERATION_FILE])
    return files.read_json(source.folder / GENERATION_FILE)


def eos_ids(settings: dict[str, Any], file: str, spec: ModelSpec) -> tuple[int, ...]:
    value = settings.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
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
    return defaults
