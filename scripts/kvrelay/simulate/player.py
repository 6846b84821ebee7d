"""Plays a load against a virtual cluster, as the benchmark's driver does against a real one."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import msgspec

from kvrelay.bench.client.driver import WARM_UP_TOKENS
from kvrelay.bench.loads.load import Background, Load, Turn
from kvrelay.bench.results import Breakdown, Record
from kvrelay.common.protocol.request import Sampling, Token
from kvrelay.proxy.backend import Prompt, Rejected, Unavailable
from kvrelay.proxy.cluster.generation import ClusterGeneration
from kvrelay.simulate.cluster import VirtualCluster

REQUEST_S = 2e-3  # from the client's sending until the proxy has the prompt


@dataclass(slots=True)
class _Stream:
    record: Record
    generation: ClusterGeneration
    tokens: list[int]  # the proxy's own list of the answer so far
    then: Callable[[list[int]], None]  # is given the answer, which is empty after a failure


class Player:
    """A segment of a prompt is one token id repeated, and so is an answer.

    Block keys are chained, so prompts still share exactly the prefixes that the load says. An
    answer's id is its request's seed, and tells which stream a token belongs to.
    """

    def __init__(self, cluster: VirtualCluster, load: Load) -> None:
        self.records: list[Record] = []
        self.done = False
        self._cluster, self._events, self._load = cluster, cluster.events, load
        self._began_s = self._events.now_s
        self._ids = itertools.count()
        self._segment_ids: dict[str, int] = {}
        self._streams: dict[int, _Stream] = {}
        self._slots = load.max_concurrency or len(load.conversations)
        self._held: deque[tuple[int, float]] = deque()  # a conversation, and when it was due
        self._unfinished = len(load.conversations)
        self._chat_tokens: dict[int, int] = {}  # what each chat must still get before `_resume`
        self._resume = self._start_conversations
        self._failures = 0
        cluster.on_tokens, cluster.on_tick = self._read, self._find_failures
        if load.background is not None:
            for chat in range(load.background.chats):
                self._chat(load.background, chat, 0, [])
        self._wait_for_chats(WARM_UP_TOKENS, self._start_conversations)

    def _now_s(self) -> float:
        return self._events.now_s - self._began_s

    def _wait_for_chats(self, tokens: int, then: Callable[[], None]) -> None:
        chats = self._load.background.chats if self._load.background else 0
        self._chat_tokens, self._resume = dict.fromkeys(range(chats), tokens), then
        if not chats:
            then()

    def _start_conversations(self) -> None:
        for number, conversation in enumerate(self._load.conversations):
            self._events.after(conversation.start_s, self._arrive, number)

    def _arrive(self, number: int) -> None:
        self._held.append((number, self._now_s()))
        self._fill_slots()

    def _fill_slots(self) -> None:
        while self._slots and self._held:
            self._slots -= 1
            number, due_s = self._held.popleft()
            self._take_turn(number, 0, [], due_s)

    def _take_turn(self, number: int, turn: int, history: list[int], due_s: float | None) -> None:
        script, now_s = self._load.conversations[number].turns[turn], self._now_s()
        due_s = now_s if due_s is None else due_s
        record = Record(conversation=number, turn=turn, due_s=due_s, held_s=now_s - due_s)
        prompt = history + self._write(script)
        self._send(record, prompt, script.output_tokens, partial(self._answered, record, prompt))

    def _answered(self, record: Record, prompt: list[int], answer: list[int]) -> None:
        number, turn = record.conversation, record.turn + 1
        if answer and turn < len(self._load.conversations[number].turns):
            history = prompt + answer
            self._events.after(self._load.think_s, self._take_turn, number, turn, history, None)
            return
        self._slots += 1
        self._unfinished -= 1
        self._fill_slots()
        if not self._unfinished:
            self._wait_for_chats(1, self._finish)  # which closes the gaps that are open now

    def _chat(self, background: Background, chat: int, turn: int, answer: list[int]) -> None:
        """One stream that is always running: a new request follows each that ends."""
        if turn and not answer:
            self._finish()
        if self.done:
            return
        record = Record(group="background", conversation=chat, turn=turn, due_s=self._now_s())
        prompt = [next(self._ids)] * background.input_tokens
        output_tokens = min(background.output_tokens, self._cluster.context_tokens // 2)
        self._send(record, prompt, output_tokens, partial(self._chat, background, chat, turn + 1))

    def _write(self, turn: Turn) -> list[int]:
        tokens: list[int] = []
        for segment in turn.segments:
            tokens += [self._segment_ids.setdefault(segment.key, next(self._ids))] * segment.tokens
        return tokens

    def _send(
        self, record: Record, tokens: list[int], wanted: int, then: Callable[[list[int]], None]
    ) -> None:
        record.sent_s = self._now_s()
        record.asked_input_tokens = record.input_tokens = len(tokens)
        record.asked_output_tokens = wanted
        self.records.append(record)
        prompt = Prompt(tokens, Sampling(max_tokens=wanted, seed=next(self._ids)))
        self._events.after(REQUEST_S, self._submit, record, prompt, then)

    def _submit(self, record: Record, prompt: Prompt, then: Callable[[list[int]], None]) -> None:
        if self.done:
            return
        generation = self._cluster.proxy.dispatcher.submit([prompt])
        stream = _Stream(record, generation, generation.choices[0].tokens, then)
        self._streams[prompt.sampling.seed] = stream

    def _read(self, tokens: list[Token]) -> None:
        now_s, streams = self._events.now_s - self._began_s, self._streams
        for token in tokens:
            stream = streams.get(token.token)
            # The proxy drops the tokens of an attempt that it has given up.
            if stream is None or len(stream.tokens) == len(stream.record.chunk_s):
                continue
            stream.record.chunk_s.append(now_s)
            if token.finish is not None:
                stream.record.status = "completed"
                self._close(token.token)
                stream.then(stream.tokens)
            if self._chat_tokens and stream.record.group == "background":
                self._count_chat_token(stream.record.conversation)

    def _count_chat_token(self, chat: int) -> None:
        if (missing := self._chat_tokens.pop(chat, 1) - 1) > 0:
            self._chat_tokens[chat] = missing
        elif not self._chat_tokens:
            self._resume()

    def _find_failures(self) -> None:
        if self._failures == (failures := self._cluster.proxy.counters["requests_failed"]):
            return
        self._failures = failures
        for number, stream in list(self._streams.items()):
            try:
                while stream.generation.take():
                    pass
            except (Rejected, Unavailable) as error:
                stream.record.status, stream.record.error = "failed", str(error)
                self._close(number)
                stream.then([])

    def _close(self, number: int) -> None:
        stream = self._streams.pop(number)
        stream.generation.close()
        record, report = stream.record, stream.generation.reports[0]
        record.ended_s = self._now_s()
        record.output_tokens = len(record.chunk_s)
        record.chunk_tokens = [1] * record.output_tokens
        if record.status == "completed":
            record.cached_tokens = report.cached_tokens
            record.breakdown = msgspec.convert(asdict(report.breakdown), Breakdown)

    def _finish(self) -> None:
        self.done = True
        for number, stream in list(self._streams.items()):
            stream.record.status = "cut" if stream.record.group == "background" else "cancelled"
            self._close(number)
        self.records = [r for r in self.records if r.group == "main" or r.chunk_s or r.error]
        self._cluster.stop()
