"""Which modules a config says are quantized, and in which scheme."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.mixed import AnyScheme, Mixed
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.errors import ConfigError

EVERY_MODULE = ""
HEAD = r"lm_head$"
_NO_MODULE = "(?!)"


class Rule(NamedTuple):
    modules: str  # a regular expression for the start of a module's name
    scheme: AnyScheme | None  # None: they are not quantized


@dataclass(frozen=True, slots=True)
class Recipe:
    rules: tuple[Rule, ...] = ()  # the first that matches a module decides

    @property
    def schemes(self) -> tuple[AnyScheme, ...]:
        return tuple(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def weight_format(self) -> StoredFormat:
        """One that reads any matrix in any of the schemes."""
        schemes = self.schemes
        return Mixed(schemes) if len(schemes) > 1 else next(iter(schemes), Plain())

    def scheme_of(self, spellings: Collection[str]) -> AnyScheme | None:
        """spellings: the names that the config may have for one module."""
        for rule in self.rules:
            if any(re.match(rule.modules, name) for name in spellings):
                return rule.scheme
        return None


def by_name(names: Iterable[str]) -> str:
    """A name stands for whole, consecutive parts of a module's name, and * for any text."""
    globs = [".*".join(map(re.escape, name.strip(".").split("*"))) for name in names]
    return rf"(?:.*\.)?(?:{'|'.join(globs)})(?:\.|$)" if globs else _NO_MODULE


def by_regex(pattern: str) -> str:
    try:
        return re.compile(f"(?:{pattern})").pattern
    except re.error as error:
        raise ConfigError(
            f"config.json: {pattern!r} is not a regular expression: {error}."
        ) from None
