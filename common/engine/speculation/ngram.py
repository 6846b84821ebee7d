"""Drafts what followed an earlier occurrence of a sequence's last tokens."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

import numpy as np

from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.speculation.acceptance import Acceptance
from kvrelay.common.engine.speculation.costs import STREAM_HOST_S, Draft, DraftBudget, stall_s
from kvrelay.common.engine.speculation.drafter import Drafter

# A draft token's grade is the length of the match that leads up to it.
_GRADE_STARTS = (2, 3, 4, 6, 10, 20)
_PRIORS = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9)

# Where a match of this length breaks, the output is likely an edit of its source. For this many
# tokens it is sought among as many that follow there, where a match counts as this much longer.
_EDITED_LENGTH, _EDIT_TOKENS, _EDIT_CREDIT = 4, 12, 3

# What one step indexes, so that neither a long prompt nor a resumed output holds streams up.
STEP_PROMPT_TOKENS = 16384
STEP_BACKLOG_TOKENS = 128
_MOST_SIZES = 4  # of the n-grams that are indexed
_SLOTS_PER_NGRAM = 4

# Of a step's time: a stall that is not worth avoiding, and the most for following streams.
_STALL_SHARE, _HOST_SHARE = 0.01, 0.15

_MULTIPLIER, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1


class PromptIndex:
    """Where each n-gram of a prompt last ends, by its hash. A job's choices share one.

    A collision overwrites, and so costs a match at that token, which the next token can find.
    """

    def __init__(self, prompt: list[int], sizes: list[int]) -> None:
        self._prompt, self._sizes = prompt, sizes
        bits = (_SLOTS_PER_NGRAM * len(sizes) * len(prompt)).bit_length()
        self._shift = 64 - bits
        self._ends = np.zeros(1 << bits, np.int32)
        self.left = len(prompt)  # tokens still to index

    def extend(self, most: int) -> int:
        """Index up to so many more tokens, and return how many."""
        count, longest = min(most, self.left), self._sizes[-1]
        start = len(self._prompt) - self.left
        before = min(start, longest)
        tokens = np.zeros(longest + count, np.uint64)
        tokens[longest - before :] = self._prompt[start - before : start + count]
        hashes, ends = np.zeros(count, np.uint64), np.arange(start + 1, start + count + 1)
        for size in range(1, longest + 1):
            hashes += tokens[longest + 1 - size :][:count] + np.uint64(1)
            hashes *= np.uint64(_MULTIPLIER)
            if size in self._sizes:
                self._ends[hashes >> np.uint64(self._shift)] = ends
        self.left -= count
        return count

    def end_of(self, key: int) -> int:
        """0, or a position at which the n-gram may end."""
        return int(self._ends[key >> self._shift])


class Lookup:
    """Follows one sequence: about `matched` tokens before `source` equal the last that it read.

    It scores its guess at every token, so its rates stay current when nothing is verified.
    """

    def __init__(
        self, sequence: Sequence, prompt: PromptIndex, sizes: list[int], rates: Acceptance
    ) -> None:
        self.prompt = prompt
        self._sequence, self._sizes, self._rates = sequence, sizes, rates
        self._ends: dict[int, int] = {}  # as the prompt's index, for n-grams that end after it
        self._read = sequence.prompt_len
        self._source = self._matched = 0
        self._broke_at: tuple[int, int] | None = None  # the last long match: its source, and here

    def catch_up(self, most: int) -> bool:
        """Read up to so many tokens of new output. True if that is all of it."""
        for token in self._sequence.tokens(self._read, self._read + most):
            if self._matched:
                right = self._sequence.tokens(self._source, self._source + 1) == [token]
                self._rates.record(bisect_right(_GRADE_STARTS, self._matched), right)
                credit = _EDIT_CREDIT if self._broke_at else 0
                if not right and self._matched - credit >= _EDITED_LENGTH:
                    self._broke_at = self._source, self._read
                self._source, self._matched = self._source + 1, (self._matched + 1) * right
            self._read += 1
            self._look_up()
        return self._read == self._sequence.length

    def draft(self, most: int) -> Draft:
        draft, chance = Draft([], []), 1.0
        # A match that runs into the sequence's end is a loop, which is taken to go on.
        following = self._sequence.tokens(self._source, self._source + most)
        for place in range(most if self._matched else 0):
            if (token := following[place % len(following)]) in self._sequence.stop_ids:
                break
            chance *= self._rates.chance(bisect_right(_GRADE_STARTS, self._matched + place))
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft

    def _look_up(self) -> None:
        """Index the n-grams that end here, and move to a longer match if there is one."""
        end = self._read
        last = self._tokens_before(end)
        if self._broke_at and self._matched < _EDITED_LENGTH:
            self._resume(last, *self._broke_at)
        for size, key in reversed(list(self._keys(last))):
            if size > self._matched and (source := self._ends.get(key) or self.prompt.end_of(key)):
                matched = _common_start(last, self._tokens_before(source))
                if matched >= size:
                    self._source, self._matched = source, matched
            self._ends[key] = end

    def _resume(self, last: list[int], source: int, here: int) -> None:
        """Look for the match that broke at `here`, just past `source`."""
        if self._read > here + _EDIT_TOKENS:
            self._broke_at = None
            return
        near = self._sequence.tokens(source, min(source + _EDIT_TOKENS, self._read - 1))
        for end in (end for end, token in enumerate(near, source + 1) if token == last[0]):
            matched = _common_start(last, self._tokens_before(end))
            if matched >= self._sizes[0] and matched + _EDIT_CREDIT > self._matched:
                self._source, self._matched = end, matched + _EDIT_CREDIT
        if not self._matched and self._read == here + 1 and self._sizes[0] == 1:
            self._source, self._matched = source + 1, 1  # one token may have replaced another

    def _tokens_before(self, end: int) -> list[int]:
        """Nearest first, as many as tell the grades apart."""
        reach = max(self._sizes[-1], _GRADE_STARTS[-1])
        return self._sequence.tokens(max(0, end - reach), end)[::-1]

    def _keys(self, last: list[int]) -> Iterator[tuple[int, int]]:
        key = 0
        for size, token in enumerate(last[: self._sizes[-1]], 1):
            key = (key + token + 1) * _MULTIPLIER & _MASK
            if size in self._sizes:
                yield size, key


def _common_start(first: list[int], second: list[int]) -> int:
    differs = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differs, min(len(first), len(second)))


class NgramDrafter(Drafter):
    def __init__(self, min_ngram: int, max_ngram: int) -> None:
        spread = np.linspace(min_ngram, max_ngram, _MOST_SIZES)
        self._sizes = sorted({round(size) for size in spread.tolist()})
        self._rates = Acceptance(_PRIORS)
        self._lookups: dict[Sequence, Lookup] = {}

    def expects_drafts(self, budget: DraftBudget) -> bool:
        """In a short step, only if the tokens so far have a match that would pay."""
        is_long = stall_s(budget.streams) < _STALL_SHARE * budget.plain_s
        return is_long or budget.seconds is None or bool(self.propose(budget))

    def propose(self, budget: DraftBudget) -> dict[Sequence, list[int]]:
        return budget.trim(self.drafts(budget))

    def drafts(self, budget: DraftBudget) -> dict[Sequence, Draft]:
        """For the oldest streams, as many as the host can follow in a small part of a step."""
        drafts, prompt_tokens, count = {}, STEP_PROMPT_TOKENS, len(budget.rooms)
        if budget.seconds is not None:
            count = min(count, 1 + int(_HOST_SHARE * budget.plain_s / STREAM_HOST_S))
        backlog = 1 + STEP_BACKLOG_TOKENS // count
        for sequence, room in islice(budget.rooms.items(), count):
            lookup = self._lookups.get(sequence) or self._start(sequence)
            if lookup.prompt.left and prompt_tokens:
                prompt_tokens -= lookup.prompt.extend(prompt_tokens)
            if not lookup.prompt.left and lookup.catch_up(1 + room + backlog):
                drafts[sequence] = lookup.draft(room)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def _start(self, sequence: Sequence) -> Lookup:
        siblings = (self._lookups.get(choice) for choice in sequence.family.choices.values())
        prompt = next((lookup.prompt for lookup in siblings if lookup), None)
        prompt = prompt or PromptIndex(sequence.job.prompt, self._sizes)
        self._lookups[sequence] = Lookup(sequence, prompt, self._sizes, self._rates.for_sequence())
        return self._lookups[sequence]
