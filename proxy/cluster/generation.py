"""The tokens generated so far for one HTTP request, and how many the client has read."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.common.protocol.request import NO_TOKEN, FinishReason, Token
from kvrelay.proxy.backend import Delta, Prompt, PromptReport, Rejected
from kvrelay.proxy.cluster.meter import Outcome
from kvrelay.proxy.logprob_rows import LogprobRows


@dataclass(eq=False, slots=True)
class PromptState:
    """One prompt of a request."""

    prompt: Prompt
    request: int  # the `arrival` of its request's first prompt
    arrival: int
    arrived_s: float
    report: PromptReport = field(default_factory=PromptReport)
    prefilled: bool = False
    has_first_token: bool = False  # one of its choices has a token
    ended_choices: int = 0


@dataclass(eq=False, slots=True)
class Choice:
    """One of a prompt's `n` choices. `tokens` serves both failover and the client's reads."""

    generation: "ClusterGeneration"
    prompt_state: PromptState
    index: int  # in the request
    number: int  # among the prompt's choices
    tokens: list[int] = field(default_factory=list)
    unread_logprobs: LogprobRows | None = None
    read: int = 0
    finish: FinishReason | None = None
    ended: bool = False  # finished, stopped or failed: no worker should continue it
    job: int | None = None  # the job id of its current attempt
    last_token_s: float = 0.0


class ClusterGeneration:
    """Implements `Generation`. A slow client costs only its own tokens' memory, and delays none."""

    def __init__(
        self,
        prompt_states: list[PromptState],
        on_stop: Callable[[list[Choice]], None],
        on_prompt_end: Callable[["ClusterGeneration"], None],
        on_close: Callable[["ClusterGeneration"], None],
    ) -> None:
        self.prompt_states = prompt_states
        self.reports = [prompt_state.report for prompt_state in prompt_states]
        numbered = [(state, n) for state in prompt_states for n in range(state.prompt.n)]
        self.choices = [Choice(self, state, i, n) for i, (state, n) in enumerate(numbered)]
        self.outcome: Outcome = "completed"  # final once it is closed
        self.generated = 0
        self._on_stop = on_stop
        self._on_prompt_end = on_prompt_end
        self._on_close = on_close
        self._unended = len(self.choices)
        self._unread: dict[Choice, None] = {}
        self._error: Exception | None = None
        self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reader: asyncio.Future[None] | None = None

    def add(self, choice: Choice, token: Token) -> None:
        if token.token != NO_TOKEN:
            choice.tokens.append(token.token)
            self.generated += 1
        if token.logprobs is not None:
            choice.unread_logprobs = choice.unread_logprobs or LogprobRows()
            choice.unread_logprobs.append(token.logprobs)
        if token.finish is not None:
            choice.finish = token.finish
            self._mark_ended(choice)
        self._unread[choice] = None
        self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.outcome = "rejected" if isinstance(error, Rejected) else "failed"
        self._end(self.choices)

    def take(self) -> list[Delta] | None:
        """As `read`, but None instead of waiting."""
        if not self._unread:
            if self._error is not None:
                raise self._error
            return None if self._unended else []
        deltas = []
        for choice in self._unread:
            logprobs = None
            if choice.prompt_state.prompt.sampling.logprobs is not None:
                logprobs, choice.unread_logprobs = choice.unread_logprobs or (), None
            deltas.append(
                Delta(choice.index, choice.tokens[choice.read :], logprobs, choice.finish)
            )
            choice.read = len(choice.tokens)
        self._unread.clear()
        return deltas

    async def read(self) -> list[Delta]:
        while (deltas := self.take()) is None:
            self._loop = self._loop or asyncio.get_running_loop()  # which makes a system call
            self._reader = self._loop.create_future()
            await self._reader
        return deltas

    def stop(self, index: int, length: int | None = None) -> None:
        if self._closed:
            return
        choice = self.choices[index]
        self._unread.pop(choice, None)
        self._end([choice])
        if length is not None:
            self.generated -= len(choice.tokens) - length
            del choice.tokens[length:]
        if choice.finish == "length":  # the worker reached the limit before the text was read
            choice.finish = "stop"

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._unended:
            self.outcome = "cancelled"
        self._unread.clear()
        self._end(self.choices)
        self._on_close(self)
        self.choices = []  # they point back here, and a cycle would wait for the collector

    def _end(self, choices: list[Choice]) -> None:
        unfinished = [choice for choice in choices if not choice.ended]
        for choice in unfinished:
            self._mark_ended(choice)
        self._on_stop(unfinished)
        self._wake()

    def _mark_ended(self, choice: Choice) -> None:
        choice.ended = True
        self._unended -= 1
        choice.prompt_state.ended_choices += 1
        if choice.prompt_state.ended_choices == choice.prompt_state.prompt.n:
            self._on_prompt_end(self)

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
