"""Responses and Messages on a real cluster, across the hand-over and the loss of a worker."""

import json
import os
import signal

from cluster.test_failover import wait_replaced
from support.api.messages import MESSAGES, TOOLS, MessagesClient
from support.api.responses import RESPONSES, Responses, parse_events, texts
from support.api.served import CHAT, WEATHER, Api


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


def test_a_message_survives_a_lost_worker(tight, gates):
    api, fields = Api(tight.url), {"temperature": 0, "max_tokens": 100}
    messages = [{"role": "user", "content": "Tell another story, for another dialect."}]
    chat = api.whole(CHAT, messages=messages, **fields)
    assert chat["usage"]["completion_tokens"] == 100
    (victim,) = tight.workers("decode")
    failovers = tight.describe()["counters"]["failovers"]
    body = {"model": "", "max_tokens": 100, "messages": messages, "extra_body": fields}
    with gates.slow(), MessagesClient(api).client.messages.stream(**body) as stream:
        for _ in range(3):
            next(stream.text_stream)
        os.kill(victim["pid"], signal.SIGKILL)
        message = stream.get_final_message()
    wait_replaced(tight, victim)
    assert tight.describe()["counters"]["failovers"] == failovers + 1
    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert message.usage.cache_read_input_tokens >= 16


def test_a_forced_call_and_its_answer_are_the_same_in_every_dialect(tiny_cluster):
    api, ask = Api(tiny_cluster.url), [{"role": "user", "content": "Oslo?"}]
    assert tiny_cluster.describe()["formats"] == {"tool_calls": "hermes", "reasoning": "none"}
    fields = {"temperature": 1, "seed": 3, "model": ""}
    chat = {"tools": [WEATHER], **fields}
    responses = {"tools": [{"type": "function", **WEATHER["function"]}], **fields}
    claude = {"tools": TOOLS[:1], **fields}
    one = {"parallel_tool_calls": False, "tool_choice": "required"}
    reply = api.whole(CHAT, messages=ask, **chat, **one)["choices"][0]["message"]
    response = api.whole(RESPONSES, input=ask, **responses, **one)
    choice = {"type": "tool", "name": "weather"}
    blocks = api.whole(MESSAGES, messages=ask, max_tokens=200, **claude, tool_choice=choice)[
        "content"
    ]
    (call,), (item,), (block,) = reply["tool_calls"], response["output"], blocks
    assert call["function"]["arguments"] == item["arguments"]
    assert json.loads(item["arguments"]) == block["input"]

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Cold."}
    answer = api.whole(CHAT, messages=[*ask, reply, result], max_tokens=8, **chat)
    text, prompt_tokens = (
        answer["choices"][0]["message"]["content"],
        answer["usage"]["prompt_tokens"],
    )
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Cold."}
    responses |= {"previous_response_id": response["id"], "max_output_tokens": 8}
    response = api.whole(RESPONSES, input=[result], **responses)
    assert (texts(response), response["usage"]["input_tokens"]) == (
        [("message", text)],
        prompt_tokens,
    )
    result = {"type": "tool_result", "tool_use_id": block["id"], "content": "Cold."}
    turns = [*ask, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    message = api.whole(MESSAGES, messages=turns, max_tokens=8, **claude)
    usage = message["usage"]
    assert message["content"][0]["text"] == text
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == prompt_tokens
