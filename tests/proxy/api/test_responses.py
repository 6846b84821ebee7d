"""What a response holds, streamed and whole, against a scripted backend."""

import json

import openai
import pydantic
import pytest

from kvrelay.proxy.backend import Overloaded, Rejected, Unavailable
from support.api.fake_backend import Script, wait_until
from support.api.responses import LOGPROBS, NOW, OSLO, RESPONSES, TOOLS, Responses, parse_events
from support.api.responses import texts as written
from support.api.served import CHAT

THOUGHT = "<think>\nAsk.\n</think>\n\n"


@pytest.fixture
def client(tagged):
    return Responses(tagged)


def test_a_text_answer_with_its_usage(client, tagged):
    tagged.say('Grüße, "세계"\n', cached_tokens=3)
    response = client.both()
    assert written(response) == [("message", 'Grüße, "세계"\n')]
    assert (response["status"], response["model"]) == ("completed", "tiny")
    assert response["completed_at"] >= response["created_at"]
    prompt, output = len(tagged.backend.prompt.tokens), len(tagged.backend.script.tokens)
    assert response["usage"] == {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + output,
    }


def test_an_empty_answer_is_an_empty_message(client, tagged):
    tagged.say("")
    assert written(client.both()) == [("message", "")]


@pytest.mark.parametrize("per_read", [1, 3, 1000])
def test_reasoning_text_and_calls_are_items_in_order(client, tagged, per_read):
    tagged.say(f"{THOUGHT}One moment.\n{OSLO}\n{NOW}", per_read=per_read)
    response = client.both(tools=TOOLS)
    assert written(response) == [
        ("reasoning", "Ask."),
        ("message", "One moment."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", "{}"),
    ]
    assert [item["name"] for item in response["output"][2:]] == ["weather", "clock"]
    assert len({item["call_id"] for item in response["output"][2:]}) == 2
    assert {item["status"] for item in response["output"]} == {"completed"}
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


@pytest.mark.parametrize("per_read", [1, 1000])
@pytest.mark.parametrize("top_logprobs", [0, 1])
def test_text_after_a_call_is_a_message_of_its_own(client, tagged, per_read, top_logprobs):
    tagged.say(f"First.{NOW}Then.", per_read=per_read)
    response = client.both(tools=TOOLS, top_logprobs=top_logprobs)
    assert written(response) == [
        ("message", "First."),
        ("function_call", "{}"),
        ("message", "Then."),
    ]
    for item in response["output"][::2]:
        (part,) = item["content"]
        assert "".join(row["token"] for row in part["logprobs"]) == part["text"] * top_logprobs


def test_a_reply_cut_anywhere_is_incomplete_and_can_be_continued(client, tagged):
    city = "Oslo " * 60  # only a long call streams
    tagged.say(f"{THOUGHT}Wait.\n{OSLO.replace('Oslo', city)}")
    cut_kinds, length = set(), len(tagged.backend.script.tokens)
    for limit in (*range(1, 24, 3), *range(length - 21, length, 4)):
        response = client.both(tools=TOOLS, max_output_tokens=limit)
        assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", limit)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        *earlier, last = response["output"]
        assert all(item["status"] == "completed" for item in earlier)
        whole_call = last.get("arguments") == f'{{"city": "{city}"}}'
        assert last["status"] == ("completed" if whole_call else "incomplete")
        cut_kinds.add(last["type"])
        client.create(tools=TOOLS, previous_response_id=response["id"], max_output_tokens=1)
    assert cut_kinds == {"reasoning", "message", "function_call"}


def test_a_broken_call_is_incomplete_though_text_follows(client, tagged):
    tagged.say(OSLO.replace("Oslo", "near " * 60 + '" Oslo'))
    call, text = client.both(tools=TOOLS)["output"]
    assert (call["status"], text["type"]) == ("incomplete", "message")


def test_a_call_that_a_stop_string_cuts_is_incomplete(client, tagged):
    tagged.say(OSLO.replace("Oslo", "near " * 60 + "Oslo"))
    response = client.both(tools=TOOLS, stop="Oslo")
    assert (response["status"], response["output"][0]["status"]) == ("completed", "incomplete")


def test_a_summary_is_the_whole_reasoning(client, tagged):
    tagged.say(f"{THOUGHT}Yes.")
    item = client.both(reasoning={"summary": "auto"})["output"][0]
    assert (item["summary"], item["content"]) == ([{"type": "summary_text", "text": "Ask."}], [])


def test_hidden_reasoning_is_still_counted(client, tagged):
    tagged.say(f"{THOUGHT}Yes.")
    response = client.both(include_reasoning=False)
    assert written(response) == [("message", "Yes.")]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


@pytest.mark.parametrize("per_read", [1, 1000])
@pytest.mark.parametrize(
    "text", ["Grüße, 세계 <b>", "so it goes " * 15 + "on"], ids=["short", "long"]
)
def test_logprobs_are_those_of_the_text_alone(client, tagged, text, per_read):
    before, tokens, after = map(tagged.encode, (THOUGHT, text, f"\n{OSLO}"))
    tagged.backend.script = Script([*before, *tokens, *after], per_read=per_read)
    response = client.both(tools=TOOLS, include=LOGPROBS, top_logprobs=2)
    assert [kind for kind, _ in written(response)] == ["reasoning", "message", "function_call"]
    rows = response["output"][1]["content"][0]["logprobs"]
    assert [row["logprob"] for row in rows] == [-token / 100 for token in tokens]
    assert bytes(byte for row in rows for byte in row["bytes"]).decode() == text
    assert {tuple(top["logprob"] for top in row["top_logprobs"]) for row in rows} == {(-0.1, -0.11)}
    assert client.retrieve(response["id"], include=LOGPROBS) == response


def test_a_long_stream_ends_with_all_its_logprobs(client, tagged):
    tagged.say("so it goes " * 14, per_read=16)
    response = client.both(top_logprobs=20)
    (part,) = response["output"][0]["content"]
    assert "".join(row["token"] for row in part["logprobs"]) == part["text"]
    assert client.retrieve(response["id"]) == response


def test_the_response_repeats_the_request(client):
    fields = {
        "instructions": "Be brief.",
        "max_output_tokens": 5,
        "max_tool_calls": 2,
        "metadata": {"run": "7"},
        "parallel_tool_calls": False,
        "prompt_cache_key": "a",
        "reasoning": {"effort": "low"},
        "safety_identifier": "b",
        "store": False,
        "temperature": 0.0,
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "tool_choice": "none",
        "tools": [TOOLS[0] | {"strict": False}],
        "top_p": 0.5,
        "truncation": "auto",
        "user": "c",
    }
    response = client.both(**fields)
    assert {name: response[name] for name in fields} == fields


def test_the_breakdown_is_given_on_request(client, tagged):
    (breakdown,) = client.both(return_breakdown=True)["breakdown"]
    assert breakdown["kv_bytes"] == len(tagged.backend.prompt.tokens)


class Place(pydantic.BaseModel):
    city: str


def test_the_package_parses_structured_text_and_calls(client, tagged):
    responses = client.sdk.responses
    tagged.say('{"city": "Oslo"}')
    parsed = responses.parse(model="tiny", input="Where?", text_format=Place)
    assert parsed.output_parsed == Place(city="Oslo")
    assert "city" in tagged.backend.prompt.sampling.grammar
    tagged.say(OSLO.replace('"Oslo"', " " * 300 + '"Oslo"'))  # long enough to stream
    tool = openai.pydantic_function_tool(Place, name="weather")
    with responses.stream(model="tiny", input="Where?", tools=[tool]) as stream:
        snapshots = [event.snapshot for event in stream if event.type.endswith("arguments.delta")]
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Place(city="Oslo")
    assert len(snapshots) > 1 and snapshots[-1] == call.arguments


def test_the_packages_stream_helper_follows_reasoning_and_text(client, tagged):
    tagged.say(f"{THOUGHT}It is cold.")
    with client.sdk.responses.stream(model="tiny", input="Hello") as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "It is cold."


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Unavailable("No worker is left."), "server_error"),
        (Overloaded("Too much."), "rate_limit_exceeded"),
        (Rejected("Too slow a grammar."), "invalid_prompt"),
    ],
)
def test_a_failed_stream_says_so_and_keeps_its_output(client, tagged, failure, code):
    tagged.say("so it goes " * 40, interrupt_at=80, failure=failure)
    *events, error, failed = client.events(include=LOGPROBS)
    assert (error["type"], error["message"]) == ("error", str(failure))
    response = failed["response"]
    assert (failed["type"], response["status"]) == ("response.failed", "failed")
    assert response["error"] == {"code": code, "message": str(failure)}
    assert written(response) == [("message", "".join(event.get("delta", "") for event in events))]
    assert response["output"][0]["status"] == "incomplete"
    assert client.retrieve(response["id"]) == response
    with pytest.raises(openai.APIError, match=str(failure)):
        list(client.sdk.responses.create(model="tiny", input="Hello", stream=True))


