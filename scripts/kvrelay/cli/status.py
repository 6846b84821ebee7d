"""`kvrelay status`: what a running server is doing, and which side holds it up."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from kvrelay.common.config import ConfigError
from kvrelay.proxy.observe.report import (
    DEFAULT_WINDOW_S,
    LONGEST_WINDOW_S,
    SHORTEST_WINDOW_S,
    Report,
)

if TYPE_CHECKING:
    import httpx

REFRESH_S = 1.0
_TIMEOUT_S = 10.0


class _Unreachable(ConfigError):
    """The server may come back, so a watch goes on."""


def status(
    url: Annotated[str, Option(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, Option(help="The server's API key.", envvar="KVRELAY_API_KEY")
    ] = None,
    window: Annotated[
        float, Option(help="How many of the last seconds the rates and the verdict cover.")
    ] = DEFAULT_WINDOW_S,
    watch: Annotated[bool, Option("--watch", help="Refresh each second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each report as a line of JSON.")] = False,
) -> None:
    """Show a server's workers, their achieved FLOP/s and GB/s, and the bottleneck."""
    from rich.console import Console

    from kvrelay.cli.status_view import render

    if not SHORTEST_WINDOW_S <= window <= LONGEST_WINDOW_S:
        raise ConfigError(
            f"--window must be from {SHORTEST_WINDOW_S:g} to {LONGEST_WINDOW_S:g} s, not {window:g}"
        )
    console = Console(markup=False, highlight=False, emoji=False)
    with _connect(url, api_key) as client, contextlib.suppress(KeyboardInterrupt):
        reports = _watch(client, window) if watch else [_fetch(client, window)]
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


def _connect(url: str, api_key: str | None) -> "httpx.Client":
    import httpx

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if api_key and not api_key.isprintable():
        raise ConfigError("--api-key holds a character that no header can carry")
    headers = {b"Authorization": f"Bearer {api_key}".strip().encode()} if api_key else {}
    try:
        parsed = httpx.URL(base)
    except httpx.InvalidURL as error:
        raise ConfigError(f"--url {url!r} is not an address: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ConfigError(f"--url takes an address such as http://127.0.0.1:8000, not {url!r}")
    return httpx.Client(base_url=parsed, headers=headers, timeout=_TIMEOUT_S)


def _fetch(client: "httpx.Client", window_s: float) -> Report:
    import httpx

    server = str(client.base_url.copy_with(userinfo=b"")).rstrip("/")
    try:
        response = client.get("/status", params={"window_s": window_s})
    except (httpx.HTTPError, UnicodeError) as error:
        raise _Unreachable(f"cannot reach {server}: {error}") from None
    if response.status_code == 401:
        raise ConfigError(f"{server} needs its API key: give the right one with --api-key")
    if response.is_server_error:
        raise _Unreachable(f"{server} answered {response.status_code}")
    try:
        return msgspec.json.decode(response.raise_for_status().content, type=Report)
    except (httpx.HTTPStatusError, msgspec.DecodeError, UnicodeError):
        raise ConfigError(
            f"{server} is not a kvrelay server of this version: /status answered "
            f"{response.status_code} with no report"
        ) from None


def _watch(client: "httpx.Client", window_s: float) -> Iterator[Report | str]:
    """Reports without end, or why there is none for now."""
    while True:
        try:
            yield _fetch(client, window_s)
        except _Unreachable as error:
            yield str(error)
        time.sleep(REFRESH_S)
