"""A runner whose steps compute nothing, and take what the step-time model says."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import cast

from kvrelay.common.engine.step import StepPlan, StepResult
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.simulate.events import Events
from kvrelay.simulate.machine import WindowTimes


class _Outcome:
    """What the engine uses of a `Future`, whose locks would cost as much as planning the step."""

    __slots__ = ("ended", "seconds", "tokens")

    def __init__(self, seconds: float, tokens: list[int]) -> None:
        self.seconds, self.tokens, self.ended = seconds, tokens, False

    def done(self) -> bool:
        return self.ended

    def result(self) -> StepResult:
        return StepResult(self.tokens)

    def add_done_callback(self, callback: object) -> None:
        """The runner's `on_step_end` wakes the engine."""


class TimedRunner:
    """Implements `Runner`. Every token that it samples is its request's seed."""

    def __init__(
        self,
        events: Events,
        step_times: StepTimes,
        num_blocks: int,
        max_model_len: int,
        on_step_end: Callable[[], None],
        bounded_blocks: int = 0,
        window_times: WindowTimes | None = None,
    ) -> None:
        self.num_blocks, self.max_model_len = num_blocks, max_model_len
        self.bounded_blocks = bounded_blocks
        self._events, self._step_times, self._on_step_end = events, step_times, on_step_end
        self._window_times = window_times
        self._seeds: dict[int, int] = {}  # by row
        self._steps: deque[_Outcome] = deque()
        self._speed = 1.0
        self._left_s = 0.0  # of the first step at full speed, as of `_since_s`
        self._since_s = 0.0
        self._ends_s = math.inf

    def forward(self, plan: StepPlan) -> None:
        for setup in plan.setups:
            self._seeds[setup.row] = setup.sampling.seed

    def sample(self, plan: StepPlan, masks: dict[int, bytes]) -> Future[StepResult]:
        rows = plan.rows[: plan.num_decodes]
        for entry in plan.sampled_chunks:
            rows.append(plan.rows[entry])
        tokens = list(map(self._seeds.__getitem__, rows))
        step = _Outcome(self._step_times.seconds(plan.work), tokens)
        if self._window_times:
            step.seconds += self._window_times.seconds(plan)
        self._steps.append(step)
        if len(self._steps) == 1:
            self._run(step.seconds)
        return cast("Future[StepResult]", step)

    def set_cores(self, cores: float, of: int) -> None:
        """From now on, steps have this much of the host. It may be a fraction of a core, or 0."""
        threads = max(1, math.floor(cores))
        speed = min(1.0, cores) / self._step_times.slowdown(threads, of)
        if speed != self._speed:
            done_s = (self._events.now_s - self._since_s) * self._speed
            self._speed = speed
            if self._steps:
                self._run(max(0.0, self._left_s - done_s))

    def _run(self, left_s: float) -> None:
        self._left_s, self._since_s, self._ends_s = left_s, self._events.now_s, math.inf
        if self._speed:
            self._ends_s = self._since_s + left_s / self._speed
            self._events.at(self._ends_s, self._end)

    def _end(self) -> None:
        if self._events.now_s != self._ends_s:
            return  # its speed has changed since this call was posted
        self._steps.popleft().ended = True
        self._ends_s = math.inf
        if self._steps:
            self._run(self._steps[0].seconds)
        self._on_step_end()
