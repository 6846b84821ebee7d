"""One sequence's place in its grammar, and what its request may spend on that."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from llguidance import LLMatcher

# In seconds of CPU time. A JSON schema takes well under a millisecond for a token.
QUICK_S = 0.01  # a request whose tokens take longer than this is slow
CHEAP_S = QUICK_S / 5  # a token may keep the GIL for this long, and its drafts get masks
TOKEN_LIMIT_S = 0.5  # for any one token
TOKEN_ALLOWANCE_S = 0.025
OVERDRAFT_S = 5.0  # for all that a request's tokens take beyond their allowance, on one worker
_REPLAY_TOKENS = 64

TOO_COSTLY = "it takes too long to work out which tokens it allows; is it ambiguous?"


@dataclass(eq=False, slots=True)
class Compiled:
    """A grammar's initial state. All its copies share one lexer, which a lock guards."""

    text: str
    start: LLMatcher
    first_mask: bytes
    first_mask_s: float
    error: str
    spent: bool = False  # a copy has failed, and may have left the lexer unusable


@dataclass(eq=False, slots=True, weakref_slot=True)
class Account:
    """One request's use of one grammar."""

    grammar: Compiled
    recompiled: bool = False  # `grammar` is its own, and not the cache's
    token_s: float = 0.0  # a moving mean of what a token costs
    overdraft_s: float = 0.0
    error: str = ""
    queue: deque["Matcher"] = field(default_factory=deque)

    @property
    def slow(self) -> bool:
        return self.token_s > QUICK_S

    @property
    def cheap(self) -> bool:
        """Whether drafts may get masks. They would also use up a lexer that is its last."""
        return self.token_s <= CHEAP_S and not self.recompiled

    def charge(self, seconds: float) -> None:
        self.token_s += (seconds - self.token_s) / 4
        self.overdraft_s = max(0.0, self.overdraft_s + seconds - TOKEN_ALLOWANCE_S)
        if seconds > TOKEN_LIMIT_S or self.overdraft_s > OVERDRAFT_S:
            self.error = TOO_COSTLY


class Matcher:
    """From `Grammars.submit` until `Grammars.take_done` returns it, only `work` may change it."""

    __slots__ = (
        "_consumed", "_grammar", "_last_s", "_output", "_state", "account", "cancelled",
        "draft_masks", "drafts", "mask", "stopped", "wants_mask",
    )  # fmt: skip

    def __init__(self, account: Account, output: list[int]) -> None:
        """`output` is the sequence's own list, which grows."""
        self.account = account
        self.mask = account.grammar.first_mask  # the tokens that may follow those consumed
        self.stopped = False  # the grammar is complete
        self.wants_mask = True
        self.cancelled = False
        self.drafts: list[int] = []  # if any, `work` makes their masks, and the output is as it was
        self.draft_masks: list[bytes] = []  # what may follow each of the leading drafts
        self._output = output
        self._grammar: Compiled | None = None
        self._state = account.grammar.start
        self._consumed = 0
        self._last_s = 0.0

    def work(self, consume_unlocked: Callable[[LLMatcher, int], float]) -> bool:
        """Consume new output and make the next mask. False if its turn ended before that.

        `consume_unlocked` releases the GIL, and returns the time that it took.
        """
        account, output = self.account, self._output
        if self.drafts:
            self._mask_drafts()
            return True
        if self._grammar is not account.grammar:
            self._grammar = grammar = account.grammar
            self._state, self._consumed = grammar.start.deep_copy(), 0
            self._last_s = grammar.first_mask_s
        state, turn_s, token_s = self._state, 0.0, 0.0
        while self._consumed < len(output):
            if turn_s > QUICK_S or account.error:
                return False
            # `consume_token` keeps the GIL. It repeats a part of the last mask's work.
            if self._last_s > CHEAP_S:
                token_s = consume_unlocked(state, output[self._consumed])
                if self._consumed + 1 == len(output):  # that time includes any wait for a core
                    token_s = min(token_s, self._last_s)
            else:
                began_s = time.thread_time()
                state.consume_token(output[self._consumed])
                token_s = time.thread_time() - began_s
            self._consumed += 1
            self._last_s, turn_s = token_s, turn_s + token_s
            if self._consumed < len(output):
                account.charge(token_s)
                if not self._consumed % _REPLAY_TOKENS:
                    time.sleep(0)  # gives the engine's thread the GIL, if it is waiting
        self.stopped = state.is_stopped()
        if self.wants_mask and not self.stopped:
            began_s = time.thread_time()
            self.mask = state.compute_bitmask()
            self._last_s = time.thread_time() - began_s
            token_s += self._last_s
        account.charge(token_s)
        return True

    def _mask_drafts(self) -> None:
        """Stop at a draft that the grammar bans or that completes it, or once it gets costly.

        The request is not charged, since whether it fails must not depend on speculation.
        """
        state, token_s = self._state.deep_copy(), self._last_s
        for token in self.drafts:
            began_s = time.thread_time()
            if token_s > CHEAP_S or not state.try_consume_tokens([token]) or state.is_stopped():
                return
            mask = state.compute_bitmask()
            if state.get_error():
                return
            self.draft_masks.append(mask)
            token_s = time.thread_time() - began_s

    @property
    def error(self) -> str:
        return self._state.get_error().partition("\n")[0]
