"""`kvrelay bench` against a scripted server. Times are held to the server's own record."""

import asyncio
import json
import threading
import time

import pytest
from pytest import approx

from kvrelay.bench.client.driver import Driver
from kvrelay.bench.client.requests import Address, Client
from kvrelay.bench.client.stream import AnswerReader
from kvrelay.bench.client.target import find_target
from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.common.errors import ConfigError

SMALL = "--input-len 20 --output-len 3 --num-prompts"


def test_the_figures_are_the_scripted_timing(server, monkeypatch):
    """The server moves the client's clock, and goes on only when the client has read."""
    clock_s, read, feed = [100.0], threading.Semaphore(0), AnswerReader.feed

    def script(exchange):
        steps = [
            (0.010, lambda: exchange.write(b": hello\n\n")),
            (0.010, lambda: exchange.event(choices=[{"delta": {"role": "assistant"}}])),
            (0.280, exchange.tokens),
            (0.090, lambda: exchange.tokens(3)),
            (0.030, exchange.tokens),
        ]
        for wait_s, send in steps:
            clock_s[0] += wait_s
            send()
            read.acquire(timeout=60)
        exchange.finish()

    def feed_and_tell(*arguments):
        feed(*arguments)
        read.release()

    async def drive():
        client = Client(Address(server.url), 60)
        target = await find_target(client, RunOptions(endpoint="chat"), None)
        monkeypatch.setattr(AnswerReader, "feed", feed_and_tell)
        (load,) = build_loads(LoadOptions(num_prompts=1, output_len="5"), RunOptions())
        driver = Driver(target, load, "salt", lambda record: None, lambda: clock_s[0])
        await driver.run()
        await client.aclose()
        return driver.records

    server.script = script
    (record,) = asyncio.run(drive())
    assert (record.chunk_s, record.chunk_tokens) == ([0.3, 0.39, 0.42], [1, 3, 1])
    assert (record.ttft_ms, record.tpot_ms, record.ended_s) == approx((300, 30, 0.42))


def test_a_run_is_printed_and_saved(bench, server):
    server.script = lambda exchange: exchange.answer(gap_s=0.01)
    began_s = time.perf_counter()
    outcome, result = bench(f"{SMALL} 1 --api-key hunter2")
    (exchange,) = server.seen
    assert 1000 * (exchange.sent_s[0] - exchange.arrived_s) <= result["ttft_ms"]["p50"]
    assert result["e2e_ms"]["max"] <= 1000 * (time.perf_counter() - began_s)
    assert (outcome.exit_code, result["format_version"], result["itl_ms"]["count"]) == (0, 1, 2)
    assert result["settings"]["input_len"] == "20" and result["hardware"]["cores"] >= 1
    assert "1 completed, 0 failed" in outcome.stdout
    assert exchange.key == "Bearer hunter2" and "hunter2" not in json.dumps(result)
    assert exchange.body["model"] == "scripted" and exchange.body["ignore_eos"]


def test_prompts_are_fresh_but_for_the_prefixes_asked_for(bench, server):
    for _ in range(2):
        bench(f"{SMALL} 4 --prefix-len 30 --num-prefixes 2")
    prompts = [tuple(exchange.body["prompt"]) for exchange in server.seen]
    assert {len(prompt) for prompt in prompts} == {50}
    assert (len({p[:30] for p in prompts}), len({p[30:] for p in prompts})) == (4, 8)


def test_each_turn_carries_the_conversation(bench, server):
    _, result = bench(f"{SMALL} 1 --turns 2 --think-time 0.03")
    bench(f"{SMALL} 1 --turns 2 --endpoint chat")
    first, second, opening, reply = server.seen
    assert second.body["prompt"][:23] == first.body["prompt"] + [7, 7, 7]
    assert second.arrived_s - first.ended_s >= 0.028
    assert [record["input_tokens"] for record in result["requests"]] == [20, 43]
    answer = {"role": "assistant", "content": " word word word"}
    assert reply.body["messages"][:2] == [*opening.body["messages"], answer]


def test_the_loop_is_open(bench, server):
    everyone = threading.Barrier(120, timeout=60)  # more than an HTTP client's usual pool

    def script(exchange):
        everyone.wait()
        exchange.answer()

    server.script = script
    _, result = bench(f"{SMALL} 120 --request-rate 1000")
    assert result["completed"] == 120
    assert all(record["sent_s"] >= record["due_s"] for record in result["requests"])


def test_concurrency_is_capped_and_the_wait_is_told(bench, server):
    server.script = lambda exchange: exchange.answer(gap_s=0.005)
    outcome, result = bench(f"{SMALL} 6 --request-rate 10000 --max-concurrency 2")
    records = result["requests"]
    at_once = [sum(o["sent_s"] <= r["sent_s"] < o["ended_s"] for o in records) for r in records]
    assert max(at_once) == 2
    assert "held back 4 requests" in outcome.stdout


def test_a_client_that_falls_behind_says_so(bench, monkeypatch):
    send = Driver._send

    def slowly(*arguments):
        time.sleep(0.15)
        return send(*arguments)

    monkeypatch.setattr(Driver, "_send", slowly)
    outcome, _ = bench(f"{SMALL} 3")
    assert "it sent requests up to" in outcome.stdout and "without a core" in outcome.stdout


