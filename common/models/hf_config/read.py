"""Reads a config.json and its --hf-overrides. This needs transformers, so workers skip it."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from kvrelay.common.checkpoint.blame import blame
from kvrelay.common.checkpoint.formats.config import read_format
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.hf_config.keys import Config
from kvrelay.common.models.hf_config.overrides import OTHER_SPELLINGS, with_overrides
from kvrelay.common.models.hf_config.spec import build_spec, find_family, refuse_unimplemented
from kvrelay.common.models.spec import ModelSpec


def read_config(written: Config, overrides: Config) -> tuple[ModelSpec, dict[str, Any]]:
    """The spec, and the text model's config with the overrides applied."""
    config = with_overrides(written, overrides)
    spec, filled = _read(config)
    _refuse_unread_overrides(written, overrides, spec, filled)
    return spec, config


def _read(config: dict[str, Any]) -> tuple[ModelSpec, Any]:
    """The spec, and transformers' config. transformers sees no other file, and so no code."""
    family = find_family(config)
    read_format(config)
    refuse_unimplemented(config)
    with blame("transformers cannot read config.json"), tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        filled = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return build_spec(family, {**config, **filled.to_dict()}), filled


def _refuse_unread_overrides(
    written: Config, overrides: Config, spec: ModelSpec, filled: Any
) -> None:
    """A key is a mistake if it does nothing, and neither the file nor its family has it."""
    for key in sorted(overrides.keys() - written.keys() - OTHER_SPELLINGS):
        others = {name: value for name, value in overrides.items() if name != key}
        unread = False
        with suppress(ConfigError):  # the config is unusable without the key
            unread = _read(with_overrides(written, others))[0] == spec
        if unread and key not in type(filled)().to_dict():
            raise ConfigError(f"{key} is not a setting of a {spec.family} model.")
