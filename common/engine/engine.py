"""The engine: schedule, run, apply. Each step is launched before the previous one is read."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from kvrelay.common.engine.admission import Step
from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.masks import LONGEST_FORWARD_S, Masks
from kvrelay.common.engine.scheduler import Scheduler
from kvrelay.common.engine.sequence import Family, Sequence, SequenceHooks, State
from kvrelay.common.engine.step import STEPS_IN_FLIGHT, Runner, StepResult
from kvrelay.common.protocol.messages import Failed, Message, Numbered, Prefilled, Stats, Tokens
from kvrelay.common.protocol.request import NO_TOKEN, Job, Token


class Engine:
    """No method blocks. Other threads call `wake` when `advance` has something to do."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        grammars: Grammars,
        by_priority: bool,
        send: Callable[[Message], None],
        wake: Callable[[], None],
    ) -> None:
        self.scheduler = scheduler
        self._send = send
        self._serials = itertools.count(1)
        self.stats = Stats()
        self.jobs: dict[int, Family] = {}
        self._runner = runner
        self._masks = Masks(grammars, scheduler.pacer.clock)
        grammars.wake = wake
        self._by_priority = by_priority
        self._wake = wake
        self._sampling_due_s = math.inf  # when a step stops waiting for masks
        self._pacer = scheduler.pacer
        self._clock = scheduler.pacer.clock

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not self.jobs and not scheduler.in_flight and scheduler.drafting_since_s is None

    @property
    def waiting(self) -> int:
        scheduler = self.scheduler
        return len(self._masks.compiling) + len(scheduler.waiting) + len(scheduler.receiving)

    @property
    def step_age_s(self) -> float:
        """How long the device has been running its current step."""
        scheduler = self.scheduler
        began_s = self._pacer.began_s if scheduler.in_flight else scheduler.drafting_since_s
        return 0.0 if began_s is None else self._clock() - began_s

    @property
    def due_s(self) -> float:
        """When to call `advance` again, even if nothing has happened."""
        return min(self.scheduler.due_s, self._sampling_due_s, self._masks.due_s)

    def send(self, message: Numbered) -> None:
        """All of the worker's messages to the proxy pass through here."""
        message.serial = next(self._serials)
        self._send(message)

    def add(
        self, job: Job, hooks: SequenceHooks, *, remote: bool = False, prefill_only: bool = False
    ) -> None:
        priority = job.priority if self._by_priority else 0
        if (grammar := job.sampling.grammar) is not None:
            # The cache keeps the text, so that a batch's jobs and rows need no copy each.
            job = replace(job, sampling=replace(job.sampling, grammar=""))
        family = Family(job, job.keys[: len(job.prompt) // self.scheduler.block_size])
        sequence = Sequence(family, job.choice, job.output, priority, hooks, self._clock())
        if job.id in self.jobs or not job.prompt or sequence.max_len > self._runner.max_model_len:
            self.send(Failed(job.id, "the job is empty, a duplicate, or too long for this worker"))
            return
        sequence.remote = sequence.prefill_reported = remote
        sequence.prefill_only = prefill_only
        if prefill_only:
            sequence.stop_at = min(sequence.max_len, sequence.length + 1)
        else:
            sequence.forks = job.forks
        if job.sampling.prompt_logprobs is not None and not remote and not job.output:
            sequence.prompt_logprobs = []
        self.jobs[job.id] = family
        family.choices[job.choice] = sequence
        if grammar is None:
            self.scheduler.add(sequence)
        else:
            self._masks.compile(sequence, grammar)

    def cancel(self, job: int, choice: int | None = None) -> None:
        for sequence in list(self.jobs[job].choices.values()) if job in self.jobs else ():
            if choice in (None, sequence.choice):
                self._end(sequence)

    def resume_received(self, sequence: Sequence, token: int, finished: bool) -> None:
        """Start decoding a sequence whose KV has arrived, from the token its prefill sampled."""
        self.scheduler.start_received(sequence)
        self._fork(sequence)
        sequence.append(token)
        if finished:
            self._end(sequence)
        elif sequence.matcher is not None:
            self._masks.request(sequence, self._pacer.expected_s())

    def apply_ended(self) -> None:
        """Apply the steps and the masks that are ready."""
        while (future := self._oldest_if_ended()) is not None:
            self._apply(future.result())
        if speculator := self.scheduler.speculator:
            drafter_s = speculator.drafter.apply_ended()
            self.stats.drafter_s += drafter_s
            self.stats.busy_s += drafter_s
        self._apply_masks()
        self._masks.flush()

    def advance(self) -> None:
        """Apply what is ready, and launch what can be launched."""
        self.apply_ended()
        self._launch_steps()
        self._pacer.post_demand(
            self.scheduler.paused or self.scheduler.drafting_since_s is not None
        )

    def _oldest_if_ended(self) -> Future[StepResult] | None:
        in_flight = self.scheduler.in_flight
        future = in_flight[0].result if in_flight else None
        return future if future is not None and future.done() else None

    def _launch_steps(self) -> None:
        in_flight = self.scheduler.in_flight
        while True:
            if in_flight and in_flight[-1].result is None and not self._sample(in_flight[-1]):
                break
            self.scheduler.admit_without_prefill()
            if len(in_flight) == STEPS_IN_FLIGHT:
                return
            num_running = len(self.scheduler.running)
            step = self.scheduler.schedule()
            if step is not None:
                self._launch(step)
            elif len(self.scheduler.running) <= num_running:  # otherwise, run the admitted forks
                return
        self.scheduler.admit_without_prefill()

    def _apply_masks(self) -> None:
        ready = []
        for sequence, error in self._masks.take_ready():
            if error:
                self.send(Failed(sequence.job.id, f"the grammar cannot be followed: {error}"))
                self.cancel(sequence.job.id)
            elif sequence.state is State.COMPILING:
                self.scheduler.add(sequence)
            elif sequence.unsent is not None:
                ready.append(sequence)
        ready = [sequence for sequence in ready if sequence.state is not State.ENDED]
        out = []
        for sequence in ready:
            token, sequence.unsent = sequence.unsent, None
            assert token is not None and sequence.matcher is not None
            if sequence.matcher.stopped:
                token.finish = "stop"
            sequence.finished = token.finish is not None
            out.append(token)
        last = [s for s in ready if s.finished or s.length == s.stop_at]
        self._deliver(out, [s for s in last if s.state is State.RUNNING], last)

    def _launch(self, step: Step) -> None:
        plan, work, stats = step.plan, step.plan.work, self.stats
        self._runner.forward(plan)
        stats.steps += 1
        stats.tokens_decoded += plan.first_chunk
        stats.tokens_prefilled += work.prompt_tokens
        stats.tokens_sampled += work.decodes + work.sampled_chunks
        stats.attention_pairs += work.context_tokens + work.attention_pairs
        stats.kv_tokens_read += work.context_tokens
        if work.prompt_tokens:
            stats.kv_tokens_read += sum(plan.starts[work.decodes :]) + work.prompt_tokens

    def _sample(self, step: Step) -> bool:
        """Start sampling, unless a grammar needs a token in flight or a mask that is not late."""
        constrained = {
            sequence: sample  # its last, if it has drafts
            for sample, sequence in enumerate(step.sampled())
            if sequence.matcher is not None and sequence.state is State.RUNNING
        }
        self._sampling_due_s = math.inf
        if any(sequence.samples_in_flight > 1 for sequence in constrained):
            return False
        verifies = {s: verify for s, verify in step.verifies.items() if s in constrained}
        for sequence, verify in verifies.items():
            left_s = min(self._pacer.expected_s(), LONGEST_FORWARD_S) - self.step_age_s
            self._masks.request_for_drafts(sequence, max(0.0, left_s), verify.drafts)
        unmasked = [sequence for sequence in constrained if sequence.mask is None]
        if (due_s := max(map(self._masks.late_at_s, unmasked), default=-math.inf)) > self._clock():
            self._sampling_due_s = due_s
            return False
        for sequence in unmasked:
            self.scheduler.void_sample(step, sequence)
        masks: dict[int, bytes] = {}
        for sequence, sample in constrained.items():
            if sequence.mask is None:
                continue
            if sequence in verifies:
                (sample, *later), drafts = verifies[sequence]
                after = self._masks.after_drafts(sequence, drafts)
                masks.update(zip(later, after, strict=False))
                del drafts[len(after) :]
            masks[sample] = sequence.mask
        step.result = self._runner.sample(step.plan, masks)
        step.result.add_done_callback(lambda _: self._wake())
        return True

    def _apply(self, result: StepResult) -> None:
        step = self.scheduler.retire()
        next_ended = self._oldest_if_ended() is not None
        step_s = self._pacer.ended(self.scheduler.budget, next_ended)
        self.stats.busy_s += step_s

        out: list[Token] = []
        chunks = self._apply_chunks(step, result, out)
        done = [sequence for sequence in chunks if sequence.finished]
        self._settle_verifies(step, result)
        # If the next step is not in flight yet, it is taken to be like this one.
        done += self._apply_samples(step, result, out, self._pacer.expected_s() or step_s)
        self._deliver(out, [sequence for sequence in chunks if sequence.unsent is None], done)

    def _deliver(self, out: list[Token], chunks: list[Sequence], done: list[Sequence]) -> None:
        if out:
            self.send(Tokens(out))
        for sequence in chunks:
            if sequence.state is State.RUNNING:
                sequence.hooks.chunk_done(sequence)
        for sequence in done:
            self._end(sequence)

    def _apply_chunks(self, step: Step, result: StepResult, out: list[Token]) -> list[Sequence]:
        plan = step.plan
        for scoring, scores in zip(plan.scorings, result.scores, strict=True):
            if (so_far := step.sequences[scoring.entry].prompt_logprobs) is not None:
                so_far.extend(scores)
        chunks = []
        for entry in range(plan.first_chunk, len(step.sequences)):
            sequence = step.sequences[entry]
            if sequence.state is not State.RUNNING:
                continue
            chunks.append(sequence)
            sequence.computed = plan.starts[entry] + plan.counts[entry]
            self.scheduler.publish(sequence)
            self.scheduler.share_prompt(sequence)
            if sequence.computed < sequence.length:
                continue
            self._report_prefill(sequence)
            if sequence.max_len > sequence.computed:
                self._fork(sequence)
                continue
            sequence.finished = True
            job = sequence.job
            choices = (job.choice, *(fork.choice for fork in job.forks))
            out += [Token(job.id, choice, 0, NO_TOKEN, "length") for choice in choices]
        return chunks

    def _settle_verifies(self, step: Step, result: StepResult) -> None:
        stats = self.stats
        for sequence, verify in step.verifies.items():
            if sequence.state is State.RUNNING:
                accepted = self.scheduler.settle(step, sequence, result.tokens)
                stats.drafts += 1
                stats.draft_tokens += len(verify.samples) - 1
                stats.tokens_decoded += accepted
                places = itertools.zip_longest(stats.accepted_tokens, [1] * accepted, fillvalue=0)
                stats.accepted_tokens = tuple(map(sum, places))

    def _apply_samples(
        self, step: Step, result: StepResult, out: list[Token], next_step_s: float
    ) -> list[Sequence]:
        """Append the sampled tokens, and return the sequences that this worker is done with."""
        size, running, done = self.scheduler.block_size, State.RUNNING, []
        logprobs = map(result.logprobs.get, itertools.count())
        for sequence, token, logprob in zip(step.sampled(), result.tokens, logprobs, strict=False):
            if sequence.state is not running or sequence in step.unmasked:
                continue
            if not sequence.samples_in_flight:
                continue  # it follows a rejected draft
            sequence.computed = computed = sequence.length
            if not computed % size:
                self.scheduler.publish(sequence)
            sequence.append(token)
            sequence.samples_in_flight -= 1
            position = computed - sequence.prompt_len
            new = Token(sequence.job.id, sequence.choice, position, token, None, logprob)
            if token in sequence.stop_ids:
                new.finish = "stop"
            elif computed + 1 == sequence.max_len:
                new.finish = "length"
            # An accepted draft had a mask after it, so it cannot have completed a grammar.
            drafted = sequence.samples_in_flight and sequence in step.verifies
            if sequence.matcher is not None and new.finish != "stop" and not drafted:
                sequence.unsent = new
                self._masks.request(sequence, next_step_s)
                continue
            if new.finish is not None or computed + 1 == sequence.stop_at:
                sequence.finished = new.finish is not None
                done.append(sequence)
            out.append(new)
        return done

    def _report_prefill(self, sequence: Sequence) -> None:
        if sequence.prefill_reported:
            return
        assert sequence.admitted_s is not None
        queue_s = sequence.admitted_s - sequence.created_s
        prefill_s = self._clock() - sequence.admitted_s
        self.send(
            Prefilled(
                sequence.job.id,
                sequence.cached_tokens,
                queue_s,
                prefill_s,
                sequence.prompt_logprobs,
            )
        )
        sequence.prefill_reported, sequence.prompt_logprobs = True, None

    def _fork(self, source: Sequence) -> None:
        family, priority, now_s = source.family, source.sort_key.priority, self._clock()
        forks = [
            Sequence(family, fork.choice, fork.output, priority, SequenceHooks(), now_s)
            for fork in source.forks
        ]
        source.forks = []
        family.choices.update((fork.choice, fork) for fork in forks)
        self.scheduler.share_prompt(source)
        for fork in forks:
            fork.prefill_reported = True
            if source.matcher is not None:
                self._masks.start(fork, source.matcher.account)
            self.scheduler.add(fork)

    def _end(self, sequence: Sequence) -> None:
        if sequence.state is State.ENDED:
            return
        self._masks.forget(sequence)
        self.scheduler.remove(sequence)
        if not sequence.family.choices:
            del self.jobs[sequence.job.id]
        sequence.hooks.ended(sequence)