def test_a_server_that_takes_no_ids_and_few_extras(bench, server):
    def objection(exchange):
        body = exchange.body
        extras = {"return_token_ids", "return_breakdown"} & body.keys()
        if extras or isinstance(body["prompt"], list) or len(body.get("stream_options", {})) > 1:
            return 400, "unknown field"
        return None

    server.objection = objection
    _, result = bench(f"{SMALL} 2")
    assert result["server"]["extras"] == ["include_usage", "ignore_eos"]
    assert result["output_tokens"] == 6
    assert [len(exchange.body["prompt"].split()) for exchange in server.seen] == [20, 20]
    with pytest.raises(ConfigError, match="HTTP 400: unknown field"):
        bench("--prompt-format ids")


def test_ids_stay_within_a_small_vocabulary(bench, server):
    server.objection = lambda e: (400, "no such token") if max(e.body["prompt"]) >= 300 else None
    assert bench(f"{SMALL} 4")[1]["completed"] == 4


def test_interference_sends_long_prompts_in_turn_among_running_chats(bench, server):
    server.card["max_model_len"] = 110  # short enough that chats must be started again
    server.script = lambda e: e.answer(gap_s=0.001 if len(e.body["prompt"]) == 32 else 0.03)
    outcome, result = bench("--workload interference --input-len 100")
    long = [exchange for exchange in server.seen if len(exchange.body["prompt"]) == 100]
    assert len(long) == 3 and long[0].ended_s < long[1].arrived_s
    for chat in range(4):
        own = [r for r in result["requests"] if r["group"] == "background"]
        times_s = [t for r in own if r["conversation"] == chat for t in r["chunk_s"]]
        assert sorted(times_s)[7] <= result["interference"]["start_s"]
    assert result["interference"]["gap_ms"]["count"] > 0
    assert result["interference"]["ttft_ms"]["mean"] >= 30
    assert (result["failed"], result["cancelled"]) == (0, 0)
    assert "chats' gaps during the long prompts" in outcome.stdout


def test_two_servers_take_turns_and_each_gets_only_its_key(bench, server, other_server, tmp_path):
    flags = "--workload solo --workload prefill --output-len 3 --repeat 2 --api-key hunter2"
    outcome, result = bench(flags, "--against", other_server.url, "--plot", tmp_path / "p.svg")
    order = "".join("A" if run["label"] == server.url else "B" for run in result["runs"])
    assert order == "ABABBABA"
    assert {exchange.key for exchange in other_server.seen} == {None}
    assert "A's advantage" in outcome.stdout
    assert "prefill: 1" in (tmp_path / "p.svg").read_text()


def test_a_sweep_raises_the_rate_until_requests_miss(bench, server):
    server.script = lambda e: e.answer() if len(server.seen) <= 4 else e.refuse(429, "busy")
    outcome, result = bench(f"{SMALL} 2 --sweep --request-rate 100 --ttft-limit-ms 1e6 "
                            "--tpot-limit-ms 1e6 --sweep-steps 4")  # fmt: skip
    assert [run["offered_rate"] for run in result["runs"]] == approx([100, 200, 400, 200 * 2**0.5])
    assert result["highest_rate"] == {server.url: 200}
    assert len({tuple(exchange.body["prompt"]) for exchange in server.seen}) == 8
    assert "is 200 a second; 283 is too much" in outcome.stdout


def test_a_server_that_is_down(bench, server):
    server.stop()
    with pytest.raises(ConfigError, match=f"{server.url}: cannot connect: Connection refused"):
        bench("")


def test_a_wrong_key(bench, server):
    server.objection = lambda exchange: (401, f"bad {exchange.key}")
    with pytest.raises(ConfigError, match=r"bad Bearer \(the API key\).* --api-key"):
        bench("--api-key hunter2")


def test_a_server_that_dies_mid_run_leaves_what_was_measured(bench, server):
    def script(exchange):
        if len(server.seen) < 3:
            return exchange.answer()
        exchange.tokens()
        return server.stop()

    server.script = script
    outcome, result = bench(f"{SMALL} 100 --max-concurrency 1")
    assert (outcome.exit_code, result["completed"], result["ttft_ms"]["count"]) == (1, 2, 3)
    assert result["errors"] == {
        "cannot connect: Connection refused": 5,
        "the stream ended before the answer did": 1,
    }
    assert "The run ended early: the server is gone" in outcome.stdout


def test_a_silent_server_times_out(bench, server):
    server.script = lambda exchange: exchange.wait_for_hang_up()
    assert bench(f"{SMALL} 1 --timeout 1.5")[1]["errors"] == {"the server was silent for 1.5 s": 1}


def test_ctrl_c_saves_what_was_measured(bench, server, press_ctrl_c):
    def script(exchange):
        if len(server.seen) < 3:
            return exchange.answer()
        press_ctrl_c()
        return exchange.wait_for_hang_up()

    server.script = script
    outcome, result = bench(f"{SMALL} 9 --max-concurrency 1")
    assert (outcome.exit_code, result["completed"], result["cancelled"]) == (130, 2, 1)
    assert "it was interrupted" in outcome.stdout


def test_a_servers_text_stays_text(bench, server, tmp_path):
    hostile = "[/red] $\\x$ \x1b[2J"
    server.card["id"] = hostile
    server.script = lambda exchange: exchange.refuse(500, hostile)
    outcome, _ = bench(f"{SMALL} 1", "--plot", tmp_path / "p.png")
    assert outcome.stdout.count("[/red] $\\x$ \\x1b[2J") == 2 and "\x1b" not in outcome.output
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
