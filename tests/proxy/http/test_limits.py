"""What a connection or a request can hold, and for how long. Only its own client pays."""

import gc
import json
import random
import select
import threading
import time
import tracemalloc

import pytest

from kvrelay.common.protocol.request import Logprobs
from kvrelay.proxy.api import exchange, footprint, long_json
from kvrelay.proxy.backend import Delta, Unavailable
from kvrelay.proxy.http import connections, pacing
from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.logprob_rows import LogprobRows, row_bytes
from kvrelay.proxy.text.tokenizer import TextTokenizer
from support.api import raw
from support.api.fake_backend import Script, wait_until
from support.api.served import CHAT, COMPLETIONS

MIB = 1 << 20
LONG = Script(tokens=[40 + i % 300 for i in range(2000)], per_read=50)
FLOOD = {"stream": True, "n": 16, "logprobs": 20, "max_tokens": 2000}


def is_empty(api):
    return not (api.connections.open or api.supervisor.open or api.supervisor.budget.held_bytes)


def test_clients_that_stop_sending_are_dropped(start):
    api = start(client_timeout_s=0.3)
    silent = [raw.connect(api.url) for _ in range(50)]
    in_head = raw.send(api.url, b"GET /health HTTP/1.1\r\nhost")
    in_body = [raw.send(api.url, raw.head(99, p) + b"{") for p in (COMPLETIONS, "/admin/echo")]
    after_its_answer = raw.send(api.url, raw.head(99, "/nowhere") + b"{")
    assert [raw.until_closed(connection) for connection in silent] == [b""] * 50
    assert raw.error(in_head) == (408, None)
    assert [raw.error(connection) for connection in in_body] == [(408, "timeout")] * 2
    assert raw.until_closed(after_its_answer).startswith(b"HTTP/1.1 404")
    wait_until(lambda: is_empty(api))


@pytest.mark.parametrize("begun", [b"GET /", raw.head(10**6)])
def test_a_trickle_does_not_hold_a_connection(start, begun):
    api = start(client_timeout_s=0.3)
    with raw.send(api.url, begun) as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"a")
            time.sleep(0.02)


def test_the_timeout_spares_a_request_that_waits_for_the_server(start):
    api = start(client_timeout_s=0.3)
    api.backend.script = Script(interrupt_at=1)
    with raw.post(api.url), raw.post(api.url, stream=True):
        wait_until(lambda: len(api.backend.generations) == 2)
        assert raw.until_closed(raw.connect(api.url)) == b""  # so the timeout has passed
        assert [generation.closed for generation in api.backend.generations] == [False, False]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped(start, stream):
    api = start(client_timeout_s=0.3)
    api.backend.script = LONG
    with raw.post(api.url, **FLOOD | {"stream": stream}) as connection:
        wait_until(lambda: api.backend.generations and is_empty(api))
        assert api.backend.generations[0].closed
        assert not raw.until_closed(connection).endswith(b"0\r\n\r\n")


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\nx: " + b"a" * 70_000,
        b"GET / HTTP/1.1\r\nx: " + b"a" * 70_000 + b"\r\n\r\n",
        b"GET /" + b"a" * 70_000,
        b"GET / HTTP/1.1\r\n" + b"x: y\r\n" * 300 + b"\r\n",
    ],
    ids=["unfinished", "finished", "path", "many"],
)
def test_a_head_has_a_limit(api, data):
    with raw.send(api.url, data) as connection:
        assert raw.error(connection) == (431, None)


def test_a_trailer_has_the_limit_of_a_head(api):
    begun = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: "
    with raw.send(api.url, begun) as connection, pytest.raises(ConnectionError):
        for _ in range(100):
            connection.sendall(b"a" * MIB)


def test_a_slow_reader_is_not_taken_for_a_stalled_one(start):
    api = start(client_timeout_s=1)
    api.backend.script = LONG
    with raw.post(api.url, **FLOOD) as connection:
        wait_until(lambda: any(one._unsent_bytes for one in list(api.connections.open)))
        for _ in range(100):  # far less than would let the server write again
            assert connection.recv(4096)
            time.sleep(0.02)
        assert api.supervisor.open


