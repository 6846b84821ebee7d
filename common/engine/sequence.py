"""One choice of one job, as a worker's engine tracks it."""

import enum

from llguidance import LLMatcher

from kvrelay.common.protocol.request import Job, Logprobs


class State(enum.Enum):
    COMPILING = enum.auto()  # waits for its grammar to compile
    WAITING = enum.auto()
    RECEIVING = enum.auto()  # has a running slot and blocks, which another worker fills
    RUNNING = enum.auto()
    ENDED = enum.auto()


class SequenceHooks:
    """A role's callbacks for one sequence. The base class, for no hand-over, does nothing."""

    def held_back(self, sequence: "Sequence") -> bool:
        """Whether the prompt must wait: while it does, it is neither admitted nor computed."""
        return False

    def admitted(self, sequence: "Sequence") -> None:
        """The sequence has a running slot and its blocks, with the KV of `computed` tokens."""

    def chunk_done(self, sequence: "Sequence") -> None:
        """A prefill chunk's KV is in the pool, and its sampled token, if any, has been sent."""

    def revoke(self, sequence: "Sequence") -> None:
        """End this reservation: a sequence with a lower `sort_key` needs its blocks."""

    def ended(self, sequence: "Sequence") -> None:
        """The sequence has finished or been cancelled. A last chunk's `chunk_done` comes first."""


class Sequence:
    """Tokens and a count of those computed, which prefill, cache hits and received KV advance."""

    __slots__ = (
        "admitted_s", "blocks", "cached_tokens", "choice", "computed", "copy_from", "created_s",
        "decoding", "finished", "fork_matcher", "forks", "hooks", "job", "keys", "matcher",
        "max_len", "patience", "prefill_reported", "prompt_len", "prompt_logprobs", "published",
        "remote", "row", "samples_in_flight", "scheduled", "sort_key", "state", "stop_at",
        "stop_ids", "tokens", "uncached",
    )  # fmt: skip

    def __init__(
        self, job: Job, choice: int, priority: int, hooks: SequenceHooks, now_s: float
    ) -> None:
        self.job = job
        self.choice = choice
        # The lowest is admitted first and preempted last.
        self.sort_key = (priority, job.arrival, job.id, choice)
        self.hooks = hooks
        self.state = State.WAITING
        self.remote = False  # its KV is to come from another worker

        self.tokens = job.prompt + job.output
        self.prompt_len = len(job.prompt)
        self.max_len = self.prompt_len + job.sampling.max_tokens
        self.stop_at = self.max_len  # this worker stops at this many tokens
        self.stop_ids = frozenset(job.sampling.stop_token_ids)
        self.finished = False
        self.forks: list[int] = []  # choices that start once the prompt's KV is here

        self.matcher: LLMatcher | None = None
        self.fork_matcher: LLMatcher | None = None  # the grammar's initial state, for the forks
        self.prompt_logprobs: list[Logprobs] | None = None  # set while they are being computed

        self.uncached = 0  # tokens that the prefix cache lacked when it joined the queue
        self.patience = 0  # see prompt_order.py
        self.computed = 0  # tokens whose KV is in the pool
        self.scheduled = 0  # the same, counting steps in flight
        self.samples_in_flight = 0  # not yet in `tokens`
        self.decoding = False
        self.row = -1
        self.blocks: list[int] = []
        self.copy_from: int | None = None  # a fork's held source for its partial last block
        self.keys = list(job.keys)
        self.published = 0  # leading blocks that have been offered to the prefix cache

        self.prefill_reported = False  # the proxy needs no `Prefilled` message
        self.cached_tokens = 0
        self.created_s = now_s
        self.admitted_s: float | None = None

    @property
    def interrupted(self) -> bool:
        """It was streaming until a preemption or a failover took its KV."""
        return len(self.tokens) > self.prompt_len
