"""`kvrelay proxy` and `kvrelay worker`, started one at a time under a cluster secret."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq

from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec
from kvrelay.common.protocol.endpoint import ClusterKeys
from support.cluster import Client, Command, free_port, until
from support.models.checkpoints import tiny_checkpoint

SECRET = "a secret for these tests"


class Parts(Client):
    def __init__(self, stack):
        self.port, self.address = free_port(), f"127.0.0.1:{free_port()}"
        super().__init__(self.port, tiny_checkpoint("llama"))
        self._stack = stack
        self.commands = {}  # by pid

    def start(self, *arguments, secret=SECRET):
        command = Command(*arguments, env={"KVRELAY_CLUSTER_SECRET": secret})
        self.commands[command.process.pid] = command
        return self._stack.enter_context(command)

    def start_proxy(self):
        timeouts = ["--worker-timeout", 3, "--no-worker-timeout", 0.5]
        self.proxy = self.start(
            "proxy", self.model, "--port", self.port, "--listen", self.address, *timeouts
        )

    def start_worker(self, role, *flags, secret=SECRET):
        fixed = ["--role", role, "--join", self.address, "--device", "cpu", "--threads", 1]
        return self.start("worker", self.model, *fixed, *flags, secret=secret)

    @contextlib.contextmanager
    def dealer(self, own_keys=None):
        keys = ClusterKeys.derive(SECRET)
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 60_000
            dealer.curve_serverkey = keys.proxy_public
            dealer.curve_publickey, dealer.curve_secretkey = own_keys or (
                keys.worker_public,
                keys.worker_secret,
            )
            yield dealer


@pytest.fixture(scope="module")
def _parts():
    with contextlib.ExitStack() as stack:
        parts = Parts(stack)
        early = parts.start_worker("decode")
        parts.start_worker("prefill", "--deterministic")  # which changes nothing on the C core
        until(lambda: "joining" in early.output, "a worker to wait for its proxy")
        parts.start_proxy()
        yield parts


@pytest.fixture
def parts(_parts):
    _parts.wait_ready(2)
    return _parts


def test_workers_that_started_first_serve(parts, tiny_cluster, text):
    prompt = text(50)
    assert parts.tokens(prompt) == tiny_cluster.tokens(prompt)
    assert parts.total("kv_bytes_received", "decode") > 0


def test_every_socket_is_on_loopback(parts, tiny_cluster):
    launcher = psutil.Process(tiny_cluster.command.process.pid)
    apart = [psutil.Process(w["pid"]) for w in parts.workers()]
    processes = [launcher, *launcher.children(), *apart, psutil.Process(parts.proxy.process.pid)]
    addresses = {c.laddr.ip for process in processes for c in process.net_connections("inet")}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    control = tiny_cluster.describe()["join_address"].removeprefix("ipc://")
    assert os.stat(os.path.dirname(control)).st_mode & 0o077 == 0


@pytest.mark.long
def test_workers_that_differ_are_refused_by_name(parts):
    other_model = ["worker", tiny_checkpoint("qwen2"), "--role", "decode", "--device", "cpu"]
    refused = {
        "model differs": parts.start(*other_model, "--join", parts.address),
        "kernels differs: the worker has reference, the cluster cpu": parts.start_worker(
            "decode", "--kernels", "reference"
        ),
        "dtype differs": parts.start_worker("decode", "--dtype", "float16"),
        "block_size differs": parts.start_worker("decode", "--block-size", 32),
        "secret differs": parts.start_worker("decode", secret="not the cluster's secret"),
    }
    for reason, command in refused.items():
        assert command.process.wait(120) == 1
        assert reason in command.output and "Traceback" not in command.output
    assert len(parts.workers()) == 2


def test_another_protocol_version_is_refused_by_name(parts):
    with parts.dealer() as dealer:
        dealer.connect(f"tcp://{parts.address}")
        dealer.send(b"\x03a greeting in a later form")
        assert Codec().for_worker(dealer.recv()).reason.startswith("protocol differs")


def test_the_proxys_public_key_alone_admits_nobody(parts):
    with parts.dealer(zmq.curve_keypair()) as dealer:
        events = zmq.Event.HANDSHAKE_FAILED_AUTH | zmq.Event.HANDSHAKE_SUCCEEDED
        with dealer.get_monitor_socket(events) as monitor:
            dealer.connect(f"tcp://{parts.address}")
            event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
            dealer.disable_monitor()
    assert event == zmq.Event.HANDSHAKE_FAILED_AUTH


def test_malformed_messages_are_refused_and_counted(parts, text):
    codec = Codec()
    version = codec.encode(m.Draining())[:9]
    junk = [[b""], [version], [version + b"\xc1"], [codec.encode(m.Dismiss())], [version, b"more"]]
    before = parts.describe()["counters"]["malformed_messages"]
    with parts.dealer() as dealer:
        dealer.connect(f"tcp://{parts.address}")
        for frames in junk:
            dealer.send_multipart(frames)
            assert isinstance(codec.for_worker(dealer.recv()), m.Refused)
        dealer.send(codec.encode(m.Draining()))
        assert codec.for_worker(dealer.recv()) == m.Rejoin()
    assert parts.describe()["counters"]["malformed_messages"] - before == len(junk)
    assert len(parts.tokens(text(20))) == 8


def test_thawed_workers_come_back_as_others_and_meanwhile_requests_get_503(parts, text):
    before = parts.workers()
    for worker in before:
        os.kill(worker["pid"], signal.SIGSTOP)
    until(lambda: parts.health() == 503, "the workers to be given up")
    assert parts.http.post("/v1/completions", json=parts.body(text(5), 5)).status_code == 503
    for worker in before:
        os.kill(worker["pid"], signal.SIGCONT)
    parts.wait_ready(2)
    assert {w["pid"] for w in parts.workers()} == {w["pid"] for w in before}
    assert not {w["id"] for w in parts.workers()} & {w["id"] for w in before}


def test_workers_rejoin_a_restarted_proxy_with_their_caches(parts, text):
    prompt, pids = text(50), {worker["pid"] for worker in parts.workers()}
    parts.complete(prompt)
    parts.proxy.process.kill()
    parts.proxy.process.wait()
    parts.start_proxy()
    parts.wait_ready(2)
    assert {worker["pid"] for worker in parts.workers()} == pids
    assert parts.complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 48


def test_workers_are_replaced_under_load(parts, tiny_cluster, text):
    prompts = [text(length) for length in (5, 40, 300, 700)]
    same = tiny_cluster.all_at_once(prompts, 100)
    old = [parts.commands[worker["pid"]].process for worker in parts.workers()]
    failovers, enough = parts.describe()["counters"]["failovers"], threading.Event()

    def load():
        for salt in itertools.count():
            assert parts.all_at_once(prompts, 100, cache_salt=str(salt)) == same
            if enough.is_set():
                return

    with ThreadPoolExecutor() as threads:
        parts.start_worker("prefill"), parts.start_worker("decode")
        parts.wait_ready(4)
        loads = [threads.submit(load) for _ in range(2)]
        try:
            until(lambda: all(w["running"] for w in parts.workers("decode")), "the load")
            for process in old:
                process.terminate()
            assert [process.wait(60) for process in old] == [0, 0]
        finally:
            enough.set()
        for finished in loads:
            finished.result()
    assert parts.describe()["counters"]["failovers"] == failovers
    parts.wait_clean()
