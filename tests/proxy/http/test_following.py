"""Following a request: its id, its line in the log, and its trace."""

import json
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.process.logs import BackgroundWriter, LineFormatter
from kvrelay.proxy.backend import Unavailable
from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.http.request_log import log_request
from kvrelay.proxy.http.stats_log import statistics
from kvrelay.proxy.http.tracing import Tracing
from support import otlp
from support.api import raw
from support.api.fake_backend import Script, wait_until
from support.api.messages import BASE, MESSAGES
from support.api.served import CHAT, COMPLETIONS
from support.scenes import MonitoredSimulation


@pytest.fixture
def logged(start, caplog):
    """A server, whose `line()` waits for the next record of a request."""
    caplog.set_level(logging.INFO, "kvrelay")
    api = start()
    api.supervisor.on_ended.append(log_request)

    def line():
        wait_until(lambda: any(record.msg == "request" for record in caplog.records))
        (record,) = [record for record in caplog.records if record.msg == "request"]
        caplog.clear()
        return record.fields

    api.line = line
    return api


@pytest.mark.parametrize(
    ("header", "in_body", "returned", "answer_id"),
    [
        ("trace-1", None, "trace-1", "cmpl-trace-1"),
        (None, "mine", "mine", "cmpl-mine"),
        ("trace-1", "mine", "trace-1", "cmpl-mine"),
        (None, "a\r\nb: é", "[0-9a-f]{32}", "cmpl-a\r\nb: é"),
        (None, None, "[0-9a-f]{32}", None),
    ],
)
def test_the_id_is_taken_returned_and_logged(logged, header, in_body, returned, answer_id):
    headers = {"X-Request-Id": header} if header else {}
    body = {"prompt": "a", "request_id": in_body}
    answer = logged.http.post(COMPLETIONS, json=body, headers=headers)
    assert re.fullmatch(returned, given := answer.headers["x-request-id"])
    assert answer.json()["id"] == (answer_id or f"cmpl-{given}") and logged.line()["id"] == given


def test_a_request_has_one_line_with_its_counts_and_none_of_its_text(logged):
    logged.http.get("/health")
    logged.backend.script = Script(cached_tokens=2)
    usage = logged.whole(CHAT, messages=[{"role": "user", "content": "secret"}], n=2)["usage"]
    line = logged.line()
    expected = {"path": CHAT, "status": 200, "outcome": "completed", "cached_tokens": 2}
    expected |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    assert line.items() >= expected.items() and {"workers", "prefill_ms"} <= line.keys()
    assert "secret" in logged.refused(CHAT, messages=[{"role": "secret"}])["message"]
    assert "secret" not in str([line, logged.line()])


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_in_anthropics_shape_has_the_same_line(logged, stream):
    logged.backend.script = Script(cached_tokens=2)
    answer = logged.post(MESSAGES, **BASE | {"max_tokens": 5}, stream=stream)
    expected = {"id": answer.headers["request-id"], "path": MESSAGES, "outcome": "completed"}
    expected |= {"prompt_tokens": len(logged.backend.prompt.tokens), "cached_tokens": 2}
    assert logged.line().items() >= {**expected, "completion_tokens": 5}.items()
    logged.backend.max_model_len = 2
    logged.post(MESSAGES, **BASE, stream=stream)
    assert logged.line()["error"] == "context_length_exceeded"


def test_a_response_has_the_same_line_and_its_paths_are_logged_without_its_id(logged):
    made = logged.whole("/v1/responses", input="Hello")
    line, usage = logged.line(), made["usage"]
    counts = (line["prompt_tokens"], line["completion_tokens"])
    assert counts == (usage["input_tokens"], usage["output_tokens"])
    path, logged_path = f"/v1/responses/{made['id']}", "/v1/responses/resp_..."
    for method, status in [("GET", 200), ("PUT", 405), ("DELETE", 200), ("GET", 404)]:
        answer = logged.http.request(method, path)
        assert answer.headers.get("allow") == ("DELETE, GET" if status == 405 else None)
        line = logged.line()
        assert (line["method"], line["path"], line["status"]) == (method, logged_path, status)
    for mistaken in (f"/responses/{made['id']}/input_items", f"/{made['output'][0]['id']}"):
        logged.http.get(mistaken)
        assert not re.search("[0-9a-f]{8}", logged.line()["path"])