def test_short_prompts_do_not_queue_behind_long_ones_and_abandoned_work_is_dropped(
    start, monkeypatch
):
    api, released, begun, original = start(), threading.Event(), [], TextTokenizer.encode

    def held_up(tokenizer, text, **options):
        if len(text) > 100:
            begun.append(text)
            released.wait(60)
        return original(tokenizer, text, **options)

    monkeypatch.setattr(TextTokenizer, "encode", held_up)
    body = json.dumps({"prompt": "a " * 10_000}).encode()
    flood = [raw.send(api.url, raw.head(len(body), "/tokenize") + body) for _ in range(20)]
    wait_until(lambda: len(api.supervisor.open) == 20 and len(begun) == 4)
    assert api.post(COMPLETIONS).status_code == 200
    for connection in flood:
        connection.close()
    wait_until(lambda: not api.supervisor.open)
    released.set()
    assert api.post("/tokenize", prompt="a " * 10_000).status_code == 200 and len(begun) == 5


def test_a_head_under_the_limit_is_served_again_and_again(api):
    headers = {"cookie": "a" * 60_000}
    assert [api.http.get("/health", headers=headers).status_code for _ in range(3)] == [200] * 3


def test_what_is_not_http_gets_an_error_in_the_shape_of_the_api(api):
    with raw.send(api.url, b"hello\r\n\r\n") as connection:
        assert raw.error(connection) == (400, None)


@pytest.mark.parametrize("options", [b"Upgrade, HTTP2-Settings", b"close, upgrade"])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_an_offer_of_another_protocol_is_declined_and_the_body_kept(start, options, chunked, apart):
    """Java's HttpClient offers HTTP/2 on every plain connection."""
    api, body = start(), b'{"a":"b"}'
    head = b"POST /admin/echo HTTP/1.1\r\nConnection: %b\r\nUpgrade: h2c\r\n" % options
    head += b"Content-Type: application/json\r\n"
    head += b"Transfer-Encoding: chunked\r\n\r\n" if chunked else b"Content-Length: 9\r\n\r\n"
    sent = b"9\r\n%b\r\n0\r\n\r\n" % body if chunked else body
    with raw.connect(api.url) as connection:
        for _ in range(1 if b"close" in options else 2):
            wait_until(lambda: not api.supervisor.open)
            connection.sendall(head if apart else head + sent)
            if apart:
                wait_until(lambda: api.supervisor.open)
                connection.sendall(sent)
            assert raw.response(connection).read() == body


def test_a_tunnel_is_refused(api):
    with raw.send(api.url, b"CONNECT /health HTTP/1.1\r\nhost: test\r\n\r\n") as connection:
        assert raw.error(connection) == (400, None)


def test_pipelining_has_a_limit(api):
    def answers(count):
        ask = b"GET /health HTTP/1.1\r\nhost: a\r\n"
        data = (ask + b"\r\n") * (count - 1) + ask + b"connection: close\r\n\r\n"
        return raw.until_closed(raw.send(api.url, data)).count(b"200 OK")

    assert answers(connections.MAX_PIPELINED) == connections.MAX_PIPELINED
    assert answers(1000) < connections.MAX_PIPELINED


def test_every_route_has_the_limit_on_a_body(start):
    api = start()
    with raw.send(api.url, raw.head(9 * MIB, "/admin/echo")) as connection:
        assert raw.error(connection) == (413, "body_too_large")


def test_at_the_limit_of_connections_an_idle_one_gives_way(start):
    api = start(max_connections=3)
    api.backend.script = Script(interrupt_at=1)
    busy = [raw.post(api.url)]
    wait_until(lambda: api.backend.generations)
    idle = []
    for count in (2, 3):
        idle.append(raw.connect(api.url))
        wait_until(lambda count=count: len(api.connections.open) == count)
    for count, oldest in enumerate(idle, 2):
        busy.append(raw.post(api.url))
        assert raw.until_closed(oldest) == b""
        wait_until(lambda count=count: len(api.backend.generations) == count)
    assert raw.error(raw.connect(api.url)) == (503, "overloaded")
    assert not any(generation.closed for generation in api.backend.generations)


