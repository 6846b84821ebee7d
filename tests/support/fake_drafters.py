"""Speculation for the simulation's workers. A node takes one of these as `drafts`."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

from msgspec.structs import replace

from kvrelay.common.config import Speculation
from kvrelay.common.engine.speculation.costs import Draft
from kvrelay.common.engine.speculation.draft_cache import DraftDevice
from kvrelay.common.engine.speculation.drafter import Drafter
from kvrelay.common.engine.speculation.speculator import Speculator, make_speculator
from support.fake_device import BLOCK, VOCAB, FakeRunner, undisturbed

MAX_SAMPLES = 64


class Oracle(Drafter):
    """Knows each answer, under a grammar too, and gets a share of its tokens wrong."""

    def __init__(self, retention, wrong):
        self._retention, self._wrong = retention, wrong
        self._random, self._answers = random.Random(0), {}

    def expects_drafts(self, budget):
        return self._random.random() < 0.8

    def propose(self, budget):
        return budget.trim({s: self._draft(s, room) for s, room in budget.rooms.items()})

    def forget(self, sequence):
        self._answers.pop(sequence, None)

    def _draft(self, sequence, room):
        if sequence not in self._answers:
            grammar = sequence.matcher and sequence.matcher.account.grammar.text
            sampling = replace(sequence.job.sampling, grammar=grammar)
            prompt = SimpleNamespace(tokens=sequence.job.prompt, sampling=sampling)
            self._answers[sequence] = undisturbed(prompt, sequence.choice, self._retention)
        tokens = []
        # The zeros run past the end of a grammar.
        for token in (self._answers[sequence] + [0] * room)[len(sequence.output) :][:room]:
            if self._random.random() < self._wrong:
                token = (token + self._random.choice([1, 7])) % VOCAB  # a grammar allows the 7
            if token in sequence.stop_ids:
                break
            tokens.append(token)
        return Draft(tokens, [(1 - self._wrong) ** (1 + place) for place in range(len(tokens))])


@dataclass
class Drafts:
    method: str = "draft_model"  # or "ngram", or "oracle"
    most: int = 3
    adaptive: bool = False
    wrong: float = 0.0
    max_streams: int | None = None
    # Of a draft model:
    rows: int = 8
    blocks: int = 64
    step_tokens: int = 16
    caching: bool = True

    def build(self, pacer, retention):
        """A speculator, and its draft model's runner."""
        settings = Speculation(
            method=self.method,
            max_drafts=self.most,
            adaptive=self.adaptive,
            max_streams=self.max_streams,
        )
        if self.method == "oracle":
            return Speculator(settings, MAX_SAMPLES, pacer, Oracle(retention, self.wrong)), None
        if self.method == "ngram":
            return make_speculator(settings, MAX_SAMPLES, pacer, None), None
        bounded = 0 if not retention else self.blocks if retention.window else 2 * self.rows
        runner = FakeRunner(self.blocks, None, retention, bounded, self.wrong)
        device = DraftDevice(
            runner, self.rows, self.step_tokens, BLOCK, retention, self.caching, lambda: None
        )
        return make_speculator(settings, MAX_SAMPLES, pacer, device), runner


class RandomDrafts:
    """Each worker gets settings of its own, or none."""

    def __init__(self, seed):
        self._random = random.Random(seed)

    def build(self, pacer, retention):
        choice = self._random.choice
        if (method := choice([None, "ngram", *["oracle", "draft_model"] * 3])) is None:
            return None, None
        return Drafts(
            method,
            most=choice([1, 3, 9]),
            adaptive=choice([False, False, True]),
            wrong=choice([0.1, 0.4]),
            rows=choice([1, 8]),
            blocks=choice([6, 15, 64]),
            step_tokens=choice([3, 32]),
            caching=choice([False, True, True]),
        ).build(pacer, retention)
