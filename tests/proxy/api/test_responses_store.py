"""Stored responses: continuing, reading and deleting them, and the store's bounds."""

import gc
import json
import random
import threading
import tracemalloc

import openai
import pytest

from kvrelay.common.protocol.request import Logprobs
from kvrelay.proxy.api import limits
from kvrelay.proxy.api.responses.items import MessageItem, new_id
from kvrelay.proxy.api.responses.render import ResponseRenderer
from kvrelay.proxy.api.responses.store import ResponseStore, Scores, Stored, Turn, encode_compactly
from kvrelay.proxy.http.config import HttpConfig
from support.api.fake_backend import wait_until
from support.api.models import plain_model
from support.api.responses import LOGPROBS, OSLO, RESPONSES, TOOLS, Responses, parse_events
from support.api.served import HELLO


@pytest.fixture
def client(tagged):
    return Responses(tagged)


def asks(text: str) -> dict:
    return {"role": "user", "content": text}


def test_a_chain_is_the_conversation_without_earlier_instructions(client, tagged):
    tagged.say(f"<think>\nAsk.\n</think>\n\nWait.\n{OSLO}")
    first = client.streamed(instructions="Be brief.", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"]}
    result["output"] = "Cold"
    tagged.say("It is cold.")
    second = client.create(input=[result], previous_response_id=first["id"], tools=TOOLS)
    fields = {"instructions": "Be kind.", "tools": TOOLS}
    third = client.create(input="Thanks", previous_response_id=second["id"], **fields)
    chained = tagged.backend.prompt.tokens
    assert third["previous_response_id"] == second["id"]
    items = [*HELLO, *first["output"], result, *second["output"], asks("Thanks")]
    client.create(input=items, **fields)
    assert chained == tagged.backend.prompt.tokens
    count = client.sdk.responses.input_tokens.count
    counted = count(input="Thanks", previous_response_id=second["id"], **fields)
    assert counted.input_tokens == len(chained)
    listed = client.input_items(third["id"], order="asc")["data"]
    assert [item["type"] for item in listed] == [item.get("type", "message") for item in items]
    assert listed[1:4] == first["output"]


def test_a_response_is_readable_once_its_last_event_is_seen(client):
    for event in client.sdk.responses.create(model="tiny", input="Hello", stream=True):
        if event.type == "response.completed":
            assert client.retrieve(event.response.id) == event.response.to_dict()
    assert event.type == "response.completed"


def test_what_is_deleted_or_not_stored_cannot_be_found(client):
    deleted, unstored = client.create(), client.create(store=False)
    client.sdk.responses.delete(deleted["id"])
    for response in (deleted, unstored):
        for action in (client.retrieve, client.input_items, client.sdk.responses.delete):
            with pytest.raises(openai.NotFoundError, match=response["id"]):
                action(response["id"])
        error = client.refused(previous_response_id=response["id"])
        assert error["code"] == "previous_response_not_found"
        error = client.refused(input=[*HELLO, {"id": response["output"][0]["id"]}])
        assert (error["param"], error["code"]) == ("input[1].id", "item_not_found")


def test_a_conversation_outlives_its_deleted_beginning(client, tagged):
    first = client.create(input="The beginning")
    second = client.create(previous_response_id=first["id"])
    client.sdk.responses.delete(first["id"])
    client.create(previous_response_id=second["id"])
    assert "The beginning" in tagged.prompt_text()


def test_a_client_chooses_no_id(client, tagged):
    tagged.say("Theirs")
    theirs = client.create()["output"][0]
    forged = {**theirs, "content": "Forged"}
    response = client.create(input=[*HELLO, forged, forged], request_id="chosen")
    assert "chosen" not in json.dumps(response)
    ids = {item["id"] for item in client.input_items(response["id"])["data"]}
    assert len(ids - {theirs["id"]}) == 3
    client.sdk.responses.delete(response["id"])
    client.create(input=[*HELLO, {"id": theirs["id"]}])
    assert "Theirs" in tagged.prompt_text()


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_input_items_come_in_pages(client, order):
    texts = [str(number) for number in range(25)]
    response_id = client.create(input=list(map(asks, texts)))["id"]
    pages = client.sdk.responses.input_items.list(response_id, limit=5, order=order)
    assert [item.content[0].text for item in pages] == texts[:: 1 if order == "asc" else -1]
    first = client.input_items(response_id, order=order)
    rest = client.input_items(response_id, order=order, after=first["last_id"], limit=5)
    assert [(len(page["data"]), page["has_more"]) for page in (first, rest)] == [
        (20, True),
        (5, False),
    ]
    assert client.input_items(response_id, order=order, after=rest["last_id"])["data"] == []


def test_packed_reasoning_can_be_asked_for_later(client, tagged):
    tagged.say("<think>\nAsk.\n</think>\n\nYes.")
    include = ["reasoning.encrypted_content"]
    packed, plain = client.create(include=include), client.create()
    assert "encrypted_content" not in plain["output"][0]
    later = client.retrieve(plain["id"], include=include)
    assert later["output"][0]["encrypted_content"] == packed["output"][0]["encrypted_content"]


@pytest.mark.parametrize(
    ("rest", "param"),
    [
        ("?stream=true", "stream"),
        ("?starting_after=3", "starting_after"),
        (f"?include={LOGPROBS[0]}", "include"),
        ("/input_items?after=msg_1", "after"),
        ("/input_items?limit=101", "limit"),
        ("/input_items?order=up", "order"),
    ],
)
def test_a_bad_query_is_refused(client, tagged, rest, param):
    answer = tagged.http.get(f"{RESPONSES}/{client.create()['id']}{rest}")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_stored_history_counts_against_the_limits_of_a_body(client, monkeypatch):
    response = client.create(input=[asks("so it goes " * 100), *HELLO * 9])
    long_item = client.input_items(response["id"], order="asc")["data"][0]
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 5000)
    assert "bytes" in client.refused(413, input=[{"id": long_item["id"]}] * 5)["message"]
    client.refused(413, input="a" * 3000, previous_response_id=response["id"])
    client.create(previous_response_id=response["id"])
    monkeypatch.setattr(limits, "MAX_BODY_MARKS", 200)
    assert "brackets" in client.refused(413, previous_response_id=response["id"])["message"]


