"""The contract between the speculator, which decides on drafts, and a source of them."""

from abc import ABC, abstractmethod

from kvrelay.common.engine.sequence import Sequence
from kvrelay.common.engine.speculation.costs import DraftBudget


class Drafter(ABC):
    """Its guesses change how many tokens a step gives, and never which.

    It learns what was accepted from each sequence's output, the next time that it is asked.
    """

    @property
    def busy_since_s(self) -> float | None:
        """When its oldest step on the device began. The model runs no step until it has none."""
        return None

    @abstractmethod
    def expects_drafts(self, budget: DraftBudget) -> bool:
        """Whether the next step should wait for the tokens in flight, so as to have drafts."""

    @abstractmethod
    def propose(self, budget: DraftBudget) -> dict[Sequence, list[int]] | None:
        """What `budget.trim` leaves of its drafts. None while it is busy: it wakes the engine."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended or been preempted."""

    def apply_ended(self) -> float:
        """Read its steps that have ended, and return their time."""
        return 0.0

    def forget_prefixes(self) -> None:  # noqa: B027 - only a drafter with KV has any
        """Empty its prefix cache."""
