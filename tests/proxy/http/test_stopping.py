"""Draining and stopping, as the clients see them."""

import json

import httpx
import pytest

from support.api import raw
from support.api.fake_backend import Script, wait_until
from support.api.served import COMPLETIONS

BODY = b'{"prompt": "Hello"}'


def call(api, method):
    api.app.loop.call_soon_threadsafe(method)


def probes(api, method="GET"):
    paths = ("/health", "/health/ready", "/health/live")
    fresh = {"connection": "close"}  # a drain closes the connections that are kept
    return [api.http.request(method, path, headers=fresh).status_code for path in paths]


def has_stopped(api):
    try:
        api.http.get("/health/live")
    except httpx.TransportError:
        return True
    return False


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_cluster_with_no_workers_is_live_and_not_ready(api, method):
    assert probes(api, method) == [200, 200, 200]
    api.backend.healthy = False
    assert probes(api, method) == [503, 503, 200]


def test_a_drain_refuses_new_requests_and_ends_with_the_last_open_one(start):
    api = start(shutdown_timeout_s=600)
    with raw.send(api.url, raw.head(len(BODY)) + BODY[:5]) as begun, raw.connect(api.url):
        wait_until(lambda: api.supervisor.open)
        call(api, api.app.server.drain)
        wait_until(lambda: probes(api) == [503, 503, 200])
        refused = api.post(COMPLETIONS, user="a" * 3_000_000)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "shutting_down")
        assert refused.headers["connection"] == "close" and api.http.get("/metrics").is_success
        begun.sendall(BODY[5:])
        assert json.loads(raw.response(begun).read())["usage"]["completion_tokens"] == 16
        wait_until(lambda: has_stopped(api))


def test_a_drain_closes_kept_connections_so_that_their_clients_go_elsewhere(start):
    api = start(shutdown_timeout_s=600)
    kept, early = raw.post(api.url), raw.send(api.url, raw.head(len(BODY)))
    assert raw.response(kept).read()
    with raw.send(api.url, raw.head(9)):  # which keeps the drain going
        wait_until(lambda: len(api.supervisor.open) == 2 and len(api.connections.idle) == 1)
        wait_until(lambda: all(one.generation is None for one in list(api.supervisor.open)))
        call(api, api.app.server.drain)
        assert raw.until_closed(kept) == b""
        early.sendall(BODY)
        answer = raw.response(early)
        assert (answer.status, answer.getheader("connection")) == (200, "close")


def test_a_drain_waits_for_an_answer_that_is_only_in_the_systems_queue(start):
    api = start(shutdown_timeout_s=600)
    with raw.post(api.url, logprobs=20, n=4, max_tokens=40) as unread:
        wait_until(lambda: api.backend.generations and not api.supervisor.open)
        assert not api.app.server._all_sent()
        call(api, api.app.server.drain)
        assert len(json.loads(raw.response(unread).read())["choices"]) == 4
        wait_until(api.app.loop.is_closed)


def test_during_the_delay_only_readiness_fails(start):
    api = start(shutdown_delay_s=600)
    call(api, api.app.server.drain)
    wait_until(lambda: probes(api) == [503, 503, 200])
    served = api.post(COMPLETIONS)
    assert served.status_code == 200 and served.headers["connection"] == "close"


@pytest.mark.parametrize(("how", "timeout_s"), [("drain", 0.1), ("stop", 600)])
def test_requests_that_cannot_finish_get_an_error_in_the_shape_of_the_api(start, how, timeout_s):
    api = start(shutdown_timeout_s=timeout_s)
    api.backend.script = Script(interrupt_at=2)
    stream, whole = raw.post(api.url, stream=True), raw.post(api.url)
    unsent = raw.send(api.url, raw.head(99))
    wait_until(lambda: sum(g.generated for g in api.backend.generations) == 4)
    wait_until(lambda: len(api.supervisor.open) == 3)
    call(api, getattr(api.app.server, how))
    *chunks, last = raw.response(stream).read().decode().split("\n\n")[:-1]
    assert chunks and json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"
    assert raw.error(whole) == raw.error(unsent) == (503, "shutting_down")
    wait_until(lambda: has_stopped(api))
    assert all(generation.closed for generation in api.backend.generations)


def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping(start):
    api = start(shutdown_timeout_s=0.1, client_timeout_s=600)
    api.backend.script = Script(tokens=[50] * 2000, per_read=50)
    with raw.post(api.url, stream=True, n=16, logprobs=20, max_tokens=2000):
        wait_until(lambda: any(one._unsent_bytes for one in list(api.connections.open)))
        call(api, api.app.server.drain)
        wait_until(api.app.loop.is_closed)