def test_a_stream_that_the_server_cuts_off_fails_in_the_same_way(client, tagged):
    tagged.say("so it goes", interrupt_at=2)
    body = {"input": "Hello", "stream": True}
    with tagged.http.stream("POST", RESPONSES, content=json.dumps(body)) as stream:
        wait_until(lambda: tagged.backend.generations[-1].generated == 2)
        (request,) = (one for one in tagged.app.supervisor.open if one.generation)
        tagged.app.loop.call_soon_threadsafe(request.evict)
        *_, error, failed = parse_events(stream.read().decode())
    assert (error["code"], failed["type"]) == ("overloaded", "response.failed")


def test_what_a_stream_has_sent_still_counts_against_the_budget(tagged):
    def held_bytes(path: str, **body) -> int:
        tagged.say("so it goes " * 40, interrupt_at=100)
        with tagged.http.stream("POST", path, content=json.dumps({"stream": True, **body})):
            generation = tagged.backend.generations[-1]
            wait_until(lambda: generation.generated == 100)
            (request,) = (one for one in tagged.app.supervisor.open if one.generation is generation)
            return request.growth()

    messages = [{"role": "user", "content": "Hello"}]
    chat = held_bytes(CHAT, messages=messages, logprobs=True, top_logprobs=20)
    assert held_bytes(RESPONSES, input=messages, top_logprobs=20) > chat + 90 * 20 * 12
