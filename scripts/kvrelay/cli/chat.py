"""`kvrelay chat`: a conversation with a running server, in the terminal."""

import asyncio
import contextlib
import json
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.settings.options import DEFAULT_URL, ServerApiKey, ServerUrl

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from kvrelay.cli.connection import Connection

# Control characters but tab and line feed, and the marks that reorder text on the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _ServerError(Exception):
    """The server refused the request, or failed in the middle of the answer."""


@dataclass
class _ChatAnswer:
    text: str = ""
    tokens: int = 0
    first_s: float | None = None  # from sending the request
    last_s: float = 0.0

    def summary(self) -> str:
        parts = [f"{self.tokens} tokens"]
        if self.first_s is not None:
            parts.insert(0, f"TTFT {self.first_s * 1000:.0f} ms")
            if self.tokens > 1 and self.last_s > self.first_s:
                parts.append(f"{(self.tokens - 1) / (self.last_s - self.first_s):.1f} tokens/s")
        return ", ".join(parts)


def chat(
    url: ServerUrl = DEFAULT_URL,
    api_key: ServerApiKey = None,
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The limit on each answer.", min=1)] = None,
) -> None:
    """Talk to a running server. /clear starts over, Ctrl-C stops an answer, Ctrl-D leaves."""
    from kvrelay.cli.connection import Connection, ServerUnreachable

    connection = Connection(url, api_key, read_timeout_s=None)  # an answer may be queued for long
    try:
        served = asyncio.run(_first_model(connection))
        fields = {"model": model or served, "temperature": temperature, "max_tokens": max_tokens}
        _note(f"Talking to {fields['model']}. /clear starts over, /exit or Ctrl-D leaves.")
        answered_all = _converse(connection, fields, system)
    except (ServerUnreachable, _ServerError) as error:
        _note(f"Cannot talk to {connection.url}/v1: {error}")
        raise typer.Exit(1) from None
    if not (answered_all or sys.stdin.isatty()):
        raise typer.Exit(1)


async def _first_model(connection: "Connection") -> str:
    async with connection.request("GET", "/v1/models") as response:
        await _check(response)
        body = await response.read()
    try:
        return str(json.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise _ServerError("it does not list models as OpenAI's API does") from None


def _converse(connection: "Connection", fields: dict[str, Any], system: str | None) -> bool:
    """Whether every question got an answer."""
    opening = [{"role": "system", "content": system}] if system else []
    history, answered_all = opening, True
    for line in _questions():
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        answer = _ChatAnswer()
        try:
            asyncio.run(_ask(connection, {**fields, "messages": messages}, answer))
            status = answer.summary()
        except KeyboardInterrupt:
            status = "Stopped."
        except _ServerError as error:
            status, answered_all = f"Error: {error}", False
            answer.text = ""
        typer.echo()
        _note(status)
        if answer.text:
            history = [*messages, {"role": "assistant", "content": answer.text}]
    return answered_all


def _questions() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # importing it gives input() editing and history
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line


async def _ask(connection: "Connection", fields: dict[str, Any], answer: _ChatAnswer) -> None:
    """Print the answer as it comes, and keep it in `answer` so that an interruption loses none."""
    body = {**fields, "stream": True, "stream_options": {"include_usage": True}}
    started, thinking = time.perf_counter(), False
    async with connection.request("POST", "/v1/chat/completions", json=body) as response:
        await _check(response)
        async for chunk in _chunks(response):
            answer.tokens = (chunk.get("usage") or {}).get("completion_tokens", answer.tokens)
            for choice in chunk.get("choices", ()):
                answer.last_s = time.perf_counter() - started
                answer.first_s = answer.first_s or answer.last_s
                if reasoning := choice["delta"].get("reasoning_content"):
                    typer.secho(_printable(reasoning), nl=False, dim=True)
                    thinking = True
                if content := choice["delta"].get("content"):
                    typer.echo("\n\n" * thinking + _printable(content), nl=False)
                    answer.text += content
                    thinking = False


async def _chunks(response: "ClientResponse") -> AsyncIterator[dict[str, Any]]:
    pending = b""
    async for data in response.content.iter_any():  # reading by line would limit an event's size
        *lines, pending = (pending + data).split(b"\n")
        for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if event == b"[DONE]":
                return
            chunk = json.loads(event)
            if "error" in chunk:
                raise _ServerError(_message(event))
            yield chunk
    raise _ServerError("the stream ended early")


async def _check(response: "ClientResponse") -> None:
    if not 200 <= response.status < 300:
        hint = " (give it with --api-key)" if response.status == 401 else ""
        raise _ServerError(f"{response.status}: {_message(await response.read())}{hint}")


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")


def _printable(text: str) -> str:
    """Escapes control characters, so that the model cannot drive the terminal."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _note(text: str) -> None:
    typer.secho(_printable(text), err=True, dim=True)
