"""Log-probabilities of sampled tokens and of prompt tokens, with their likeliest alternatives."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.engine.step import PromptScoring
from kvrelay.common.protocol.request import Logprobs
from kvrelay.common.runner.interface import Model
from kvrelay.common.runner.staging import Array, Staging

LOWEST_LOGPROB = -9999.0  # stands for anything lower, as in OpenAI's API; JSON has no infinity
SCORING_SLICE_TOKENS = 128  # a vocabulary of logits is held for this many tokens at a time
CANDIDATE_STEP = 32


def candidates_for(alternatives: int) -> int:
    """The k of `topk` for a row that asks for that many top log-probabilities.

    Which of several tied tokens `topk` gives depends on its k, so k follows from the row's own
    request and not from its neighbours'. Rounding it up lets nearly all rows share one call.
    """
    return -(-alternatives // CANDIDATE_STEP) * CANDIDATE_STEP


@dataclass(slots=True)
class PendingLogprobs:
    """Rows of log-probabilities on their way to the host."""

    chosen: Array  # [N, 1]
    top: tuple[Array, Array] | None  # log-probabilities and ids, each [N, candidates]

    def read(self, alternatives: list[int]) -> list[Logprobs]:
        """Call once the device has finished. Ties go to the lower id, as in greedy sampling."""
        chosen = np.fmax(self.chosen[:, 0], LOWEST_LOGPROB).tolist()
        if self.top is None:
            return [Logprobs(logprob, [], []) for logprob in chosen]
        values, ids = np.fmax(self.top[0], LOWEST_LOGPROB), self.top[1]
        order = np.lexsort((ids, -values))[:, : max(alternatives)]
        top_ids = np.take_along_axis(ids, order, 1).tolist()
        top_values = np.take_along_axis(values, order, 1).tolist()
        return [
            Logprobs(chosen[i], top_ids[i][:count], top_values[i][:count])
            for i, count in enumerate(alternatives)
        ]


def fetch_logprobs(
    logprobs: Tensor, targets: Tensor, candidates: int, token_limit: int, staging: Staging
) -> PendingLogprobs:
    """logprobs: [N, vocab] float32. targets: [N] int64."""
    chosen = staging.fetch(logprobs.gather(1, targets[:, None]))
    if not candidates:
        return PendingLogprobs(chosen, None)
    values, ids = logprobs[:, :token_limit].topk(min(candidates, token_limit), sorted=False)
    return PendingLogprobs(chosen, (staging.fetch(values), staging.fetch(ids)))


class SampleLogprobs:
    """The samples of a step that report log-probabilities with the same number of candidates."""

    def __init__(self, samples: Array, alternatives: Array, staging: Staging) -> None:
        self._samples: list[int] = samples.tolist()
        self._alternatives: list[int] = alternatives.tolist()
        self._indices = staging.put(samples, torch.int32)
        self._logprobs: Tensor | None = None
        self._pending: PendingLogprobs | None = None

    def normalise(self, logits: Tensor) -> None:
        """logits: [K, vocab], before anything has changed them."""
        # Unlike `logsumexp`, this reduces each row in one order whatever the number of rows.
        self._logprobs = logits.index_select(0, self._indices).log_softmax(1)

    def fetch(self, tokens: Tensor, token_limit: int, staging: Staging) -> None:
        """tokens: [K] int32, as sampled."""
        assert self._logprobs is not None
        targets = tokens.index_select(0, self._indices).long()
        candidates = candidates_for(self._alternatives[0])
        self._pending = fetch_logprobs(self._logprobs, targets, candidates, token_limit, staging)
        self._logprobs = None

    def read(self) -> dict[int, Logprobs]:
        assert self._pending is not None
        return dict(zip(self._samples, self._pending.read(self._alternatives), strict=True))


class Scoring:
    """One chunk's prompt log-probabilities. Its first hidden state is row `first` of those kept."""

    def __init__(self, request: PromptScoring, first: int, staging: Staging) -> None:
        self._first = first
        self._alternatives = request.alternatives
        self._targets = staging.put(request.targets, torch.int64)
        self._pending: list[PendingLogprobs] = []

    def fetch(self, model: Model, hidden: Tensor, token_limit: int, staging: Staging) -> None:
        """hidden: [kept, hidden]."""
        candidates = candidates_for(self._alternatives)
        states = hidden[self._first : self._first + len(self._targets)]
        for start in range(0, len(states), SCORING_SLICE_TOKENS):
            part = slice(start, start + SCORING_SLICE_TOKENS)
            logprobs = model.logits(states[part]).log_softmax(1)
            self._pending.append(
                fetch_logprobs(logprobs, self._targets[part], candidates, token_limit, staging)
            )

    def read(self) -> list[Logprobs]:
        return [
            logprobs
            for pending in self._pending
            for logprobs in pending.read([self._alternatives] * len(pending.chosen))
        ]
