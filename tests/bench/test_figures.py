"""Streams with scripted timing give exactly that timing. The clock is the script's own."""

import json

import pytest
from pytest import approx

from kvrelay.bench.client.stream import AnswerReader, BadStream
from kvrelay.bench.figures import gaps_ms, summarize
from kvrelay.bench.results import Limits, Record

LIMITS = Limits(ttft_ms=500, tpot_ms=50)
DONE = b"data: [DONE]\n\n"


def event(text=None, *, total=None, finish=None, **choice):
    choice = {"text": text, "finish_reason": finish, **choice}
    body = {"choices": [choice] if any(v is not None for v in choice.values()) else []}
    if total is not None:
        body["usage"] = {"prompt_tokens": 9, "completion_tokens": total}
    return b"data: %b\n\n" % json.dumps(body).encode()


def play(script, asked=5):
    answer = AnswerReader()
    for at_ms, data in script:
        answer.feed(data, at_ms / 1000)
    answer.end(at_ms / 1000)
    record = Record(status="completed", ended_s=at_ms / 1000, asked_output_tokens=asked)
    answer.fill(record)
    return record


def timed(*times_ms, sent_ms=0, **fields):
    fields = {"status": "completed", "input_tokens": 10, **fields}
    return Record(
        sent_s=sent_ms / 1000,
        ended_s=max(times_ms, default=sent_ms) / 1000,
        chunk_s=[at_ms / 1000 for at_ms in times_ms],
        chunk_tokens=[1] * len(times_ms),
        output_tokens=len(times_ms),
        **fields,
    )


@pytest.mark.parametrize(
    "noise",
    [
        b": keep-alive\n\n",
        b"event: ping\nid: 1\nretry: 5\n\n",
        event(delta={"role": "assistant"}),
        event(delta={"role": "assistant", "content": ""}, total=0, token_ids=[]),
        event(""),
        b'data: {"choices": [], "prompt_filter_results": []}\n\n',
    ],
)
def test_what_carries_no_token_is_not_the_first_token(noise):
    record = play([(5, noise), (100, event("a")), (130, event("b")), (131, event(total=2) + DONE)])
    assert (record.ttft_ms, record.tpot_ms, record.output_tokens) == approx((100, 30, 2))


@pytest.mark.parametrize(
    ("chunks", "last"),
    [
        ([event("", token_ids=[1] * n) for n in (1, 3, 1)], DONE),
        ([event("x", total=n) for n in (1, 4, 5)], DONE),
        ([event(" aa"), event(" bb cc dd"), event(" ee")], event(total=5) + DONE),
        ([event(" aa"), event(" bb cc dd"), event(" ee")], event("", finish="length", total=5)),
        ([event(" aa"), event(" bb cc dd"), event(" ee")], event(finish="length")),
        ([event(" aa", total=0), event(" bb cc dd", total=0), event(" ee", total=5)], DONE),
    ],
    ids=["ids", "running usage", "usage", "usage on the finish", "only length", "idle usage"],
)
def test_several_tokens_in_one_chunk(chunks, last):
    record = play([*zip((100, 190, 220), chunks, strict=True), (250, last)])
    figures = summarize([record], LIMITS)
    assert list(gaps_ms([record])) == approx([90, 0, 0, 30])
    assert figures.output_tokens == 5
    assert figures.second_token_ms.mean == approx(90)
    assert figures.tpot_ms.mean == figures.itl_ms.mean == approx(30)
    assert figures.e2e_ms.mean == approx(250)


def test_tokens_with_no_text_count_once_the_total_shows_them():
    script = [(100, event("")), (110, event("a")), (130, event("")), (131, event(total=3) + DONE)]
    assert play(script).chunk_s == [0.1, 0.11, 0.13]


def test_a_lone_token_that_only_the_finish_reports():
    assert play([(80, event("", finish="length", total=1))]).ttft_ms == approx(80)


