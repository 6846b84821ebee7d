"""The runner of a tensor-parallel worker: each step runs on every rank."""

import threading
from concurrent.futures import Future
from typing import Any

from kvrelay.common.engine.step import Runner, StepPlan, StepResult
from kvrelay.common.parallel.followers import Followers
from kvrelay.common.parallel.messages import Forward
from kvrelay.common.parallel.rendezvous import RankLost


class LockstepRunner:
    """Implements `Runner`. All ranks sample, so each has the token that its next step needs."""

    def __init__(self, own: Runner, followers: Followers) -> None:
        self.num_blocks = own.num_blocks
        self.bounded_blocks = own.bounded_blocks
        self.max_model_len = own.max_model_len
        self._own = own
        self._followers = followers

    def forward(self, plan: StepPlan) -> None:
        self._followers.tell_all(Forward(plan))  # first, since our own launches take a while
        self._own.forward(plan)

    def sample(self, plan: StepPlan, masks: dict[int, bytes]) -> Future[StepResult]:
        theirs = self._followers.sample(masks)
        own = self._own.sample(plan, masks)
        combined: Future[StepResult] = Future()
        parts: list[Future[Any]] = [own, *theirs]
        unfinished = set(parts)
        lock = threading.Lock()

        def part_done(part: Future[Any]) -> None:
            if isinstance(error := part.exception(), Exception):
                error = self._followers.explain(error)
            with lock:
                unfinished.remove(part)
                if combined.done() or (unfinished and error is None):
                    return
                if (error := error or _disagreement(own, theirs)) is None:
                    combined.set_result(own.result())
                else:
                    combined.set_exception(error)

        for part in parts:
            part.add_done_callback(part_done)
        return combined


def _disagreement(own: Future[StepResult], theirs: list[Future[list[int]]]) -> RankLost | None:
    """Compare the ranks' tokens: continuing from different ones would silently give nonsense."""
    for rank, tokens in enumerate(theirs, 1):
        if tokens.result() != own.result().tokens:
            return RankLost(
                f"ranks 0 and {rank} sampled different tokens. Are their devices of one kind?"
            )
    return None
