"""Runs `kvrelay serve` for the length of a measurement, and leaves no process behind."""

import asyncio
import contextlib
import ctypes
import functools
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import IO

import psutil

from kvrelay.bench.client.requests import Address, Client, RequestFailed
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import API_KEY_VARIABLE

POLL_S = 0.1
STOP_WAIT_S = 15.0
_PR_SET_PDEATHSIG = 1


@contextlib.asynccontextmanager
async def serving(arguments: list[str], start_timeout_s: float) -> AsyncIterator[Address]:
    """Ready on entry. A failure to start is a ConfigError in the server's own words."""
    port = free_port()
    # Its own key keeps other clients, and so their load, off the server.
    address = Address(f"http://127.0.0.1:{port}", api_key=secrets.token_hex(16))
    with tempfile.TemporaryFile() as log:
        process = _start([f"--port={port}", *arguments], address, log)
        try:
            await _until_healthy(process, address, log, start_timeout_s)
            yield address
        finally:
            _stop(process)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def _start(arguments: list[str], address: Address, log: IO[bytes]) -> subprocess.Popen[bytes]:
    end_with_us: Callable[[], object] | None = None
    if sys.platform == "linux":  # even if this process is killed outright
        end_with_us = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kvrelay", "serve", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        env={**os.environ, API_KEY_VARIABLE: address.api_key or ""},
        process_group=0,  # Ctrl-C must not end the server under the requests in flight
        preexec_fn=end_with_us,
    )


async def _until_healthy(
    process: subprocess.Popen[bytes], address: Address, log: IO[bytes], timeout_s: float
) -> None:
    try:
        async with asyncio.timeout(timeout_s), contextlib.aclosing(Client(address, 2.0)) as client:
            while process.poll() is None:
                with contextlib.suppress(RequestFailed):
                    await client.get("/health")
                    return
                await asyncio.sleep(POLL_S)
    except TimeoutError:
        raise ConfigError(f"it was not ready within --start-timeout, {timeout_s:g} s") from None
    log.seek(0)
    output = log.read().decode(errors="replace").strip()
    _, marked, said = output.rpartition("kvrelay: error: ")
    raise ConfigError(said if marked else f"`kvrelay serve` ended with: {output[-600:]}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Blocks, so that no cancellation can leave it half done."""
    children = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(STOP_WAIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
