"""Estimates the chance that a draft token is accepted, from how recent ones fared."""

SEQUENCE_MEMORY = 32  # in draft tokens of one grade
WORKER_MEMORY = 256
PRIOR_WEIGHT = 4.0  # as many draft tokens
FADE = 0.997  # what is left of the evidence after a token that was not drafted


class Acceptance:
    """A moving rate for each grade of draft, such as a match's length or a drafter's confidence.

    A worker's rates start from fixed priors, and each sequence's from its worker's.
    """

    __slots__ = ("_accepted", "_keep", "_priors", "_tried", "_worker")

    def __init__(self, priors: tuple[float, ...], worker: "Acceptance | None" = None) -> None:
        self._priors, self._worker = priors, worker
        self._keep = 1 - 1 / (SEQUENCE_MEMORY if worker else WORKER_MEMORY)
        self._tried = [0.0] * len(priors)
        self._accepted = [0.0] * len(priors)

    def for_sequence(self) -> "Acceptance":
        return Acceptance(self._priors, self)

    def chance(self, grade: int) -> float:
        prior = self._worker.chance(grade) if self._worker else self._priors[grade]
        return (self._accepted[grade] + PRIOR_WEIGHT * prior) / (self._tried[grade] + PRIOR_WEIGHT)

    def record(self, grade: int, accepted: bool) -> None:
        self._tried[grade] = self._keep * self._tried[grade] + 1
        self._accepted[grade] = self._keep * self._accepted[grade] + accepted
        if self._worker:
            self._worker.record(grade, accepted)

    def fade(self, grade: int, tokens: int) -> None:
        """Move towards the prior, so that a drafter that was given up is tried again."""
        self._tried[grade] *= FADE**tokens
        self._accepted[grade] *= FADE**tokens
        if self._worker:
            self._worker.fade(grade, tokens)
