"""Decides which sequences have a running slot and blocks, which wait, and which are preempted."""

import math
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from kvrelay.common.config import Budget
from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.fair_shares import FairShares
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.prefixes import Prefixes
from kvrelay.common.engine.prompt_order import may_pass
from kvrelay.common.engine.sequence import Family, Sequence, State
from kvrelay.common.engine.step import StepPlan, StepResult

LOOKAHEAD = 64  # how far down the queue a sequence can be and still pass its head

_SORT_KEY = attrgetter("sort_key")


class Verify(NamedTuple):
    samples: range  # the first follows the sequence's last token, and the others its drafts
    drafts: list[int]  # those that can still be accepted: a grammar may cut them short


@dataclass(slots=True)
class Step:
    """A plan, and what the host must remember until its result is applied."""

    plan: StepPlan
    sequences: list[Sequence]  # one for each entry
    # Released when the step ends.
    deferred_frees: list[tuple[BlockPool, list[int]]] = field(default_factory=list)
    result: Future[StepResult] | None = None  # None until it is sampled
    unmasked: set[Sequence] = field(default_factory=set)  # their masks were late: samples are void
    verifies: dict[Sequence, Verify] = field(default_factory=dict)

    def sampled(self) -> list[Sequence]:
        """The sequence of each sample."""
        verified = [sequence for sequence, verify in self.verifies.items() for _ in verify.samples]
        chunks = [self.sequences[entry] for entry in self.plan.sampled_chunks]
        return self.sequences[: self.plan.num_decodes] + verified + chunks


class _Headroom(NamedTuple):
    """The blocks of each pool that admission may take."""

    paged: int
    bounded: int

    def exceeds(self, other: "_Headroom") -> bool:
        return self.paged > other.paged or self.bounded > other.bounded


