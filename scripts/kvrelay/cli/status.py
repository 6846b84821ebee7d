"""`kvrelay status`: what a running server is doing, and where its bottleneck is."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.observe.report import (
    DEFAULT_WINDOW_S,
    LONGEST_WINDOW_S,
    SHORTEST_WINDOW_S,
    Report,
)
from kvrelay.settings.options import DEFAULT_URL, ServerApiKey, ServerUrl

if TYPE_CHECKING:
    from kvrelay.cli.connection import Connection

REFRESH_S = 1.0


class _Outage(ConfigError):
    """The server may come back, so a watch goes on."""


def status(
    url: ServerUrl = DEFAULT_URL,
    api_key: ServerApiKey = None,
    window: Annotated[
        float, Option(help="How many of the last seconds the rates and the verdict cover.")
    ] = DEFAULT_WINDOW_S,
    watch: Annotated[bool, Option("--watch", help="Refresh each second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each report as a line of JSON.")] = False,
) -> None:
    """Show a server's workers, their achieved FLOP/s and GB/s, and the bottleneck."""
    from rich.console import Console

    from kvrelay.cli.connection import TIMEOUT_S, Connection
    from kvrelay.cli.status_view import render

    if not SHORTEST_WINDOW_S <= window <= LONGEST_WINDOW_S:
        raise ConfigError(
            f"--window must be from {SHORTEST_WINDOW_S:g} to {LONGEST_WINDOW_S:g} s, not {window:g}"
        )
    console = Console(markup=False, highlight=False, emoji=False)
    connection = Connection(url, api_key, read_timeout_s=TIMEOUT_S)
    with contextlib.suppress(KeyboardInterrupt):
        reports = _watch(connection, window) if watch else [_fetch(connection, window)]
        if as_json:
            for report in reports:
                body = report if isinstance(report, Report) else {"error": report}
                print(msgspec.json.encode(body).decode(), flush=True)
        elif watch and console.is_terminal:
            from rich.live import Live

            with Live(console=console, auto_refresh=False) as live:
                for report in reports:
                    live.update(render(report, console.width), refresh=True)
        else:
            for report in reports:
                console.print(render(report, console.width))


def _fetch(connection: "Connection", window_s: float) -> Report:
    from kvrelay.cli.connection import ServerUnreachable

    async def get() -> tuple[int, bytes]:
        async with connection.request("GET", "/status", params={"window_s": window_s}) as response:
            return response.status, await response.read()

    server = connection.url
    try:
        code, body = asyncio.run(get())
    except ServerUnreachable as error:
        raise _Outage(f"cannot reach {server}: {error}") from None
    if code == 401:
        raise ConfigError(f"{server} needs its API key: give the right one with --api-key")
    if code >= 500:
        raise _Outage(f"{server} answered {code}")
    if code == 200:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(body, type=Report)
    raise ConfigError(
        f"{server} is not a kvrelay server of this version: /status answered {code} with no report"
    )


def _watch(connection: "Connection", window_s: float) -> Iterator[Report | str]:
    """Reports without end, or why there is none for now."""
    while True:
        try:
            yield _fetch(connection, window_s)
        except _Outage as error:
            yield str(error)
        time.sleep(REFRESH_S)
