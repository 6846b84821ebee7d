"""A Backend that plays back scripted tokens, and a real HTTP server in front of it."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import uvloop

from kvrelay.common.protocol.request import Logprobs, Sampling
from kvrelay.proxy.backend import Breakdown, Delta, Prompt, PromptReport
from kvrelay.proxy.http.server import HttpServer


@dataclass
class Script:
    """What the next generations do. A choice gives `tokens`, unless `by_index` has its own."""

    tokens: list[int] = field(default_factory=lambda: list(range(40, 80)))
    by_index: dict[int, list[int]] = field(default_factory=dict)
    per_read: int = 1
    cached_tokens: int = 0
    interrupt_at: int | None = None  # once this many tokens are out: raise `failure`, or hang
    failure: Exception | None = None


def scripted_logprobs(token: int, count: int) -> Logprobs:
    """The token has logprob -token / 100, and the likeliest ids are 10, 11 and so on."""
    top_ids = list(range(10, 10 + count))
    return Logprobs(-token / 100, top_ids, [-top_id / 100 for top_id in top_ids])


class FakeGeneration:
    def __init__(self, prompts: list[Prompt], script: Script) -> None:
        self.prompts = prompts
        self.reports = [self._report(prompt, script) for prompt in prompts]
        self.stopped: list[int] = []
        self.lengths: dict[int, int | None] = {}  # of the choices that were stopped
        self.closed = False
        self.generated = 0
        self._script = script
        self._position = 0
        self._open = dict(enumerate(p.sampling for p in prompts for _ in range(p.n)))

    async def read(self) -> list[Delta]:
        if self._open:  # as a real one, it gives its end with no wait
            await asyncio.sleep(0)
        if self._position == self._script.interrupt_at:
            if self._script.failure:
                raise self._script.failure
            await asyncio.Future()
        deltas = [self._delta(index, sampling) for index, sampling in list(self._open.items())]
        self._position += self._script.per_read
        self.generated += sum(len(delta.tokens) for delta in deltas)
        return deltas

    def stop(self, index: int, length: int | None = None) -> None:
        self.stopped.append(index)
        self.lengths[index] = length
        self._open.pop(index, None)

    def close(self) -> None:
        self.closed = True

    def _delta(self, index: int, sampling: Sampling) -> Delta:
        script = self._script.by_index.get(index, self._script.tokens)
        end = min(self._position + self._script.per_read, sampling.max_tokens)
        tokens, finish = script[self._position : end], None
        stops = [i for i, token in enumerate(tokens) if token in sampling.stop_token_ids]
        if stops:
            tokens, finish = tokens[: stops[0] + 1], "stop"
        elif end == sampling.max_tokens <= len(script):
            finish = "length"
        elif end >= len(script):
            finish = "stop"  # as when a grammar is complete
        if finish:
            del self._open[index]
        count = sampling.logprobs
        logprobs = None if count is None else [scripted_logprobs(t, count) for t in tokens]
        return Delta(index, tokens, logprobs, finish)

    @staticmethod
    def _report(prompt: Prompt, script: Script) -> PromptReport:
        report = PromptReport(script.cached_tokens, None, Breakdown(kv_bytes=len(prompt.tokens)))
        if (count := prompt.sampling.prompt_logprobs) is not None:
            report.logprobs = [scripted_logprobs(token, count) for token in prompt.tokens[1:]]
        return report


class FakeBackend:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.script = Script()
        self.generations: list[FakeGeneration] = []
        self.max_model_len = 2048
        self.healthy = True
        self.honours_priority = False
        self.unavailable: Exception | None = None
        self.overloaded: Exception | None = None

    @property
    def prompt(self) -> Prompt:
        """The first prompt of the latest request."""
        return self.generations[-1].prompts[0]

    async def wait_available(self, *, queues) -> None:
        if self.unavailable:
            raise self.unavailable

    def submit(self, prompts: list[Prompt]) -> FakeGeneration:
        if self.overloaded:
            raise self.overloaded
        # Whatever the routes let through must survive the trip to a worker.
        msgspec.msgpack.decode(msgspec.msgpack.encode(prompts), type=list[Prompt])
        self.generations.append(FakeGeneration(prompts, self.script))
        return self.generations[-1]

    async def describe(self) -> dict:
        return {"workers": [{"id": "fake"}]}


def wait_until(condition: Callable[[], object], timeout_s: float = 30) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@contextlib.contextmanager
def serving(app) -> Iterator[str]:
    """Run an app on loopback, and give its URL. `app.server` and `app.loop` are then set."""

    async def serve():
        app.server, app.loop = HttpServer(app, app.supervisor), asyncio.get_running_loop()
        await app.server.serve(listener)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        scheme = "https" if app.supervisor.config.tls else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=uvloop.run, args=[serve()], daemon=True)
        thread.start()
        wait_until(lambda: hasattr(app, "loop"))
        try:
            yield url
        finally:
            with contextlib.suppress(RuntimeError):  # it has stopped already
                app.loop.call_soon_threadsafe(app.server.stop)
            thread.join()
