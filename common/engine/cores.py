"""The interface through which the workers on one host's CPU lend each other their cores."""

from typing import NamedTuple, Protocol


class Demand(NamedTuple):
    """What one worker wants of the cores just now."""

    streaming: bool = False  # it has sequences to decode
    prefilling: bool = False  # it has prompts to compute
    claimed: int = 0  # the threads of the step that it is running, if that step has streams


class SharedCores(Protocol):
    """A step with streams runs on exactly the threads that it claims.

    Steps without streams divide the unclaimed cores evenly among the workers that are prefilling
    and claim none. That share changes at once, in mid-step, and is no core at all while one
    worker claims every core.
    """

    @property
    def count(self) -> int: ...

    def post(self, demand: Demand) -> None:
        """Replace this worker's demand. It lapses unless it is posted again within 0.5 s."""

    def neighbours(self) -> list[Demand]:
        """The demands of the other workers that have any work."""
