"""One choice of one job, as a worker's engine tracks it."""

import enum
import time

from llguidance import LLMatcher

from kvrelay.common.protocol.request import Job, Logprobs


class State(enum.Enum):
    COMPILING = enum.auto()  # its grammar
    WAITING = enum.auto()
    RECEIVING = enum.auto()  # has a seat and blocks, which another worker fills
    RUNNING = enum.auto()
    ENDED = enum.auto()


class SequenceHooks:
    """A role's view of one sequence. With this base class, there is nothing to hand over."""

    def admitted(self, sequence: "Sequence") -> None:
        """It has a seat and its blocks, of which `computed` tokens are filled."""

    def chunk_done(self, sequence: "Sequence") -> None:
        """A prefill chunk is in the pool, and the token that it gave, if any, has been sent."""

    def revoke(self, sequence: "Sequence") -> None:
        """End this reservation: a sequence that ranks above it needs its blocks."""

    def ended(self, sequence: "Sequence") -> None:
        """It is finished or cancelled. After a last chunk, `chunk_done` comes first."""


class Sequence:
    """Tokens, and a count of those computed: chunks, hits and received KV all just move it."""

    __slots__ = (
        "admitted_s", "blocks", "cached_tokens", "choice", "computed", "copy_from", "created_s",
        "decoding", "finished", "fork_matcher", "forks", "hooks", "job", "keys", "limit", "matcher",
        "prompt_len", "published", "remote", "reported", "row", "scheduled", "scores", "sort_key",
        "state", "stop_at", "stop_ids", "tokens", "unread",
    )  # fmt: skip

    def __init__(self, job: Job, choice: int, priority: int, hooks: SequenceHooks) -> None:
        self.job = job
        self.choice = choice
        # The lowest is served first and preempted last.
        self.sort_key = (priority, job.arrival, job.id, choice)
        self.hooks = hooks
        self.state = State.WAITING
        self.remote = False  # its KV is to come from another worker

        self.tokens = job.prompt + job.output
        self.prompt_len = len(job.prompt)
        self.limit = self.prompt_len + job.sampling.max_tokens
        self.stop_at = self.limit  # this worker's share ends at this many tokens
        self.stop_ids = frozenset(job.sampling.stop_token_ids)
        self.finished = False
        self.forks: list[int] = []  # choices that start once the prompt's KV is here

        self.matcher: LLMatcher | None = None
        self.fork_matcher: LLMatcher | None = None  # as it was before any token
        self.scores: list[Logprobs] | None = None  # of the prompt, while they are being computed

        self.computed = 0  # tokens whose KV is in the pool
        self.scheduled = 0  # the same, counting steps in flight
        self.unread = 0  # samples in flight, which `tokens` lacks
        self.decoding = False
        self.row = -1
        self.blocks: list[int] = []
        self.copy_from: int | None = None  # a held block that its next one starts as a copy of
        self.keys = list(job.keys)
        self.published = 0

        self.reported = False  # the proxy knows how its prefill went
        self.cached_tokens = 0
        self.created_s = time.monotonic()
        self.admitted_s: float | None = None
