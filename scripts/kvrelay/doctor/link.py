"""Measures a real KV link between two processes, under a deadline."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from kvrelay.common.config import Transport
from kvrelay.doctor.finding import Finding

END_COMMAND = (sys.executable, "-P", "-m", "kvrelay.doctor.link_end")
# Below this, moving an 8B model's KV takes about as long as a fast GPU needs to compute it.
_SLOW_BYTES_PER_S = 4e9
_LOG_TAIL_BYTES = 2000


class EndListening(Struct, tag=True):
    address: str


class EndFinished(Struct, tag=True):
    moved_bytes: int
    elapsed_s: float
    checksum: int


class EndFailed(Struct, tag=True):
    error: str


EndEvent = EndListening | EndFinished | EndFailed
Expected = TypeVar("Expected", EndListening, EndFinished)


class LinkFault(Exception):
    """The link could not be measured."""


def check_link(sender: str, receiver: str, timeout_s: float) -> Iterator[Finding]:
    """Measures the transport that a cluster would choose for these devices."""
    on_gpu, nccl = sender != "cpu", sender != receiver
    path = f"{sender} to {receiver}" if nccl else f"two processes on {sender}"
    through_host = f"gloo {'through pinned memory' if on_gpu else 'or shared memory'}, {path}"
    route = f"NCCL, {path}" if nccl else through_host
    try:
        rate = measure_link(sender, receiver, "nccl" if nccl else "gloo", timeout_s)
    except LinkFault as fault:
        fix = (
            "Run again with NCCL_DEBUG=WARN. If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS."
            if nccl
            else "Allow connections on 127.0.0.1, raise `--timeout`, or serve with `--colocated 1`."
        )
        yield Finding("fault", "KV link", f"{route}: {fault}", fix)
        if nccl:
            yield _check_fallback(sender, receiver, through_host, timeout_s)
        return
    detail = f"{route}: {rate / 1e9:.2f} GB/s"
    if nccl and rate < _SLOW_BYTES_PER_S:
        fix = "Transfers may not hide behind prefill. See `nvidia-smi topo -m` for a better pair."
        yield Finding("warning", "KV link", detail, fix)
    else:
        yield Finding("ok", "KV link", detail)


def measure_link(sender: str, receiver: str, transport: Transport, timeout_s: float) -> float:
    """Bytes a second from pool to pool, with gather and scatter. Raises LinkFault."""
    try:
        return asyncio.run(asyncio.wait_for(_measure(sender, receiver, transport), timeout_s))
    except TimeoutError:
        raise LinkFault(f"it did not finish within {timeout_s:g} s") from None
    except OSError as error:
        raise LinkFault(f"its process could not start: {error}") from None


def _check_fallback(sender: str, receiver: str, route: str, timeout_s: float) -> Finding:
    try:
        rate = measure_link(sender, receiver, "gloo", timeout_s)
    except LinkFault as fault:
        return Finding("fault", "Fallback link", f"{route}: {fault}", "Serve with `--colocated`.")
    fix = "Until NCCL works, serve with `--kv-transport gloo`."
    return Finding("ok", "Fallback link", f"{route}: {rate / 1e9:.2f} GB/s", fix)


async def _measure(sender: str, receiver: str, transport: Transport) -> float:
    async with _started(receiver, transport) as from_receiver:
        address = _expect(await from_receiver(), EndListening).address
        async with _started(sender, transport, address) as from_sender:

            async def ended(next_event: Callable[[], Awaitable[EndEvent]]) -> EndFinished:
                return _expect(await next_event(), EndFinished)

            sent, received = await asyncio.gather(ended(from_sender), ended(from_receiver))
    if sent.checksum != received.checksum:
        raise LinkFault("the blocks arrived with the wrong checksum")
    return received.moved_bytes / received.elapsed_s


def _expect(event: EndEvent, kind: type[Expected]) -> Expected:
    if isinstance(event, EndFailed):
        raise LinkFault(event.error)
    assert isinstance(event, kind)
    return event


@contextlib.asynccontextmanager
async def _started(*arguments: str) -> AsyncIterator[Callable[[], Awaitable[EndEvent]]]:
    """Runs one end's process, and gives a function that awaits its next event."""
    with tempfile.TemporaryFile() as log:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *END_COMMAND, *arguments, stdin=pipe, stdout=pipe, stderr=log
        )

        def last_log_line() -> str:
            log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]

        async def next_event() -> EndEvent:
            assert process.stdout is not None
            while line := await process.stdout.readline():
                with contextlib.suppress(msgspec.DecodeError):  # a library printed at import
                    event: EndEvent = msgspec.json.decode(line, type=EndEvent)
                    if isinstance(event, EndFailed) and (logged := last_log_line()):
                        event.error += f" ({logged})"
                    return event
            status = await process.wait()
            return EndFailed(f"its process ended with status {status}. {last_log_line()}".strip())

        try:
            yield next_event
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(TimeoutError):  # one stuck in a driver does not die
                await asyncio.wait_for(process.wait(), 5)