def test_the_line_says_how_a_request_ended(logged):
    def ending():
        line = logged.line()
        return line["status"], line["outcome"], line.get("error")

    logged.refused(COMPLETIONS, max_tokens=10**6)
    assert ending() == (400, "rejected", "context_length_exceeded")
    logged.backend.script = Script(interrupt_at=1, failure=Unavailable())
    logged.events(COMPLETIONS)
    assert ending() == (200, "failed", "unavailable")
    for stream, status in ((True, 200), (False, 499)):
        logged.backend.reset()
        logged.backend.script = Script(interrupt_at=1)
        with raw.post(logged.url, stream=stream):
            wait_until(
                lambda: logged.backend.generations and logged.backend.generations[0].generated
            )
        assert ending() == (status, "cancelled", None)
    logged.backend.overloaded = RuntimeError("a fault of ours")
    assert "x-request-id" in logged.post(COMPLETIONS).headers
    assert ending() == (500, "failed", "server_error")


def record(message, **more):
    return logging.makeLogRecord({"msg": message, "levelname": "INFO", "created": 1.5, **more})


def test_a_line_has_a_date_and_a_level_and_quoted_text_stays_text():
    forged = "a b\n2030-01-01T00:00:00.000Z INFO proxy: \x1b[2J\u2028"
    one = record("request", fields={"id": forged, "workers": ["p", "d"], "status": 200})
    assert LineFormatter("proxy", False).format(one) == (
        f"1970-01-01T00:00:01.500Z INFO proxy: request id={json.dumps(forged)} workers=p,d "
        "status=200"
    )
    assert json.loads(LineFormatter("proxy", True).format(one)) == {
        "time": "1970-01-01T00:00:01.500Z",
        "level": "info",
        "process": "proxy",
        "message": "request",
        **one.fields,
    }
    first, second = LineFormatter("proxy", False).format(record(forged)).splitlines()
    assert first.endswith("a b") and second.startswith(" ") and second.isprintable()


def test_a_traceback_stays_on_its_line_in_json():
    try:
        raise ValueError("why")
    except ValueError:
        line = LineFormatter("proxy", True).format(record("failed", exc_info=sys.exc_info()))
    assert "\n" not in line and json.loads(line)["exception"].endswith("ValueError: why")


def test_a_log_that_nobody_reads_drops_lines_and_says_so():
    reading, writing = os.pipe()
    writer = BackgroundWriter(writing, max_lines=10)
    for _ in range(1000):
        writer.emit(record("a" * 1000))
    with open(reading) as log, ThreadPoolExecutor(1) as thread:
        text = thread.submit(log.read)
        wait_until(writer._lines.empty)
        writer.emit(record("last"))
        writer.close()
        os.close(writing)
        lines = text.result().splitlines()
    dropped = sum(int(line.split()[0]) for line in lines if "dropped" in line)
    assert dropped and dropped + lines.count("a" * 1000) == 1000 and lines[-1] == "last"


@pytest.mark.parametrize("receiver", [otlp.grpc_receiver, otlp.http_receiver])
def test_a_span_follows_the_callers_trace_and_its_choice_not_to_sample(start, receiver):
    api = start()
    with receiver() as (endpoint, spans):
        tracing = Tracing(endpoint, "tiny")
        ended = []
        api.supervisor.on_ended += [tracing.export, ended.append]
        for parent in (otlp.TRACEPARENT, otlp.TRACEPARENT[:-1] + "0", "nonsense"):
            api.http.post(COMPLETIONS, json={"prompt": "secret"}, headers={"traceparent": parent})
        api.http.get("/health")
        wait_until(lambda: len(ended) == 4)
        tracing.close()
    followed, own = spans
    assert (followed.trace_id.hex(), followed.parent_span_id.hex()) == (
        otlp.TRACE_ID,
        otlp.CALLER_ID,
    )
    assert otlp.attributes(followed)["gen_ai.usage.output_tokens"] == 16
    assert not own.parent_span_id and "secret" not in str(spans)


def test_every_dialects_request_is_a_span_with_its_counts(start):
    api = start()
    bodies = {CHAT: BASE, MESSAGES: BASE, "/v1/responses": {"input": "Hello"}}
    with otlp.http_receiver() as (endpoint, spans):
        tracing, ended = Tracing(endpoint, "tiny"), []
        api.supervisor.on_ended += [tracing.export, ended.append]
        for path, body in bodies.items():
            api.whole(path, **body)
        wait_until(lambda: len(ended) == len(bodies))
        tracing.close()
    counts = {
        one["url.path"]: (one["gen_ai.usage.input_tokens"], one["gen_ai.usage.output_tokens"])
        for one in map(otlp.attributes, spans)
    }
    expected = len(api.backend.prompt.tokens), len(api.backend.script.tokens)
    assert counts == dict.fromkeys(bodies, expected)


def test_statistics_are_logged_only_under_load():
    sim, budget = MonitoredSimulation("prefill", "decode"), MemoryBudget(1 << 20)
    assert statistics(sim.monitor.report(10), budget) == {}
    sim.cluster.awaiting_workers = 3
    fields = statistics(sim.monitor.report(10), budget)
    assert (fields["waiting"], fields["running"], fields["workers"]) == (3, 0, 2)
