"""Real processes as an operator meets them: signals, probes, the log and traces."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import otlp
from support.cluster import Client, Cluster, Command, free_port, until
from support.models.checkpoints import tiny_checkpoint


def log_of(command):
    return [json.loads(line) for line in command.output.splitlines()]


def test_a_failover_and_a_drain_as_the_log_and_the_trace_tell_them(gates, tiny_cluster, text):
    prompt = text(40)
    with otlp.grpc_receiver() as (endpoint, spans):
        flags = ("--log-format", "json", "--otlp-traces-endpoint", endpoint)
        cluster = Cluster(tiny_checkpoint("llama"), *flags, env=gates.env)
        with cluster, ThreadPoolExecutor() as threads:
            cluster.http.headers.update({"traceparent": otlp.TRACEPARENT, "X-Request-Id": "mine"})
            launcher, (victim,) = cluster.command.process, cluster.workers("decode")
            children = psutil.Process(launcher.pid).children()
            (proxy,) = [child for child in children if "proxy" in child.cmdline()]
            with gates.holding("step", [victim]):
                answer = threads.submit(cluster.tokens, prompt, 50)
                until(lambda: cluster.total("running", "decode"), "decoding")
                for process in (launcher, proxy):  # as a service manager may
                    process.terminate()
                until(lambda: cluster.health() == 503, "the drain")
                del cluster.http.headers["traceparent"], cluster.http.headers["X-Request-Id"]
                assert cluster.http.post("/v1/completions", json={}).status_code == 503
                assert cluster.http.get("/status").json()["stopping"]
                os.kill(victim["pid"], signal.SIGKILL)
            assert answer.result() == tiny_cluster.tokens(prompt, 50)
            assert launcher.wait(60) == 0
            assert not psutil.wait_procs(children, 20)[1]

    (line,) = [line for line in log_of(cluster.command) if line.get("id") == "mine"]
    assert (line["prompt_tokens"], line["completion_tokens"], line["attempts"]) == (40, 50, 2)
    assert victim["id"] in line["workers"][:-1] and line["trace_id"] == otlp.TRACE_ID
    traced = [span for span in spans if span.trace_id.hex() == otlp.TRACE_ID]
    (root,) = [span for span in traced if span.parent_span_id.hex() == otlp.CALLER_ID]
    phases = sorted((s for s in traced if s is not root), key=lambda s: s.start_time_unix_nano)
    assert {span.parent_span_id for span in phases} == {root.span_id}
    assert [(span.name, otlp.attributes(span)["kvrelay.attempt"]) for span in phases] == [
        *((name, 1) for name in ("queue", "reserve", "prefill", "transfer", "decode")),
        *((name, 2) for name in ("queue", "prefill", "decode")),
    ]
    (failed,) = [span for span in traced if span.status.code]
    assert failed is phases[4] and otlp.attributes(failed)["kvrelay.worker"] == victim["id"]
    assert root.start_time_unix_nano <= phases[0].start_time_unix_nano
    assert phases[-1].end_time_unix_nano <= root.end_time_unix_nano


def last_event_after(signals, process, client, worker, gates):
    with gates.holding("step", [worker]), ThreadPoolExecutor() as threads:
        events = threads.submit(list, client.stream([5, 6, 7], 50))
        until(lambda: client.total("running"), "the request")
        *earlier, last = signals
        for number in earlier:
            process.send_signal(number)
            until(lambda: client.health() == 503, "the drain")
        process.send_signal(last)
        assert process.wait(20) == 0
    return events.result()[-1]


@pytest.mark.parametrize(
    "signals",
    [[signal.SIGTERM, signal.SIGTERM], pytest.param([signal.SIGINT], marks=pytest.mark.long)],
    ids=["twice", "ctrl-c"],
)
def test_serve_stops_at_once_with_an_error_event(gates, signals):
    flags = ("--colocated", 1, "--shutdown-timeout", 600)
    with Cluster(tiny_checkpoint("llama"), *flags, env=gates.env) as cluster:
        last = last_event_after(
            signals, cluster.command.process, cluster, *cluster.workers(), gates
        )
        assert last["error"]["code"] == "shutting_down"
        assert "Traceback" not in cluster.command.output


@pytest.mark.skipif(sys.platform != "linux", reason="it signals a thread by its id")
def test_serve_hears_a_signal_that_lands_on_a_librarys_thread():
    """The kernel may choose any thread, and does when two signals come together."""
    script = "import threading; from kvrelay.cli import main; "
    script += "threading.Thread(target=threading.Event().wait, daemon=True).start(); main()"
    program = (sys.executable, "-P", "-c", script)
    with Cluster(tiny_checkpoint("llama"), "--colocated", 1, program=program) as cluster:
        launcher = cluster.command.process
        threads = {thread.id for thread in psutil.Process(launcher.pid).threads()}
        os.kill(min(threads - {launcher.pid}), signal.SIGTERM)
        assert launcher.wait(20) == 0


def test_a_workers_probes_follow_its_proxies_which_stop_on_each_signal(gates, tmp_path):
    model, address = tiny_checkpoint("llama"), f"ipc://{tmp_path}/control"
    probe = Client(probe_port := free_port(), model)
    flags = ("--role", "colocated", "--device", "cpu", "--join", address, "--log-level", "warning")
    with Command("worker", model, *flags, "--probe-port", probe_port, env=gates.env) as worker:
        until(lambda: probe.health() == 503, "the probe")
        assert probe.http.head("/health/live").status_code == 200
        for signals, timeout_s in (([signal.SIGINT], 600), ([signal.SIGTERM], 0.1)):
            client = Client(port := free_port(), model)
            flags = ("--port", port, "--listen", address, "--shutdown-timeout", timeout_s)
            with Command("proxy", model, *flags) as proxy:
                client.wait_ready(1)
                assert probe.http.head("/health/ready").status_code == 200
                last = last_event_after(signals, proxy.process, client, *client.workers(), gates)
                assert last["error"]["code"] == "shutting_down" and "Traceback" not in proxy.output
            until(lambda: probe.health() == 503, "the worker to miss its proxy")
        assert "lost touch" not in worker.output
        with Command("proxy", model, "--port", free_port(), "--listen", address) as proxy:
            until(lambda: probe.health() == 200, "the worker to join")
            proxy.process.kill()
            until(lambda: "lost touch" in worker.output, "a warning")
        assert " WARNING " in worker.output and " INFO " not in worker.output
