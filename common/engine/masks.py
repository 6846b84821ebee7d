"""Tracks which sequences wait for a grammar or a mask, and how long a step waits with them."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from weakref import WeakValueDictionary

from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.matcher import Account, Compiled, Matcher
from kvrelay.common.engine.sequence import Sequence

MASK_WAIT_S = 0.02  # the longest that a step's sampling waits for masks, past its forward pass
LONGEST_FORWARD_S = 0.2  # taken on trust from the step-time model, which can overestimate


class Masks:
    def __init__(self, grammars: Grammars, clock: Callable[[], float]) -> None:
        self.compiling: dict[Sequence, Future[Compiled]] = {}
        self._grammars = grammars
        self._clock = clock
        self._accounts: WeakValueDictionary[tuple[int, Compiled], Account] = WeakValueDictionary()
        self._pending: dict[Matcher, tuple[Sequence, float]] = {}  # and when its mask is late
        self._unsubmitted: list[Matcher] = []

    @property
    def due_s(self) -> float:
        """When to call `flush` again, as a thread may be stuck."""
        return self._clock() + MASK_WAIT_S if self._pending else math.inf

    def compile(self, sequence: Sequence, grammar: str) -> None:
        self.compiling[sequence] = self._grammars.compile(grammar)

    def start(self, sequence: Sequence, account: Account) -> None:
        """Give a sequence its matcher, which first has to read any output so far."""
        sequence.matcher = Matcher(account, sequence.output)
        if sequence.output:
            self.request(sequence, -math.inf)
        else:
            sequence.mask = sequence.matcher.mask

    def request(self, sequence: Sequence, within_s: float, drafts: list[int] | None = None) -> None:
        """The sequence's output has grown, or it has its mask and now needs those of its drafts.

        A step may wait for `within_s` and `MASK_WAIT_S`.
        """
        matcher = sequence.matcher
        assert matcher is not None and matcher not in self._pending
        matcher.wants_mask = sequence.length < sequence.stop_at
        matcher.drafts, matcher.draft_masks = list(drafts or ()), []
        sequence.mask = None
        sequence.mask_late |= matcher.account.slow or within_s < 0
        wait_s = min(within_s, LONGEST_FORWARD_S) + MASK_WAIT_S
        self._pending[matcher] = sequence, self._clock() + wait_s
        self._unsubmitted.append(matcher)

    def request_for_drafts(self, sequence: Sequence, within_s: float, drafts: list[int]) -> None:
        """Does nothing until the sequence has its next mask, or if that came late."""
        assert sequence.matcher is not None
        in_time = sequence.mask is not None and not sequence.mask_late
        if in_time and sequence.matcher.drafts != drafts:
            self.request(sequence, within_s, drafts)
            self.flush()

    def after_drafts(self, sequence: Sequence, drafts: list[int]) -> list[bytes]:
        """Of a sequence that has its next mask: the masks that follow its leading drafts."""
        assert sequence.matcher is not None
        return sequence.matcher.draft_masks if sequence.matcher.drafts == drafts else []

    def late_at_s(self, sequence: Sequence) -> float:
        """Until when a step waits for the mask that the sequence lacks."""
        assert sequence.matcher is not None
        return -math.inf if sequence.mask_late else self._pending[sequence.matcher][1]

    def flush(self) -> None:
        if self._pending:
            self._grammars.submit(self._unsubmitted)
        self._unsubmitted = []

    def take_ready(self) -> Iterator[tuple[Sequence, str]]:
        """The sequences that have their grammar or their next mask, or else an error."""
        for sequence in [s for s, future in self.compiling.items() if future.done()]:
            if (future := self.compiling.pop(sequence, None)) is None:
                continue  # it has ended meanwhile
            grammar = future.result()
            if not grammar.error:
                key = sequence.job.request, grammar
                self.start(sequence, self._accounts.setdefault(key, Account(grammar)))
            if grammar.error or not sequence.output:
                yield sequence, grammar.error
        now_s = self._clock()
        for matcher in self._grammars.take_done() if self._pending else ():
            if matcher in self._pending:
                sequence, late_at_s = self._pending.pop(matcher)
                sequence.mask = matcher.mask
                sequence.mask_late = matcher.account.slow or now_s > late_at_s
                yield sequence, matcher.account.error

    def forget(self, sequence: Sequence) -> None:
        self.compiling.pop(sequence, None)
        if sequence.matcher is not None:
            sequence.matcher.cancelled = True
            self._pending.pop(sequence.matcher, None)
