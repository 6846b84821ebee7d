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
from kvrelay.common.models.hf_config.keys import Config, section
from kvrelay.common.models.hf_config.overrides import OTHER_SPELLINGS, flattened, with_overrides
from kvrelay.common.models.hf_config.spec import (
    build_spec,
    find_family,
    refuse_unimplemented,
    text_config,
)
from kvrelay.common.models.spec import ModelSpec


def read_config(written: Config, overrides: Config) -> tuple[ModelSpec, dict[str, Any]]:
    """The spec, and the text model's config with the overrides applied."""
    spec, config, filled = _read(with_overrides(written, overrides))
    _refuse_unread_overrides(written, overrides, spec, filled)
    return spec, config


def _read(outer: Config) -> tuple[ModelSpec, dict[str, Any], Any]:
    """The spec, the text model's config, and transformers' reading of that.

    transformers sees no other file, and so no code.
    """
    family = find_family(outer)
    weight_format, config = read_format(outer), text_config(family, outer)
    refuse_unimplemented(family, config)
    with blame("transformers cannot read config.json"), tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        filled = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return build_spec(family, {**config, **filled.to_dict()}, weight_format), config, filled


def _refuse_unread_overrides(
    written: Config, overrides: Config, spec: ModelSpec, filled: Any
) -> None:
    """A key is a mistake if it does nothing, and neither the file nor its family has it."""
    overrides, known = flattened(written, overrides), {*written, *section(written, "text_config")}
    for key in sorted(overrides.keys() - known - OTHER_SPELLINGS):
        others = {name: value for name, value in overrides.items() if name != key}
        unread = False
        with suppress(ConfigError):  # the config is unusable without the key
            unread = _read(with_overrides(written, others))[0] == spec
        if unread and key not in type(filled)().to_dict():
            raise ConfigError(f"{key} is not a setting of a {spec.family} model.")