def test_reasoning_and_tool_calls_are_tokens():
    deltas = [{"reasoning_content": "hm"}, {"reasoning": "so"}, {"tool_calls": [{"index": 0}]}]
    record = play([*((10 * n, event(delta=d)) for n, d in enumerate(deltas, 1)), (40, DONE)])
    assert (record.chunk_s, record.counted) == ([0.01, 0.02, 0.03], "none")


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_may_be_cut_anywhere(ending):
    data = (event("é") + b'data:{"choices":\ndata: [{"text":"b"}]}\n\n' + DONE).replace(
        b"\n", ending
    )
    data = data.replace(b"\\u00e9", "é".encode())
    answer = AnswerReader()
    for byte in data:
        answer.feed(bytes([byte]), 0.0)
    assert (answer.texts, answer.done) == (["é", "b"], True)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (b"", "ended before the answer did"),
        (b'data: {"error": {"message": "out of memory"}}\n\n' + DONE, "out of memory"),
        (b"data: {oops\n\n", "malformed"),
        (event(finish="abort"), "abort"),
    ],
)
def test_a_broken_stream_is_a_failure(last, cause):
    with pytest.raises(BadStream, match=cause):
        play([(10, event("a")), (20, last)])


def test_percentiles_throughput_and_goodput():
    records = [timed(10 * n, 10 * n + 40, 10 * n + 60) for n in range(101)]
    figures = summarize(records, LIMITS)
    ttft = figures.ttft_ms
    assert (ttft.mean, ttft.p50, ttft.p90, ttft.p99, ttft.max) == approx((500, 500, 900, 990, 1000))
    assert (figures.itl_ms.count, figures.itl_ms.max, figures.tpot_ms.p50) == approx((202, 40, 30))
    assert figures.output_tokens_per_s == approx(303 / 1.06)
    assert figures.total_tokens_per_s == approx(1313 / 1.06)
    assert figures.goodput.share == approx(51 / 101)
    assert figures.goodput.requests_per_s == approx(51 / 1.06)
    assert figures.goodput.limit_factor == approx(900 / 500)


def test_failures_miss_the_limits_and_cancelled_requests_are_not_judged():
    records = [timed(10, 20), timed(10, 20, status="failed"), timed(status="cancelled")]
    figures = summarize(records, LIMITS)
    assert (figures.goodput.share, figures.goodput.limit_factor) == (0.5, None)
    assert (figures.output_tokens, figures.ttft_ms.count, figures.e2e_ms.count) == (2, 2, 1)


def test_one_stall_breaks_the_gap_limit_though_the_mean_hides_it():
    stalled = [timed(*range(10, 110), 900)]
    assert summarize(stalled, LIMITS).goodput.share == 1
    assert summarize(stalled, Limits(500, 50, gap_ms=200)).goodput.share == 0


def test_interference_takes_only_the_gaps_that_overlap_the_long_prompts():
    chat = timed(10, 900, 990, 1490, 1500, 1700, 4000, group="background", status="cut")
    figures = summarize([chat, timed(1400, 1600, sent_ms=1000)], LIMITS).interference
    assert (figures.gap_ms.count, figures.gap_ms.p50, figures.gap_ms.max) == approx((3, 200, 500))
    assert figures.ttft_ms.mean == approx(400)


def test_tokens_that_come_in_bursts():
    in_one_event, in_three = timed(100, 160, 220), timed(100, 160, 160.1, 160.2)
    in_one_event.chunk_tokens, in_one_event.output_tokens = [1, 4, 2], 7
    figures = summarize([in_one_event, in_three], LIMITS)
    assert (in_one_event.tpot_ms, in_three.tpot_ms) == approx((20, 60.2 / 3))
    assert (figures.itl_ms.count, figures.itl_ms.p50) == (9, approx(0.1))
    assert (figures.burst_gap_ms.count, figures.burst_gap_ms.p50) == (3, approx(60))
    assert figures.stream_tokens_per_s == approx(9 / 0.1802)


def test_tokens_that_come_with_the_first_do_not_shorten_tpot():
    first = event("ab", token_ids=[1, 2]) + event("c", token_ids=[3])
    record = play([(100, first), (160, event("de", token_ids=[4, 5], finish="length"))])
    assert (record.ttft_ms, record.tpot_ms) == approx((100, 30))
    assert play([(100, first + DONE)]).tpot_ms is None


def test_an_eos_that_is_counted_arrives_when_the_answer_ends():
    ending = event(finish="stop") + event(total=3) + DONE
    record = play([(100, event("a")), (130, event("long word")), (160, ending)])
    assert (record.chunk_tokens, record.tpot_ms) == ([1, 1, 1], approx(30))
