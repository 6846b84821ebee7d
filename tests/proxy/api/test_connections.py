"""Hang-ups, and streams that go on while other requests are slow to prepare."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvrelay.proxy.api.logprobs import LogprobWriter
from kvrelay.proxy.text.grammar_check import GrammarChecker
from kvrelay.proxy.text.template import ChatTemplate
from kvrelay.proxy.text.tokenizer import TextTokenizer
from support.api.fake_backend import Script, wait_until
from support.api.served import CHAT, COMPLETIONS, HELLO


@pytest.fixture(scope="module")
def guarded(fake_apis, serve_fake):
    return serve_fake(fake_apis["plain"].model, api_key="sesame")


def open_request(url: str, body: dict) -> socket.socket:
    address, data = httpx.URL(url), json.dumps(body)
    connection = socket.create_connection((address.host, address.port), timeout=30)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer sesame\r\n"
    connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_sent", [0, 3])
def test_hanging_up_closes_the_generation(guarded, stream, tokens_sent):
    guarded.backend.reset()
    guarded.backend.script = Script(interrupt_at=tokens_sent)
    with open_request(guarded.url, {"messages": HELLO, "stream": stream}) as connection:
        wait_until(lambda: guarded.backend.generations)
        if stream:  # the headers do not wait for a token
            assert connection.recv(12) == b"HTTP/1.1 200"
        (generation,) = guarded.backend.generations
        assert not generation.closed
    wait_until(lambda: generation.closed)


@pytest.mark.parametrize(
    ("owner", "method", "path", "body"),
    [
        (GrammarChecker, "check", COMPLETIONS, {"guided_regex": "a"}),
        (ChatTemplate, "render", CHAT, {}),
        (TextTokenizer, "encode_or_bound", COMPLETIONS, {}),
        (TextTokenizer, "encode_or_bound", "/tokenize", {"prompt": "a"}),
        *(
            (LogprobWriter, "for_completion", COMPLETIONS, {"prompt": [7] * 999, **scored})
            for scored in ({"echo": True, "logprobs": 1, "stream": s} for s in (False, True))
        ),
    ],
)
def test_slow_work_for_one_request_stalls_no_other(api, monkeypatch, owner, method, path, body):
    entered, released, original = threading.Event(), threading.Event(), getattr(owner, method)

    def held_up(*arguments, **options):
        entered.set()
        released.wait(30)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, held_up)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(api.post, path, **body)
        assert entered.wait(30)
        assert api.events(COMPLETIONS, prompt=[5, 6])[-1] == "[DONE]"
        assert not slow.done()
        released.set()
        assert slow.result().status_code == 200
