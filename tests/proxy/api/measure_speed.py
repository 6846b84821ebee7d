"""Measures the HTTP side alone, in front of a backend that computes nothing.

PYTHONPATH=tests python tests/proxy/api/measure_speed.py
"""

import asyncio
import functools
import gc
import json
import multiprocessing
import resource
import socket
import statistics
import time

import psutil
import uvicorn

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ApiConfig
from kvrelay.proxy.api.app import create_app
from kvrelay.proxy.backend import Delta, PromptReport

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class Ticking:
    """One token at each read, after giving way to the event loop as a real backend does.

    A `cache_salt` is a number of streams, which start together.
    """

    barrier = staticmethod(functools.cache(asyncio.Barrier))

    def __init__(self, prompts):
        self.reports = [PromptReport()]
        self.generated = 0
        self._left = prompts[0].sampling.max_tokens
        self._pause_s = prompts[0].priority / 1000
        self._streams = int(prompts[0].cache_salt or 0)

    async def read(self):
        if self._streams:
            await self.barrier(self._streams).wait()
            self._streams = 0
        if not self._left:
            return []
        self._left -= 1
        await asyncio.sleep(self._pause_s)
        return [Delta(0, [1000 + self._left], None, None if self._left else "length")]

    def close(self):
        self._left = 0


class Idle:
    """A request's priority stands for the milliseconds between its tokens."""

    max_model_len, healthy, honours_priority, submit = 8192, True, True, Ticking

    async def wait_available(self, *, queues):
        pass


def serve(listener):
    app = create_app(
        ApiConfig(model=resolve_model(MODEL), served_model_names=("m",), api_key="key"), Idle()
    )
    gc.freeze()
    uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=4096)).run([listener])


async def stream(address, path, body):
    """The times at which the request was sent and each part of its answer came, and its events."""
    data = json.dumps({**body, "stream": True}).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: m\r\nauthorization: Bearer key\r\nconnection: close\r\n"
    reader, writer = await asyncio.open_connection(*address)
    times, parts = [time.perf_counter()], []
    writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
    while part := await reader.read(1 << 20):
        parts.append(part)
        if b"data: " in part or b'"error"' in part:
            times.append(time.perf_counter())
    writer.close()
    return times, b"".join(parts).count(b"data: {")


async def measure(address, server):
    await stream(address, CHAT, {**HELLO, "max_tokens": 1})
    for label, path, body, streams, tokens in (
        ("completions", COMPLETIONS, {"prompt": "Hello"}, 256, 500),
        ("chat", CHAT, HELLO, 256, 500),
        ("responses", RESPONSES, {"input": "Hello"}, 256, 500),
        ("messages", MESSAGES, HELLO, 256, 500),
        ("chat with two stop strings", CHAT, {**HELLO, "stop": ["\n\nUser", " END"]}, 256, 500),
        ("chat, a token a second", CHAT, {**HELLO, "priority": 1000}, 2000, 12),
    ):
        before_s = sum(server.cpu_times()[:2])
        body = {**body, "max_output_tokens" if path == RESPONSES else "max_tokens": tokens}
        body["cache_salt"] = str(streams)
        results = await asyncio.gather(*(stream(address, path, body) for _ in range(streams)))
        rate = streams * tokens / (sum(server.cpu_times()[:2]) - before_s)
        assert all(events > 0.9 * tokens for _, events in results)  # stop strings hold a few
        first_end = min(times[-1] for times, _ in results)
        at_once = sum(times[1] < first_end for times, _ in results)
        print(f"{label}: {at_once} of {streams} streams at once, {rate:,.0f} tokens a CPU second")
    text = " the quick brown fox jumps over one dog" * 128  # 1,024 tokens
    for label, path, body in (
        ("ids", COMPLETIONS, {"prompt": list(range(1000, 2024))}),
        ("text", COMPLETIONS, {"prompt": text}),
        ("chat", CHAT, {"messages": [{"role": "user", "content": text}]}),
    ):
        runs = [(await stream(address, path, {**body, "max_tokens": 1}))[0] for _ in range(200)]
        median_ms = statistics.median(times[1] - times[0] for times in runs) * 1000
        print(f"TTFT, 1,024 tokens as {label}: median {median_ms:.1f} ms")
    running = asyncio.create_task(
        stream(address, CHAT, {**HELLO, "priority": 2, "max_tokens": 999})
    )
    refused, _ = await stream(address, COMPLETIONS, {"prompt": "word " * 2**20})
    times = (await running)[0][1:]
    gap_ms = max(map(float.__sub__, times[1:], times)) * 1000
    refused_ms = (refused[1] - refused[0]) * 1000
    print(f"5 MB prompt: refused in {refused_ms:.0f} ms; longest gap beside it {gap_ms:.0f} ms")


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener,))
        server.start()
        try:
            asyncio.run(measure(listener.getsockname(), psutil.Process(server.pid)))
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
