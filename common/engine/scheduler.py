"""Decides which sequences run, wait or are preempted in each step."""

import math
from bisect import bisect_left, insort
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from kvrelay.common.config import Budget
from kvrelay.common.engine.pacer import Pace, Pacer
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.prompt_order import in_order, may_pass, oldest_begun
from kvrelay.common.engine.sequence import Sequence, State
from kvrelay.common.engine.step import FED_FORWARD, PromptScoring, RowSetup, StepPlan, StepResult
from kvrelay.common.protocol.keys import extend_keys
from kvrelay.common.protocol.step_times import StepWork

LOOKAHEAD = 64  # how far down the queue a sequence can be and still pass its head

_SORT_KEY = attrgetter("sort_key")


@dataclass(slots=True)
class Step:
    """A plan, and what the host must remember until its result is applied."""

    plan: StepPlan
    sequences: list[Sequence]  # one for each entry
    deferred_frees: list[list[int]] = field(default_factory=list)  # released when the step ends
    result: Future[StepResult] | None = None  # None until it is sampled

    def sampled(self) -> list[Sequence]:
        chunks = [self.sequences[entry] for entry in self.plan.sampled_chunks]
        return self.sequences[: self.plan.num_decodes] + chunks


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        budget: Budget,
        max_rows: int,
        caching: bool,
        pacer: Pacer,
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.budget = budget
        self.pacer = pacer
        self.due_s = math.inf  # when `schedule` will have a step that it is holding back now
        self.paused = False  # that step is one of streams, whose cores are lent meanwhile
        self.waiting: list[Sequence] = []  # ordered by `sort_key`
        self.running: dict[Sequence, None] = {}
        self.receiving: set[Sequence] = set()
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._caching = caching
        self._blocked: dict[Sequence, int] = {}  # those that did not fit, and the headroom then
        self._tried_headroom = -math.inf  # when the queue, as it is now, was last tried
        self._hurry = False  # a sequence has been handed over, and waits for its second token
        self._free_rows = list(reversed(range(max_rows)))

    def enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        cached = sequence.computed or len(self._cached_prefix(sequence)) * self.block_size
        # At least a block, so that no flow of cached prompts can pass another for ever.
        sequence.uncached = sequence.patience = max(len(sequence.tokens) - cached, self.block_size)
        insort(self.waiting, sequence, key=_SORT_KEY)
        self._tried_headroom = -math.inf

    def share_prompt(self, source: Sequence, fork: Sequence) -> None:
        """Give a fork all of the prompt's KV but the last token's, which it decodes itself."""
        fork.computed = fork.scheduled = source.prompt_len - 1
        full, partial = divmod(fork.computed, self.block_size)
        self.pool.hold(source.blocks[: full + bool(partial)])
        fork.blocks = source.blocks[:full]
        fork.copy_from = source.blocks[full] if partial else None
        fork.published = full
        fork.decoding = True

    def start_received(self, sequence: Sequence) -> None:
        self.receiving.remove(sequence)
        sequence.remote = False
        sequence.decoding = True
        sequence.computed = sequence.scheduled = len(sequence.tokens)
        self.publish(sequence)
        self._run(sequence)
        self._hurry = True

    def publish(self, sequence: Sequence) -> None:
        """Put the sequence's newly filled blocks in the prefix cache."""
        if not self._caching:
            return
        full = sequence.computed // self.block_size
        self._hash(sequence, full)
        if sequence.published < sequence.prompt_len // self.block_size:
            self._blocked.clear()  # a blocked sequence may now hit this prompt's blocks
            self._tried_headroom = -math.inf
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.keys[index])
        sequence.published = full

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's row and blocks. The only release path: any state, safe to repeat."""
        if sequence.state is State.WAITING:
            self._dequeue(sequence)
        self.running.pop(sequence, None)
        self.receiving.discard(sequence)
        sequence.state = State.ENDED
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
            sequence.row = -1
        blocks, sequence.blocks = sequence.blocks, []
        if sequence.copy_from is not None:
            blocks = [*blocks, sequence.copy_from]
            sequence.copy_from = None
        if self.in_flight:
            self.in_flight[-1].deferred_frees.append(blocks)  # it may still write them
        else:
            self.pool.release(blocks)

    def retire(self) -> Step:
        """Remove the oldest step in flight, and release the blocks that waited for it."""
        step = self.in_flight.popleft()
        for blocks in step.deferred_frees:
            self.pool.release(blocks)
        return step

    def admit_without_prefill(self) -> None:
        """Admit reservations and forks, which use no token budget and need not wait for a step."""
        while self.waiting:
            num_admitted = len(self.running) + len(self.receiving)
            headroom = self.pool.available - num_admitted
            if num_admitted and headroom <= self._tried_headroom:
                return  # none of them fitted, and there is no more room now
            for sequence in self.waiting[:LOOKAHEAD]:
                if len(self.running) + len(self.receiving) >= self.budget.max_running:
                    return
                if (sequence.remote or sequence.decoding) and sequence.state is State.WAITING:
                    self._admit_in_turn(sequence)
            if len(self.running) + len(self.receiving) == num_admitted:
                self._tried_headroom = self.pool.available - num_admitted
                return

    def schedule(self) -> Step | None:
        """Plan the next step and put it in flight: running decodes first, then prefill."""
        pacer, now_s = self.pacer, self.pacer.clock()
        self.due_s, self.paused = math.inf, False
        if (planning_s := pacer.planning_time_s()) > now_s:
            self.due_s = planning_s
            return None
        decodes = self._schedulable_decodes()
        if decodes is None:
            return None
        prompts = self._prompts() if self.waiting or len(decodes) < len(self.running) else []
        work = StepWork(len(decodes), sum([s.scheduled for s in decodes]) + len(decodes))
        pace = Pace()
        if decodes or (prompts and self.receiving):  # a reservation can start to stream at any time
            pace = pacer.pace(self.budget, work, bool(prompts), self._hurry and bool(decodes))
            if pace.start_s > now_s:
                self.due_s, self.paused = pace.start_s, True
                return None
        step = Step(StepPlan(work=work), decodes)
        self._plan_decodes(step)
        if prompts:
            self._plan_prefills(step, prompts, pace.within_s)
        if not step.sequences:
            return None
        self._hurry = False
        self.in_flight.append(step)
        pacer.launched(pace, step.plan.work)
        return step

    def _schedulable_decodes(self) -> list[Sequence] | None:
        """The decodes of this step, or None if they must wait for the steps in flight."""
        size = self.block_size
        while True:
            # A decode runs the token at `scheduled`, and samples the one after it.
            decodes = [s for s in self.running if s.decoding and s.scheduled + 1 < s.stop_at]
            del decodes[self.budget.max_num_batched_tokens :]
            if len(decodes) <= self.pool.available:
                return decodes
            if sum(s.scheduled == len(s.blocks) * size for s in decodes) <= self.pool.available:
                return decodes
            if self.in_flight:
                # Those steps may free blocks, and a preempted sequence must have none in flight.
                return None
            if not self._preempt_waiting_forks():
                self._preempt(max([*self.running, *self.receiving], key=_SORT_KEY))

    def _plan_decodes(self, step: Step) -> None:
        plan, size = step.plan, self.block_size
        rows, starts = plan.rows, plan.starts
        plan.num_decodes = len(step.sequences)
        plan.counts = [1] * plan.num_decodes
        plan.tokens = [FED_FORWARD] * plan.num_decodes
        for sequence in step.sequences:
            if not sequence.samples_in_flight:
                plan.tokens[len(rows)] = sequence.tokens[-1]
                if sequence.row < 0:
                    self._assign_row(step, sequence)
            position = sequence.scheduled
            if not position % size and position == len(sequence.blocks) * size:
                sequence.blocks.append(self.pool.allocate())
                plan.table_writes.append((sequence.row, position // size, sequence.blocks[-1]))
            rows.append(sequence.row)
            starts.append(position)
            sequence.scheduled = position + 1
            sequence.samples_in_flight += 1

    def _prompts(self) -> list[Sequence]:
        """The sequences that this step could prefill, as far as their hooks allow."""
        begun = [s for s in self.running if not s.decoding and s.scheduled < len(s.tokens)]
        prompts = [s for s in begun if not s.hooks.held_back(s)]
        if len(self.running) + len(self.receiving) < self.budget.max_running:
            queued = (s for s in self.waiting if not (s.remote or s.decoding))
            prompts += islice((s for s in queued if not s.hooks.held_back(s)), LOOKAHEAD)
        return prompts

    def _plan_prefills(self, step: Step, prompts: list[Sequence], within_s: float) -> None:
        plan, times = step.plan, self.pacer.step_times
        budget = self.budget.max_num_batched_tokens - len(step.sequences)
        oldest = oldest_begun(prompts)
        for place, sequence in enumerate(in_order(prompts), 1):
            first = not plan.work.prompt_tokens
            if budget <= 0 or (times and not first and times.seconds(plan.work) >= within_s):
                return
            if sequence.state is State.WAITING and not self._admit_in_turn(sequence):
                continue
            left = len(sequence.tokens) - sequence.scheduled
            count = min(left, budget, self.budget.long_prefill_token_threshold or budget)
            if times and within_s < math.inf:
                fits = times.largest_chunk(plan.work, sequence.scheduled, count, within_s)
                count, budget = max(fits, first), budget if fits == count else 0
            if not count:
                return
            self._plan_chunk(step, sequence, count)
            budget -= count
            if oldest is not None and sequence.sort_key >= oldest.sort_key:
                oldest.patience += count if sequence is oldest else -count
            if times and count == left:
                # More prompts in this step delay this one's first token, and save at most the
                # cost of a step for each prompt that waits.
                saved_s = times.lone_decode_s * max(len(prompts) - place, len(self.waiting))
                within_s = min(within_s, times.seconds(plan.work) + saved_s)

    def _plan_chunk(self, step: Step, sequence: Sequence, count: int) -> None:
        plan, start, entry = step.plan, sequence.scheduled, len(step.sequences)
        end = start + count
        if sequence.row < 0:
            self._assign_row(step, sequence)
        step.sequences.append(sequence)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.counts.append(count)
        plan.tokens += sequence.tokens[start:end]
        sequence.scheduled = end
        sampled = end == len(sequence.tokens) < sequence.stop_at
        plan.work = plan.work.with_chunk(start, count, sampled)
        if sequence.prompt_logprobs is not None and (
            targets := sequence.tokens[start + 1 : end + 1]
        ):
            alternatives = sequence.job.sampling.prompt_logprobs or 0
            plan.scorings.append(PromptScoring(entry, targets, alternatives))
        if sampled:
            plan.sampled_chunks.append(entry)
            sequence.samples_in_flight += 1
            sequence.decoding = True

    def _assign_row(self, step: Step, sequence: Sequence) -> None:
        sequence.row = self._free_rows.pop()
        step.plan.setups.append(
            RowSetup(
                sequence.row,
                sequence.job.sampling,
                sequence.choice,
                sequence.prompt_len,
                list(sequence.tokens),
                list(sequence.blocks),
            )
        )
        if sequence.copy_from is not None:
            copy = sequence.blocks[sequence.computed // self.block_size]
            step.plan.block_copies.append((sequence.copy_from, copy))
            step.deferred_frees.append([sequence.copy_from])
            sequence.copy_from = None

    def _admit_in_turn(self, sequence: Sequence) -> bool:
        """Admit a sequence, and first those ahead of it that it may not pass."""
        while True:
            head = next(s for s in self.waiting if s is sequence or not s.hooks.held_back(s))
            if head is sequence:
                return self._admit(sequence)
            if may_pass(sequence, head):
                if admitted := self._admit(sequence):
                    head.patience -= sequence.uncached
                return admitted
            if not self._admit(head):
                return False

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence a running slot and all its blocks, if there is room."""
        num_admitted = len(self.running) + len(self.receiving)
        if num_admitted >= self.budget.max_running:
            return False
        # One spare block for each admitted sequence keeps a new one from being preempted at once.
        headroom = self.pool.available - num_admitted
        if num_admitted and headroom <= self._blocked.get(sequence, -math.inf):
            return False  # matching a long prompt again at every step would slow decoding
        hits = self._cached_prefix(sequence)
        length = len(sequence.tokens)
        decodes_here = length + 1 < sequence.stop_at
        wanted = -(-(length + decodes_here) // self.block_size)
        new_blocks = wanted - len(hits) - len(sequence.blocks)
        if new_blocks + self.pool.count_unheld(hits) > headroom:
            self._blocked[sequence] = headroom
            if not num_admitted and not self.in_flight and self._preempt_waiting_forks():
                return self._admit(sequence)
            return False
        self._dequeue(sequence)
        if not sequence.decoding:
            self.pool.hold(hits)
            sequence.blocks = hits
            sequence.published = len(hits)
            sequence.computed = sequence.scheduled = len(hits) * self.block_size
        sequence.blocks += [self.pool.allocate() for _ in range(new_blocks)]
        if sequence.admitted_s is None:
            sequence.admitted_s = self.pacer.clock()
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
        if sequence.remote:
            sequence.state = State.RECEIVING
            self.receiving.add(sequence)
        else:
            self._run(sequence)
        sequence.hooks.admitted(sequence)
        return True

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.sort_key, key=_SORT_KEY)]
        self._blocked.pop(sequence, None)
        self._tried_headroom = -math.inf

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self._caching or sequence.decoding or sequence.prompt_logprobs is not None:
            return []
        # The worker that prefills must compute at least the last token, to have its logits.
        usable = (len(sequence.tokens) - (not sequence.remote)) // self.block_size
        self._hash(sequence, usable)
        return self.pool.match(sequence.keys[:usable])

    def _hash(self, sequence: Sequence, count: int) -> None:
        extend_keys(sequence.keys, sequence.tokens, self.block_size, sequence.job.cache_salt, count)

    def _run(self, sequence: Sequence) -> None:
        sequence.state = State.RUNNING
        self.running[sequence] = None

    def _preempt_waiting_forks(self) -> bool:
        """Free the blocks of forks that are not admitted yet, so that the queue cannot deadlock."""
        forks = [s for s in self.waiting if s.blocks or s.copy_from is not None]
        for fork in forks:
            self._preempt(fork)
        return bool(forks)

    def _preempt(self, sequence: Sequence) -> None:
        assert not self.in_flight
        self.preemptions += 1
        if sequence.state is State.RECEIVING:
            sequence.hooks.revoke(sequence)
            return
        self.remove(sequence)
        sequence.computed = sequence.scheduled = sequence.published = 0
        sequence.decoding = False
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs = []
        self.enqueue(sequence)
