"""In chat, stop strings apply to the answer, with its tool calls, and not to reasoning."""

import json

import pytest

from support.api.served import CHAT, COMPLETIONS, WEATHER

THOUGHT = "Question: why?\n\nSo."
ARGUMENTS = json.dumps({"city": "Oslo"})
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


@pytest.mark.parametrize("per_read", [1, 100])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("stop", ["Question:", "\n\n"])
def test_reasoning_is_not_stopped(tagged, stop, opened, per_read):
    kept = f"{'' if opened else '<think>'}\n{THOUGHT}\n</think>\n\nYes.{stop}"
    tagged.say(f"{kept} more", per_read=per_read)
    body = {"stop": [stop], "chat_template_kwargs": {"open_thought": opened}}
    (choice,) = tagged.both(CHAT, **body, logprobs=True, return_token_ids=True)
    assert choice["message"]["reasoning_content"] == THOUGHT
    assert choice["message"]["content"] == "Yes."
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["token_ids"] == tagged.encode(kept)
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == kept
    assert tagged.backend.generations[-1].stopped == [0]
    (choice,) = tagged.both(CHAT, **body, include_stop_str_in_output=True, include_reasoning=False)
    assert choice["message"] == {"role": "assistant", "content": f"Yes.{stop}"}


def test_a_stop_string_does_not_span_the_end_of_reasoning(tagged):
    tagged.say("<think>a</think>b")
    (choice,) = tagged.both(CHAT, stop=["ab", "a<", ">b", "</think>"])
    assert (choice["message"]["content"], choice["stop_reason"]) == ("b", None)


def test_min_tokens_counts_reasoning(tagged):
    early = "<think>So.</think>a;"
    tagged.say(f"{early}b;c")
    for min_tokens, content in ((-1, "a"), (0, "a;b")):
        (choice,) = tagged.both(CHAT, stop=";", min_tokens=len(tagged.encode(early)) + min_tokens)
        assert choice["message"]["content"] == content


def test_completions_have_no_reasoning_to_spare(tagged):
    tagged.say(f"<think>{THOUGHT}</think>Yes.")
    assert (
        tagged.both(COMPLETIONS, stop="\n\n", max_tokens=99)[0]["text"] == "<think>Question: why?"
    )


@pytest.mark.parametrize("per_read", [1, 1000])
@pytest.mark.parametrize(
    ("output", "stop", "content", "calls", "stopped"),
    [
        (f"<think></tool_call></think>{CALL}\n{CALL}", "</tool_call>", None, 1, True),
        (f"Wait.{CALL}\n{CALL}", "Question:", "Wait.", 2, False),
        (f"{CALL}Done. Question: more", "Question:", "Done. ", 1, True),
        (f"Question: {CALL}", "Question:", "", 0, True),
        ("One\n\ntwo", "\n\n", "One", 0, True),
        ("One\n\n", "\n\n", "One", 0, True),
    ],
)
def test_stop_strings_are_found_before_calls_are_parsed(
    tagged, output, stop, content, calls, stopped, per_read
):
    tagged.say(output, per_read=per_read)
    (choice,) = tagged.both(CHAT, tools=[WEATHER], stop=stop)
    found = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", ())]
    assert (choice["message"]["content"], found) == (content, [ARGUMENTS] * calls)
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    assert choice["stop_reason"] == (stop if stopped else None)


def test_white_space_stops_at_its_own_token_when_tools_are_offered(tagged):
    early = "One\n"
    tagged.say(f"{early}two\nthree")
    body = {"tools": [WEATHER], "stop": "\n", "return_token_ids": True}
    assert tagged.both(CHAT, **body)[0]["token_ids"] == tagged.encode(early)
    (choice,) = tagged.both(CHAT, **body, min_tokens=len(tagged.encode(early)))
    assert choice["message"]["content"] == f"{early}two"
