"""A request's life cycle: admission, dispatch, tokens, and failover from its output so far."""

import enum
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator

from kvrelay.common.config import ClusterConfig
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.keys import block_keys
from kvrelay.common.protocol.request import NO_TOKEN, Token
from kvrelay.proxy.backend import Overloaded, Prompt, Rejected, Unavailable
from kvrelay.proxy.cluster.attempt import Attempt, Phase, Task
from kvrelay.proxy.cluster.backlog import Backlog
from kvrelay.proxy.cluster.generation import Choice, ClusterGeneration, PromptState
from kvrelay.proxy.cluster.meter import Meter
from kvrelay.proxy.cluster.probation import CLEARING_TOKENS, is_suspect, may_join
from kvrelay.proxy.cluster.route import Route
from kvrelay.proxy.cluster.router import Router
from kvrelay.proxy.cluster.workers import WorkerHandle

log = logging.getLogger(__name__)

TRIES_PER_STRIKE = 4  # times `max_tries`: the limit on failures that the request did not cause
TOKENS_PER_TURN = 32768  # hashed and sent before yielding to the event loop
TASK_TOKENS = 256  # the fixed cost of dispatching a task, counted in tokens
GRAMMAR_CHARS_PER_TOKEN = 128  # sending this much of a grammar costs about as much as a token
_NEW_REQUEST = -1

JobMessage = m.Granted | m.Prefilled | m.Arrived | m.Revoked | m.Failed


class Cause(enum.Enum):
    """Why an attempt is tried again."""

    REROUTE = enum.auto()  # nothing failed
    LINK = enum.auto()
    WORKER = enum.auto()  # a worker was lost, and the request may have crashed it


