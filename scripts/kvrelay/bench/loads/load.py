"""What to send and when: a load as lengths and times, and the synthetic loads."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvrelay.bench.flags import DEFAULT_NUM_PREFIXES, DEFAULT_TURNS
from kvrelay.common.errors import ConfigError

MAX_TOKENS = 1 << 24  # in a prompt or an answer: far past any context, and within memory


@dataclass(frozen=True, slots=True)
class PromptSegment:
    """Random tokens. Within a run, segments with one key begin with the same tokens."""

    key: str
    tokens: int


@dataclass(frozen=True, slots=True)
class RealPrompt:
    """An entry of a dataset, which is sent as it is."""

    fields: dict[str, Any]  # of its request
    place: str  # in the file
    tokens: int  # without a chat template's; 0: not counted
    seed: int
    lap: int  # how often the run has sent this entry before


@dataclass(frozen=True, slots=True)
class Turn:
    segments: tuple[PromptSegment, ...]
    output_tokens: int
    real: RealPrompt | None = None  # in place of segments

    @property
    def input_tokens(self) -> int:
        return self.real.tokens if self.real else sum(segment.tokens for segment in self.segments)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Each turn is sent after the answer to the last, with all that went before."""

    start_s: float
    turns: tuple[Turn, ...]

    @property
    def context_tokens(self) -> int:
        return sum(turn.input_tokens + turn.output_tokens for turn in self.turns)


@dataclass(frozen=True, slots=True)
class Background:
    """Chats that stream from before the first conversation until after the last."""

    chats: int
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class DatasetUse:
    path: Path
    chat: bool
    ignore_eos: bool
    notes: tuple[str, ...]  # what of the file is not sent, or is sent twice


@dataclass(frozen=True, kw_only=True)
class Load:
    name: str
    conversations: tuple[Conversation, ...]  # in order of their start
    rate: float | None = None  # conversations a second; None: all are due at once
    max_concurrency: int | None = None
    think_s: float = 0.0
    temperature: float
    background: Background | None = None
    dataset: DatasetUse | None = None  # None: the prompts are random

    @property
    def requests(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

    def at_rate(self, rate: float) -> "Load":
        """The same requests, with time stretched or squeezed."""
        assert self.rate is not None
        stretch = self.rate / rate
        moved = tuple(replace(c, start_s=c.start_s * stretch) for c in self.conversations)
        return replace(self, conversations=moved, rate=rate)


@dataclass(frozen=True, slots=True)
class Lengths:
    least: int
    most: int

    @classmethod
    def parse(cls, flag: str, text: str) -> "Lengths":
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:(?:-|:|\.\.)\s*(\d{1,9})\s*)?", text)
        if not found:
            raise ConfigError(f"{flag} takes a number or a range such as 100-1024, not {text!r}")
        least, most = int(found[1]), int(found[2] or found[1])
        if not 1 <= least <= most <= MAX_TOKENS:
            raise ConfigError(f"{flag} {text}: lengths go from 1 to {MAX_TOKENS}, the lower first")
        return cls(least, most)

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.least, self.most)

    def __str__(self) -> str:
        return f"{self.least:,}" if self.least == self.most else f"{self.least:,}-{self.most:,}"


def synthetic_conversations(
    count: int,
    inputs: Lengths,
    outputs: Lengths,
    *,
    seed: int,
    rate: float = math.inf,
    turns: int = DEFAULT_TURNS,
    prefix_tokens: int = 0,
    prefixes: int = DEFAULT_NUM_PREFIXES,
) -> tuple[Conversation, ...]:
    """Lengths have their own generator, so that the rate does not move them."""
    lengths = random.Random(f"lengths {seed}")
    conversations = []
    for number, start_s in enumerate(arrival_times_s(count, rate, seed)):
        shared = (
            (PromptSegment(f"prefix {number % prefixes}", prefix_tokens),) if prefix_tokens else ()
        )
        script = []
        for turn in range(turns):
            own = PromptSegment(f"request {number}.{turn}", inputs.draw(lengths))
            script.append(Turn((own,) if turn else (*shared, own), outputs.draw(lengths)))
        conversations.append(Conversation(start_s, tuple(script)))
    return tuple(conversations)


def arrival_times_s(count: int, rate: float, seed: int) -> Iterator[float]:
    """A Poisson process, from 0."""
    arrivals, start_s = random.Random(f"arrivals {seed}"), 0.0
    for _ in range(count):
        yield start_s
        start_s += arrivals.expovariate(1.0) / rate
