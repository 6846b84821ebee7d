"""`kvrelay chat`: a conversation with a running server, in the terminal."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    import httpx

# Control characters but tab and line feed, and the marks that reorder text on the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _ServerError(Exception):
    """The server refused the request, or failed in the middle of the answer."""


@dataclass
class _Answer:
    text: str = ""
    tokens: int = 0
    first_s: float | None = None  # from sending the request
    last_s: float = 0.0

    def figures(self) -> str:
        parts = [f"{self.tokens} tokens"]
        if self.first_s is not None:
            parts.insert(0, f"TTFT {self.first_s * 1000:.0f} ms")
            if self.tokens > 1 and self.last_s > self.first_s:
                parts.append(f"{(self.tokens - 1) / (self.last_s - self.first_s):.1f} tokens/s")
        return ", ".join(parts)


def chat(
    url: Annotated[str, typer.Option(help="The server, with or without /v1.")] = (
        "http://127.0.0.1:8000"
    ),
    api_key: Annotated[
        str | None, typer.Option(help="The server's API key.", envvar="KVRELAY_API_KEY")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="For each answer.", min=1)] = None,
) -> None:
    """Talk to a running server. /clear starts over, Ctrl-C stops an answer, Ctrl-D leaves."""
    import httpx

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    timeout = httpx.Timeout(None, connect=10)  # an answer may be queued for long
    try:
        with httpx.Client(base_url=base, headers=headers, timeout=timeout) as client:
            served = _first_model(client)
            fields = {
                "model": model or served,
                "temperature": temperature,
                "max_tokens": max_tokens,
            }
            _note(f"Talking to {fields['model']}. /clear starts over, /exit or Ctrl-D leaves.")
            answered_all = _converse(client, fields, system)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeEncodeError, _ServerError) as error:
        _note(f"Cannot talk to {base}: {error}")
        raise typer.Exit(1) from None
    if not (answered_all or sys.stdin.isatty()):
        raise typer.Exit(1)


def _first_model(client: "httpx.Client") -> str:
    response = client.get("/models")
    _check(response)
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise _ServerError("it does not list models as OpenAI's API does") from None


def _converse(client: "httpx.Client", fields: dict[str, Any], system: str | None) -> bool:
    """Whether every question got an answer."""
    opening = [{"role": "system", "content": system}] if system else []
    history, answered_all = opening, True
    for line in _questions():
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        answer = _Answer()
        try:
            _ask(client, {**fields, "messages": messages}, answer)
            status = answer.figures()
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


def _ask(client: "httpx.Client", fields: dict[str, Any], answer: _Answer) -> None:
    """Print the answer as it comes, and keep it in `answer` so that an interruption loses none."""
    body = {**fields, "stream": True, "stream_options": {"include_usage": True}}
    started, thinking = time.perf_counter(), False
    for chunk in _chunks(client, body):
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


def _chunks(client: "httpx.Client", body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with client.stream("POST", "/chat/completions", json=body) as response:
        _check(response)
        pending = b""
        # Not iter_lines: it also splits at U+2028 and U+0085, which JSON strings may hold.
        for data in response.iter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if event == b"[DONE]":
                    return
                chunk = json.loads(event)
                if "error" in chunk:
                    raise _ServerError(_message(event))
                yield chunk
    raise _ServerError("the stream ended early")


def _check(response: "httpx.Response") -> None:
    if not response.is_success:
        hint = " (give it with --api-key)" if response.status_code == 401 else ""
        raise _ServerError(f"{response.status_code}: {_message(response.read())}{hint}")


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")


def _printable(text: str) -> str:
    """Spell out whatever a terminal would obey."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _note(text: str) -> None:
    typer.secho(_printable(text), err=True, dim=True)
