"""The replies and the streams of Anthropic's Messages API, against a scripted backend."""

import json

import anthropic
import pytest
from anthropic.types import ModelInfo
from anthropic.types.beta import BetaMessage
from msgspec.structs import replace
from pydantic import BaseModel

from kvrelay.proxy.text.tool_calls import HELD_CHARS
from support.api.fake_backend import Script
from support.api.messages import BASE, TOOLS, MessagesClient, strictly
from support.api.served import HELLO

OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
THOUGHT = '<think>\nA "cold" place, 雪.\n</think>\n\n'


@pytest.fixture(scope="module")
def clients(fake_apis):
    return {name: MessagesClient(fake_apis[name]) for name in ("plain", "tagged")}


@pytest.fixture
def plain(clients, api):
    return clients["plain"]


@pytest.fixture
def thinker(clients, tagged):
    return clients["tagged"]


def blocks(message) -> list[tuple]:
    fields = {"text": ["text"], "thinking": ["thinking"], "tool_use": ["name", "input"]}
    return [(b.type, *(getattr(b, name) for name in fields[b.type])) for b in message.content]


def sent_back(message) -> list[dict]:
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "4"} for call in calls]
    turn = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
    return [*HELLO, turn, {"role": "user", "content": results or "Go on."}]


def test_text_and_usage(plain, api):
    said = 'Hi "" there,\n\n雪 🙂'
    api.say(said, cached_tokens=3)
    message = plain.both(model="alias")
    assert blocks(message) == [("text", said)]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("tiny", "end_turn", None)
    usage = message.usage
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (3, 0)
    assert usage.input_tokens == len(api.backend.prompt.tokens) - 3
    assert usage.output_tokens == len(api.encode(said)) + 1
    first = plain.events()[0].message
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], None, 0)
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (
        usage.input_tokens,
        3,
    )


@pytest.mark.parametrize("per_read", [1, 7, 1000])
def test_thinking_text_and_calls_are_blocks_in_order(thinker, tagged, per_read):
    tagged.say(f"{THOUGHT}One moment.\n{OSLO}\n{NOW}", per_read=per_read)
    message = thinker.both(tools=TOOLS)
    assert blocks(message) == [
        ("thinking", 'A "cold" place, 雪.'),
        ("text", "One moment."),
        ("tool_use", "weather", {"city": "Oslo"}),
        ("tool_use", "clock", {}),
    ]
    assert message.stop_reason == "tool_use" and message.content[0].signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= message.usage.output_tokens
    thinker.create(tools=TOOLS, messages=sent_back(message))
    assert "One moment." in tagged.prompt_text() and "Oslo" in tagged.prompt_text()


def test_a_long_answer_is_rendered_in_turns(plain, api):
    api.backend.max_model_len = 10_000
    api.backend.script = Script([40, 41] * 2500, per_read=5000)
    assert len(plain.both(max_tokens=6000).content[0].text) >= 5000


def test_an_empty_answer_has_no_block_and_can_be_sent_back(plain, api):
    api.say("")
    message = plain.both()
    assert (message.content, message.stop_reason) == ([], "end_turn")
    plain.create(messages=sent_back(message))


def test_a_stop_sequence(plain, api):
    api.say("one two three")
    message = plain.both(stop_sequences=["three", " tw"])
    assert blocks(message) == [("text", "one")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " tw")


def test_max_tokens_is_lowered_to_fit_the_context(plain, api):
    api.backend.max_model_len = len(plain.prompt()) + 5
    for asked, reason in [(5, "max_tokens"), (32_000, "model_context_window_exceeded")]:
        message = plain.both(max_tokens=asked)
        assert (message.stop_reason, message.usage.output_tokens) == (reason, 5)


def test_the_servers_cap_on_an_answer_is_max_tokens(serve_fake, api):
    capped = MessagesClient(serve_fake(replace(api.model, max_output_tokens=3)))
    message = capped.both(max_tokens=32_000)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 3)
    assert capped.client.models.retrieve("tiny").max_tokens == 3


