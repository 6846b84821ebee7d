"""On Anthropic's routes, every layer's errors have Anthropic's shape."""

import json

import anthropic
import pytest

from kvrelay.proxy.api import limits
from kvrelay.proxy.backend import Overloaded, Unavailable
from kvrelay.proxy.http.config import Cors
from kvrelay.proxy.http.connections import MAX_HEADERS
from support.api import raw
from support.api.fake_backend import Script
from support.api.messages import BASE, COUNT, MESSAGES, MessagesClient, error_of, named_events

PAGE = "https://app.example"


def kind(answer) -> tuple[int, str]:
    assert answer.json()["request_id"] == answer.headers["request-id"]
    return answer.status_code, error_of(answer.text)[0]


def test_keys(start):
    api = start(["key"])
    for options in ({"api_key": "key"}, {"api_key": None, "auth_token": "key"}):
        message = MessagesClient(api, **options).client.messages.create(**BASE)
        assert message.id == f"msg_{message._request_id}"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refused:
        MessagesClient(api, api_key="other").create()
    assert kind(refused.value.response) == (401, "authentication_error")
    assert refused.value.request_id


@pytest.mark.parametrize("path", [MESSAGES, f"/llm{COUNT}"])
def test_errors_of_the_app(start, path):
    api = start(root_path="/llm")
    assert kind(api.http.post(path, content="{")) == (400, "invalid_request_error")
    assert kind(api.post(path, **BASE | {"model": "other"})) == (404, "not_found_error")
    assert kind(api.post(f"{path}/batches")) == (404, "not_found_error")
    assert kind(api.http.get(path)) == (405, "invalid_request_error")
    for failure, expected in [
        (Overloaded(), (429, "rate_limit_error")),
        (Unavailable(), (503, "overloaded_error")),
        (RuntimeError("a fault of ours"), (500, "api_error")),
    ]:
        api.backend.unavailable = failure
        answer = api.post(path, **BASE)
        assert kind(answer) == expected
        assert ("retry-after" in answer.headers) == (answer.status_code != 500)


def test_a_draining_server(start):
    api = start()
    api.supervisor.state = "draining"
    assert kind(api.post(MESSAGES, **BASE)) == (503, "overloaded_error")


def test_errors_of_the_connection(start):
    api = start(client_timeout_s=0.1)
    head = raw.head(9, f"{MESSAGES}?beta=true")
    cases = [
        (raw.head(limits.MAX_BODY_BYTES + 1, MESSAGES), 413, "invalid_request_error"),
        (head[:-2] + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431, "invalid_request_error"),
        (head[:-2], 408, "timeout_error"),
        (head + b"{", 408, "timeout_error"),
    ]
    for sent, status, expected in cases:
        with raw.send(api.url, sent) as connection:
            answer = raw.response(connection)
            assert (answer.status, error_of(answer.read())[0]) == (status, expected)


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_stream_that_fails_ends_with_an_error_event(start, tokens):
    api = start()
    api.backend.script = Script(interrupt_at=tokens, failure=Unavailable("No tries are left."))
    *before, (_, data) = named_events(api.post(MESSAGES, **BASE, stream=True).text)
    assert error_of(data) == ("overloaded_error", "No tries are left.")
    assert bool(before) == bool(tokens) and "message_stop" not in dict(before)
    with pytest.raises(anthropic.APIStatusError, match="No tries are left"):
        list(MessagesClient(api).client.messages.create(**BASE, stream=True))


def test_a_stream_that_a_stop_cuts_ends_with_an_error_event(start):
    api = start()
    api.backend.script = Script(interrupt_at=1)
    stream = MessagesClient(api).client.messages.create(**BASE, stream=True)
    next(stream)
    api.app.loop.call_soon_threadsafe(api.app.server.stop)
    with pytest.raises(anthropic.APIStatusError, match="shutting down") as failure:
        list(stream)
    assert error_of(json.dumps(failure.value.body))[0] == "overloaded_error"


def test_a_page_may_send_anthropics_headers_and_read_the_request_id(start):
    api = start(["key"], cors=Cors((PAGE,)))
    sent = "x-api-key, anthropic-version, anthropic-dangerous-direct-browser-access"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": sent}
    before = api.http.options(MESSAGES, headers={"Origin": PAGE, **asking})
    assert (before.status_code, before.headers["access-control-allow-headers"]) == (200, sent)
    answer = api.http.post(MESSAGES, json=BASE, headers={"Origin": PAGE, "x-api-key": "key"})
    assert "Request-Id" in answer.headers["access-control-expose-headers"].split(", ")


def test_openai_routes_keep_their_shape_whatever_the_headers(api):
    answer = api.http.post("/v1/chat/completions", headers={"anthropic-version": "2023-06-01"})
    assert answer.json().keys() == {"error"} and "request-id" not in answer.headers
