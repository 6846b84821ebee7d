"""Times a worker's steps: when each starts, how long it may take, and on how many threads."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.common.config import Budget
from kvrelay.common.engine.cores import Demand, SharedCores
from kvrelay.common.engine.step_fit import StepFit
from kvrelay.common.protocol.step_times import StepTimes, StepWork

# The default target leaves prefill the time of this many lone decode steps in each gap.
DEFAULT_PREFILL_STEPS = 2.0
LEAST_DEFAULT_PREFILL_S = 0.05  # no reader sees this, and less would waste a fast device
# A neighbour's chunks do not shrink with the gap, so the default is tighter while cores are lent:
# this many lone decode steps, or else the decodes and this much of their time.
LENDING_GAP_STEPS, LENDING_SHARE = 3.25, 0.4
LEAST_LENDING_GAP_S = 0.012  # more frequent steps would spend the cores on their fixed costs
# Under a target that decoding alone misses, prefill still gets this much of the decodes' time.
LEAST_PREFILL_SHARE = 0.25

# A step is planned for a given target divided by a margin, which settles at this rate of misses.
MISS_RATE = 0.003
DELIVERY_SHARE = 0.1  # of a target, left for the way from the worker to the client
LEAST_MARGIN, FIRST_MARGIN, MOST_MARGIN = 1 / (1 - DELIVERY_SHARE), 1.3, 2.0
MARGIN_RISE = 1.08  # at each miss

# The step after a long one is planned late, so that it includes what has arrived meanwhile.
LONG_STEP_S = 0.02
PLANNING_SHARE = 0.25  # of the long step, left for planning and launching the next
LEAST_PAUSE_S = 0.001  # the worker's loop cannot sleep for less


@dataclass(slots=True)
class Pace:
    """The terms on which one step runs."""

    start_s: float = -math.inf  # not before
    within_s: float = math.inf  # by the step-time model, which is for all threads
    threads: int = 0  # claimed of the shared cores; 0: it takes those that nobody claims
    slowdown: float = 1.0  # on those threads
    gap_s: float = 0.0  # the gap that it is planned for, if a given target decided that
    lends: bool = False  # a neighbour on the same cores has prompts
    # Once it is launched:
    work: StepWork = StepWork()  # noqa: RUF009 - immutable
    expected_s: float = 0.0
    contended: bool = False  # other workers may have taken some of its cores


class Pacer:
    def __init__(
        self,
        clock: Callable[[], float],
        cores: SharedCores | None = None,
        step_times: StepTimes | None = None,
        cpu_clock: Callable[[], float] = time.process_time,
    ) -> None:
        """Without `step_times`, the model is fitted to the steps as they end."""
        self.clock = clock
        self.step_times = step_times
        self.began_s = 0.0  # when the device began the oldest step in flight
        self._cores = cores
        self._cpu_clock = cpu_clock
        self._began_cpu_s = 0.0
        self._all_threads = cores.count if cores else 1
        self._fit = None if step_times else StepFit(self._all_threads)
        self._in_flight: deque[Pace] = deque()
        self._ended_s = -math.inf  # the last step
        self._margin = FIRST_MARGIN

    def planning_time_s(self) -> float:
        """When to plan the step that follows the one in flight."""
        if not self._in_flight or (expected_s := self._in_flight[0].expected_s) < LONG_STEP_S:
            return -math.inf
        return self.began_s + (1 - PLANNING_SHARE) * expected_s

    def expected_s(self) -> float:
        """How long the oldest step in flight should take, or 0."""
        return self._in_flight[0].expected_s if self._in_flight else 0.0

    def allowed_s(
        self, budget: Budget, decodes: StepWork, slowdown: float = 1.0, lending: bool = False
    ) -> float:
        """The gap to plan for beside these decodes: their own time, and the rest for prefill."""
        times = self.step_times
        if times is None or budget.target_gap_s == 0:
            return math.inf
        lone_s = times.lone_decode_s
        decodes_s = slowdown * (times.seconds(decodes) if decodes.decodes else lone_s)
        if budget.target_gap_s is not None:
            prefill_s = budget.target_gap_s / self._margin - decodes_s
        elif lending:
            lone_steps_s = slowdown * LENDING_GAP_STEPS * lone_s
            return max(lone_steps_s, (1 + LENDING_SHARE) * decodes_s, LEAST_LENDING_GAP_S)
        else:
            prefill_s = max(slowdown * DEFAULT_PREFILL_STEPS * lone_s, LEAST_DEFAULT_PREFILL_S)
        return decodes_s + max(prefill_s, LEAST_PREFILL_SHARE * decodes_s)

    def pace(self, budget: Budget, decodes: StepWork, has_prompts: bool, hurry: bool) -> Pace:
        """For a worker with streams. `hurry`: one of them has waited for its KV already."""
        pace, times, lends = Pace(), self.step_times, False
        if self._cores is not None:
            others = self._cores.neighbours()
            lends = any(other.prefilling and not other.streaming for other in others)
            pace.lends = any(other.prefilling for other in others)
            sharing = len(others) if has_prompts else sum(other.streaming for other in others)
            pace.threads = max(1, self._all_threads // (1 + sharing))
            pace.slowdown = times.slowdown(pace.threads, self._all_threads) if times else 1.0
        if times is None or not (has_prompts or lends):
            return pace
        if budget.target_gap_s == 0:
            if lends and not has_prompts:
                pace.threads = max(1, self._all_threads // (1 + len(others)))
                pace.slowdown = times.slowdown(pace.threads, self._all_threads)
            return pace
        gap_s = self.allowed_s(budget, decodes, pace.slowdown, lending=not has_prompts)
        if budget.target_gap_s and gap_s < budget.target_gap_s / LEAST_MARGIN * 1.001:
            pace.gap_s = gap_s
        if not has_prompts:
            self._lend(pace, times, times.seconds(decodes), gap_s, hurry)
        elif hurry:
            pace.within_s = (1 + LEAST_PREFILL_SHARE) * times.seconds(decodes)
        else:
            pace.within_s = gap_s / pace.slowdown
        return pace

    def launched(self, pace: Pace, work: StepWork) -> None:
        if not self._in_flight:
            self._begin(self.clock())
        pace.work = work
        if self.step_times is not None:
            pace.expected_s = pace.slowdown * self.step_times.seconds(work)
        pace.contended = self._contended(pace)
        self._in_flight.append(pace)

    def ended(self, budget: Budget, next_ended: bool = False) -> float:
        """The oldest step in flight has ended. Returns its time.

        If the next has ended too, only their sum is known. The model says how to divide it.
        """
        pace, now_s = self._in_flight.popleft(), self.clock()
        seconds = now_s - self.began_s
        if pace.gap_s and budget.target_gap_s:
            paused = pace.start_s > self._ended_s
            self._adjust_margin(now_s - self._ended_s if paused else seconds, budget.target_gap_s)
        self._ended_s, began_cpu_s = now_s, self._began_cpu_s
        self._begin(now_s)
        if next_ended:
            next_s = self._in_flight[0].expected_s
            next_part = next_s / (pace.expected_s + next_s) if pace.expected_s else 0.5
            self.began_s -= next_part * seconds
            self._began_cpu_s -= next_part * (self._began_cpu_s - began_cpu_s)
            seconds *= 1 - next_part
        if self._fit is not None:
            alone_s = seconds
            if pace.contended or self._contended(pace):
                alone_s = min(seconds, (self._began_cpu_s - began_cpu_s) / self._all_threads)
            self._fit.observe(pace.work, pace.threads or self._all_threads, alone_s)
            self.step_times = self._fit.step_times
        return seconds

    def post_demand(self, paused: bool) -> None:
        """Tell the neighbours what runs now. `paused`: streams wait for a step, or for drafts."""
        if self._cores is None:
            return
        steps = self._in_flight
        self._cores.post(
            Demand(
                streaming=paused or any(pace.threads for pace in steps),
                prefilling=any(pace.work.prompt_tokens for pace in steps),
                claimed=steps[0].threads if steps else 0,
            )
        )

    def _lend(
        self, pace: Pace, times: StepTimes, decodes_s: float, gap_s: float, hurry: bool
    ) -> None:
        """Leave a prefilling neighbour all that the streams can spare: threads, and then time."""
        if hurry:
            return
        for threads in range(1, pace.threads):
            slowdown = times.slowdown(threads, self._all_threads)
            if slowdown * decodes_s <= gap_s:
                pace.threads, pace.slowdown = threads, slowdown
                break
        pause_s = gap_s - pace.slowdown * decodes_s
        if self._in_flight:
            pace.start_s = math.inf  # the pause begins with that step's end, which wakes the engine
        else:
            pace.start_s = self._ended_s + max(pause_s - LEAST_PAUSE_S, LEAST_PAUSE_S)

    def _begin(self, now_s: float) -> None:
        self.began_s = now_s
        if self._cores is not None and self._fit is not None:
            self._began_cpu_s = self._cpu_clock()

    def _contended(self, pace: Pace) -> bool:
        """If so, the model learns from the step's CPU time, which leaves out what it lent."""
        if self._cores is None or self._fit is None or pace.threads:
            return False
        return bool(self._cores.neighbours())

    def _adjust_margin(self, gap_s: float, target_s: float) -> None:
        missed = gap_s > (1 - DELIVERY_SHARE) * target_s
        margin = self._margin * MARGIN_RISE ** (missed - MISS_RATE)
        self._margin = min(max(LEAST_MARGIN, margin), MOST_MARGIN)
