"""The interface between the HTTP routes and whatever generates the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvrelay.common.protocol.request import FinishReason, Logprobs, Sampling


class Overloaded(Exception):
    """The queue is full: 429."""


class Unavailable(Exception):
    """No worker came in time, or the request has used up its tries: 503."""


class Rejected(Exception):
    """A worker cannot serve this request, and no other would: 400."""


@dataclass(slots=True)
class Prompt:
    """One validated prompt. With `sampling.max_tokens` it fits the backend's context."""

    tokens: list[int]
    sampling: Sampling
    n: int = 1
    priority: int = 0
    cache_salt: str | None = None


@dataclass(slots=True)
class Delta:
    """New tokens of one choice, in order and exactly once.

    A token that ended the choice with "stop" is included. It is one of `stop_token_ids`, or else
    ordinary text that completed a grammar.
    """

    index: int  # the prompt's number * n + the choice
    tokens: list[int]  # empty only when max_tokens is 0
    logprobs: Sequence[Logprobs] | None  # one for each token, if asked for
    finish: FinishReason | None


@dataclass(slots=True)
class Breakdown:
    """Where one prompt's time went, summed over its attempts."""

    queue_ms: float = 0.0  # waiting for any worker, and in the queue of the one that prefills
    decode_wait_ms: float = 0.0  # waiting for a decode worker to reserve blocks
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0
    transfer_exposed_ms: float = 0.0  # from the first token until the decode worker had all KV
    decode_ms: float = 0.0
    kv_bytes: int = 0
    workers: list[str] = field(default_factory=list)  # each once, in the order of its last use
    attempts: int = 0
    failovers: int = 0  # attempts that were cut short by a lost worker or link, and tried again


@dataclass(slots=True)
class PhaseTime:
    """One phase of one attempt, on the clock of `time.monotonic`."""

    name: str  # queue, reserve, prefill, transfer or decode
    attempt: int  # from 1
    worker: str | None
    start_s: float
    end_s: float
    interrupted: bool = False  # the attempt ended here, and its choices were tried again


@dataclass(slots=True)
class PromptReport:
    """The first two fields are set before any of the prompt's deltas is read."""

    cached_tokens: int = 0
    logprobs: Sequence[Logprobs] | None = None  # for the prompt's tokens from the second on
    breakdown: Breakdown = field(default_factory=Breakdown)
    phases: list[PhaseTime] = field(default_factory=list)  # the first few hundred that have ended


class Generation(Protocol):
    """The prompts of one HTTP request, in progress. The caller must close it."""

    @property
    def reports(self) -> list[PromptReport]: ...

    @property
    def generated(self) -> int:
        """The tokens of all choices so far, read or not."""

    async def read(self) -> list[Delta]:
        """Wait for new tokens, at most one delta a choice; [] once every choice has ended.

        Raises Unavailable or Rejected, after the tokens that came before the failure.
        """

    def stop(self, index: int, length: int | None = None) -> None:
        """End one choice, as a stop string does. That choice gives no further delta.

        `length` is the number of tokens in its answer. Any that came after those no longer count.
        """

    def close(self) -> None:
        """Free everything, on the workers too. Safe to repeat."""


class Backend(Protocol):
    @property
    def max_model_len(self) -> int: ...

    @property
    def healthy(self) -> bool: ...

    @property
    def honours_priority(self) -> bool:
        """False under first come, first served, where a priority other than 0 is refused."""

    async def wait_available(self, *, queues: bool) -> None:
        """Return once requests can be served and `max_model_len` is known, or raise Unavailable.

        If the caller `queues` a prompt next, this can raise Overloaded too.
        """

    def submit(self, prompts: list[Prompt]) -> Generation:
        """Start prompts that share one `n`, or raise Overloaded."""

    async def describe(self) -> dict[str, Any]:
        """The body of `GET /cluster`."""