def test_stored_history_counts_against_the_memory_budget(serve_fake):
    client = Responses(serve_fake(plain_model(), http=HttpConfig(request_memory_bytes=1 << 20)))
    fields = {"truncation": "auto", "input": [asks("a" * 100_000), *HELLO]}
    response = client.create(**fields)
    reference = {"id": client.input_items(response["id"])["last_id"]}
    client.refused(429, input=[reference] * 4 + HELLO, truncation="auto")


def test_a_small_store_evicts_and_says_what_it_did_not_keep(serve_fake):
    client = Responses(serve_fake(plain_model(), http=HttpConfig(response_store_bytes=20_000)))
    used, unused = client.create(), client.create()
    for _ in range(10):
        assert client.create()["store"] and client.retrieve(used["id"]) == used
    assert "evicted" in client.refused(previous_response_id=unused["id"])["message"]
    too_large = client.streamed(user="a" * 20_000)
    assert too_large["store"] is False and client.retrieve(used["id"]) == used


def test_a_conversation_keeps_no_instructions_of_responses_that_are_gone(serve_fake):
    client = Responses(serve_fake(plain_model(), http=HttpConfig(response_store_bytes=50_000)))
    last = client.create(input="The beginning")
    for _ in range(6):
        last = client.create(
            previous_response_id=last["id"], user="a" * 20_000, max_output_tokens=1
        )
        assert last["store"]
    assert "The beginning" in client.api.prompt_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_request_is_not_stored_on_the_event_loop(client, monkeypatch, stream):
    threads, add = [], ResponseStore.add

    def add_and_tell(*arguments):
        threads.append(threading.current_thread().name)
        return add(*arguments)

    monkeypatch.setattr(ResponseStore, "add", add_and_tell)
    response = (client.streamed if stream else client.create)(user="a" * 200_000)
    assert client.retrieve(response["id"]) == response and threads == ["render_0"]