class Dispatcher:
    def __init__(
        self,
        config: ClusterConfig,
        router: Router,
        ids: Iterator[int],
        counters: Counter[str],
        clock: Callable[[], float],
        defer: Callable[[Callable[[], None]], object],
    ) -> None:
        self.attempts: dict[int, Attempt] = {}
        self.admitted = 0  # prompts whose generation is not closed
        self.unfinished = 0  # of those, the ones with a choice still to generate: the queue
        self.meter = Meter()
        self._config = config
        self._router = router
        self._ids = ids
        self._counters = counters
        self._clock = clock
        self._defer = defer
        self._by_request: Counter[ClusterGeneration] = Counter()  # the same, by request
        self._lone_prompts = 0  # those that are a whole request
        self._arrivals = itertools.count()
        self._backlog = Backlog()
        self._on_probation: set[Attempt] = set()
        self._deferred = False
        self._falling_back = False

    @property
    def queued(self) -> int:
        return len(self._backlog)

    @property
    def answers_begun(self) -> bool:
        """Whether an unfinished request has tokens or scores, which bind it to one arithmetic."""
        return any(s.prefilled for request in self._by_request for s in request.prompt_states)

    def check_capacity(self, prompts: int) -> None:
        """Only other lone prompts count against a lone prompt, so batches cannot shut it out."""
        ahead = self._lone_prompts if prompts == 1 else self.unfinished
        # An idle server takes a batch of any size, which could otherwise never be served.
        if ahead and ahead + prompts > self._config.max_requests:
            self._counters["requests_shed"] += 1
            raise Overloaded(f"the queue is full ({self._config.max_requests} requests)")

    def submit(self, prompts: list[Prompt]) -> ClusterGeneration:
        self.check_capacity(len(prompts))
        self._counters["requests"] += len(prompts)
        now_s = self._clock()
        arrivals = list(itertools.islice(self._arrivals, len(prompts)))
        prompt_states = [
            PromptState(prompt, arrivals[0], arrival, now_s)
            for prompt, arrival in zip(prompts, arrivals, strict=True)
        ]
        generation = ClusterGeneration(prompt_states, self._stop, self._prompt_ended, self._closed)
        self.admitted += len(prompts)
        self.unfinished += len(prompts)
        self._lone_prompts += len(prompts) == 1
        if prompts:
            self._by_request[generation] = len(prompts)
        for state, choices in itertools.groupby(generation.choices, lambda c: c.prompt_state):
            self._backlog.add(Task(state, list(choices), now_s))
        self._dispatch()
        return generation

    def on_tokens(self, tokens: list[Token]) -> None:
        attempts, now_s = self.attempts, self._clock()
        count, gaps_s = 0, []
        advanced: set[Choice] = set()  # a step's tokens for one choice come after a single gap
        for token in tokens:
            if (attempt := attempts.get(token.job)) is None:
                continue
            choice = attempt.choices.get(token.choice)
            if choice is None or token.position != len(choice.tokens):
                continue
            if token.position and choice not in advanced:
                advanced.add(choice)
                gaps_s.append(now_s - choice.last_token_s)
                if token.position == 1:
                    self.meter.second_token(gaps_s[-1])
            if token.token != NO_TOKEN:
                count += 1
                if not choice.prompt_state.has_first_token:
                    choice.prompt_state.has_first_token = True
                    self.meter.first_token(now_s - choice.prompt_state.arrived_s)
            choice.last_token_s = now_s
            choice.generation.add(choice, token)
            if choice.ended:
                self._drop(attempt, choice)
        self.meter.tokens(count, gaps_s)
        for attempt in [a for a in self._on_probation if a.progress >= CLEARING_TOKENS]:
            self._leave_probation(attempt)

    def on_job_message(self, message: JobMessage) -> None:
        attempt = self.attempts.get(message.job)
        if attempt is None:
            return
        match message:
            case m.Granted():
                attempt.granted(message, self._clock())
            case m.Prefilled():
                prompt_state = attempt.task.prompt_state
                counted = prompt_state.prefilled
                attempt.prefilled(message, self._clock())
                if prompt_state.prefilled and not counted:
                    self.meter.prefilled(len(prompt_state.prompt.tokens), message.cached_tokens)
            case m.Arrived():
                attempt.arrived(message, self._clock())
            case m.Revoked():
                self.retry([attempt], Cause.REROUTE)
            case m.Failed(_, reason):
                self._fail(attempt.task, Rejected(reason))

    def jobs_of(self, worker: WorkerHandle) -> list[Attempt]:
        return [self.attempts[job] for job in worker.jobs]

    def retry(self, attempts: list[Attempt], cause: Cause) -> None:
        """End attempts and queue their unfinished choices."""
        for attempt in attempts:
            if attempt.job.id in self.attempts:  # otherwise it ended when its request failed
                self._retry(attempt, cause)
        self.retry_parked()

    def end_fallbacks(self) -> None:
        """Once a link is up again, reroute the fallback attempts that are not prefilled yet."""
        waiting = [
            attempt
            for attempt in self.attempts.values()
            if attempt.route.fallback
            and attempt.phase is Phase.PREFILLING
            # A rerouted suspect could crash the worker that it left, and get no strike.
            and attempt not in self._on_probation
        ]
        self.retry(waiting, Cause.REROUTE)

    def retry_parked(self) -> None:
        """Queue again the tasks that had no route."""
        self._backlog.unpark()
        self._dispatch_soon()

    def expire(self, elapsed_s: float) -> None:
        """Fail tasks that have had no worker for too long. Queueing alone fails nothing."""
        self._backlog.prune()
        for task in self._backlog.parked:
            unservable = not self._router.fitting(_context(task))
            task.no_worker_s = task.no_worker_s + elapsed_s if unservable else 0.0
            if task.no_worker_s >= self._config.no_worker_timeout_s:
                self._fail(task, no_worker(self._config))

    def _retry(self, attempt: Attempt, cause: Cause) -> None:
        self._end(attempt, interrupted=True)
        task = attempt.task
        tries, strikes = task.tries, task.strikes
        if attempt.progress >= CLEARING_TOKENS:
            tries = strikes = 0
        tries += cause is not Cause.REROUTE
        if cause is Cause.WORKER and attempt.delivered and attempt.phase is not Phase.RESERVING:
            strikes += 1
        limit = self._config.max_tries
        if strikes >= limit or tries >= limit * TRIES_PER_STRIKE:
            self._fail(task, Unavailable(f"the request's workers failed {tries} times in a row"))
            return
        self._counters["reroutes" if cause is Cause.REROUTE else "failovers"] += 1
        task.prompt_state.report.breakdown.failovers += cause is not Cause.REROUTE
        unfinished = sorted(attempt.choices.values(), key=lambda choice: len(choice.tokens))
        self._backlog.add(Task(task.prompt_state, unfinished, self._clock(), 0.0, tries, strikes))

    def _dispatch_soon(self) -> None:
        if len(self._backlog) > len(self._backlog.parked) and not self._deferred:
            self._deferred = True
            self._defer(self._dispatch_deferred)

    def _dispatch_deferred(self) -> None:
        self._deferred = False
        self._dispatch()

    def _dispatch(self) -> None:
        budget, passed = TOKENS_PER_TURN, None
        while task := self._backlog.first(after=passed):
            if budget <= 0:
                self._dispatch_soon()
                return
            workers = self._router.fitting(_context(task))
            if is_suspect(task):
                workers = [w for w in workers if may_join(task, w, self._on_probation)]
            prompt = task.prompt_state.prompt
            decodes = prompt.sampling.max_tokens - len(task.choices[0].tokens) > 1
            routes = self._router.candidates(workers, decodes)
            if available := _with_capacity(routes, prompt.priority, task.prompt_state.request):
                self._backlog.remove(task)
                self._start(task, available, workers)
                budget -= TASK_TOKENS + len(prompt.tokens)
                budget -= sum(len(choice.tokens) for choice in task.choices)
                budget -= len(prompt.sampling.grammar or "") // GRAMMAR_CHARS_PER_TOKEN
            elif not routes:
                self._backlog.remove(task)
                self._backlog.parked.append(task)
            elif _with_capacity(routes, prompt.priority, _NEW_REQUEST):
                passed = task  # its request has its fair share, and a later one may lack its own
            else:
                return  # until an attempt ends

    def _start(self, task: Task, routes: list[Route], workers: list[WorkerHandle]) -> None:
        prompt = task.prompt_state.prompt
        tokens = prompt.tokens + task.choices[0].tokens
        keys = block_keys(tokens, routes[0].decoder.identity.block_size, prompt.cache_salt)
        route = self._router.choose(routes, workers, len(tokens), keys)
        self._counters["fallbacks"] += route.fallback
        if route.optional:
            self._counters["kept_on_prefill" if route.keeps else "prefilled_on_decode"] += 1
        attempt = Attempt(task, task.job(next(self._ids), keys), route, self._clock())
        self.attempts[attempt.job.id] = attempt
        if is_suspect(task):
            self._on_probation.add(attempt)
        else:
            self._note_fallback(route.fallback, route.decoder)
        attempt.start()

    def _note_fallback(self, fallback: bool, worker: WorkerHandle) -> None:
        if fallback and not self._falling_back:
            log.warning(
                "no link from a prefill to a decode worker is up: %s workers do both", worker.role
            )
        self._falling_back = fallback

    def _stop(self, choices: list[Choice]) -> None:
        for choice in choices:
            if choice.job is not None:
                self._drop(self.attempts[choice.job], choice)

    def _drop(self, attempt: Attempt, choice: Choice) -> None:
        attempt.drop(choice)
        if not attempt.choices:
            self._end(attempt)

    def _end(self, attempt: Attempt, *, interrupted: bool = False) -> None:
        del self.attempts[attempt.job.id]
        attempt.end(self._clock(), interrupted=interrupted)
        if attempt in self._on_probation:
            self._leave_probation(attempt)
        self._dispatch_soon()

    def _leave_probation(self, attempt: Attempt) -> None:
        self._on_probation.remove(attempt)
        self.retry_parked()

    def _fail(self, task: Task, error: Exception) -> None:
        self._counters["requests_failed"] += 1
        task.choices[0].generation.fail(error)

    def _prompt_ended(self, generation: ClusterGeneration) -> None:
        self.unfinished -= 1
        self._lone_prompts -= len(generation.prompt_states) == 1
        self._by_request[generation] -= 1
        if not self._by_request[generation]:
            del self._by_request[generation]

    def _closed(self, generation: ClusterGeneration) -> None:
        self.admitted -= len(generation.prompt_states)
        for state, choices in itertools.groupby(generation.choices, lambda c: c.prompt_state):
            total_s = self._clock() - state.arrived_s
            self.meter.ended(generation.outcome, total_s, state, list(choices))


def no_worker(config: ClusterConfig) -> Unavailable:
    return Unavailable(f"no worker became available within {config.no_worker_timeout_s:g} s")


def _with_capacity(routes: list[Route], priority: int, request: int) -> list[Route]:
    """The routes with room to spare, or else those where the request can preempt."""
    return [route for route in routes if route.decoder.has_capacity] or [
        route for route in routes if route.decoder.has_capacity_for(priority, request)
    ]


def _context(task: Task) -> int:
    prompt = task.prompt_state.prompt
    return len(prompt.tokens) + prompt.sampling.max_tokens
