"""Fits a worker's `StepTimes` to the steps that it runs."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvrelay.common.protocol.step_times import StepTimes, StepWork

MEMORY_STEPS = 24  # a kind's mean is over about this many of its latest steps
TRUSTED_STEPS = 8  # a kind with this many has its full weight
OUTLIER = 1.5  # a step counts as at most this many times its kind's mean
REFIT_S = 1.0  # of steps, after which the model is fitted again
# Weights of the priors, where the error of one step has a weight of 1. They decide what the steps
# leave open: the curve is then straight, and the time goes to the curve and not to other terms.
STRAIGHTNESS = 0.2
RIDGE = 0.05

_Array = NDArray[np.float64]


def size_class(tokens: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ... 48, 64 and the larger powers of two.

    Small steps have finer classes, since the curve bends there from memory's limit to arithmetic's.
    """
    power = 1 << (tokens - 1).bit_length()
    return 3 * power // 4 if tokens <= 3 * power // 4 <= 48 else power


@dataclass(slots=True)
class _Kind:
    """The means of steps that are alike. The model is linear, so a mean stands for its steps."""

    threads: int
    steps: int = 0
    tokens: float = 0.0
    samples: float = 0.0
    context_tokens: float = 0.0
    attention_pairs: float = 0.0
    seconds: float = 0.0


class StepFit:
    """Each kind of step has its own mean, so hours of decoding do not erase what prefill costs."""

    def __init__(self, threads: int) -> None:
        self.step_times: StepTimes | None = None
        self._threads = threads
        self._kinds: dict[tuple[int, ...], _Kind] = {}
        self._most_tokens = 0
        self._unfitted_s = 0.0

    def observe(self, work: StepWork, threads: int, seconds: float) -> None:
        if seconds <= 0:
            return
        tokens, samples = work.decodes + work.prompt_tokens, work.decodes + work.sampled_chunks
        key = (
            threads,
            size_class(tokens),
            (samples.bit_length() + 1) // 2,
            (work.context_tokens >> 7).bit_length(),
            (work.attention_pairs >> 10).bit_length(),
        )
        if (kind := self._kinds.get(key)) is None:
            if self._too_short(seconds):
                return
            kind = self._kinds[key] = _Kind(threads)
        if kind.steps:
            seconds = min(seconds, OUTLIER * kind.seconds)
        kind.steps += 1
        weight = 1 / min(kind.steps, MEMORY_STEPS)
        kind.tokens += weight * (tokens - kind.tokens)
        kind.samples += weight * (samples - kind.samples)
        kind.context_tokens += weight * (work.context_tokens - kind.context_tokens)
        kind.attention_pairs += weight * (work.attention_pairs - kind.attention_pairs)
        kind.seconds += weight * (seconds - kind.seconds)
        self._unfitted_s += seconds
        self._most_tokens = max(self._most_tokens, tokens)
        if kind.steps in (1, TRUSTED_STEPS) or self._unfitted_s >= REFIT_S:
            self._unfitted_s = 0.0
            self.step_times = self._fit()

    def _too_short(self, seconds: float) -> bool:
        """A step that follows one whose end was seen late can seem to take no time at all."""
        trusted = any(kind.steps >= TRUSTED_STEPS for kind in self._kinds.values())
        return trusted and self.step_times is not None and 2 * seconds < self.step_times.layers_s[0]

    def _fit(self) -> StepTimes:
        """Least squares on relative errors. The slowdowns improve a little with each fit."""
        kinds = list(self._kinds.values())
        powers = (1 << i for i in range(self._most_tokens.bit_length()))
        sizes = {*powers, *(size for _, size, *_ in self._kinds)}
        points = sorted({min(size, self._most_tokens) for size in sizes})
        terms = _terms(kinds, points)
        slowdowns = {kind.threads: self._slowdown(kind.threads) for kind in kinds}
        seconds = np.array([kind.seconds / slowdowns[kind.threads] for kind in kinds])
        weights = np.array([min(kind.steps, TRUSTED_STEPS) for kind in kinds])
        relative = terms / seconds[:, None]
        rows = relative * np.sqrt(weights)[:, None]
        priors = _priors(relative, points)
        costs = _non_negative_solution(rows.T @ rows + priors.T @ priors, weights @ relative)

        errors = np.log(np.maximum(relative @ costs, 0.1))
        slowdowns.pop(self._threads, None)
        for threads in slowdowns:
            own = weights * np.array([kind.threads == threads for kind in kinds])
            corrected = slowdowns[threads] / math.exp(own @ errors / (own.sum() + 1))
            # Bounded, or a noisy moment would keep these threads from ever being tried again.
            slowdowns[threads] = min(max(1.0, corrected), OUTLIER * self._threads / threads)
        curve = costs[0] + np.cumsum([0, *(costs[1 : len(points)] * np.diff(points))])
        head_s, sample_s, context_token_s, attention_pair_s = costs[len(points) :].tolist()
        return StepTimes(
            tokens=tuple(points),
            layers_s=tuple(curve.tolist()),
            head_s=head_s,
            sample_s=sample_s,
            context_token_s=context_token_s,
            attention_pair_s=attention_pair_s,
            slowdowns=slowdowns,
        )

    def _slowdown(self, threads: int) -> float:
        known = self.step_times
        return known.slowdown(threads, self._threads) if known else self._threads / threads


def _terms(kinds: list[_Kind], points: list[int]) -> _Array:
    """[kinds, costs]: the curve's first point, its slope on each stretch, then the other terms."""
    tokens = np.array([[kind.tokens] for kind in kinds])
    stretches = np.clip(tokens - np.array(points[:-1]), 0, np.diff(points))
    others = [(k.samples > 0, k.samples, k.context_tokens, k.attention_pairs) for k in kinds]
    return np.hstack([np.ones_like(tokens), stretches, others])


def _priors(relative: _Array, points: list[int]) -> _Array:
    """Rows whose products with the costs should be small, as fractions of a step's time."""
    scales = relative.max(axis=0)
    scales[scales == 0] = 1.0  # no step has this term, so any weight makes it zero
    ridge = RIDGE * np.diag(scales)
    ridge[: len(points)] /= 10
    ridge[0] /= 10
    bends = np.zeros((max(0, len(points) - 2), len(scales)))
    for index, bend in enumerate(bends, 1):
        bend[index : index + 2] = STRAIGHTNESS * scales[index] * np.array([1, -1])
    return np.vstack([ridge, bends])


def _non_negative_solution(gram: _Array, moments: _Array) -> _Array:
    """Solves the normal equations, and sets the most negative cost to zero until none is left."""
    norms = np.sqrt(np.diag(gram))
    gram, moments = gram / np.outer(norms, norms), moments / norms
    free = np.ones(len(norms), dtype=bool)
    while True:
        costs = np.zeros(len(norms))
        costs[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
        if costs.min() >= 0:
            unscaled: _Array = costs / norms
            return unscaled
        free[costs.argmin()] = False