def test_no_tokens_only_fills_the_cache(plain, api):
    message = plain.both(max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert api.backend.prompt.sampling.max_tokens == message.usage.output_tokens == 0


def test_a_call_cut_anywhere_keeps_its_complete_values_and_can_be_sent_back(thinker, tagged):
    arguments = {"city": 'a"雪', "at": [12, {"b": None}]}
    call = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=False)
    call = call.replace('{"city', "{" + " " * HELD_CHARS + '"city')  # only a long call streams
    tagged.say(f"<tool_call>{call}</tool_call>")
    before = len(tagged.encode(f"<tool_call>{call[: call.index('city')]}"))
    inputs = []
    for max_tokens in range(before, len(tagged.backend.script.tokens)):
        message = thinker.both(tools=TOOLS, max_tokens=max_tokens)
        assert message.stop_reason == "max_tokens"
        inputs.append(message.content[-1].input)
        thinker.create(tools=TOOLS, messages=sent_back(message))
    assert inputs[0] == {} and {"city": 'a"雪'} in inputs and inputs[-1] == arguments
    assert {one["city"] for one in inputs if one} == {'a"雪'}


def test_omitted_thinking_comes_back_in_its_signature(serve_fake, tagged):
    template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}{% endfor %}"
    api = serve_fake(tagged.model, chat_template=template)
    client = MessagesClient(api)
    api.say(f"{THOUGHT}Yes.")
    shown = client.both()
    omitted = client.both(thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(omitted) == [("thinking", ""), ("text", "Yes.")]
    assert client.prompt(messages=sent_back(omitted)) == client.prompt(messages=sent_back(shown))
    assert "cold" in api.prompt_text()
    omitted.content[0].signature += "!"
    altered = client.refused(messages=sent_back(omitted))
    assert altered == "messages[1].content[0].signature: has been altered"


def test_without_parallel_tool_use_there_is_one_call(thinker, tagged):
    tagged.say(f"{OSLO}\n{NOW}")
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = thinker.both(tools=TOOLS, tool_choice=choice)
    assert blocks(message) == [("tool_use", "weather", {"city": "Oslo"})]


def test_the_packages_parse_helper(plain, api):
    class City(BaseModel):
        name: str

    api.say('{"name": "Oslo"}')
    assert plain.client.messages.parse(**BASE, output_format=City).parsed_output.name == "Oslo"
    assert '"name"' in api.backend.prompt.sampling.grammar


def test_the_beta_client(thinker, tagged):
    tagged.say(THOUGHT + OSLO)
    beta = thinker.client.beta.messages
    answer = beta.with_raw_response.create(**BASE, tools=TOOLS, betas=["any-2030-01-01"])
    whole = strictly(BetaMessage, answer.http_response.text)
    with beta.stream(**BASE, tools=TOOLS) as stream:
        assert blocks(stream.get_final_message()) == blocks(whole)
    counted = beta.count_tokens(model="tiny", messages=HELLO, tools=TOOLS)
    assert counted.input_tokens == whole.usage.input_tokens


def test_a_thread_is_refused_so_that_the_tool_runner_goes_on_without_one(thinker, tagged):
    with pytest.raises(anthropic.BadRequestError, match="thread: not supported") as refused:
        thinker.create(thread={"type": "continue", "previous_message_id": "a"}, messages=[])
    assert refused.value.error_code == "thread_unsupported_request"

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        tagged.say("It snows.")
        return f"Snow in {city}"

    tagged.say(OSLO)
    runner = thinker.client.beta.messages.tool_runner(**BASE, tools=[weather], max_iterations=3)
    assert blocks(runner.until_done()) == [("text", "It snows.")]
    assert all(part in tagged.prompt_text() for part in ("Hello", "Snow in Oslo"))


def test_models(plain, api):
    models = plain.client.models
    assert [model.id for model in models.list(limit=1)] == ["tiny", "alias"]
    assert [model.id for model in models.list(before_id="alias")] == ["tiny"]
    assert models.list(lifecycle=["retired"]).data == []
    alias = strictly(ModelInfo, models.with_raw_response.retrieve("alias").http_response.text)
    assert models.list().data[1].to_dict() == alias.to_dict() and alias.max_input_tokens == 2047
    with pytest.raises(anthropic.NotFoundError) as missing:
        models.retrieve("other")
    assert missing.value.body["error"]["type"] == "not_found_error"
    for name, value in [("limit", 0), ("limit", "²"), ("after_id", "other")]:
        with pytest.raises(anthropic.BadRequestError, match=name):
            models.list(**{name: value})
    assert api.http.get("/v1/models").json()["object"] == "list"
