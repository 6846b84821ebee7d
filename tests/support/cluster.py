"""Real kvrelay processes for tests, on loopback."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

KVRELAY = (sys.executable, "-P", "-m", "kvrelay")


def free_port():
    """Below the range from which the kernel gives ports to the tests that run meanwhile."""
    while True:
        port = 12_000 + secrets.randbelow(20_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def until(check, what, timeout_s=120):
    """Poll until `check` gives something true. The limit only keeps a failure from hanging."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Command:
    """One run of `kvrelay`, with its output kept."""

    def __init__(self, *arguments, env=None, program=KVRELAY, cwd=None):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.output)


class Client:
    """What the tests ask of a proxy."""

    def __init__(self, port, model, api_key=None):
        self.url = f"http://127.0.0.1:{port}"
        self.model = str(model)
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, limits=limits, trust_env=False
        )

    def health(self):
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def describe(self):
        return self.http.get("/cluster").raise_for_status().json()

    def workers(self, role=None):
        """Those that are not lost."""
        workers = self.describe()["workers"]
        return [w for w in workers if w["state"] != "lost" and role in (None, w["role"])]

    def total(self, key, role=None):
        return sum(worker[key] for worker in self.workers(role))

    def wait_ready(self, workers):
        """Until this many are ready, and every link between them is up."""

        def ready():
            if self.health() != 200:
                return False
            now = self.describe()
            roles = [w["role"] for w in now["workers"] if w["state"] == "ready"]
            up = sum(link["state"] == "up" for link in now["links"])
            return len(roles) == workers and up == roles.count("prefill") * roles.count("decode")

        until(ready, f"{workers} ready workers")

    def wait_clean(self):
        """Until nobody holds a block, a request or a transfer."""

        def clean():
            now = self.describe()
            gauges = ("running", "waiting", "blocks_held", "bounded_blocks_held", "transfers")
            return not now["requests_open"] and not any(
                w[g] for w in now["workers"] for g in gauges
            )

        until(clean, "a clean cluster", 20)

    def body(self, prompt, max_tokens, **fields):
        defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            **defaults,
            **fields,
        }

    def complete(self, prompt, max_tokens=8, **fields):
        response = self.http.post("/v1/completions", json=self.body(prompt, max_tokens, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def tokens(self, prompt, max_tokens=8, **fields):
        return self.complete(prompt, max_tokens, **fields)["choices"][0]["token_ids"]

    def all_at_once(self, prompts, max_tokens=8, **fields):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda p: self.tokens(p, max_tokens, **fields), prompts))

    def stream(self, prompt, max_tokens=8, **fields):
        """The events of a streamed completion. Closing the generator hangs up."""
        body = self.body(prompt, max_tokens, stream=True, **fields)
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


class Cluster(Client):
    """`kvrelay serve` on the CPU, ready on entry and stopped on exit. `options` are Command's."""

    def __init__(self, model, *flags, port=None, **options):
        flags = [str(flag) for flag in flags]
        self.port = port or free_port()
        api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
        super().__init__(self.port, model, api_key)
        device = [] if "--device" in flags else ["--device", "cpu"]
        self.command = Command("serve", model, "--port", self.port, *device, *flags, **options)

    def __enter__(self):
        def up():
            assert self.command.process.poll() is None, self.command.output
            announced = any(word in self.command.output for word in ("curl ", '"serving"'))
            return announced and self.health() == 200

        try:
            until(up, "the cluster to start", 240)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self.command.__exit__()
