"""Measures what abusive clients do to an ordinary stream, to the workers and to the proxy's memory.

Run it as `python -m kvrelay.checks.isolation`. It starts its own cluster, on loopback.
"""

import asyncio
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import psutil
import typer

from kvrelay.bench.report.terminal import Terminal
from kvrelay.checks.abuses import Abuse, abuses, commit, token_ids
from kvrelay.checks.server import Failure, Server, errors_as_one_line, event_times_s, small_model
from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.common.errors import ConfigError
from kvrelay.proxy.http.config import DEFAULT_REQUEST_MEMORY_BYTES

LONGEST_GAP_S = 1.0
MEMORY_CAP = 3  # the proxy's growth, as a multiple of its budget for requests
_COLUMNS = "beside, clients, gap ms, TTFT ms, failed, lost, proxy MiB, they got, "


@dataclass
class Seen:
    """What the ordinary client saw, over streams that it sent one after another."""

    longest_gap_s: float = 0.0
    longest_ttft_s: float = 0.0
    failures: Counter[str] = field(default_factory=Counter)


def _stream_until(port: int, priority: int, over: Connection) -> Seen:
    seen = Seen()
    body = {"prompt": "Once upon a time", "max_tokens": 200, "priority": priority}
    while not over.poll():
        try:
            sent_s, *times_s = event_times_s(port, body | {"ignore_eos": True, "logprobs": 0})
        except Failure as failure:
            seen.failures[str(failure)] += 1
            continue
        seen.longest_ttft_s = max(seen.longest_ttft_s, times_s[0] - sent_s)
        seen.longest_gap_s = max([seen.longest_gap_s, *(b - a for a, b in pairwise(times_s))])
    return seen


def _peak_bytes(pid: int, over: Connection) -> int:
    process = psutil.Process(pid)
    peak = process.memory_info().rss
    while not over.poll(0.02):
        peak = max(peak, process.memory_info().rss)
    return peak


async def _abuse(server: Server, abuse: Abuse, data: list[bytes], seconds: float) -> Counter[str]:
    read_after_s = 0.0 if abuse.reads else 0.9 * seconds
    decoder = server.workers()["decode"]
    descriptors = asyncio.Semaphore(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100)

    async def client(sent: bytes) -> str:
        async with descriptors:
            return await commit(server.port, sent, read_after_s)

    clients = [asyncio.create_task(client(one)) for one in data]
    if abuse.kills_decoder:
        await asyncio.to_thread(server.wait, lambda: _most_running(server) > 64, "fork")
        decoder.kill()
    ended, still_open = await asyncio.wait(clients, timeout=seconds)
    for task in still_open:
        task.cancel()
    return Counter([*(task.result() for task in ended), *["still open"] * len(still_open)])


def _most_running(server: Server) -> int:
    return max(int(worker["running"]) for worker in server.get("/cluster")["workers"])


def _row(server: Server, abuse: Abuse, size: int, seconds: float, idle_bytes: int) -> list[str]:
    data = [abuse.data(number) for number in range(size * abuse.clients)]
    lost = -server.get("/cluster")["counters"]["workers_lost"] - abuse.kills_decoder
    over, end = multiprocessing.Pipe()
    with ProcessPoolExecutor(2) as apart:  # so that the abusers' own work delays neither
        ordinary = apart.submit(_stream_until, server.port, -100 * (abuse.policy != "fcfs"), over)
        peak = apart.submit(_peak_bytes, server.proxy().pid, over)
        try:
            endings = asyncio.run(_abuse(server, abuse, data, seconds))
            time.sleep(1)  # their hang-ups are work too
        finally:
            end.send_bytes(b"")
    server.wait(lambda: len(server.workers()) == 2 and not _most_running(server), "settle")
    lost += server.get("/cluster")["counters"]["workers_lost"]
    seen, grown_bytes = ordinary.result(), peak.result() - idle_bytes
    within = grown_bytes < MEMORY_CAP * DEFAULT_REQUEST_MEMORY_BYTES
    met = within and seen.longest_gap_s < LONGEST_GAP_S and not lost and not seen.failures
    return [
        abuse.what,
        f"{len(data):,}",
        *(f"{1000 * longest_s:,.0f}" for longest_s in (seen.longest_gap_s, seen.longest_ttft_s)),
        _counts(seen.failures) or "0",
        str(lost),
        f"+{grown_bytes / 2**20:.0f}",
        _counts(endings),
        "" if met else "missed",
    ]


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{what} x{count:,}" for what, count in counts.most_common())


def main(
    model: Annotated[str, typer.Argument(help="Only its tokenizer is used.")] = DEFAULT_MODEL,
    only: Annotated[list[str] | None, typer.Option(help="Run only this abuse.")] = None,
    size: Annotated[
        list[int] | None, typer.Option(min=1, help="Times the usual clients. Default: 1 and 10.")
    ] = None,
    seconds: Annotated[
        float,
        typer.Option(min=1, help="The longest that an abuse runs. --client-timeout is a third."),
    ] = 20.0,
) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    long_prompt, rows = token_ids(100_000), []
    known = abuses(long_prompt)
    with errors_as_one_line(), tempfile.TemporaryDirectory() as folder:
        if unknown := set(only or ()) - known.keys():
            raise ConfigError(f"--only takes {', '.join(known)}, not {min(unknown)!r}")
        flags = [*small_model(model, Path(folder)), f"--client-timeout={seconds / 3}"]
        chosen = [known[name] for name in only or known]
        for policy in dict.fromkeys(abuse.policy for abuse in chosen):
            with Server(*flags, f"--scheduling-policy={policy}") as server:
                idle_bytes = server.proxy().memory_info().rss
                for abuse in (abuse for abuse in chosen if abuse.policy == policy):
                    if abuse.warm_up:
                        event_times_s(server.port, {"prompt": long_prompt, "max_tokens": 3})
                    rows += [_row(server, abuse, n, seconds, idle_bytes) for n in size or (1, 10)]
    print(f"The idle proxy has {idle_bytes / 2**20:.0f} MiB. Gap and TTFT are the longest.")
    Terminal().table(_COLUMNS.split(", "), rows)


if __name__ == "__main__":
    typer.run(main)
