"""`kvrelay chat` against a scripted backend."""

import re
import signal
import socket
import socketserver
import threading

import pytest
import typer
from typer.testing import CliRunner

from kvrelay.cli.chat import chat
from kvrelay.proxy.backend import Unavailable
from support.cluster import until


def run(url: str, typed: str, *flags: str):
    app = typer.Typer()
    app.command()(chat)
    return CliRunner().invoke(app, ["--url", url, *flags], input=typed, color=True)


def test_answers_figures_and_history(api):
    api.say("It is raining")
    result = run(f"{api.url}/v1/", "One\nTwo\n/clear\nThree\n/exit\nFour\n", "--system", "Be brief")
    assert (result.exit_code, result.stdout) == (0, "It is raining\n" * 3)
    count = len(api.backend.script.tokens)
    assert len(re.findall(rf"TTFT \d+ ms, {count} tokens, [\d.]+ tokens/s", result.stderr)) == 3
    _, second, third = (api.tokenizer.decode(g.prompts[0].tokens) for g in api.backend.generations)
    assert re.search("Be brief.*One.*It is raining.*Two", second, re.DOTALL)
    assert "Be brief" in third and "One" not in third


def test_model_output_is_only_ever_text(api):
    api.say("[red]a[/red]\x1b]0;title\x07\x9b2J\r\u2028b")
    result = run(api.url, "Hello\n")
    assert result.stdout == "[red]a[/red]\\x1b]0;title\\x07\\x9b2J\\r\u2028b\n"


def test_a_failed_stream_is_reported(api):
    api.say("It is raining", interrupt_at=1, failure=Unavailable("No worker came."))
    result = run(api.url, "Hello\n")
    assert result.exit_code == 1
    assert "Error: No worker came." in result.stderr


def test_ctrl_c_ends_the_request_and_keeps_what_came_of_the_answer(api, monkeypatch):
    api.say("It is raining", interrupt_at=1)
    echo = typer.echo

    def interrupt_the_first_answer(*text, **options):
        echo(*text, **options)
        if text and len(api.backend.generations) == 1:
            api.say("No")
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(typer, "echo", interrupt_the_first_answer)
    result = run(api.url, "One\nTwo\n")
    partial, whole = result.stdout.splitlines()
    assert (result.exit_code, whole) == (0, "No") and "Stopped." in result.stderr
    assert partial and "It is raining".startswith(partial)
    first, second = api.backend.generations
    assert re.search(f"One.*{partial}.*Two", api.tokenizer.decode(second.prompts[0].tokens), re.S)
    until(lambda: first.closed, "the server to see the hang-up", 20)


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_server_that_hangs_up_ends_the_conversation(cut_short):
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{" * cut_short

    class HangUp(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1 << 16)
            self.request.sendall(reply)

    with socketserver.TCPServer(("127.0.0.1", 0), HangUp) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            result = run(f"127.0.0.1:{server.server_address[1]}", "Hello\n")
        finally:
            server.shutdown()
    assert result.exit_code == 1 and "Cannot talk to" in result.stderr


def test_api_key(api, serve_fake):
    url = serve_fake(api.model, api_key="sesame").url
    refused = run(url, "Hello\n")
    assert refused.exit_code == 1
    assert "--api-key" in refused.stderr
    assert run(url, "Hello\n", "--api-key", "sesame").exit_code == 0


def test_no_server():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        result = run(f"127.0.0.1:{bound.getsockname()[1]}", "Hello\n")
    assert result.exit_code == 1
    assert "Cannot talk to" in result.stderr and "Connection refused" in result.stderr