class Admission:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        budget: Budget,
        max_rows: int,
        caching: bool,
        clock: Callable[[], float],
        bounded: BoundedPool | None,
    ) -> None:
        self.pool = pool
        self.bounded = bounded
        self.block_size = block_size
        self.budget = budget
        self.waiting: list[Sequence] = []  # ordered by `sort_key`
        self.running: dict[Sequence, None] = {}
        self.receiving: set[Sequence] = set()
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._caching = caching
        self._prefixes = Prefixes(pool, bounded, block_size, caching)
        self._clock = clock
        self._shares = FairShares(pool.total * block_size)
        self._sharing: dict[Family, None] = {}  # those that hold blocks
        # Those that did not fit: the headroom then, and the paged blocks that they needed.
        self._blocked: dict[Sequence, tuple[_Headroom, int]] = {}
        self._tried_headroom: _Headroom | None = None  # when the queue, as it is, was last tried
        self._hopeless: Sequence | None = None  # no preemption fits it until blocks come free
        self._free_rows = list(reversed(range(max_rows)))

    @property
    def num_admitted(self) -> int:
        return len(self.running) + len(self.receiving)

    @property
    def pools(self) -> list[BlockPool]:
        return [self.pool] if self.bounded is None else [self.pool, self.bounded]

    @property
    def _slots_to_share(self) -> int:
        slots = self.budget.max_running
        return min(slots, self.bounded.most_sequences) if self.bounded else slots

    def add(self, sequence: Sequence) -> None:
        self._set_surplus(sequence, self._shares.add(sequence, self._slots_to_share))
        self._enqueue(sequence)

    def share_prompt(self, source: Sequence) -> None:
        """If the source has the prompt's KV, keep it for the other choices of its job."""
        family, tokens = source.family, self._prefixes.shared_tokens(source)
        if family.blocks is None and len(family.choices) > 1 and source.computed >= tokens:
            family.bounded = source.bounded.share_checkpoint() if source.bounded else None
            family.blocks = source.blocks[: -(-tokens // self.block_size)]
            self.pool.hold(family.blocks)
            self._sharing[family] = None
            self._forget_misfits()

    def start_received(self, sequence: Sequence) -> None:
        self.receiving.remove(sequence)
        sequence.remote = False
        sequence.decoding = True
        sequence.computed = sequence.scheduled = sequence.length
        self.publish(sequence)
        self._run(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Put the sequence's newly filled blocks in the prefix cache."""
        if sequence.bounded is not None:
            sequence.bounded.advance()
        if not self._caching:
            return
        first, full = sequence.published, sequence.computed // self.block_size
        if first < sequence.prompt_len // self.block_size:
            self._forget_misfits()  # they may now hit this prompt's blocks
        for index, key in enumerate(sequence.block_keys(first, full, self.block_size), first):
            self.pool.publish(sequence.blocks[index], key)
        sequence.published = full

    def remove(self, sequence: Sequence) -> None:
        """End a sequence that is in any state, and take it out of its family."""
        added, family = sequence.state is not State.COMPILING, sequence.family
        self._release(sequence)
        del family.choices[sequence.choice]
        if not family.choices:
            self._release_prompt(family)
        for heir in self._shares.remove(sequence, self._slots_to_share) if added else ():
            self._set_surplus(heir, False)

    def retire(self) -> Step:
        """Remove the oldest step in flight, and release the blocks that waited for it."""
        step = self.in_flight.popleft()
        for pool, blocks in step.deferred_frees:
            pool.release(blocks)
            self._hopeless = None
        return step

    def admit_without_prefill(self) -> None:
        """Admit reservations and forks, which use no token budget and need not wait for a step."""
        while self.waiting:
            num_admitted = self.num_admitted
            tried = self._tried_headroom
            if num_admitted and tried and not self._headroom().exceeds(tried):
                return  # none of them fitted, and there is no more room now
            for sequence in self.waiting[:LOOKAHEAD]:
                if self.num_admitted >= self.budget.max_running:
                    return
                if sequence.state is State.WAITING and sequence.needs_no_prefill:
                    self._admit_in_turn(sequence)
            if self.num_admitted == num_admitted:
                self._tried_headroom = self._headroom()
                return

    def _make_room(self) -> bool:
        """Admit the queue's head in place of sequences of a worse standing, while there are any.

        False if that must wait for the steps in flight: a preempted sequence can have none.
        """
        while head := next((s for s in self.waiting if not s.held_back), None):
            headroom = self._headroom()
            has_slot = self.num_admitted < self.budget.max_running
            if self.bounded and self.bounded.most_wanted(head) > headroom.bounded:
                has_slot = False  # as with a slot, each sequence that is preempted gives some back
            if has_slot and self._wanted_blocks(head) <= headroom.paged:
                break
            if has_slot and (outgrown := self._shares.outgrown()):
                for sequence in outgrown:
                    self._set_surplus(sequence, True)
                continue
            # A key is above this if its standing is worse.
            edge = (*head.standing, math.inf)
            admitted = (*self.running, *self.receiving)
            worse = [s for s in admitted if s.sort_key > edge and not s.leaving]
            idle = [
                family
                for family in self._idle_families()
                if all(s.sort_key > edge for s in family.choices.values())
            ]
            if not (worse or idle):
                break
            if self._admit(head):
                continue
            if not (self._would_fit(head, worse, edge) if has_slot else worse):
                break
            if self.in_flight:
                return False
            if has_slot and idle:
                self._release_prompt(idle[0])
            else:
                self._preempt(max(worse, key=_SORT_KEY))
        return True

    def _would_fit(self, head: Sequence, worse: list[Sequence], edge: tuple[float, ...]) -> bool:
        """Whether preempting them all would free enough. A block that others hold stays held."""
        if head is self._hopeless:
            return False
        held = Counter(block for s in worse for block in s.blocks[s.borrowed :])
        for family in self._sharing:
            if all(s.sort_key > edge for s in family.choices.values()):
                held.update(family.blocks or ())
        for block in self._prefixes.find(head).hits:
            del held[block]  # the head would hold it again
        room = self._headroom().paged + len(worse) + self.pool.count_freed(held)
        fits = self._blocked[head][1] <= room
        self._hopeless = None if fits else head
        return fits

    def _free_blocks(self) -> None:
        """The running sequences lack blocks to go on. Free some of those that matter least."""
        if not self._release_idle_prompts():
            admitted = (*self.running, *self.receiving)
            self._preempt(max((s for s in admitted if not s.leaving), key=_SORT_KEY))

    def _admit_in_turn(self, sequence: Sequence) -> bool:
        """Admit a sequence, and first those ahead of it that it may not pass."""
        while not sequence.held_back:
            head = next(s for s in self.waiting if not s.held_back)
            if head is sequence:
                return self._admit(sequence)
            if may_pass(sequence, head):
                if admitted := self._admit(sequence):
                    head.patience -= sequence.uncached
                return admitted
            if not self._admit(head):
                break
        return False

    def _all_lack_room(self, prompts: list[Sequence]) -> bool:
        """Whether it is known that `_admit_in_turn` would admit none, and that none has begun."""
        if any(s.state is not State.WAITING for s in prompts):
            return False
        headroom, head = self._headroom(), next(s for s in self.waiting if not s.held_back)
        return self._is_blocked(head, headroom) and all(
            self._is_blocked(s, headroom) or not may_pass(s, head) for s in prompts
        )

    def _is_blocked(self, sequence: Sequence, headroom: _Headroom) -> bool:
        blocked = self._blocked.get(sequence)
        return blocked is not None and not headroom.exceeds(blocked[0])

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence a running slot and all its blocks, if there is room."""
        num_admitted, headroom = self.num_admitted, self._headroom()
        if num_admitted >= self.budget.max_running:
            return False
        if num_admitted and self._is_blocked(sequence, headroom):
            return False  # matching a long prompt again at every step would slow decoding
        borrowed, hits, seen = self._prefixes.find(sequence)
        start = borrowed + len(hits)
        holding = self.bounded and self.bounded.holding(sequence, start, seen, self._caching)
        new_blocks = self._wanted_blocks(sequence) - start
        needed = new_blocks + self.pool.count_unheld(hits)
        if needed > headroom.paged or (holding and holding.cost > headroom.bounded):
            self._blocked[sequence] = headroom, needed
            if not num_admitted and not self.in_flight and self._release_idle_prompts():
                return self._admit(sequence)
            return False
        self._dequeue(sequence)
        self._prefixes.take(sequence, borrowed, hits)
        sequence.blocks += [self.pool.allocate() for _ in range(new_blocks)]
        if holding:
            holding.take()
            sequence.bounded = holding
        sequence.family.admitted += 1
        if sequence.admitted_s is None:
            sequence.admitted_s = self._clock()
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
        if sequence.remote:
            sequence.state = State.RECEIVING
            self.receiving.add(sequence)
        else:
            self._run(sequence)
            self.share_prompt(sequence)
        sequence.hooks.admitted(sequence)
        return True

    def _headroom(self) -> _Headroom:
        """One spare block for each admitted sequence keeps a new one from being preempted soon."""
        admitted, step_tokens = self.num_admitted, self.budget.max_num_batched_tokens
        bounded = self.bounded.headroom(admitted, step_tokens) if self.bounded else 0
        return _Headroom(self.pool.available - admitted, bounded)

    def _wanted_blocks(self, sequence: Sequence) -> int:
        decodes_here = sequence.length + 1 < sequence.stop_at
        return -(-(sequence.length + decodes_here) // self.block_size)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        borrowed, hits, _ = self._prefixes.find(sequence)
        uncached = sequence.length - (borrowed + len(hits)) * self.block_size
        # At least a block, so that no flow of cached prompts can pass another for ever.
        sequence.uncached = sequence.patience = max(uncached, self.block_size)
        insort(self.waiting, sequence, key=_SORT_KEY)
        self._tried_headroom = None

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.sort_key, key=_SORT_KEY)]
        self._blocked.pop(sequence, None)
        self._tried_headroom = None

    def _forget_misfits(self) -> None:
        self._blocked.clear()
        self._hopeless = None
        self._tried_headroom = None

    def _set_surplus(self, sequence: Sequence, surplus: bool) -> None:
        if waits := sequence.state is State.WAITING:
            self._dequeue(sequence)
        sequence.sort_key = sequence.sort_key._replace(surplus=surplus)
        self._hopeless = None
        if waits:
            insort(self.waiting, sequence, key=_SORT_KEY)

    def _run(self, sequence: Sequence) -> None:
        sequence.state = State.RUNNING
        self.running[sequence] = None

    def _release(self, sequence: Sequence) -> None:
        """Free a sequence's row and blocks. The only release path, for any state."""
        if sequence.state is State.WAITING:
            self._dequeue(sequence)
        sequence.family.admitted -= sequence.admitted
        self.running.pop(sequence, None)
        self.receiving.discard(sequence)
        sequence.state = State.ENDED
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
            sequence.row = -1
        blocks = sequence.blocks[sequence.borrowed :]
        sequence.blocks, sequence.borrowed = [], 0
        if sequence.copy_from is not None:
            blocks.append(sequence.copy_from)
            sequence.copy_from = None
        self._release_blocks(blocks, sequence.bounded.blocks if sequence.bounded else None)
        sequence.bounded = None

    def _release_blocks(self, blocks: list[int], bounded: dict[int, int] | None) -> None:
        frees = [(self.pool, blocks)]
        if self.bounded and bounded:
            frees.append((self.bounded, list(bounded.values())))
        if self.in_flight:
            self.in_flight[-1].deferred_frees += frees  # it may still use them
        else:
            for pool, freed in frees:
                pool.release(freed)
            self._hopeless = None

    def _release_prompt(self, family: Family) -> None:
        assert not family.admitted
        if family.blocks is not None:
            self._release_blocks(family.blocks, family.bounded)
            family.blocks = family.bounded = None
            del self._sharing[family]
            self._forget_misfits()

    def _idle_families(self) -> list[Family]:
        return [family for family in self._sharing if not family.admitted]

    def _release_idle_prompts(self) -> bool:
        """Free the prompts whose choices all wait, so that the queue cannot deadlock."""
        for family in (idle := self._idle_families()):
            self._release_prompt(family)
        return bool(idle)

    def _preempt(self, sequence: Sequence) -> None:
        assert not self.in_flight
        self.preemptions += 1
        if sequence.state is State.RECEIVING:
            sequence.hooks.revoke(sequence)
            return
        self._release(sequence)
        sequence.computed = sequence.scheduled = sequence.published = 0
        sequence.decoding = False
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs = []
        self._enqueue(sequence)
