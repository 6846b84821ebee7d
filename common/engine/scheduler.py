"""Plans each step: which admitted sequences decode, and which prompts get a chunk."""

import math
from bisect import bisect_right
from itertools import accumulate, islice
from operator import attrgetter

from kvrelay.common.config import Budget
from kvrelay.common.engine.admission import LOOKAHEAD, Admission, Step, Verify
from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.pacer import Pace, Pacer
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.prompt_order import in_order, oldest_begun
from kvrelay.common.engine.sequence import Sequence, State
from kvrelay.common.engine.speculation.speculator import Limits, Speculator
from kvrelay.common.engine.step import FED_FORWARD, PromptScoring, RowSetup, StepPlan
from kvrelay.common.protocol.step_times import StepWork

# Surplus sequences may lengthen a step to this, or to twice its time without them.
SURPLUS_STEP_S = 0.25
SURPLUS_POOLS = 16  # the most KV that they read in a step, whatever the step-time model says

_LAST_STEP = attrgetter("last_step")


class Scheduler(Admission):
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        budget: Budget,
        max_rows: int,
        caching: bool,
        pacer: Pacer,
        bounded: BoundedPool | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        super().__init__(pool, block_size, budget, max_rows, caching, pacer.clock, bounded)
        self.pacer = pacer
        self.speculator = speculator
        self.due_s = math.inf  # when `schedule` will have a step that it is holding back now
        self.paused = False  # that step is one of streams, whose cores are lent meanwhile
        self._hurry = False  # a sequence has been handed over, and waits for its second token
        self._steps = 0

    @property
    def drafting_since_s(self) -> float | None:
        return self.speculator.drafter.busy_since_s if self.speculator else None

    def start_received(self, sequence: Sequence) -> None:
        super().start_received(sequence)
        self._hurry = True

    def void_sample(self, step: Step, sequence: Sequence) -> None:
        """Take back a decode of the newest step. A later step writes the same KV again."""
        step.unmasked.add(sequence)
        sequence.mask_late = True
        sequence.scheduled -= 1
        sequence.samples_in_flight -= 1
        if sequence.bounded is not None:
            sequence.bounded.take_back()

    def settle(self, step: Step, sequence: Sequence, samples: list[int]) -> int:
        """Accept the leading drafts that equal the samples before them, and return how many.

        The KV of the others lies past the sequence's end, where later steps overwrite it.
        """
        verify, accepted, void = step.verifies[sequence], 0, sequence in step.unmasked
        for draft, sample in zip(() if void else verify.drafts, verify.samples, strict=False):
            if draft != samples[sample]:
                break
            accepted += 1
        sequence.scheduled += accepted
        sequence.samples_in_flight += accepted
        if sequence.bounded is not None:
            sequence.bounded.settle(None if void else accepted)
        return accepted

    def schedule(self) -> Step | None:
        """Plan the next step and put it in flight: running decodes first, then prefill."""
        pacer, now_s = self.pacer, self.pacer.clock()
        self.due_s, self.paused = math.inf, False
        if self.in_flight and self.in_flight[-1].verifies:
            return None  # where its sequences go on is not known yet
        if (planning_s := pacer.planning_time_s()) > now_s:
            self.due_s = planning_s
            return None
        if not self._make_room() or (decodes := self._schedulable_decodes()) is None:
            return None
        prompts = self._prompts() if self.waiting or len(decodes) < len(self.running) else []
        if self.speculator and decodes and prompts and self._all_lack_room(prompts):
            prompts = []  # and so they do not keep drafts out
        work = StepWork(len(decodes), sum([s.scheduled for s in decodes]) + len(decodes))
        pace = Pace()
        if decodes or (prompts and self.receiving):  # a reservation can start to stream at any time
            pace = pacer.pace(self.budget, work, bool(prompts), self._hurry and bool(decodes))
            if pace.start_s > now_s:
                self.due_s, self.paused = pace.start_s, True
                return None
        drafts = {} if prompts or pace.lends else self._drafts(decodes, work, pace)
        if drafts is None or self.drafting_since_s is not None:
            return None
        step = Step(
            StepPlan(work=work), [s for s in decodes if s not in drafts] if drafts else decodes
        )
        self._plan_decodes(step)
        for sequence, tokens in drafts.items():
            self._plan_verify(step, sequence, tokens)
        if prompts:
            self._plan_prefills(step, prompts, pace.within_s)
        if not step.sequences:
            return self.schedule() if self._unblock_windows(prompts) else None
        self._hurry = False
        self._steps += 1
        self.in_flight.append(step)
        pacer.launched(pace, step.plan.work)
        if self.speculator:
            self.speculator.launched(step.plan.work)
        return step

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        if self.speculator:
            self.speculator.drafter.forget(sequence)

    def _drafts(
        self, decodes: list[Sequence], work: StepWork, pace: Pace
    ) -> dict[Sequence, list[int]] | None:
        """None if the step must wait for them. They take only blocks that nothing else needs."""
        if not (self.speculator and decodes):
            return {}
        tokens = self.budget.max_num_batched_tokens - len(decodes)
        if self.bounded and not self.bounded.retention.window:
            tokens = min(tokens, self.bounded.spare_states)
        gap_s = self.pacer.allowed_s(self.budget, work, pace.slowdown)
        limits = Limits(tokens, gap_s, pace.slowdown)
        drafts = self.speculator.drafts(decodes, work, limits, early=bool(self.in_flight))
        if not drafts:
            return drafts
        paged, bounded = self._headroom()
        for sequence, draft in drafts.items():
            while draft:
                stop = sequence.scheduled + 1 + len(draft)
                more = max(0, -(-stop // self.block_size) - len(sequence.blocks))
                more_bounded = sequence.bounded.lacking(stop) if sequence.bounded else 0
                if more <= max(0, paged) and more_bounded <= max(0, bounded):
                    paged, bounded = paged - more, bounded - more_bounded
                    break
                draft.pop()
        return {sequence: draft for sequence, draft in drafts.items() if draft}

    def _schedulable_decodes(self) -> list[Sequence] | None:
        """The decodes of this step, or None if they must wait for the steps in flight."""
        while True:
            # A decode runs the token at `scheduled`, and samples the one after it.
            decodes = [s for s in self.running if s.decoding and s.scheduled + 1 < s.stop_at]
            decodes = [s for s in decodes if not s.mask_late or s.has_next_mask]
            if self._shares.any_surplus:
                decodes = self._taking_turns(decodes)
            del decodes[self.budget.max_num_batched_tokens :]
            if self._have_blocks(decodes):
                return decodes
            if self.in_flight:
                # Those steps may free blocks, and a preempted sequence must have none in flight.
                return None
            self._free_blocks()

    def _have_blocks(self, decodes: list[Sequence]) -> bool:
        bounded, size, available = self.bounded, self.block_size, self.pool.available
        if bounded and len(decodes) > bounded.available:
            lacking = sum(s.bounded.lacking(s.scheduled + 1) for s in decodes if s.bounded)
            if lacking > bounded.available:
                return False
        return (
            len(decodes) <= available
            or sum(s.scheduled == len(s.blocks) * size for s in decodes) <= available
        )

    def _unblock_windows(self, prompts: list[Sequence]) -> bool:
        """Nothing could be planned. If prompts wait for one another's windows, one gives way.

        A prompt that is alone waits instead: only transfers can hold what it lacks.
        """
        if self.in_flight or not any(s.bounded and s.bounded.lacking(s.length) for s in prompts):
            return False
        if self.num_admitted == 1:
            return self._release_idle_prompts()
        self._free_blocks()
        return True

    def _taking_turns(self, decodes: list[Sequence]) -> list[Sequence]:
        """Leave out the surplus sequences that ran last, if all of them would make a long step.

        A request that is alone may take any time, as long as it reads no more than the pool holds.
        Only sequences that share blocks can read more, and they could make a step of any length.
        """
        within = [s for s in decodes if not s.sort_key.surplus]
        surplus = sorted((s for s in decodes if s.sort_key.surplus), key=_LAST_STEP)
        contexts = list(accumulate(s.scheduled for s in surplus))
        pool_tokens = self.pool.total * self.block_size
        count = in_pool = bisect_right(contexts, pool_tokens)
        if (times := self.pacer.step_times) is not None:
            base = StepWork(len(within), sum(s.scheduled for s in within))
            limit_s = max(SURPLUS_STEP_S, 2 * times.seconds(base if within else StepWork(1)))

            def step_s(last: int) -> float:
                work = StepWork(base.decodes + last + 1, base.context_tokens + contexts[last])
                return times.seconds(work)

            most = bisect_right(contexts, SURPLUS_POOLS * pool_tokens)
            in_time = bisect_right(range(most), limit_s, key=step_s)
            count = max(in_time, in_pool if self._shares.requests == 1 else 1)
        return decodes if count >= len(surplus) else within + surplus[:count]

    def _plan_decodes(self, step: Step) -> None:
        plan, size = step.plan, self.block_size
        rows, starts = plan.rows, plan.starts
        plan.num_decodes = len(step.sequences)
        plan.counts = [1] * plan.num_decodes
        plan.tokens = [FED_FORWARD] * plan.num_decodes
        for sequence in step.sequences:
            if not sequence.samples_in_flight:
                plan.tokens[len(rows)] = (sequence.output or sequence.job.prompt)[-1]
                if sequence.row < 0:
                    self._assign_row(step, sequence)
            position = sequence.scheduled
            if not position % size and position == len(sequence.blocks) * size:
                sequence.blocks.append(self.pool.allocate())
                plan.table_writes.append((sequence.row, position // size, sequence.blocks[-1]))
            if sequence.bounded is not None:
                sequence.bounded.plan(plan, position, position + 1)
            rows.append(sequence.row)
            starts.append(position)
            sequence.scheduled = position + 1
            sequence.last_step = self._steps
            sequence.samples_in_flight += 1

    def _plan_verify(self, step: Step, sequence: Sequence, drafts: list[int]) -> None:
        """Until it is settled, it counts as a decode."""
        plan, start, first = step.plan, sequence.scheduled, len(step.plan.tokens)
        count = 1 + len(drafts)
        while len(sequence.blocks) * self.block_size < start + count:
            plan.table_writes.append((sequence.row, len(sequence.blocks), self.pool.allocate()))
            sequence.blocks.append(plan.table_writes[-1][-1])
        self._add_entry(step, sequence, [sequence.output[-1], *drafts])
        plan.num_verifies += 1
        plan.work = plan.work.with_drafts(start, len(drafts))
        step.verifies[sequence] = Verify(range(first, first + count), drafts)
        sequence.scheduled += 1
        sequence.last_step = self._steps
        sequence.samples_in_flight += 1

    def _add_entry(self, step: Step, sequence: Sequence, tokens: list[int]) -> None:
        plan, start = step.plan, sequence.scheduled
        if sequence.bounded is not None:
            sequence.bounded.plan(plan, start, start + len(tokens))
        step.sequences.append(sequence)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.counts.append(len(tokens))
        plan.tokens += tokens

    def _prompts(self) -> list[Sequence]:
        """The sequences that this step could prefill, as far as their hooks allow."""
        begun = [s for s in self.running if not s.decoding and s.scheduled < s.length]
        prompts = [s for s in begun if s.mask is not None and not s.hooks.held_back(s)]
        if self.num_admitted < self.budget.max_running:
            queued = (s for s in self.waiting if s.mask is not None and not s.needs_no_prefill)
            prompts += islice((s for s in queued if not s.held_back), LOOKAHEAD)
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
            left = sequence.length - sequence.scheduled
            count = min(left, budget, self.budget.long_prefill_token_threshold or budget)
            if sequence.bounded is not None:
                count = sequence.bounded.reach(sequence.scheduled + count) - sequence.scheduled
                if not count:
                    continue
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
        self._add_entry(step, sequence, sequence.tokens(start, end))
        sequence.scheduled = end
        sampled = end == sequence.length < sequence.stop_at
        plan.work = plan.work.with_chunk(start, count, sampled)
        if sequence.prompt_logprobs is not None and (
            targets := sequence.tokens(start + 1, end + 1)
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
                sequence.tokens(0, sequence.length if sequence.job.sampling.penalised else 0),
                list(sequence.blocks),
            )
        )
        if sequence.copy_from is not None:
            copy = sequence.blocks[sequence.computed // self.block_size]
            step.plan.block_copies.append((sequence.copy_from, copy))
            step.deferred_frees.append((self.pool, [sequence.copy_from]))
            sequence.copy_from = None
