"""A `kvrelay serve` whose processes a check can watch, and a blocking client for it."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import psutil
import typer

from kvrelay.bench.served import free_port
from kvrelay.common.errors import ConfigError
from kvrelay.process.lifecycle import print_error

START_TIMEOUT_S = 300.0
CONTEXT = 131_072


class Failure(Exception):
    """A request that did not end with a whole answer."""


@contextlib.contextmanager
def request(port: int, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        try:
            data = None if body is None else json.dumps(body)
            client.request("GET" if body is None else "POST", path, data)
            with client.getresponse() as response:
                if response.status != 200:
                    raise Failure(f"HTTP {response.status}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise Failure(type(error).__name__) from None


def event_times_s(
    port: int, body: Mapping[str, object], path: str = "/v1/completions"
) -> list[float]:
    """When a streamed request was sent, and when each of its events came."""
    times_s = [time.monotonic()]
    with request(port, path, {**body, "stream": True}) as response:
        for line in response:
            if line.startswith(b"data: [DONE]"):
                return times_s
            if line.startswith(b'data: {"error"'):
                raise Failure(json.loads(line[6:])["error"]["message"])
            if line.startswith(b"data: "):
                times_s.append(time.monotonic())
    raise Failure("the stream was cut")


class Server:
    """Ready on entry, and stopped on exit."""

    def __init__(self, *flags: str, port: int = 0, env: Mapping[str, str] | None = None) -> None:
        self.port = port or free_port()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvrelay", "serve", *flags, f"--port={self.port}"],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )

    def __enter__(self) -> Self:
        try:
            self.wait(lambda: self.get("/health/ready"), "start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        self._log.close()

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 30, 0).decode(errors="replace")

    def get(self, path: str) -> Any:
        with request(self.port, path) as response:
            return json.load(response)

    def proxy(self) -> psutil.Process:
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "proxy" in child.cmdline())

    def workers(self) -> dict[str, psutil.Process]:
        """The ready ones, by role."""
        ready = [w for w in self.get("/cluster")["workers"] if w["state"] == "ready"]
        return {worker["role"]: psutil.Process(worker["pid"]) for worker in ready}

    def wait(self, reached: Callable[[], object], what: str) -> None:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with contextlib.suppress(Failure, psutil.NoSuchProcess):
                if reached():
                    return
            time.sleep(0.1)
        raise ConfigError(f"the server did not {what}: {self.log[-600:]}")


def small_model(tokenizer: str, folder: Path) -> list[str]:
    """The flags for a model with a real vocabulary, so small that long prompts suit a CPU."""
    from kvrelay.common.checkpoint.resolve import resolve_model

    model = resolve_model(tokenizer, dummy=True)
    for pattern in ("tokenizer*.json", "chat_template.jinja"):
        for path in Path(model.tokenizer_dir).glob(pattern):
            (folder / path.name).write_bytes(path.read_bytes())
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": model.spec.vocab_size,
        "eos_token_id": list(model.eos_token_ids),
        "max_position_embeddings": CONTEXT,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return [str(folder), "--load-format=dummy", "--device=cpu"]


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        print_error(str(error))
        raise typer.Exit(1) from None
