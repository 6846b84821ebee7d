"""Drafts with a small model, one token a step, for as long as the next token should pay."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul

from kvrelay.common.config import Budget
from kvrelay.common.engine.pacer import Pace, Pacer
from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.speculation.acceptance import Acceptance
from kvrelay.common.engine.speculation.costs import Choice, Draft, DraftBudget, Trials
from kvrelay.common.engine.speculation.draft_cache import DraftCache, DraftDevice, DraftRow
from kvrelay.common.engine.speculation.drafter import Drafter
from kvrelay.common.engine.step import STEPS_IN_FLIGHT, StepPlan, StepResult
from kvrelay.common.protocol.step_times import StepWork

# A draft token's grade is the probability that the drafter gave it. The last grade is for a token
# that is still to be drafted.
_GRADE_STARTS = tuple(map(math.log, (0.05, 0.15, 0.3, 0.5, 0.7, 0.9)))
_PRIORS = (0.2, 0.3, 0.4, 0.55, 0.7, 0.8, 0.95, 0.6)
_UNSEEN = len(_PRIORS) - 1

# A step this short is launched before the last has been read, although its drafts may be wasted.
OVERLAPPED_STEP_S = 0.003
FIRST_CHUNK_TOKENS = 16  # of a prefill, until one has been timed
# A prefill must pay within this many tokens, or twice the output so far if that is more.
HORIZON_TOKENS = 256


@dataclass(eq=False, slots=True)
class _Stream:
    """A sequence, and the drafts for what follows its first `length` tokens."""

    sequence: Sequence
    rates: Acceptance
    length: int
    row: DraftRow | None = None
    launched: int = 0  # those in flight too
    tokens: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)

    @property
    def stopped(self) -> bool:
        return not self.sequence.stop_ids.isdisjoint(self.tokens)

    def chances(self, more: int = 0) -> list[float]:
        """Of the drafts that have been launched and so many more, up to any stop token."""
        grades = self.grades + [_UNSEEN] * (self.launched + more - len(self.grades))
        stops = (i for i, token in enumerate(self.tokens) if token in self.sequence.stop_ids)
        return list(accumulate(map(self.rates.chance, grades[: next(stops, None)]), mul))


class ModelDrafter(Drafter):
    """Between two of the model's steps it runs at most one prefill step, and then draft steps."""

    def __init__(self, device: DraftDevice, clock: Callable[[], float]) -> None:
        self.cache = DraftCache(device)
        self._device = device
        self._limits = Budget(
            max_num_seqs=device.max_rows, max_num_batched_tokens=device.max_step_tokens
        )
        self._pacer = Pacer(clock)
        self._trials = Trials()
        self._rates = Acceptance(_PRIORS)
        self._streams: dict[Sequence, _Stream] = {}
        self._in_flight: deque[tuple[list[_Stream], Future[StepResult]]] = deque()
        self._step = -1  # the model's, for which it is drafting
        self._prefill_s = self._drafting_s = 0.0  # expected, of its own steps for that one

    @property
    def busy_since_s(self) -> float | None:
        return self._pacer.began_s if self._in_flight else None

    def expects_drafts(self, budget: DraftBudget) -> bool:
        streams = self._follow(budget)
        ready = [stream for stream in streams if self._is_ready(stream, budget)]
        return bool(self._one_more(ready, budget, 0.0).counts or self._to_prefill(streams, budget))

    def propose(self, budget: DraftBudget) -> dict[Sequence, list[int]] | None:
        streams = self._follow(budget)
        if self._step != budget.step:
            self._step, self._prefill_s, self._drafting_s = budget.step, 0.0, 0.0
            self._prefill(self._to_prefill(streams, budget), budget)
        budget = replace(budget, gap_s=budget.gap_s - self._prefill_s)
        overlaps = 0 < self._step_s(1, budget) < OVERLAPPED_STEP_S or budget.seconds is None
        while len(self._in_flight) < (STEPS_IN_FLIGHT if overlaps else 1):
            if not self._draft([s for s in streams if self._is_ready(s, budget)], budget):
                break
        if self._in_flight:
            return None
        chances = {stream: stream.chances()[: budget.rooms[stream.sequence]] for stream in streams}
        drafts = {stream.sequence: Draft(stream.tokens, own) for stream, own in chances.items()}
        return budget.trim(drafts, self._drafting_s)

    def forget(self, sequence: Sequence) -> None:
        if (stream := self._streams.pop(sequence, None)) and stream.row:
            self.cache.release(stream.row)

    def apply_ended(self) -> float:
        seconds = 0.0
        while self._in_flight and self._in_flight[0][1].done():
            sampled, future = self._in_flight.popleft()
            next_ended = bool(self._in_flight) and self._in_flight[0][1].done()
            seconds += self._pacer.ended(self._limits, next_ended)
            result = future.result()
            for sample, stream in enumerate(sampled):
                stream.tokens.append(result.tokens[sample])
                stream.grades.append(bisect_right(_GRADE_STARTS, result.logprobs[sample].logprob))
        return seconds

    def forget_prefixes(self) -> None:
        self.cache.pool.forget_prefixes()

    def _follow(self, budget: DraftBudget) -> list[_Stream]:
        """The streams that it may draft for, with their last drafts scored."""
        streams, context = [], self._device.runner.max_model_len
        for sequence, room in budget.rooms.items():
            if sequence.length + room > context:
                self.forget(sequence)
                continue
            if (stream := self._streams.get(sequence)) is None:
                stream = _Stream(sequence, self._rates.for_sequence(), sequence.length)
                self._streams[sequence] = stream
            if stream.length < sequence.length:
                self._score(stream)
            streams.append(stream)
        return streams

    def _score(self, stream: _Stream) -> None:
        sequence, accepted = stream.sequence, 0
        came = sequence.tokens(stream.length, stream.length + stream.launched)
        for token, drafted, grade in zip(came, stream.tokens, stream.grades, strict=False):
            stream.rates.record(grade, token == drafted)
            stream.rates.record(_UNSEEN, token == drafted)
            if token != drafted:
                break
            accepted += 1
        if not stream.launched:
            stream.rates.fade(_UNSEEN, sequence.length - stream.length)
        elif stream.row:
            self.cache.keep_drafts(stream.row, min(accepted, stream.launched - 1))
        stream.length, stream.launched, stream.tokens, stream.grades = sequence.length, 0, [], []

    def _is_ready(self, stream: _Stream, budget: DraftBudget) -> bool:
        """Whether it lacks no more tokens than one verify gives, which a draft step runs too."""
        most = min(budget.rooms[stream.sequence] + 1, self._device.max_step_tokens)
        return stream.row is not None and stream.length - stream.row.computed <= most

    def _step_s(self, decodes: int, budget: DraftBudget, context_tokens: int = 0) -> float:
        """A size that has not run lately counts as free, and so gets tried."""
        times = self._pacer.step_times
        if times is None or not self._trials.trusts(decodes, budget.step):
            return 0.0
        return times.seconds(StepWork(decodes, context_tokens))

    def _one_more(self, streams: list[_Stream], budget: DraftBudget, spent_s: float) -> Choice:
        """The streams for which another draft step pays, and the speedup with it."""
        depth = max((stream.launched for stream in streams), default=0)
        going = [s for s in streams if s.launched == depth < budget.rooms[s.sequence]]
        chances = {stream.sequence: stream.chances() for stream in streams}
        hoped = chances | {s.sequence: s.chances(1) for s in going if not s.stopped}
        counts = budget.choose(hoped, spent_s).counts
        going = [stream for stream in going if counts.get(stream.sequence, 0) > depth]
        if not going:
            return Choice({}, 1.0)
        step_s = self._step_s(len(going), budget, sum(stream.length for stream in going))
        speedup = budget.choose(hoped, spent_s + step_s).speedup
        if budget.seconds is not None and speedup <= budget.choose(chances, spent_s).speedup:
            return Choice({}, 1.0)
        return Choice({stream.sequence: 1 for stream in going}, speedup)

    def _to_prefill(self, streams: list[_Stream], budget: DraftBudget) -> list[_Stream]:
        """Those that lag, if their drafts should save more time than catching up takes."""
        starts = {stream: stream.row.computed for stream in streams if stream.row}
        for stream in [stream for stream in streams if not stream.row][: self.cache.free_rows]:
            if (start := self.cache.cached_tokens(stream.sequence)) is not None:
                starts[stream] = start
        if all(self._is_ready(stream, budget) for stream in starts):
            return []
        wanted, speedup = self._one_more(list(starts), budget, 0.0)
        saved_s = (1 - 1 / speedup) * budget.plain_s / max(1, len(wanted))  # for each token
        times, chosen = self._pacer.step_times, []
        for stream in map(self._streams.__getitem__, wanted):
            sequence, start = stream.sequence, starts[stream]
            if stream.launched or self._is_ready(stream, budget):
                continue
            # From steps of a few tokens, the model of step times overestimates a prefill.
            if budget.seconds is not None and times and times.tokens[-1] > FIRST_CHUNK_TOKENS:
                horizon = max(HORIZON_TOKENS, 2 * len(sequence.output))
                horizon = min(horizon, sequence.stop_at - sequence.length)
                work = StepWork().with_chunk(start, sequence.length - start, False)
                if times.seconds(work) > saved_s * horizon:
                    continue
            chosen.append(stream)
        return chosen

    def _prefill(self, streams: list[_Stream], budget: DraftBudget) -> None:
        """One step that takes no longer than the model's own, and stays within the gap target."""
        plan, times = StepPlan(), self._pacer.step_times
        within_s = budget.plain_s
        if budget.gap_s < 2 * within_s:
            within_s = budget.gap_s - within_s
        tokens = self._device.max_step_tokens
        tokens = tokens if times else min(tokens, FIRST_CHUNK_TOKENS)
        for stream in streams:
            stream.row = row = stream.row or self.cache.admit(stream.sequence)
            if row is None or not self._grow(stream, stream.length):
                continue
            count = left = stream.length - 1 - row.computed
            count = min(count, tokens - len(plan.tokens))
            if times and count:
                fits = times.largest_chunk(plan.work, row.computed, count, within_s)
                count = fits if plan.rows else max(fits, min(count, FIRST_CHUNK_TOKENS))
            if count:
                self.cache.plan_tokens(plan, row, row.computed + count)
            if count < left:
                break
        if plan.rows:
            self._prefill_s = self._launch(plan, [])

    def _draft(self, ready: list[_Stream], budget: DraftBudget) -> bool:
        """Launch a draft step, if one pays."""
        wanted = self._one_more(ready, budget, self._drafting_s).counts
        going = sorted(map(self._streams.__getitem__, wanted), key=_unrun_tokens)
        plan, sampled = StepPlan(), []
        for stream in going:
            if len(plan.tokens) + _unrun_tokens(stream) > self._device.max_step_tokens:
                break
            if (row := stream.row) and self._grow(stream, stream.length + stream.launched):
                if stream.launched:
                    self.cache.plan_draft(plan, row, stream.launched - 1)
                else:
                    self.cache.plan_tokens(plan, row, stream.length)
                stream.launched += 1
                sampled.append(stream)
        if sampled:
            self._trials.note(len(sampled), budget.step)
            self._drafting_s += self._launch(plan, sampled)
        return bool(sampled)

    def _grow(self, stream: _Stream, tokens: int) -> bool:
        """A stream that finds the pool full leaves it to the others."""
        if stream.row and not self.cache.grow(stream.row, tokens):
            self.cache.release(stream.row)
            stream.row = None
        return stream.row is not None

    def _launch(self, plan: StepPlan, sampled: list[_Stream]) -> float:
        """Returns the step's expected time."""
        pace, device = Pace(), self._device
        self._pacer.launched(pace, plan.work)
        device.runner.forward(plan)
        future = device.runner.sample(plan, {})
        future.add_done_callback(lambda _: device.wake())
        self._in_flight.append((sampled, future))
        return pace.expected_s


def _unrun_tokens(stream: _Stream) -> int:
    """Those that its next draft step runs."""
    return stream.length - stream.row.computed if stream.row and not stream.launched else 1
