"""The n-gram drafter, against a search through all of a sequence."""

import random

import numpy as np
import pytest

from kvrelay.common.engine.sequence import Family, Sequence, SequenceHooks
from kvrelay.common.engine.speculation import ngram
from kvrelay.common.engine.speculation.costs import DraftBudget
from kvrelay.common.engine.speculation.ngram import STEP_PROMPT_TOKENS, NgramDrafter
from kvrelay.common.protocol.request import Job, Sampling


def sequence_of(prompt, output=(), stops=()):
    job = Job(id=1, prompt=list(prompt), sampling=Sampling(max_tokens=99, stop_token_ids=stops))
    sequence = Sequence(Family(job, []), 0, list(output), 0, SequenceHooks(), 0.0)
    sequence.family.choices[0] = sequence
    return sequence


def drafted(drafter, sequence, room=4):
    budget = DraftBudget(0, 1, {sequence: room}, room, None, 1.0, 1.0)
    return drafter.drafts(budget).get(sequence)


@pytest.mark.parametrize(
    ("sizes", "prompt", "output", "stops", "tokens"),
    [
        ((1, 4), [1, 2, 3, 4, 5, 6, 7], [2], (), [3, 4, 5, 6]),
        ((1, 4), [1, 2, 3, 4, 5, 6, 7], [2], (5,), [3, 4]),
        ((2, 4), [1, 2, 3, 4, 5, 6, 7], [2], (), []),
        ((1, 4), [1, 2, 3, 9, 2, 4, 8], [1, 2], (), [3, 9, 2, 4]),  # the longest match
        ((1, 4), [2, 3, 9, 2, 4, 8, 7], [2], (), [4, 8, 7, 2]),  # the latest, on into the output
        ((1, 4), [9], [5, 6, 5], (), [6, 5, 6, 5]),  # a loop
        ((2, 2), [7, 1], [2, 3, 1, 2], (), [3, 1, 2, 3]),  # an n-gram across the prompt's end
        ((1, 4), [1, 2, 3, 4, 5, 6, 7, 6, 9], [1, 2, 3, 4, 0], (), [6, 7, 6, 9]),  # a replacement
        ((1, 4), [1, 2, 3, 4, 5, 6, 7, 6, 9], [1, 2, 3, 4, 6], (), [7, 6, 9, 1]),  # a deletion
        ((1, 4), [1, 2, 3, 4, 5, 6, 7, 5, 9], [1, 2, 3, 4, 0, 0, 5], (), [6, 7, 5, 9]),  # more
    ],
)
def test_it_drafts_what_followed_the_match(sizes, prompt, output, stops, tokens):
    assert drafted(NgramDrafter(*sizes), sequence_of(prompt, output, stops)).tokens == tokens


@pytest.mark.parametrize("seed", range(6))
def test_each_draft_follows_a_match_as_long_as_any(seed, monkeypatch):
    monkeypatch.setattr(ngram, "_SLOTS_PER_NGRAM", 4096)  # no collisions
    monkeypatch.setattr(ngram, "_EDITED_LENGTH", 99)
    monkeypatch.setattr(ngram, "STEP_PROMPT_TOKENS", 7)
    rng, drafter = random.Random(seed), NgramDrafter(2, 4)
    sequence = sequence_of([rng.randrange(5) for _ in range(30)], [0])
    while drafted(drafter, sequence) is None:
        pass
    for _ in range(60):
        sequence.append(rng.randrange(5))
        text, best = sequence.tokens(0, sequence.length), set()
        for size in (4, 3, 2):
            ends = range(size, len(text))
            best = best or {text[end] for end in ends if text[end - size : end] == text[-size:]}
        tokens = drafted(drafter, sequence).tokens
        assert tokens[0] in best if best else not tokens


def test_chances_follow_how_the_guesses_fared_even_if_none_was_verified():
    def chance(next_token):
        drafter, sequence = NgramDrafter(1, 1), sequence_of([0, 1])
        for turn in range(30):
            sequence.append(0)
            draft = drafted(drafter, sequence)
            sequence.append(next_token(turn))
            sequence.append(1000 + turn)
        return draft.chances[0]

    assert chance(lambda turn: 100 + turn) < 0.03 and chance(lambda turn: 1) > 0.8


def test_a_steps_work_does_not_grow_with_the_context():
    class Counted(list):
        read = 0

        def __getitem__(self, part):
            Counted.read += len(taken := super().__getitem__(part))
            return taken

    def reads(length):
        drafter, sequence, counts = NgramDrafter(1, 4), sequence_of([], [50]), []
        sequence.job.prompt = Counted(range(length))
        sequence.prompt_len, sequence.length = length, length + 1
        for token in range(51, 70):
            Counted.read = 0
            draft = drafted(drafter, sequence)
            counts.append(Counted.read)
            sequence.append(token)
        assert draft.tokens == [69, 70, 71, 72]
        return counts

    short, long = reads(100), reads(100_000)
    assert max(long) < 1.1 * STEP_PROMPT_TOKENS and long[-1] == short[-1]


def test_in_a_quick_step_it_follows_only_as_many_streams_as_the_host_has_time_for():
    rooms = {sequence_of([1, 2, 3], [1]): 2 for _ in range(256)}

    def followed(step_s):
        budget = DraftBudget(0, 256, rooms, 256, np.full(257, step_s), step_s, 1.0)
        return len(NgramDrafter(1, 4).drafts(budget))

    assert followed(0.005) < 64 and followed(0.1) == 256
