"""Decides which sequences run, wait or are preempted in each step."""

import time
from bisect import bisect_left, insort
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter

from kvrelay.common.config import Budget
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence, State
from kvrelay.common.engine.step import FED_FORWARD, PromptScoring, RowSetup, StepPlan, StepResult
from kvrelay.common.protocol.keys import extend_keys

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
        self, pool: BlockPool, block_size: int, budget: Budget, max_rows: int, caching: bool
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.budget = budget
        self.waiting: list[Sequence] = []  # ordered by `sort_key`
        self.running: dict[Sequence, None] = {}
        self.receiving: set[Sequence] = set()
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._caching = caching
        self._blocked: Sequence | None = None  # the queue's head, if it did not fit
        self._blocked_headroom = 0
        self._free_rows = list(reversed(range(max_rows)))

    def enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        insort(self.waiting, sequence, key=_SORT_KEY)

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

    def publish(self, sequence: Sequence) -> None:
        """Put the sequence's newly filled blocks in the prefix cache."""
        if not self._caching:
            return
        full = sequence.computed // self.block_size
        self._hash(sequence, full)
        if sequence.published < sequence.prompt_len // self.block_size:
            self._blocked = None  # the blocked sequence may now hit this prompt's blocks
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.keys[index])
        sequence.published = full

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's row and blocks. The only release path: any state, safe to repeat."""
        if sequence.state is State.WAITING:
            del self.waiting[bisect_left(self.waiting, sequence.sort_key, key=_SORT_KEY)]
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
            self.in_flight[-1].deferred_frees.append(
                blocks
            )  # a step in flight may still write them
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
        while self.waiting and (self.waiting[0].remote or self.waiting[0].decoding):
            if self._admit_first() is None:
                return

    def schedule(self) -> Step | None:
        """Plan the next step and put it in flight: running decodes first, then prefill."""
        decodes = self._schedulable_decodes()
        if decodes is None:
            return None
        step = Step(StepPlan(), decodes)
        self._plan_decodes(step)
        self._plan_prefills(step)
        if not step.sequences:
            return None
        self.in_flight.append(step)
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

    def _plan_prefills(self, step: Step) -> None:
        if not self.waiting and len(step.sequences) == len(self.running):
            return
        budget = self.budget.max_num_batched_tokens - len(step.sequences)
        if step.sequences and self.budget.prefill_beside_decodes:
            budget = min(budget, self.budget.prefill_beside_decodes)
        prefilling = [s for s in self.running if not s.decoding and s.scheduled < len(s.tokens)]
        prefilling.sort(key=_SORT_KEY, reverse=True)
        admitting = True
        while budget > 0:
            if (
                admitting
                and self.waiting
                and (not prefilling or self.waiting[0].sort_key < prefilling[-1].sort_key)
            ):
                sequence = self._admit_first()
                admitting = sequence is not None
                if sequence is None or sequence.remote or sequence.decoding:
                    continue
            elif prefilling:
                sequence = prefilling.pop()
            else:
                return
            limit = min(budget, self.budget.long_prefill_token_threshold or budget)
            budget -= self._plan_chunk(step, sequence, limit)

    def _plan_chunk(self, step: Step, sequence: Sequence, limit: int) -> int:
        plan, start, entry = step.plan, sequence.scheduled, len(step.sequences)
        end = min(len(sequence.tokens), start + limit)
        if sequence.row < 0:
            self._assign_row(step, sequence)
        step.sequences.append(sequence)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        plan.tokens += sequence.tokens[start:end]
        sequence.scheduled = end
        if sequence.prompt_logprobs is not None and (
            targets := sequence.tokens[start + 1 : end + 1]
        ):
            alternatives = sequence.job.sampling.prompt_logprobs or 0
            plan.scorings.append(PromptScoring(entry, targets, alternatives))
        if end == len(sequence.tokens) < sequence.stop_at:
            plan.sampled_chunks.append(entry)
            sequence.samples_in_flight += 1
            sequence.decoding = True
        return end - start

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

    def _admit_first(self) -> Sequence | None:
        """Admit the queue's head with all its blocks. It is never skipped, so it cannot starve."""
        sequence = self.waiting[0]
        num_admitted = len(self.running) + len(self.receiving)
        if num_admitted >= self.budget.max_running:
            return None
        # One spare block for each admitted sequence keeps a new one from being preempted at once.
        headroom = self.pool.available - num_admitted
        if num_admitted and sequence is self._blocked and headroom <= self._blocked_headroom:
            return None  # matching a long prompt again at every step would slow decoding
        hits = self._cached_prefix(sequence)
        length = len(sequence.tokens)
        decodes_here = length + 1 < sequence.stop_at
        wanted = -(-(length + decodes_here) // self.block_size)
        new_blocks = wanted - len(hits) - len(sequence.blocks)
        if new_blocks + self.pool.count_unheld(hits) > headroom:
            self._blocked, self._blocked_headroom = sequence, headroom
            if not num_admitted and not self.in_flight and self._preempt_waiting_forks():
                return self._admit_first()
            return None
        del self.waiting[0]
        self._blocked = None
        if not sequence.decoding:
            self.pool.hold(hits)
            sequence.blocks = hits
            sequence.published = len(hits)
            sequence.computed = sequence.scheduled = len(hits) * self.block_size
        sequence.blocks += [self.pool.allocate() for _ in range(new_blocks)]
        if sequence.admitted_s is None:
            sequence.admitted_s = time.monotonic()
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
        if sequence.remote:
            sequence.state = State.RECEIVING
            self.receiving.add(sequence)
        else:
            self._run(sequence)
        sequence.hooks.admitted(sequence)
        return sequence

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
