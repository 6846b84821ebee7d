"""Replaces two clusters behind HAProxy, one after the other, and counts the requests that fail.

Run it as `python -m kvrelay.checks.upgrade`, with `haproxy` installed. All of it is on loopback.
"""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.bench.served import free_port
from kvrelay.checks.server import Failure, Server, errors_as_one_line, event_times_s, request
from kvrelay.common.config import DEFAULT_MODEL
from kvrelay.common.errors import ConfigError

SETTLE_S = 5.0  # of load on both clusters, before and after each replacement


def _client(port: int, number: int, over: threading.Event) -> Counter[str]:
    """Clients differ in the length of their answers, and every other one streams."""
    body = {"model": "model", "prompt": "Once upon a time", "ignore_eos": True}
    body["max_tokens"] = 4 + 16 * number
    endings = Counter[str]()
    while not over.is_set():
        try:
            if number % 2:
                event_times_s(port, body)
            else:
                with request(port, "/v1/completions", body) as response:
                    response.read()
            endings["completed"] += 1
        except Failure as failure:
            endings[f"failed: {failure}"] += 1
            time.sleep(0.1)
    return endings


def main(
    old: Annotated[str, typer.Argument(help="The model that is served first.")] = DEFAULT_MODEL,
    new: Annotated[str | None, typer.Argument(help="Its successor. Default: the same.")] = None,
    config: Annotated[Path, typer.Option(help="HAProxy's.")] = Path("scripts/haproxy.cfg"),
    clients: Annotated[int, typer.Option(min=1, help="Each has one request open.")] = 8,
    shutdown_delay: Annotated[float, typer.Option(min=0, help="The clusters' flag.")] = 5.0,
) -> None:
    flags = ["--served-model-name=model", f"--shutdown-delay={shutdown_delay}", "--device=cpu"]
    over, front = threading.Event(), free_port()
    with errors_as_one_line(), contextlib.ExitStack() as stack:
        if shutil.which("haproxy") is None or not config.is_file():
            raise ConfigError(f"this needs haproxy on the PATH, and the file {config}")
        clusters = {name: stack.enter_context(Server(old, *flags)) for name in ("BLUE", "GREEN")}
        ports = {"FRONT": front, **{name: server.port for name, server in clusters.items()}}
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        balancer = subprocess.Popen(["haproxy", "-db", "-f", config], env=os.environ | addresses)
        stack.enter_context(balancer)
        stack.callback(balancer.kill)
        time.sleep(1)
        threads = stack.enter_context(ThreadPoolExecutor(clients))
        loads = [threads.submit(_client, front, number, over) for number in range(clients)]
        try:
            for name, server in clusters.items():
                time.sleep(SETTLE_S)
                stopped_s = time.monotonic()
                server.process.terminate()
                status, took_s = server.process.wait(), time.monotonic() - stopped_s
                print(f"{name} exited with status {status} after {took_s:.1f} s", flush=True)
                clusters[name] = stack.enter_context(Server(new or old, *flags, port=server.port))
            time.sleep(SETTLE_S)
        finally:
            over.set()
        endings = sum((load.result() for load in loads), Counter[str]())
        served = [server.get("/cluster")["counters"]["requests"] for server in clusters.values()]
    print(f"Requests: {dict(endings)}. The new clusters served {served[0]} and {served[1]}.")
    raise typer.Exit(int(endings.keys() != {"completed"}))


if __name__ == "__main__":
    typer.run(main)
