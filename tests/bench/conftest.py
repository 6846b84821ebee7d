"""A scripted OpenAI-compatible server, and `kvrelay` run within the test's process."""

import json
import os
import select
import signal
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from kvrelay.cli import build_app


@dataclass
class Exchange:
    """One request, with the server's own record of when things happened."""

    body: dict
    key: str | None
    handler: BaseHTTPRequestHandler
    arrived_s: float = field(default_factory=time.perf_counter)
    sent_s: list = field(default_factory=list)
    ended_s: float | None = None
    streaming: bool = False

    def write(self, data):
        if not self.streaming:
            self.streaming = True
            self.handler.send_response(200)
            self.handler.send_header("Content-Type", "text/event-stream")
            self.handler.end_headers()
        self.handler.wfile.write(data)

    def event(self, **fields):
        self.write(b"data: %b\n\n" % json.dumps(fields).encode())

    def tokens(self, count=1):
        self.sent_s.append(time.perf_counter())
        text = " word" * count
        choice = {"delta": {"content": text}} if "messages" in self.body else {"text": text}
        if self.body.get("return_token_ids"):
            choice["token_ids"] = [7] * count
        self.event(choices=[choice])

    def finish(self, reason="length", **fields):
        self.ended_s = time.perf_counter()
        self.event(choices=[{"finish_reason": reason}], **fields)
        self.write(b"data: [DONE]\n\n")

    def answer(self, gap_s=0.0):
        for _ in range(self.body["max_tokens"]):
            time.sleep(gap_s)
            self.tokens()
        self.finish()

    def refuse(self, status, message):
        self.handler.reply(status, {"error": {"message": message}})

    def wait_for_hang_up(self):
        select.select([self.handler.connection], [], [], 60)


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(200, {"data": [self.server.card]})
        elif self.path == "/metrics" and self.server.metrics:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.metrics().encode())
        else:
            self.reply(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        exchange = Exchange(body, self.headers["Authorization"], self)
        if refusal := self.server.objection(exchange):
            exchange.refuse(*refusal)
        elif self.server.is_probe(body):
            exchange.answer()
        else:
            self.server.seen.append(exchange)
            self.server.script(exchange)


class ScriptedServer(ThreadingHTTPServer):
    """`script` answers the load's requests, and `objection` may refuse any, probes too."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card = {"id": "scripted", "max_model_len": 4096}
        self.seen = []
        self.script = Exchange.answer
        self.metrics = None  # a function that gives the page
        self.objection = lambda exchange: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @staticmethod
    def is_probe(body):
        prompt = body.get("prompt") or body["messages"][0]["content"]
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        return body.get("max_tokens") == 2 and length <= 12

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server():
    started = ScriptedServer()
    yield started
    started.stop()


@pytest.fixture
def other_server():
    started = ScriptedServer()
    yield started
    started.stop()


@pytest.fixture
def kvrelay(monkeypatch):
    """Runs a command. A ConfigError, which `main` would print, is raised."""
    monkeypatch.delenv("KVRELAY_API_KEY", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    app = build_app()

    def run(*arguments):
        return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)

    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def bench(kvrelay, server, tmp_path):
    """Runs `kvrelay bench` on the scripted server: the command's outcome, and its JSON."""

    def run(flags, *more):
        path = tmp_path / "result.json"
        outcome = kvrelay("bench", "--url", server.url, "--output", path, *flags.split(), *more)
        return outcome, json.loads(path.read_bytes())

    return run


@pytest.fixture
def press_ctrl_c():
    return lambda: os.kill(os.getpid(), signal.SIGINT)
