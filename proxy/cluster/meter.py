"""The hooks through which metrics observe a request's life cycle."""

from collections.abc import Sequence
from typing import Literal, Protocol

from kvrelay.common.protocol.request import FinishReason
from kvrelay.proxy.backend import Prompt, PromptReport

Outcome = Literal["completed", "cancelled", "rejected", "failed"]


class EndedPrompt(Protocol):
    prompt: Prompt
    report: PromptReport
    arrived_s: float


class EndedChoice(Protocol):
    tokens: list[int]
    finish: FinishReason | None  # None if the proxy ended it, as it does at a stop string
    last_token_s: float


class Meter:
    """The base class records nothing. A prompt's times count from its admission."""

    def prefilled(self, prompt_tokens: int, cached_tokens: int) -> None:
        """Called once for a prompt, however many attempts it takes."""

    def first_token(self, ttft_s: float) -> None:
        """Called once for a prompt, however many choices it has."""

    def second_token(self, gap_s: float) -> None:
        """Called once for each choice. The gap is among those given to `tokens` as well."""

    def tokens(self, count: int, gaps_s: list[float]) -> None:
        """Called once for each step of a worker, so that a token costs no call of its own.

        A choice has one gap, however many tokens the step gave it.
        """

    def ended(
        self, outcome: Outcome, total_s: float, state: EndedPrompt, choices: Sequence[EndedChoice]
    ) -> None:
        """Called once for a prompt."""

    def tick(self) -> None:
        """Called several times a second."""
