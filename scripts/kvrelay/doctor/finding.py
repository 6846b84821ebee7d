"""The result of one check."""

from typing import Literal, NamedTuple

# A warning costs speed or a feature. A fault stops `kvrelay serve` from working as it should.
Level = Literal["ok", "warning", "fault"]


class Finding(NamedTuple):
    level: Level
    subject: str
    detail: str
    fix: str = ""  # a second line is a command
