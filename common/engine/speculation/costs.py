"""What drafts add to a step's time, and which of them give the most tokens a second."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.step_fit import size_class
from kvrelay.common.protocol.step_times import StepTimes, StepWork

LEAST_SPEEDUP = 1.01
LEAST_CHANCE = 0.03  # a less likely draft gains too little to tell from noise
TRUSTED_RUNS = 2  # of one size of step, before the step-time model is believed about that size
TRUSTED_FOR_STEPS = 1000  # after its last run. A time that was unlucky thus gets another try

# A step with drafts waits for the last one's tokens. The device idles meanwhile, for about this
# long and this much more for each stream.
STALL_S, STREAM_HOST_S = 3e-4, 2e-5


def stall_s(streams: int) -> float:
    return STALL_S + streams * STREAM_HOST_S


class Trials:
    """The sizes of step that have run. The step-time model only guesses at the others."""

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, int]] = {}  # by size class: recent runs, and the last

    def note(self, tokens: int, step: int) -> None:
        self._runs[size_class(tokens)] = self._recent_runs(tokens, step) + 1, step

    def trusts(self, tokens: int, step: int) -> bool:
        return self._recent_runs(tokens, step) >= TRUSTED_RUNS

    @property
    def smallest(self) -> int:
        return min(self._runs, default=0)

    @property
    def largest(self) -> int:
        return max(self._runs, default=0)

    def _recent_runs(self, tokens: int, step: int) -> int:
        runs, last = self._runs.get(size_class(tokens), (0, step))
        return runs if step - last <= TRUSTED_FOR_STEPS else 0


def step_seconds(
    times: StepTimes, trials: Trials, step: int, work: StepWork, most_tokens: int
) -> NDArray[np.float64]:
    """The time of a step of decodes with 0, 1, 2, ... draft tokens.

    A token is taken to cost no less than those before it did, since steps start limited by memory
    and end limited by arithmetic. A size that has not run lately is taken to cost just that, and
    so gets tried, up to twice the largest size so far.
    """
    streams = work.decodes

    def predicted(tokens: int) -> float:
        if tokens < streams:
            return times.seconds(work._replace(decodes=tokens))
        return times.seconds(work.with_drafts(work.context_tokens // streams, tokens - streams))

    sizes, seconds, slope = [streams], [predicted(streams)], 0.0
    if 0 < (smallest := trials.smallest) < streams:
        slope = (seconds[0] - predicted(smallest)) / (streams - smallest)
    least_slope = slope
    most_tokens = min(most_tokens, 2 * max(streams, trials.largest))
    while sizes[-1] < most_tokens:
        size = min(size_class(sizes[-1] + 1), most_tokens)
        if sizes[-1] < times.tokens[-1]:  # past that, the model is only an upper bound
            size = min(size, times.tokens[-1])
        more = size - sizes[-1]
        if size <= times.tokens[-1] and trials.trusts(size, step):
            slope = max(least_slope, (predicted(size) - seconds[-1]) / more)
        sizes.append(size)
        seconds.append(seconds[-1] + slope * more)
    return np.interp(np.arange(streams, sizes[-1] + 1), sizes, seconds)


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. None is a stop token, after which nothing is sampled."""

    tokens: list[int]
    chances: list[float]  # that each, and all before it, are accepted


class Choice(NamedTuple):
    counts: dict[Sequence, int]  # of draft tokens, for the sequences that get any
    speedup: float  # in expected tokens a second, over the step with no drafts


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """The terms on which the next step takes drafts."""

    step: int  # its number
    streams: int  # its decodes
    rooms: dict[Sequence, int]  # the most draft tokens for each sequence that can take any
    most_tokens: int  # for all of them together
    seconds: NDArray[np.float64] | None  # by draft tokens. None: drafts are taken at any cost
    plain_s: float  # the step with no drafts; infinite until one has been timed
    gap_s: float  # the most for drafting and the step together

    def trim(
        self, drafts: dict[Sequence, Draft], drafting_s: float = 0.0
    ) -> dict[Sequence, list[int]]:
        """The tokens of these drafts that are worth verifying."""
        counts = self.choose({s: draft.chances for s, draft in drafts.items()}, drafting_s).counts
        return {sequence: drafts[sequence].tokens[:count] for sequence, count in counts.items()}

    def choose(self, chances: dict[Sequence, list[float]], drafting_s: float = 0.0) -> Choice:
        """chances: that each draft token, and all of its sequence's before it, are accepted."""
        owners = [sequence for sequence, own in chances.items() for _ in own]
        flat = np.array([chance for own in chances.values() for chance in own])
        order = np.argsort(-flat, kind="stable")[: self.most_tokens]
        speedup = math.inf
        if self.seconds is not None:
            order = order[flat[order] >= LEAST_CHANCE][: len(self.seconds) - 1]
            tokens = self.streams + np.concatenate(([0], np.cumsum(flat[order])))
            seconds = drafting_s + self.seconds[: len(tokens)]
            speedups = tokens / self.streams * self.plain_s / seconds
            best = int(speedups[: max(1, int(seconds.searchsorted(self.gap_s)))].argmax())
            best *= speedups[best] >= LEAST_SPEEDUP * speedups[0]
            order, speedup = order[:best], float(speedups[best])
        return Choice(Counter(owners[index] for index in order.tolist()), speedup)
