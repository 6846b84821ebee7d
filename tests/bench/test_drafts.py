"""What the benchmark says of a server that speculates."""

import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from pytest import approx

from kvrelay.bench.caveats import compare_sides, find_warnings
from kvrelay.bench.client.draft_counters import drafting_between
from kvrelay.bench.ranking import conclude
from kvrelay.bench.results import Drafting, Series, load_result

DATA = Path(__file__).parent / "data"
SMALL = "--input-len 20 --output-len 7 --num-prompts 2"


def count_drafts(server, steps_series="vllm:inter_token_latency_seconds_count"):
    """On each of two engines, a request adds 4 draft tokens, 3 of them accepted, and 6 steps."""
    growth = {
        "vllm:spec_decode_num_draft_tokens_total{": 4,
        "vllm:spec_decode_num_accepted_tokens_total{": 3,
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0",': 2,
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1",': 1,
        "vllm:inter_token_latency_seconds_count{": 50,
        f"{steps_series}{{": 6,
    }
    server.metrics = lambda: (
        "# HELP other Not ours.\nother 1\n"
        + "".join(
            f'{series}engine="{engine}"}} {1e6 + each * len(server.seen):e}\n'
            for series, each in growth.items()
            for engine in range(2)
        )
    )


@pytest.mark.parametrize(
    "steps_series", ["kvrelay_stream_steps_total", "vllm:inter_token_latency_seconds_count"]
)
def test_drafts_are_the_growth_of_the_servers_counters(bench, server, steps_series):
    count_drafts(server, steps_series)
    outcome, result = bench(SMALL)
    assert result["drafting"] == {
        "draft_tokens": 16,
        "accepted_tokens": 12,
        "acceptance": 0.75,
        "tokens_per_step": 1.5,
        "accepted_by_position": {"0": 8, "1": 4},
    }
    assert "75% accepted (12 of 16 tokens), 1.50 tokens a step" in outcome.stdout
    assert "random prompts say nothing about drafts" in outcome.stdout


def test_llama_cpp_reports_drafts_with_each_answer(bench, server, tmp_path):
    def script(exchange):
        exchange.tokens(7)
        drafts = {"draft_n": 10, "draft_n_accepted": 4} if len(server.seen) == 1 else {}
        exchange.finish(timings={"predicted_n": 7, **drafts})

    server.script, server.metrics = script, lambda: "vllm:spec_decode_num_draft_tokens_total{oops"
    (path := tmp_path / "prompts.jsonl").write_text('"a"\n"b"\n')
    outcome, result = bench("--max-concurrency 1 --output-len 7 --ignore-eos --dataset", path)
    assert (result["drafting"]["acceptance"], result["drafting"]["tokens_per_step"]) == (0.4, 1.5)
    assert "flatters drafts" in outcome.stdout and "random prompts" not in outcome.stdout


def test_a_comparison_says_if_only_one_side_drafted(bench, kvrelay, server, other_server, tmp_path):
    count_drafts(other_server)
    outcome, _ = bench(f"{SMALL} --repeat 2 --against {other_server.url}")
    verdict = f"Only {other_server.url} drafted tokens; {server.url} reported none"
    assert verdict in outcome.stdout and outcome.stdout.count("say nothing about drafts") == 1
    rows = [" ".join(line.split()) for line in outcome.stdout.splitlines()]
    assert {"acceptance, % - 75.0 - -", "tokens a step - 1.50 - -"} <= set(rows)
    assert verdict in kvrelay("report", tmp_path / "result.json").stdout
    count_drafts(server)
    assert "Only" not in bench(f"{SMALL} --repeat 1 --against {other_server.url}")[0].stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "shown"),
    [("", "75% accepted"), ("--repeat 2", "tokens a step"), ("--sweep --sweep-steps 1", "75% acc")],
)
def test_plots_show_drafts(bench, server, tmp_path, flags, shown):
    count_drafts(server)
    bench(f"{SMALL} {flags} --plot", tmp_path / "p.svg")
    assert shown in (tmp_path / "p.svg").read_text()


def test_a_counter_that_was_restarted_gives_no_figure():
    series = ("vllm:spec_decode_num_draft_tokens_total", "")
    assert drafting_between(Counter({series: 9}), Counter({series: 4})) is None
    assert drafting_between(Counter({series: 9}), Counter({series: 9})).acceptance is None


def test_a_server_that_speculates_and_hides_its_counters():
    plain, hidden = load_result(DATA / "run_v1.json"), load_result(DATA / "run_v1.json")
    hidden.server["workers"][0]["speculative_method"] = "ngram"
    assert any("were not read" in warning for warning in find_warnings(hidden))
    assert not any("speculates" in warning for warning in find_warnings(plain))
    assert "Only B drafted" in compare_sides({"A": [plain], "B": [hidden]})[0]


def test_a_shapes_drafts_are_the_median_of_its_rounds():
    series = Series(purpose="compare", runs=[load_result(DATA / "run_v1.json") for _ in range(2)])
    for run, accepted in zip(series.runs, (2, 6), strict=True):
        run.drafting = Drafting.of(
            draft_tokens=8, accepted_tokens=accepted, stream_steps=4, accepted_by_position={0: 2}
        )
    conclude(series)
    (medians,) = msgspec.json.decode(msgspec.json.encode(series), type=Series).medians.values()
    assert (medians.drafting.acceptance, medians.drafting.tokens_per_step) == approx((0.5, 2))


@pytest.mark.long
def test_compare_measures_the_drafts_of_real_clusters(kvrelay, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('"one two one two one two"\n"a b a b a b a"\n')
    config = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    outcome = kvrelay(
        *("compare", "shape:tiny", "--load-format", "dummy", "--device", "cpu"),
        *("--shape", "1c:64", "--shape", "1p1d", "--speculative-config", json.dumps(config)),
        *("--dataset", path, "--output-len", 48, "--ignore-eos", "--output", tmp_path / "r.json"),
    )
    runs = load_result(tmp_path / "r.json").runs
    assert outcome.exit_code == 0 and "tokens a step" in outcome.stdout
    assert len({tuple(record.answer_hash for record in run.requests) for run in runs}) == 1
    for run in runs:
        assert run.speculative_methods == ["ngram"] and run.server["starts_cold"] and run.drafted
        assert run.drafting.accepted_tokens == sum(run.drafting.accepted_by_position.values())
        steps = 2 * 47 - run.drafting.accepted_tokens
        assert run.drafting.tokens_per_step == approx(2 * 47 / steps)


def test_sides_that_sample_or_cache_differently():
    sides = {name: [load_result(DATA / "run_v1.json")] for name in "AB"}
    for (run,) in sides.values():
        run.requests[0].entry, run.settings["temperature"] = "line 1", 0.7
    assert not compare_sides(sides)
    (run,) = sides["B"]
    run.server["extras"], run.cached_tokens = ["top_k"], run.input_tokens
    sampling, caching = compare_sides(sides)
    assert "Only one server takes top_k" in sampling and "and B 100%" in caching
