"""The engine: schedule, run, apply. Each step is launched before the previous one is read."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future

from llguidance import LLMatcher

from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.scheduler import Scheduler, Step
from kvrelay.common.engine.sequence import Sequence, SequenceHooks, State
from kvrelay.common.engine.step import Runner, StepResult
from kvrelay.common.protocol.messages import Failed, Message, Numbered, Prefilled, Stats, Tokens
from kvrelay.common.protocol.request import NO_TOKEN, FinishReason, Job, Token

STEPS_IN_FLIGHT = 2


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
        self.jobs: dict[int, dict[int, Sequence]] = {}  # by job, then by choice
        self._runner = runner
        self._grammars = grammars
        self._by_priority = by_priority
        self._wake = wake
        self._compiling: dict[Sequence, Future[LLMatcher]] = {}
        self._pacer = scheduler.pacer
        self._clock = scheduler.pacer.clock

    @property
    def idle(self) -> bool:
        return not self.jobs and not self.scheduler.in_flight

    @property
    def waiting(self) -> int:
        return len(self._compiling) + len(self.scheduler.waiting) + len(self.scheduler.receiving)

    @property
    def step_age_s(self) -> float:
        """How long the device has been running its current step."""
        return self._clock() - self._pacer.began_s if self.scheduler.in_flight else 0.0

    @property
    def due_s(self) -> float:
        """When to call `advance` again, even if nothing has happened."""
        return self.scheduler.due_s

    def send(self, message: Numbered) -> None:
        """All of the worker's messages to the proxy pass through here."""
        message.serial = next(self._serials)
        self._send(message)

    def add(
        self, job: Job, hooks: SequenceHooks, *, remote: bool = False, prefill_only: bool = False
    ) -> None:
        priority = job.priority if self._by_priority else 0
        sequence = Sequence(job, job.choice, priority, hooks, self._clock())
        if job.id in self.jobs or not job.prompt or sequence.max_len > self._runner.max_model_len:
            self.send(Failed(job.id, "the job is empty, a duplicate, or too long for this worker"))
            return
        sequence.remote = sequence.prefill_reported = remote
        if prefill_only:
            sequence.stop_at = min(sequence.max_len, len(sequence.tokens) + 1)
        else:
            sequence.forks = job.forks
        if job.sampling.prompt_logprobs is not None and not remote and not job.output:
            sequence.prompt_logprobs = []
        self.jobs[job.id] = {job.choice: sequence}
        if job.sampling.grammar is None:
            self.scheduler.enqueue(sequence)
            return
        sequence.state = State.COMPILING
        self._compiling[sequence] = self._grammars.compile(job.sampling.grammar, job.output)
        self._compiling[sequence].add_done_callback(lambda _: self._wake())

    def cancel(self, job: int, choice: int | None = None) -> None:
        for sequence in list(self.jobs.get(job, {}).values()):
            if choice in (None, sequence.choice):
                self._end(sequence)

    def resume_received(self, sequence: Sequence, token: int, finished: bool) -> None:
        """Start decoding a sequence whose KV has arrived, from the token its prefill sampled."""
        self.scheduler.start_received(sequence)
        self._fork(sequence)
        sequence.tokens.append(token)
        if finished:
            self._end(sequence)
        elif sequence.matcher is not None:
            sequence.matcher.consume_token(token)

    def apply_ended(self) -> None:
        while (future := self._oldest_if_ended()) is not None:
            self._apply(future.result())

    def advance(self) -> None:
        """Apply the steps that have ended, and launch what can be launched."""
        self.apply_ended()
        if self._compiling:
            self._collect_grammars()
        self._launch_steps()
        self._pacer.post_demand(self.scheduler.paused)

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

    def _collect_grammars(self) -> None:
        for sequence in [s for s, future in self._compiling.items() if future.done()]:
            matcher = self._compiling.pop(sequence).result()
            if matcher.is_error():
                self._fail(sequence, matcher)
                continue
            sequence.matcher = matcher
            if sequence.forks:
                sequence.fork_matcher = matcher.deep_copy()
            self.scheduler.enqueue(sequence)

    def _launch(self, step: Step) -> None:
        plan, work, stats = step.plan, step.plan.work, self.stats
        self._runner.forward(plan)
        stats.steps += 1
        stats.tokens_decoded += work.decodes
        stats.tokens_prefilled += work.prompt_tokens
        stats.tokens_sampled += work.decodes + work.sampled_chunks
        stats.attention_pairs += work.context_tokens + work.attention_pairs
        stats.kv_tokens_read += work.context_tokens
        if work.prompt_tokens:
            stats.kv_tokens_read += sum(plan.starts[work.decodes :]) + work.prompt_tokens

    def _sample(self, step: Step) -> bool:
        """Start sampling, unless a grammar needs a token that is still in flight."""
        constrained = [
            (sample, sequence, sequence.matcher)
            for sample, sequence in enumerate(step.sampled())
            if sequence.matcher is not None and sequence.state is State.RUNNING
        ]
        if any(sequence.samples_in_flight > 1 for _, sequence, _ in constrained):
            return False
        masks = {}
        for sample, sequence, matcher in constrained:
            masks[sample] = matcher.compute_bitmask()
            if matcher.is_error():
                self._fail(sequence, matcher)
        step.result = self._runner.sample(step.plan, masks)
        step.result.add_done_callback(lambda _: self._wake())
        return True

    def _apply(self, result: StepResult) -> None:
        step = self.scheduler.retire()
        next_ended = self._oldest_if_ended() is not None
        self.stats.busy_s += self._pacer.ended(self.scheduler.budget, next_ended)

        out: list[Token] = []
        chunks = self._apply_chunks(step, result, out)
        done = [sequence for sequence in chunks if sequence.finished]
        done += self._apply_samples(step, result, out)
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
        for entry in range(plan.num_decodes, len(step.sequences)):
            sequence = step.sequences[entry]
            if sequence.state is not State.RUNNING:
                continue
            chunks.append(sequence)
            sequence.computed = plan.starts[entry] + plan.counts[entry]
            self.scheduler.publish(sequence)
            if sequence.computed < len(sequence.tokens):
                continue
            self._report_prefill(sequence)
            if sequence.max_len > sequence.computed:
                self._fork(sequence)
                continue
            sequence.finished = True
            job = sequence.job
            out += [Token(job.id, c, 0, NO_TOKEN, "length") for c in (job.choice, *job.forks)]
        return chunks

    def _apply_samples(self, step: Step, result: StepResult, out: list[Token]) -> list[Sequence]:
        """Append the sampled tokens, and return the sequences that this worker is done with."""
        size, running, done = self.scheduler.block_size, State.RUNNING, []
        logprobs = map(result.logprobs.get, itertools.count())
        for sequence, token, logprob in zip(step.sampled(), result.tokens, logprobs, strict=False):
            if sequence.state is not running:
                continue
            tokens = sequence.tokens
            sequence.computed = computed = len(tokens)
            if not computed % size:
                self.scheduler.publish(sequence)
            tokens.append(token)
            sequence.samples_in_flight -= 1
            finish = None
            last_here = computed + 1 == sequence.stop_at
            if last_here or token in sequence.stop_ids or sequence.matcher is not None:
                finish = self._finish_reason(sequence, token)
                if sequence.state is not running:
                    continue
                sequence.finished = finish is not None
                if last_here or sequence.finished:
                    done.append(sequence)
            position = computed - sequence.prompt_len
            out.append(Token(sequence.job.id, sequence.choice, position, token, finish, logprob))
        return done

    def _finish_reason(self, sequence: Sequence, token: int) -> FinishReason | None:
        if token in sequence.stop_ids:
            return "stop"
        if (matcher := sequence.matcher) is not None:
            if not matcher.consume_token(token):
                self._fail(sequence, matcher)
            elif matcher.is_stopped():
                return "stop"
        return "length" if len(sequence.tokens) == sequence.max_len else None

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
        for choice in source.forks:
            fork = Sequence(source.job, choice, source.sort_key[0], SequenceHooks(), self._clock())
            fork.prefill_reported = True
            if source.fork_matcher is not None:
                fork.matcher = source.fork_matcher.deep_copy()
            self.jobs[source.job.id][choice] = fork
            self.scheduler.share_prompt(source, fork)
            self.scheduler.enqueue(fork)
        source.forks, source.fork_matcher = [], None

    def _fail(self, sequence: Sequence, matcher: LLMatcher) -> None:
        reason = matcher.get_error().partition("\n")[0]
        self.send(Failed(sequence.job.id, f"the grammar cannot be followed: {reason}"))
        self.cancel(sequence.job.id)

    def _end(self, sequence: Sequence) -> None:
        if sequence.state is State.ENDED:
            return
        if (compiling := self._compiling.pop(sequence, None)) is not None:
            compiling.cancel()
        self.scheduler.remove(sequence)
        choices = self.jobs[sequence.job.id]
        del choices[sequence.choice]
        if not choices:
            del self.jobs[sequence.job.id]
        sequence.hooks.ended(sequence)
