"""An answer is the same however many of its tokens come at once, as they do with speculation."""

import re

import pytest

from support.api.messages import TOOLS as MESSAGES_TOOLS
from support.api.messages import MessagesClient
from support.api.responses import OSLO, Responses
from support.api.responses import TOOLS as RESPONSES_TOOLS
from support.api.served import CHAT, COMPLETIONS, WEATHER

OUTPUT = f"<think>Ask; 세계.</think>Well, 세계 and all. {OSLO} Done; more"
# Within a token, across characters of several tokens, in a call, after it, and never.
STOPS = ["ll", "계 a", "Oslo", ";", "more!"]
_VARYING = re.compile(r"'(id|call_id|created_at|completed_at)': [^,}]*")


def completions(api, stop, limit):
    body = {"stop": stop, "max_tokens": limit, "logprobs": 2, "echo": True, "n": 2}
    return _with_usage(api, COMPLETIONS, body)


def chat(api, stop, limit):
    body = {"stop": stop, "max_tokens": limit, "logprobs": True, "tools": [WEATHER]}
    return _with_usage(api, CHAT, body | {"return_token_ids": True})


def _with_usage(api, path, body):
    *_, last, _ = api.events(path, **body, stream_options={"include_usage": True})
    assert last["usage"] == api.whole(path, **body)["usage"]
    return api.both(path, **body), last["usage"], last["usage"]["completion_tokens"]


def responses(api, stop, limit):
    body = {"stop": stop, "max_output_tokens": limit, "top_logprobs": 1, "tools": RESPONSES_TOOLS}
    response = Responses(api).both(**body)
    return response, response["usage"]["output_tokens"]


def messages(api, stop, limit):
    message = MessagesClient(api).both(stop_sequences=stop, max_tokens=limit, tools=MESSAGES_TOOLS)
    return message.to_dict(), message.usage.output_tokens


def check(api, ask, stop, limit, sizes):
    """Each `ask` also checks that the stream joins to the whole answer."""
    answers = []
    for size in (1, *sizes):
        api.say(OUTPUT, per_read=size)
        *answer, tokens = ask(api, [stop], limit)
        answers.append(_VARYING.sub("", str(answer)))
        # What the backend is told to keep, and so what the log counts, is what `usage` has.
        lengths = api.backend.generations[-1].lengths
        assert not lengths or sum(lengths.values()) == tokens
    assert answers[1:] == answers[:1] * len(sizes)
    return lengths


each_dialect = pytest.mark.parametrize("ask", [completions, chat, responses, messages])


@each_dialect
def test_a_stop_string_among_the_tokens_of_one_step(tagged, ask):
    tagged.backend.max_model_len = 1 << 14
    length = len(tagged.encode(OUTPUT))
    # In one read, the stop string comes together with the EOS, or with the last token allowed.
    for limit in (length + 1, length):
        assert check(tagged, ask, "계 a", limit, [1000])


@pytest.mark.long
@each_dialect
@pytest.mark.parametrize("stop", STOPS)
def test_any_stop_and_limit_at_any_size_of_step(tagged, ask, stop):
    tagged.backend.max_model_len = 1 << 14
    length = len(tagged.encode(OUTPUT))
    for limit in (length + 1, length - 1, length // 2, length // 4):
        check(tagged, ask, stop, limit, [2, 3, 5, 6, 1000])
