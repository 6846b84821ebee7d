"""Decides for each step of decodes which drafts it verifies."""

import math
from typing import NamedTuple

import numpy as np

from kvrelay.common.config import Speculation
from kvrelay.common.engine.pacer import Pacer
from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.speculation.costs import (
    LEAST_SPEEDUP,
    DraftBudget,
    Trials,
    stall_s,
    step_seconds,
)
from kvrelay.common.engine.speculation.draft_cache import DraftDevice
from kvrelay.common.engine.speculation.draft_model import ModelDrafter
from kvrelay.common.engine.speculation.drafter import Drafter
from kvrelay.common.engine.speculation.ngram import NgramDrafter
from kvrelay.common.protocol.step_times import StepWork


class Limits(NamedTuple):
    """What the scheduler can give a step."""

    draft_tokens: int
    gap_s: float
    slowdown: float  # of the threads that it gets


class Speculator:
    def __init__(
        self, settings: Speculation, max_samples: int, pacer: Pacer, drafter: Drafter
    ) -> None:
        self.drafter = drafter
        self._settings = settings
        self._max_samples = max_samples
        self._pacer = pacer
        self._trials = Trials()
        self._step = 0
        self._awaited = -1  # the last step that the next was told to wait for

    def drafts(
        self, decodes: list[Sequence], work: StepWork, limits: Limits, early: bool
    ) -> dict[Sequence, list[int]] | None:
        """The draft tokens for the next step, or None if it must wait for them.

        early: a step is in flight. Drafts follow its tokens, so with drafts the two cannot overlap.
        """
        if any(sequence.row < 0 for sequence in decodes):
            return {}  # a fork or a hand-over waits for its first token here
        if early and self._awaited == self._step:
            return None
        if (budget := self._budget(decodes, work, limits)) is None:
            return {}
        if not early:
            return self.drafter.propose(budget)
        if not self.drafter.expects_drafts(budget):
            return {}
        self._awaited = self._step
        return None

    def launched(self, work: StepWork) -> None:
        self._step += 1
        if not work.prompt_tokens:
            self._trials.note(work.decodes, self._step)

    def _budget(
        self, decodes: list[Sequence], work: StepWork, limits: Limits
    ) -> DraftBudget | None:
        """None if the load leaves no room for drafts, even for ones that were sure to be right."""
        settings, times, streams = self._settings, self._pacer.step_times, len(decodes)
        most, gap_s, slowdown = limits
        most = min(most, self._max_samples - streams, streams * settings.max_drafts)
        if most <= 0 or streams > (settings.max_streams or streams):
            return None
        seconds, plain_s = None, slowdown * times.seconds(work) if times else math.inf
        if settings.adaptive:
            if times is None or not plain_s:  # a model fitted to one prefill may put a decode at 0
                return None
            seconds = slowdown * step_seconds(times, self._trials, self._step, work, streams + most)
            seconds[1:] += stall_s(streams)
            tokens = streams + np.arange(len(seconds))
            if (tokens / seconds).max() < LEAST_SPEEDUP * streams / plain_s:
                return None
        # The last sample of a verify may be the last token that the sequence gets here.
        rooms = {
            sequence: room
            for sequence in decodes
            if (room := min(settings.max_drafts, sequence.stop_at - sequence.scheduled - 2)) > 0
            and _takes_drafts(sequence)
        }
        return (
            DraftBudget(self._step, streams, rooms, most, seconds, plain_s, gap_s)
            if rooms
            else None
        )


def _takes_drafts(sequence: Sequence) -> bool:
    """It has had its first token, and its grammar, if any, can afford more masks."""
    matcher = sequence.matcher
    quick = matcher is None or (matcher.account.cheap and not sequence.mask_late)
    return quick and bool(sequence.output)


def make_speculator(
    settings: Speculation, max_samples: int, pacer: Pacer, draft_device: DraftDevice | None
) -> Speculator:
    drafter: Drafter
    if draft_device is None:
        drafter = NgramDrafter(settings.min_ngram, settings.max_ngram)
    else:
        drafter = ModelDrafter(draft_device, pacer.clock)
    return Speculator(settings, max_samples, pacer, drafter)
