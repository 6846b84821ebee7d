"""One attempt to serve some of a prompt's choices, from dispatch to its end on the workers."""

import enum
from dataclasses import dataclass

from msgspec.structs import replace

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.request import Fork, Job
from kvrelay.proxy.backend import PhaseTime
from kvrelay.proxy.cluster.generation import Choice, PromptState
from kvrelay.proxy.cluster.route import Route
from kvrelay.proxy.logprob_rows import LogprobRows

MAX_PHASES = 320  # recorded for one prompt


class Phase(enum.Enum):
    RESERVING = "reserve"
    PREFILLING = "prefill"
    TRANSFERRING = "transfer"  # prefilled, with KV still on its way
    DECODING = "decode"


@dataclass(eq=False, slots=True)
class Task:
    """A prompt's unfinished choices, which share a prefill. The first has the least output."""

    prompt_state: PromptState
    choices: list[Choice]
    queued_s: float
    no_worker_s: float = 0.0  # how long no worker could have served it
    tries: int = 0  # consecutive failed attempts that made little progress
    strikes: int = 0  # of those, the ones whose worker this request may have crashed

    def job(self, job_id: int, keys: list[bytes]) -> Job:
        prompt, (lead, *forks) = self.prompt_state.prompt, self.choices
        sampling = prompt.sampling
        if self.prompt_state.prefilled:
            sampling = replace(sampling, prompt_logprobs=None)
        return Job(
            id=job_id,
            prompt=prompt.tokens,
            sampling=sampling,
            choice=lead.number,
            output=list(lead.tokens),
            forks=[Fork(fork.number, list(fork.tokens)) for fork in forks],
            priority=prompt.priority,
            request=self.prompt_state.request,
            arrival=self.prompt_state.arrival,
            cache_salt=prompt.cache_salt,
            keys=keys,
        )


class Attempt:
    """Sends a job to its route's workers, and updates their load and the prompt's breakdown."""

    def __init__(self, task: Task, job: Job, route: Route, now_s: float) -> None:
        self.task = task
        self.job = job
        self.route = route
        self.choices = {choice.number: choice for choice in task.choices}  # unfinished
        self.phase = Phase.PREFILLING if route.link is None else Phase.RESERVING
        self.delivered = False
        self._phase_began_s = now_s
        self._breakdown = task.prompt_state.report.breakdown
        self._number = self._breakdown.attempts + 1
        self._began_with = {choice: len(choice.tokens) for choice in task.choices}

    @property
    def progress(self) -> int:
        """The most tokens that one of its choices has gained."""
        return max(len(choice.tokens) - count for choice, count in self._began_with.items())

    def phase_age_s(self, now_s: float) -> float:
        return now_s - self._phase_began_s

    def start(self) -> None:
        route, breakdown = self.route, self._breakdown
        for choice in self.task.choices:
            choice.job = self.job.id
        for worker in (route.prefiller, route.decoder):
            worker.add_job(self.job)
            breakdown.workers = [*(w for w in breakdown.workers if w != worker.id), worker.id]
        route.prefiller.add_prefill(self.job, route.prefill, self._phase_began_s)
        route.decoder.count_decoding(self.job, 1)
        breakdown.attempts += 1
        breakdown.queue_ms += 1000 * (self._phase_began_s - self.task.queued_s)
        self._record("queue", None, self.task.queued_s, self._phase_began_s)
        message = m.Serve(self.job) if route.link is None else m.Reserve(self.job)
        self.delivered = route.decoder.send(message)

    def granted(self, message: m.Granted, now_s: float) -> None:
        if self.phase is Phase.RESERVING and self.route.link is not None:
            self._enter(Phase.PREFILLING, now_s)
            prefill = m.Prefill(self.job, self.route.link.id, message.have, message.have_bounded)
            self.delivered = self.route.prefiller.send(prefill)

    def prefilled(self, message: m.Prefilled, now_s: float) -> None:
        if self.phase is not Phase.PREFILLING:
            return
        prompt_state = self.task.prompt_state
        if not prompt_state.prefilled:
            prompt_state.prefilled = True
            prompt_state.report.cached_tokens = message.cached_tokens
            if message.prompt_logprobs is not None:
                prompt_state.report.logprobs = LogprobRows(message.prompt_logprobs)
        self._breakdown.queue_ms += 1000 * message.queue_s
        self._breakdown.prefill_ms += 1000 * message.prefill_s
        self.route.prefiller.remove_prefill(self.job, self.route.prefill, now_s)
        if self.route.link is None:
            self._start_decoding(now_s)
        else:
            self._enter(Phase.TRANSFERRING, now_s)

    def arrived(self, message: m.Arrived, now_s: float) -> None:
        if self.phase is Phase.TRANSFERRING:
            self._breakdown.transfer_ms += 1000 * message.transfer_s
            self._breakdown.kv_bytes += message.kv_bytes
            self.route.prefiller.remove_job(self.job)
            self._start_decoding(now_s)

    def drop(self, choice: Choice) -> None:
        """Stop one choice. Until its forks exist, the worker is not told, as they need its KV."""
        del self.choices[choice.number]
        if self.phase is Phase.DECODING and choice.finish is None:
            self.route.decoder.send(m.Cancel(self.job.id, choice.number))

    def end(self, now_s: float, *, interrupted: bool = False) -> None:
        route, cancel = self.route, m.Cancel(self.job.id)
        if self.choices or self.phase is not Phase.DECODING:
            route.decoder.send(cancel)
        if route.link is not None and self.phase is Phase.PREFILLING:
            route.prefiller.send(cancel)
        if self.phase in (Phase.RESERVING, Phase.PREFILLING):
            route.prefiller.remove_prefill(self.job, route.prefill, now_s)
        route.decoder.count_decoding(self.job, -1)
        for worker in (route.prefiller, route.decoder):
            worker.remove_job(self.job)
        for choice in self.task.choices:
            choice.job = None
        self._enter(self.phase, now_s, interrupted)

    def _start_decoding(self, now_s: float) -> None:
        self._enter(Phase.DECODING, now_s)
        for choice in self.task.choices:
            if choice.ended and choice.finish is None:
                self.route.decoder.send(m.Cancel(self.job.id, choice.number))

    def _enter(self, phase: Phase, now_s: float, interrupted: bool = False) -> None:
        worker = self.route.prefiller if self.phase is Phase.PREFILLING else self.route.decoder
        self._record(self.phase.value, worker.id, self._phase_began_s, now_s, interrupted)
        spent_ms = 1000 * (now_s - self._phase_began_s)
        if self.phase is Phase.RESERVING:
            self._breakdown.decode_wait_ms += spent_ms
        elif self.phase is Phase.TRANSFERRING:
            self._breakdown.transfer_exposed_ms += spent_ms
        elif self.phase is Phase.DECODING:
            self._breakdown.decode_ms += spent_ms
        self.phase, self._phase_began_s = phase, now_s

    def _record(
        self, name: str, worker: str | None, start_s: float, end_s: float, interrupted: bool = False
    ) -> None:
        if len(phases := self.task.prompt_state.report.phases) < MAX_PHASES:
            phases.append(PhaseTime(name, self._number, worker, start_s, end_s, interrupted))