def test_a_stream_cut_off_as_a_thread_ends_it_is_stored_once(client, tagged, monkeypatch):
    began, go_on, ends, end = threading.Event(), threading.Event(), [], ResponseRenderer.last_events

    def end_late(renderer):
        began.set()
        go_on.wait(30)
        ends.append(end(renderer))

    monkeypatch.setattr(ResponseRenderer, "last_events", end_late)
    body = {"input": "Hello", "stream": True, "user": "a" * 200_000}
    with tagged.http.stream("POST", RESPONSES, content=json.dumps(body)) as stream:
        assert began.wait(30)
        (request,) = (one for one in tagged.app.supervisor.open if one.growth)
        tagged.app.loop.call_soon_threadsafe(request.evict)
        failed = parse_events(stream.read().decode())[-1]["response"]
    go_on.set()
    wait_until(lambda: ends)
    assert failed["status"] == "failed" and client.retrieve(failed["id"]) == failed


def cost(stored: Stored) -> int:
    return stored.held_bytes + stored.turn.held_bytes


def new_turn(previous: Stored | None, *sizes: int, scored: int = 0) -> Stored:
    items = {
        new_id(MessageItem): encode_compactly(MessageItem(role="user", content="a" * size))
        for size in sizes
    }
    scores = Scores()
    for token in range(scored):
        scores.tokens.append(token)
        scores.rows.append(Logprobs(-1.0, [1] * 5, [-1.0] * 5))
    by_item = {next(iter(items)): scores} if scored else None
    turn = Turn(new_id(), previous and previous.turn, {}, items)
    return Stored(turn, encode_compactly("a" * 600), by_item)


@pytest.mark.parametrize(
    ("sizes", "scored"), [([1], 0), ([1] * 50, 0), ([20_000], 0), ([100], 3), ([100], 200)]
)
def test_the_limit_is_in_real_bytes(sizes, scored):
    limit = 200_000
    tracemalloc.start()
    try:
        store = ResponseStore(limit)
        for _ in range(3 * limit // cost(new_turn(None, *sizes, scored=scored))):
            store.add(new_turn(None, *sizes, scored=scored))
        gc.collect(0)
        full = tracemalloc.get_traced_memory()[0]
        del store
        freed = full - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.6 * limit < freed <= limit


def test_a_chain_takes_memory_in_proportion_to_its_length():
    store, turn = ResponseStore(1 << 30), None
    for _ in range(500):
        store.add(turn := new_turn(turn, 100))
    assert store.held_bytes == 500 * cost(turn) and len(turn.turn.context()) == 499


def test_a_chain_of_any_length_is_freed_without_recursion():
    store, last = ResponseStore(1 << 30), None
    for _ in range(30_000):
        last = new_turn(last)
    assert store.add(last) and store.delete(last.turn.id) and store.held_bytes == 0
    del last


def test_a_conversation_in_use_keeps_its_earlier_responses():
    store = ResponseStore(12 * cost(new_turn(None, 100)))
    store.add(first := new_turn(None, 100))
    turn = first
    for _ in range(6):
        for _ in range(3):
            store.add(new_turn(None, 100))
        store.add(turn := new_turn(turn, 100))
    assert store.find(first.turn.id) is first


def test_the_store_counts_exactly_what_it_keeps_alive():
    """A turn may continue one that has gone meanwhile, as a request that was open then does."""
    rng, store, turns = random.Random(0), ResponseStore(40_000), []
    for _ in range(400):
        if turns and rng.random() < 0.25:
            store.delete(rng.choice(turns[-20:]).turn.id)
        else:
            previous = rng.choice(turns[-20:]) if turns and rng.random() < 0.7 else None
            turns.append(new_turn(previous, rng.randrange(4000)))
            assert store.add(turns[-1]) == (store.find(turns[-1].turn.id) is not None)
        found = [one for one in turns if store.find_item(next(iter(one.turn.outputs)))]
        assert all(store.find(one.turn.id) is one for one in found)
        alive = {*found, *(turn for one in found for turn in one.turn.chain())}
        assert store.held_bytes == sum(one.held_bytes for one in alive) <= store.limit_bytes
