"""A real proxy, links and two null workers, and the cheapest client that can load them."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import psutil

from kvrelay.bench.client.requests import Address, Client, RequestFailed
from kvrelay.common.config import ModelInfo, Role
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.leader import WorkerSpec

_EVENT = b"data: {"


class Pace(msgspec.Struct, frozen=True):
    step_s: float  # that a decode step pretends to take
    unpaced_batch_size: int | None = None  # a batch of this size takes no time at all


class EventCounter(asyncio.Protocol):
    """Counts a streamed completion's events without parsing them."""

    def __init__(self, body: dict[str, Any]) -> None:
        payload = json.dumps({"stream": True, "ignore_eos": True, **body}).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        self._request = f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload
        self._sent_s = 0.0
        self.events = 0
        self.breakdown: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._kept = b"" if body.get("return_breakdown") else None
        self.ttft_s: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self.transport = transport
        self._sent_s = time.perf_counter()
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.events += data.count(_EVENT)
        if not self.ttft_s.done():
            if b'"error"' in data:
                self.ttft_s.set_exception(ConfigError(f"a request failed: {data[-300:]!r}"))
            elif self.events:
                self.ttft_s.set_result(time.perf_counter() - self._sent_s)
        if self._kept is not None:
            self._kept += data
            if found := re.search(rb'"breakdown":\[(\{.*?\})\]', self._kept):
                self._kept = None
                self.breakdown.set_result(json.loads(found[1]))


@dataclass
class NullCluster:
    port: int
    client: Client
    processes: dict[str, psutil.Process]  # "proxy", "prefill" and "decode"

    async def open(self, body: dict[str, Any]) -> EventCounter:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: EventCounter(body), "127.0.0.1", self.port))[1]

    async def decode_worker(self) -> dict[str, Any]:
        workers: list[dict[str, Any]] = (await self.client.get("/cluster"))["workers"]
        return next(worker for worker in workers if worker["role"] == "decode")

    def cpu_s(self, name: str) -> float:
        times = self.processes[name].cpu_times()
        return times.user + times.system

    def resident_mb(self, name: str) -> float:
        return self.processes[name].memory_info().rss / 1e6


@contextlib.asynccontextmanager
async def null_cluster(
    model: ModelInfo, engine: EngineOptions, pace: Pace
) -> AsyncIterator[NullCluster]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with contextlib.AsyncExitStack() as stack:
        join = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/control"
        flags = f"--load-format=dummy --port={port} --prefill=1 --decode=1 --max-requests=100000"
        proxy = ["kvrelay", "proxy", model.name, f"--listen={join}", *flags.split()]
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
        started = {"proxy": _start(stack, proxy, b"", log)}
        roles: tuple[Role, ...] = ("prefill", "decode")
        for role in roles:
            spec = WorkerSpec(
                model=model, role=role, place=Place("cpu"), engine=engine, worker=WorkerOptions(),
                join=join, secret=None,
            )  # fmt: skip
            command = ["kvrelay.checks.null_worker", msgspec.json.encode(pace).decode()]
            started[role] = _start(stack, command, msgspec.json.encode(spec), log)
        client = Client(Address(f"http://127.0.0.1:{port}"), 30.0)
        stack.push_async_callback(client.aclose)
        while not await _healthy(client):
            if any(process.poll() is not None for process in started.values()):
                log.seek(0)
                said = log.read()[-600:].decode(errors="replace")
                raise ConfigError(f"the null cluster did not start: {said}")
            await asyncio.sleep(0.2)
        yield NullCluster(port, client, {n: psutil.Process(p.pid) for n, p in started.items()})


def _start(
    stack: contextlib.AsyncExitStack, command: list[str], settings: bytes, log: IO[bytes]
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", *command], stdin=subprocess.PIPE, stdout=log, stderr=log
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(settings)
    return process


async def _healthy(client: Client) -> bool:
    try:
        await client.get("/health")
    except RequestFailed:
        return False
    return True
