"""Reads single values of a config.json, and names the key of one that is wrong."""

import math
from collections.abc import Mapping
from typing import Any

from kvrelay.common.errors import ConfigError

Config = Mapping[str, Any]


def count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise ConfigError(f"config.json: {key} must be a positive integer, not {value!r}.")
    return value


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"config.json: {key} must be a positive number, not {value!r}.")
    return float(value)


def section(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise ConfigError(f"config.json: {key} must be an object, not {value!r}.")
    return value


def count_or_zero(config: Config, key: str) -> int:
    return count(config, key) if config.get(key) else 0


def require(config: Config, key: str, implemented: object, *synonyms: object) -> None:
    """For a key that may be absent, and of whose values one is implemented."""
    if config.get(key) not in (None, implemented, *synonyms):
        raise unimplemented(f"{key} {config[key]!r}", f"Only {implemented} is.")


def unimplemented(feature: str, advice: str) -> ConfigError:
    return ConfigError(f"config.json asks for {feature}, which is not implemented. {advice}")
