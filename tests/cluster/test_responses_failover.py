"""A response on a real cluster, across the hand-over and the loss of a worker."""

import os
import signal

from cluster.test_failover import wait_replaced
from support.api.responses import RESPONSES, Responses, parse_events, texts
from support.api.served import CHAT, Api


def test_a_response_survives_a_lost_worker_and_is_continued(tight, gates):
    api, fields = Api(tight.url), {"temperature": 1, "seed": 5, "ignore_eos": True}
    messages = [{"role": "user", "content": "Tell a story that no other test has asked for."}]
    chat = api.whole(CHAT, messages=messages, max_tokens=100, **fields)
    body = {"input": messages, "max_output_tokens": 100, "return_breakdown": True, **fields}
    (victim,) = tight.workers("decode")
    with gates.slow(), api.http.stream("POST", RESPONSES, json=body | {"stream": True}) as stream:
        chunks, seen = stream.iter_text(), ""
        while seen.count("event: response.output_text.delta") < 3:
            seen += next(chunks)
        os.kill(victim["pid"], signal.SIGKILL)
        response = parse_events(seen + "".join(chunks))[-1]["response"]
    wait_replaced(tight, victim)
    assert response["breakdown"][0]["failovers"] == 1
    assert texts(response) == [("message", chat["choices"][0]["message"]["content"])]
    usage = Responses(api).create(previous_response_id=response["id"], max_output_tokens=2)["usage"]
    assert usage["input_tokens"] > response["usage"]["input_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] >= 16
