"""What a reply is made of."""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class Span:
    kind: Literal["reasoning", "text"]
    text: str


@dataclass(slots=True)
class CallDelta:
    """A call's first delta has its id and name.

    The arguments of all its deltas join to a JSON object, unless the call is long and the model
    did not finish it.
    """

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


Part = Span | CallDelta


def append(parts: list[Part], part: Part) -> None:
    """Add a part, joined to the last one if it goes on with that."""
    last = parts[-1] if parts else None
    if isinstance(part, Span):
        if isinstance(last, Span) and last.kind == part.kind:
            last.text += part.text
        elif part.text:
            parts.append(part)
    elif isinstance(last, CallDelta) and last.index == part.index:
        last.arguments += part.arguments
    else:
        parts.append(part)
