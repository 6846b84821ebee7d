"""What the workers' counters say about speculative decoding."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from kvrelay.common.protocol.messages import Stats
from kvrelay.common.protocol.step_times import StepTimes, StepWork

RECENT_STREAM_STEPS = 1000  # over which `RecentDrafts` fades
MIN_STREAM_STEPS = 32  # fewer say too little about acceptance


@dataclass(frozen=True, slots=True)
class DraftCounts:
    stream_steps: int = 0  # one for each stream in each step, with drafts or without
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    @classmethod
    def of(cls, stats: Stats) -> Self:
        stream_steps = stats.tokens_decoded - sum(stats.accepted_tokens)
        return cls(stream_steps, stats.drafts, stats.draft_tokens, stats.accepted_tokens)

    @classmethod
    def between(cls, before: Stats, after: Stats) -> "DraftCounts":
        return cls.of(after) - cls.of(before)

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return self._plus(other, 1)

    def __sub__(self, other: "DraftCounts") -> "DraftCounts":
        return self._plus(other, -1)

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    @property
    def acceptance(self) -> float | None:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def tokens_per_step(self) -> float | None:
        """What a stream gains in a step, on average."""
        return 1 + self.accepted_tokens / self.stream_steps if self.stream_steps else None

    def describe(self) -> dict[str, Any]:
        names = "stream_steps drafts draft_tokens accepted_tokens acceptance tokens_per_step"
        return {name: getattr(self, name) for name in names.split()}

    def _plus(self, other: "DraftCounts", sign: int) -> "DraftCounts":
        positions = zip_longest(self.accepted_by_position, other.accepted_by_position, fillvalue=0)
        return DraftCounts(
            self.stream_steps + sign * other.stream_steps,
            self.drafts + sign * other.drafts,
            self.draft_tokens + sign * other.draft_tokens,
            tuple(ours + sign * theirs for ours, theirs in positions),
        )


@dataclass(slots=True)
class RecentDrafts:
    """One worker's counts. They fade as it decodes, so an idle worker keeps its last figures."""

    stream_steps: float = 0.0
    draft_tokens: float = 0.0
    accepted_tokens: float = 0.0
    steps: float = 0.0
    drafter_s: float = 0.0

    def add(self, before: Stats, after: Stats) -> None:
        gain = DraftCounts.between(before, after)
        if gain.stream_steps <= 0 and not gain.drafts:
            return  # its steps only prefilled
        kept = math.exp(-max(0, gain.stream_steps) / RECENT_STREAM_STEPS)
        self.stream_steps = kept * self.stream_steps + gain.stream_steps
        self.draft_tokens = kept * self.draft_tokens + gain.draft_tokens
        self.accepted_tokens = kept * self.accepted_tokens + gain.accepted_tokens
        self.steps = kept * self.steps + after.steps - before.steps
        self.drafter_s = kept * self.drafter_s + after.drafter_s - before.drafter_s

    @property
    def known(self) -> bool:
        return self.stream_steps >= MIN_STREAM_STEPS

    def token_s(self, model: StepTimes, streams: StepWork) -> float:
        """A stream's time for a token. A worker stops drafting where that would be slower."""
        plain_s = model.seconds(streams)
        if not self.known:
            return plain_s
        drafts = round(streams.decodes * self.draft_tokens / self.stream_steps)
        context = streams.context_tokens // streams.decodes
        step_s = model.seconds(streams.with_drafts(context, drafts))
        step_s += self.drafter_s / max(1.0, self.steps)
        return min(plain_s, step_s / (1 + self.accepted_tokens / self.stream_steps))
