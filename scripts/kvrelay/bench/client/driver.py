"""Plays one load against one server, and records every request."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvrelay.bench.client.requests import RequestFailed
from kvrelay.bench.client.stream import AnswerReader
from kvrelay.bench.client.target import Target, dataset_values
from kvrelay.bench.loads.load import Background, Conversation, Load, PromptSegment, Turn
from kvrelay.bench.loads.prompts import PromptHistory
from kvrelay.bench.results import Record

TICK_S = 0.02
SILENT_IN_A_ROW = 5  # requests, after which the server counts as gone
WARM_UP_TOKENS = 8  # that each background chat has had before the load begins
PREPARED_AHEAD = 512  # conversations: a burst is then not slowed by writing its prompts


class ServerLost(Exception):
    """There is no point in sending the rest of the load."""


@dataclass(slots=True)
class _Prepared:
    number: int
    conversation: Conversation
    history: PromptHistory
    first_body: bytes


class Driver:
    """Runs one load. `records` is complete whenever `run` ends, even by cancellation."""

    def __init__(
        self,
        target: Target,
        load: Load,
        salt: str,
        on_request_end: Callable[[Record], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.records: list[Record] = []
        self.loop_lags_s: list[float] = []
        self.lost: str | None = None
        self._target = target
        self._load = load
        self._salt = salt
        self._on_request_end = on_request_end
        self._clock = clock
        self._began_s = 0.0
        self._silent = 0
        self._cache_numbers = itertools.count()
        self._slots = asyncio.Semaphore(load.max_concurrency or len(load.conversations))
        self._chats: dict[int, AnswerReader] = {}

    async def run(self) -> None:
        upcoming = (self._prepare(n, c) for n, c in enumerate(self._load.conversations))
        ready = deque(itertools.islice(upcoming, PREPARED_AHEAD))
        self._began_s = self._clock()
        try:
            async with asyncio.TaskGroup() as tasks:
                endless = [tasks.create_task(self._watch_loop())]
                if background := self._load.background:
                    for chat in range(background.chats):
                        self._chats[chat] = AnswerReader()
                        endless.append(tasks.create_task(self._chat(chat, background)))
                    await self._until_chats_get(WARM_UP_TOKENS)
                await self._dispatch(ready, upcoming)
                await self._until_chats_get(1)  # which closes the gaps that are open now
                for task in endless:
                    task.cancel()
            for record in self.records:
                if record.status == "cancelled":
                    record.status = "cut"
            self.records = [r for r in self.records if r.status != "cut" or r.chunk_s]
        except* ServerLost as lost:
            first: BaseException = lost
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            self.lost = str(first)

    def _now(self) -> float:
        return round(self._clock() - self._began_s, 6)

    def _prepare(self, number: int, conversation: Conversation) -> _Prepared:
        history = PromptHistory(self._target.style, self._salt)
        body = self._body(history, conversation.turns[0])
        return _Prepared(number, conversation, history, body)

    def _body(self, history: PromptHistory, turn: Turn) -> bytes:
        prompt, temperature = history.add_prompt(turn), self._load.temperature
        values = {}
        if turn.real is not None:
            sampled = bool(prompt.get("temperature", temperature))
            cache = turn.real.lap if self._target.shares_prefixes else next(self._cache_numbers)
            values = dataset_values(turn.real.seed, f"{self._salt} {cache}", sampled=sampled)
        return self._target.body(prompt, turn.output_tokens, temperature, values)

    async def _dispatch(self, ready: deque[_Prepared], upcoming: Iterator[_Prepared]) -> None:
        """An open loop: each start is due at its own time, whatever became of those before."""
        first_s = freed_s = self._now()
        async with asyncio.TaskGroup() as tasks:
            while ready:
                prepared = ready.popleft()
                due_s = first_s + prepared.conversation.start_s
                while (early_s := due_s - self._now()) > 0:  # noqa: ASYNC110 - a timer may fire early
                    await asyncio.sleep(early_s)
                full = self._slots.locked()
                await self._slots.acquire()
                if full:
                    freed_s = self._now()
                tasks.create_task(self._converse(prepared, due_s, max(0.0, freed_s - due_s)))
                await asyncio.sleep(0)  # it is on its way before another prompt is written
                ready.extend(itertools.islice(upcoming, 1))

    async def _converse(self, prepared: _Prepared, due_s: float, held_s: float) -> None:
        history, body = prepared.history, prepared.first_body
        turns = prepared.conversation.turns
        for number, turn in enumerate(turns):
            record = Record(
                conversation=prepared.number,
                turn=number,
                due_s=due_s,
                held_s=held_s,
                asked_input_tokens=history.tokens,
                asked_output_tokens=turn.output_tokens,
                entry=turn.real.place if turn.real else None,
            )
            answer = AnswerReader()
            await self._send(body, record, answer)
            if record.status == "failed" or number + 1 == len(turns):
                break
            history.add_answer(answer, record.output_tokens)
            body = self._body(history, turns[number + 1])
            due_s, held_s = record.ended_s + self._load.think_s, 0.0
            await asyncio.sleep(max(0.0, due_s - self._now()))
        self._slots.release()

    async def _chat(self, chat: int, background: Background) -> None:
        """One stream that is always running: a new request follows each that ends."""
        output_tokens = background.output_tokens
        if self._target.context_tokens is not None:  # half, to leave room for a template
            output_tokens = min(output_tokens, self._target.context_tokens // 2)
        for number in itertools.count():
            turn = Turn(
                (PromptSegment(f"chat {chat}.{number}", background.input_tokens),), output_tokens
            )
            body = self._body(PromptHistory(self._target.style, self._salt), turn)
            record = Record(
                group="background",
                conversation=chat,
                turn=number,
                due_s=self._now(),
                asked_input_tokens=turn.input_tokens,
                asked_output_tokens=output_tokens,
            )
            await self._send(body, record, self._chats[chat])
            if record.status == "failed":
                raise ServerLost(f"a background chat failed: {record.error}")
            self._chats[chat] = AnswerReader()

    async def _until_chats_get(self, tokens: int) -> None:
        goals = [(chat, answer, answer.tokens + tokens) for chat, answer in self._chats.items()]
        for chat, answer, goal in goals:
            # Polled, so that reading a token costs nothing for it.
            while self._chats[chat] is answer and answer.tokens < goal:  # noqa: ASYNC110
                await asyncio.sleep(TICK_S)

    async def _send(self, body: bytes, record: Record, answer: AnswerReader) -> None:
        self.records.append(record)
        record.sent_s = self._now()
        try:
            await self._target.client.stream(self._target.path, body, answer, self._now)
            record.status, self._silent = "completed", 0
        except RequestFailed as error:
            record.status, record.error = "failed", str(error)
            self._silent = self._silent + 1 if error.silent else 0
        finally:
            record.ended_s = self._now()
            answer.fill(record)
        self._on_request_end(record)
        if self._silent >= SILENT_IN_A_ROW:
            raise ServerLost(f"the server is gone ({record.error})")

    async def _watch_loop(self) -> None:
        """Measures the event loop's lag, which is how late a token's arrival may be timed."""
        while True:
            before_s = self._now()
            await asyncio.sleep(TICK_S)
            self.loop_lags_s.append(max(0.0, self._now() - before_s - TICK_S))
