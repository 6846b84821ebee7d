"""Sends mixed requests while workers are killed, and shows whether anything grows.

Run it as `python -m kvrelay.checks.soak`. It starts its own cluster, on loopback.
"""

import contextlib
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import psutil
import typer

from kvrelay.bench.report.terminal import Terminal
from kvrelay.checks.abuses import token_ids
from kvrelay.checks.server import (
    Failure,
    Server,
    errors_as_one_line,
    event_times_s,
    request,
    small_model,
)
from kvrelay.common.config import DEFAULT_MODEL

CLIENTS = 4
PAUSE_S = 0.2  # a client's mean, which leaves the cores for restarting workers
_KINDS = ("stream", "chat", "batch", "logprobs", "schema", "hang-up", "refused", "scrape")

Series = dict[tuple[str, str], list[float]]  # by process and measure


def _send(port: int, kind: str, dice: random.Random) -> None:
    prompt = token_ids(dice.randint(1, 2000), dice.randrange(50))
    body: dict[str, object] = {"prompt": prompt, "max_tokens": dice.randint(1, 100)}
    match kind:
        case "stream":
            event_times_s(port, body)
            return
        case "chat":
            messages = [{"role": "user", "content": str(prompt[:200])}]
            event_times_s(port, body | {"messages": messages}, "/v1/chat/completions")
            return
        case "batch":
            body |= {"prompt": [prompt, prompt[:9]], "n": 4}
        case "logprobs":
            body |= {"prompt": prompt[:50], "logprobs": 5, "echo": True}
        case "schema":
            body |= {"guided_json": {"enum": ["yes", "no", dice.randrange(10**9)]}}
        case "hang-up":
            body |= {"stream": True, "max_tokens": 5000, "ignore_eos": True}
        case "refused":
            try:
                event_times_s(port, body | {"n": 0, "user": "a" * 1_000_000})
            except Failure as failure:
                if str(failure) == "HTTP 400":
                    return
                raise
            raise Failure("a bad request was served")
    asked = ("/metrics", None) if kind == "scrape" else ("/v1/completions", body)
    with request(port, *asked) as response:
        response.read(500 if kind == "hang-up" else None)


def _client(port: int, seed: int, over: threading.Event) -> Counter[str]:
    dice, endings = random.Random(seed), Counter[str]()
    while not over.wait(dice.expovariate(1 / PAUSE_S)):
        try:
            _send(port, kind := dice.choice(_KINDS), dice)
            endings["as expected"] += 1
        except Failure as failure:
            endings[f"{kind} failed: {failure}"] += 1
    return endings


def _sample(series: Series, name: str, processes: list[psutil.Process]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        series[name, "MiB"].append(sum(p.memory_info().rss for p in processes) / 2**20)
        series[name, "threads"].append(sum(p.num_threads() for p in processes))
        series[name, "descriptors"].append(sum(p.num_fds() for p in processes))


def _kill_and_sample(server: Server, temporary: Path, restarts: int, seconds: float) -> Series:
    """Each role's worker outlives half of the restarts, so that its own growth shows too."""
    series: Series = defaultdict(list)
    began_s = time.monotonic()
    for restart in range(restarts):
        victim, survivor = ("decode", "prefill")[:: 1 if restart < restarts / 2 else -1]
        (old := server.workers()[victim]).kill()
        server.wait(lambda: server.workers().get(victim, old) != old, "recover")  # noqa: B023
        time.sleep(max(0.0, began_s + seconds * (restart + 1) / restarts - time.monotonic()))
        _sample(series, "launcher", [psutil.Process(server.process.pid)])
        _sample(series, "proxy", [server.proxy()])
        _sample(series, "grammar checker", server.proxy().children())
        _sample(series, f"{survivor} worker", [server.workers()[survivor]])
        series["host", "temporary files"].append(len(list(temporary.rglob("*"))))
        series["host", "files in /dev/shm"].append(len(os.listdir("/dev/shm")))
    return series


def _fifths(values: list[float]) -> list[str]:
    bounds = [len(values) * fifth // 5 for fifth in range(6)]
    return [f"{statistics.median(values[bounds[i] : bounds[i + 1]]):.0f}" for i in range(5)]


def main(
    model: Annotated[str, typer.Argument(help="Only its tokenizer is used.")] = DEFAULT_MODEL,
    minutes: Annotated[float, typer.Option(min=0, help="The least time that it runs.")] = 20.0,
    restarts: Annotated[int, typer.Option(min=10, help="Workers to kill.")] = 100,
) -> None:
    began_s, over = time.monotonic(), threading.Event()
    with errors_as_one_line(), tempfile.TemporaryDirectory() as folder:
        (temporary := Path(folder, "tmp")).mkdir()
        flags = [*small_model(model, Path(folder)), "--num-blocks=1024"]  # so the pool fills early
        with Server(*flags, env={"TMPDIR": str(temporary)}) as server:
            with ThreadPoolExecutor(CLIENTS) as threads:
                clients = [threads.submit(_client, server.port, i, over) for i in range(CLIENTS)]
                try:
                    series = _kill_and_sample(server, temporary, restarts, 60 * minutes)
                finally:
                    over.set()
            counters = server.get("/cluster")["counters"]
            tracebacks = server.log.count("Traceback")
    endings = sum((client.result() for client in clients), Counter[str]())
    print(f"{(time.monotonic() - began_s) / 60:.1f} minutes. Requests: {dict(endings)}.")
    print(f"{counters['workers_lost']} workers lost, {counters['failovers']} failovers.")
    print(f"{tracebacks} tracebacks in the log. Medians of each fifth of the samples:")
    rows = [[*key, *_fifths(values)] for key, values in sorted(series.items())]
    Terminal().table(["", "", "1st", "2nd", "3rd", "4th", "5th"], rows)


if __name__ == "__main__":
    typer.run(main)