def test_stalled_bodies_share_one_budget_and_give_way_to_a_larger_one(start, monkeypatch):
    monkeypatch.setattr(connections, "STALLED_S", 0.0)
    api = start(request_memory_bytes=8 * MIB)
    stalled = [raw.send(api.url, raw.head(MIB) + b" " * (MIB - 1)) for _ in range(20)]
    wait_until(lambda: len(api.connections.open) == 20 and len(api.supervisor.open) <= 7)
    monkeypatch.setattr(connections, "STALLED_S", 1.0)
    wait_until(lambda: all(one.stalled(time.monotonic()) for one in list(api.connections.open)))
    assert api.supervisor.budget.held_bytes <= 8 * MIB and len(api.supervisor.open) > 3
    assert api.post(COMPLETIONS, user="a" * (5 * MIB // 4)).status_code == 200
    wait_until(lambda: len(api.supervisor.open) <= 4)
    assert raw.error(stalled[0]) == (429, "overloaded")


def test_a_stream_that_outgrows_the_budget_ends_with_an_error_and_spares_the_others(start):
    api = start(request_memory_bytes=MIB)
    api.backend.script = Script(interrupt_at=1)
    with raw.post(api.url, stream=True), raw.post(api.url, stream=True) as growing:
        answer = raw.response(growing)
        wait_until(lambda: sum(g.generated for g in api.backend.generations) == 2)
        mine = answer.getheader("x-request-id")
        (request,) = [one for one in api.supervisor.open if one.id == mine]
        request.generation.generated = MIB
        last = answer.read().decode().split("\n\n")[-2]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "overloaded"
        assert sorted(generation.closed for generation in api.backend.generations) == [False, True]


def test_the_budget_evicts_by_weight_and_never_stays_over():
    class Holder:
        def __init__(self, factor):
            self.factor = factor

        def weight(self, held_bytes, now_s):
            return held_bytes * self.factor

        def evict(self):
            assert self.weight(held[self], 0) == max(h.weight(n, 0) for h, n in held.items())
            assert sum(held.values()) > 950
            evicted.append(held.pop(self))

    chance, budget, held, evicted = random.Random(0), MemoryBudget(1000), {}, []
    holders = [Holder(chance.choice([1, 2, 16])) for _ in range(20)]
    for holder in chance.choices(holders, k=2000):
        held[holder] = chance.randrange(300)
        budget.charge(holder, held[holder], 0)
        assert budget.held_bytes == sum(held.values()) <= 1000
    assert evicted


def test_an_answer_that_could_not_be_held_is_refused_up_front(start):
    api = start(request_memory_bytes=32 * MIB)
    body = {"n": 128, "logprobs": True, "top_logprobs": 20}
    error = api.refused(CHAT, max_tokens=1000, **body)
    assert (error["code"], error["param"]) == ("response_too_large", "max_tokens")
    assert not api.backend.generations
    api.backend.script = Script(tokens=[40])
    assert api.events(CHAT, max_tokens=1000, **body)[-1] == "[DONE]"
    api.whole(CHAT, **body)
    assert api.backend.prompt.sampling.max_tokens == 16 * MIB // 360 // 128


def test_a_large_answer_holds_about_what_is_estimated(start):
    api = start()
    api.backend.script = Script(tokens=LONG.tokens, per_read=10)
    tokens, body = 32 * 150, {"n": 32, "logprobs": True, "top_logprobs": 20, "max_tokens": 150}
    api.whole(CHAT, **body | {"n": 1})
    gc.collect()
    tracemalloc.start()
    try:
        request = {"messages": [{"role": "user", "content": "a"}], **body}
        with api.http.stream("POST", CHAT, json=request) as response:
            size = sum(map(len, response.iter_raw()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    estimate = tokens * (2 * footprint.TOKEN_BYTES + 24 + row_bytes(20))
    assert peak < estimate + 2 * MIB < size


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_an_answer_sent_in_turns_is_the_one_sent_at_once(api, monkeypatch, path):
    api.backend.script = Script(tokens=LONG.tokens, per_read=170)
    body = {"n": 3, "max_tokens": 400, "prompt_logprobs": 2, "request_id": "same"}
    body |= {"stop": api.tokenizer.decode([100, 101])} if path == CHAT else {}
    if path == CHAT:
        body |= {"logprobs": True, "top_logprobs": 20}
    else:
        body |= {"logprobs": 20, "echo": True, "prompt": list(range(10, 300))}
    monkeypatch.setattr(exchange, "_TURN_WORK", 1000)
    monkeypatch.setattr(exchange, "_TURN_BYTES", 5000)
    in_turns = api.both(path, **body)
    monkeypatch.setattr(exchange, "_INLINE_WORK", 10**9)
    monkeypatch.setattr(long_json.LongJson.array, "__defaults__", (10**9,))
    assert api.whole(path, **body)["choices"] == in_turns


def test_turns_keep_every_token_in_order():
    chance = random.Random(0)
    for _ in range(200):
        lengths = [chance.randrange(12) for _ in range(chance.randint(1, 5))]
        deltas = [Delta(i, list(range(n)), list(range(n)), "stop") for i, n in enumerate(lengths)]
        groups = list(exchange._in_turns(deltas, most := chance.randint(1, 8)))
        assert all(sum(len(delta.tokens) for delta in group) <= most for group in groups)
        for whole in deltas:
            parts = [delta for group in groups for delta in group if delta.index == whole.index]
            assert [token for part in parts for token in part.tokens] == whole.tokens
            assert [entry for part in parts for entry in part.logprobs] == whole.tokens
            assert [part.finish for part in parts] == [None] * (len(parts) - 1) + ["stop"]


def test_compact_logprobs_give_back_what_they_were_given():
    rows = [Logprobs(-0.1 * n, list(range(n)), [-0.3] * n) for n in (3, 0, 20, 1)]
    compact = LogprobRows(rows)
    assert list(compact) == rows and compact[1:3] == rows[1:3] and compact[-1] == rows[-1]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({}, 200),
        ({"stream": True}, 200),
        ({"logprobs": 20, "n": 8}, 200),
        ({"n": 0}, 400),
        ({"max_tokens": 10**6}, 400),
        ({"model": "other"}, 404),
        ("fails", 503),
        ("hangs up", None),
        ("is evicted", 429),
    ],
    ids=str,
)
def test_a_request_is_freed_when_it_ends_and_not_by_a_later_collection(start, ending, status):
    api = start()
    body = {"prompt": [[300] * 1000] * 8, "max_tokens": 1, "user": "a" * MIB}
    api.whole(COMPLETIONS, **body)
    if isinstance(ending, str):
        failure = Unavailable if ending == "fails" else None  # a class, which keeps no traceback
        api.backend.script, ending = Script(interrupt_at=0, failure=failure), {}
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for count in range(10):
            api.backend.generations.clear()
            with raw.post(api.url, **body | ending) as connection:
                if status in (None, 429):
                    wait_until(lambda: api.backend.generations)
                if status == 429:
                    api.app.loop.call_soon_threadsafe(next(iter(api.supervisor.open)).evict)
                if status is not None:
                    answer = raw.response(connection)
                    assert answer.status == status and answer.read()
            wait_until(lambda: not api.supervisor.open)
            if count == 1:
                before, _ = tracemalloc.get_traced_memory()
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
        gc.enable()
    assert grown < 8 * 50_000  # the tokens of each have 300 kB


def test_a_flood_of_scrapes_takes_turns_and_other_routes_do_not_wait_for_it(start, monkeypatch):
    monkeypatch.setattr(pacing, "INTERVAL_S", 600)
    api = start()
    flood = [raw.send(api.url, b"GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n") for _ in range(5)]
    wait_until(lambda: len(api.connections.open) == 5 and len(api.supervisor.open) == 4)
    assert api.post(COMPLETIONS).status_code == api.http.get("/cluster").status_code == 200
    assert len(select.select(flood, [], [], 0)[0]) == 1


def test_scrapes_that_were_abandoned_use_up_no_turns(start, monkeypatch):
    monkeypatch.setattr(pacing, "INTERVAL_S", 0.5)
    api, statuses = start(), []
    api.supervisor.on_ended.append(lambda request: statuses.append(request.status))
    for _ in range(100):
        raw.send(api.url, b"GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n").close()
    wait_until(lambda: len(statuses) == 100)
    assert statuses.count(None) > 50
