"""Compiles grammars and makes their masks, off the engine's thread and fairly among requests."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.common.config import ModelInfo
from kvrelay.common.engine.matcher import Account, Compiled, Matcher
from kvrelay.common.protocol.grammar import load_grammar_vocabulary

log = logging.getLogger(__name__)

CACHED_GRAMMARS = 128
CACHED_CHARS = 4 << 20
# One thread serves the quick requests and one the slow. A mask cannot be interrupted, so a thread
# that has been on one for this long is replaced, as far as there are threads.
STUCK_S = {False: 0.02, True: 1.0}  # by whether the request is slow
MASK_THREADS = 16
_REPORT_S = 0.002  # finished masks wait about this long for others


class Grammars:
    """Every method is for the engine's thread, and none waits for a grammar."""

    def __init__(
        self,
        model: ModelInfo,
        executor: Callable[[int, str], Executor] = ThreadPoolExecutor,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.wake: Callable[[], None] = lambda: None  # called when `take_done` has something
        self._model = model
        self._clock = clock
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._cache: dict[str, Future[Compiled]] = {}  # least recently used first
        self._compilers = executor(2, "grammar")
        self._maskers = executor(MASK_THREADS, "mask")
        self._local = threading.local()
        self._order = itertools.count()
        self._lock = threading.Lock()  # for all that follows, and the accounts' queues
        # Self-clocked fair queues of accounts, by whether they are slow.
        self._queues: dict[bool, list[tuple[float, int, Account]]] = {False: [], True: []}
        self._virtual_s = {False: 0.0, True: 0.0}
        self._queued: set[Account] = set()  # those being served too
        self._serving: dict[Compiled, tuple[bool, float]] = {}  # from which queue, and since when
        self._starting = False  # a thread is about to look at the queues
        self._done: list[Matcher] = []

    def vocabulary(self) -> LLTokenizer:
        """Loading holds the GIL, so a server calls this before it takes requests."""
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = load_grammar_vocabulary(self._model)
            return self._vocabulary

    def compile(self, text: str) -> Future[Compiled]:
        """Callers share the future, and must not cancel it."""
        future = self._cache.pop(text, None)
        if future is None or (future.done() and future.result().spent):
            future = self._compilers.submit(self._compile, text)
            future.add_done_callback(lambda _: self.wake())
        self._cache[text] = future
        while len(self._cache) > CACHED_GRAMMARS or sum(map(len, self._cache)) > CACHED_CHARS:
            del self._cache[next(iter(self._cache))]
        return future

    def submit(self, matchers: Iterable[Matcher]) -> None:
        """Queue matchers whose output has grown. Even with none, it replaces a stuck thread."""
        with self._lock:
            for matcher in matchers:
                account = matcher.account
                account.queue.append(matcher)
                if account not in self._queued:
                    self._queued.add(account)
                    self._enqueue(account, account.token_s)
            if self._starting or not self._open_queues():
                return
            self._starting = True
        self._maskers.submit(self._serve)

    def take_done(self) -> list[Matcher]:
        """The matchers that have caught up with their output, or whose account has an error."""
        with self._lock:
            done, self._done = self._done, []
        return done

    def close(self) -> None:
        with self._lock:
            for account in self._queued:
                account.error = "the worker is stopping"
        for threads in (self._compilers, self._maskers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _new_matcher(self, text: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.vocabulary(), text, log_level=0, limits=limits)

    def _compile(self, text: str) -> Compiled:
        start = self._new_matcher(text)
        began_s = time.thread_time()
        mask = start.compute_bitmask()  # it builds most of the lexer
        mask_s = time.thread_time() - began_s
        return Compiled(text, start, mask, mask_s, start.get_error().partition("\n")[0])

    def _enqueue(self, account: Account, turn_s: float) -> None:
        ends_s = self._virtual_s[account.slow] + turn_s
        heapq.heappush(self._queues[account.slow], (ends_s, next(self._order), account))

    def _open_queues(self) -> list[bool]:
        """Those that have work, and no thread but stuck ones."""
        now_s = self._clock()
        served = [slow for slow, at_s in self._serving.values() if now_s - at_s < STUCK_S[slow]]
        return [slow for slow, queue in self._queues.items() if queue and slow not in served]

    def _next_account(self) -> Account | None:
        for slow in self._open_queues():
            queue, locked, account = self._queues[slow], [], None
            while queue and account is None:
                entry = heapq.heappop(queue)
                if entry[-1].grammar in self._serving:
                    locked.append(entry)  # waiting for the lexer's lock could hold the GIL
                else:
                    self._virtual_s[slow], _, account = entry
            for entry in locked:
                heapq.heappush(queue, entry)
            if account is not None:
                self._serving[account.grammar] = slow, self._clock()
                return account
        return None

    def _serve(self) -> None:
        reported_s = self._clock()
        with self._lock:
            self._starting = False
            account = self._next_account()
        while account is not None:
            grammar, matcher, began_s = account.grammar, account.queue[0], self._clock()
            finished = self._take_turn(matcher)
            now_s = self._clock()
            with self._lock:
                del self._serving[grammar]
                if finished:
                    account.queue.popleft()
                    if not matcher.cancelled:
                        self._done.append(matcher)
                if account.queue:
                    self._enqueue(account, now_s - began_s)
                else:
                    self._queued.remove(account)
                account = self._next_account()
            if account is None or now_s + account.token_s - reported_s > _REPORT_S:
                reported_s = now_s
                self.wake()

    def _take_turn(self, matcher: Matcher) -> bool:
        account = matcher.account
        if matcher.cancelled or account.error:
            return True
        try:
            finished = matcher.work(self._consume_unlocked)
            if error := matcher.error:
                # Other requests may have used up the lexer that they share with this one.
                account.grammar.spent = True
                if account.recompiled:
                    account.error = error
                else:
                    account.grammar, account.recompiled = self._compile(account.grammar.text), True
                return False
        except Exception as error:
            log.exception("a grammar's matcher has failed")
            account.error = repr(error)
            return True
        return finished

    def _consume_unlocked(self, state: LLMatcher, token: int) -> float:
        """llguidance releases the GIL only for two matchers or more, so a failed one goes along."""
        if not hasattr(self._local, "pool"):
            self._local.pool, self._local.failed = LLExecutor(1), self._new_matcher("")
        began_s, began_cpu_s = time.monotonic(), time.process_time()
        self._local.pool.consume_token_par([(state, token), (self._local.failed, token)])
        # It ran on the pool's thread. Each of these is at least that thread's CPU time.
        return min(time.monotonic() - began_s, time.process_time() - began_cpu_s)
