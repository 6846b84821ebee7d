"""Result files: where they go, that old ones open, and what is concluded from them."""

import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from kvrelay.bench import sweep
from kvrelay.bench.flags import DEFAULT_SWEEP_STEPS
from kvrelay.bench.measures import THROUGHPUT
from kvrelay.bench.output import ResultFile
from kvrelay.bench.ranking import compare_verdict, conclude, ranked
from kvrelay.bench.report.tables import print_result
from kvrelay.bench.report.terminal import Terminal
from kvrelay.bench.results import Series, load_result
from kvrelay.common.errors import ConfigError

# Written by the first release. They are never to be changed.
RUN_V1 = Path(__file__).parent / "data" / "run_v1.json"
COMPARE_V1 = Path(__file__).parent / "data" / "compare_v1.json"
SMALL = "--input-len 20 --output-len 3 --num-prompts 1"


def run_with(share=1.0, factor=0.5, **fields):
    run = load_result(RUN_V1)
    return replace(run, goodput=replace(run.goodput, share=share, limit_factor=factor), **fields)


@pytest.mark.parametrize(("path", "shown"), [(RUN_V1, "KV moved"), (COMPARE_V1, "Best for")])
def test_version_1_is_printed_and_drawn(kvrelay, tmp_path, path, shown):
    outcome = kvrelay("report", path, "--plot", tmp_path / "again.svg")
    result = load_result(path)
    run = result.runs[0] if isinstance(result, Series) else result
    assert shown in outcome.stdout and run.label in outcome.stdout
    assert "Each gap between tokens" in (tmp_path / "again.svg").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format_version": 2, "kind": "new"}', "format version 2"),
        ('{"ttft_ms": 1}', "format_version"),
        ('{"format_version": 1, "kind": "run"}', "missing required field"),
        ("TIMESTAMP,", "not a result"),
    ],
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        load_result(tmp_path / "file")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output missing/r.json", "cannot write in"),
        ("--output .", "not a regular file"),
        ("--plot p.txt", "must end in .png"),
        ("--output p.png --plot p.png", "already uses"),
    ],
)
def test_paths_are_checked_before_the_run(kvrelay, server, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        kvrelay("bench", "--url", server.url, *flags.split())
    assert not server.seen


def test_an_earlier_result_is_kept(bench, tmp_path):
    bench(SMALL)
    earlier = (tmp_path / "result.json").read_bytes()
    bench(SMALL, "--repeat", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["result.1.json", "result.json"]
    assert (tmp_path / "result.1.json").read_bytes() == earlier


def test_a_folder_that_vanishes_loses_nothing(kvrelay, server, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.script = lambda exchange: (shutil.rmtree(folder), exchange.answer())
    outcome = kvrelay("bench", "--url", server.url, "--output", folder / "r.json", *SMALL.split())
    (spare,) = tmp_path.iterdir()
    assert load_result(spare).completed == 1 and str(spare) in outcome.stderr


@pytest.mark.parametrize("capacity", [0.3, 1.0, 5.0])
def test_the_sweep_closes_in_on_the_capacity(capacity):
    runs, rate = [], 1.0
    while rate is not None:
        runs.append(run_with(0.9 if rate <= capacity else 0.89, offered_rate=rate, requests=[]))
        rate = sweep.next_rate(runs)
    assert capacity / 1.1 <= sweep.highest_rate(runs) <= capacity
    assert len(runs) <= DEFAULT_SWEEP_STEPS


def test_the_sweep_gives_up_when_requests_miss_on_an_idle_server():
    late = replace(load_result(RUN_V1).requests[0], status="failed", sent_s=0.0, ended_s=1.0)
    apart, together = [late, replace(late, sent_s=2.0, ended_s=3.0)], [late, late]
    assert sweep.next_rate([run_with(0.0, offered_rate=1.0, requests=apart)]) is None
    assert sweep.next_rate([run_with(0.0, offered_rate=1.0, requests=together)]) == 0.5


def test_shapes_rank_by_share_then_by_room_to_spare():
    runs = [
        run_with(0.95, 0.2, label="fewer met"),
        run_with(1.0, 0.9, label="tight"),
        run_with(1.0, 0.4, label="roomy"),
        run_with(1.0, 0.1, label="cut short", stopped="it was interrupted"),
    ]
    series = Series(purpose="compare", runs=runs)
    assert [run.label for run in ranked(series)] == ["roomy", "tight", "fewer met"]
    assert ": roomy. 100% of requests" in compare_verdict(series)
    assert "no shape reached 90%" in compare_verdict(replace(series, runs=[run_with(0.5)]))


@pytest.mark.parametrize("purpose", ["compare", "bench"])
def test_swept_shapes_rank_by_rate(kvrelay, tmp_path, purpose):
    points = [("a", 1, 1.0), ("a", 2, 0.5), ("b", 1, 0.9), ("b", 2, 0.9), ("b", 4, 0.1)]
    runs = [run_with(share, label=label, offered_rate=rate) for label, rate, share in points]
    series = Series(purpose=purpose, swept=True, runs=runs)
    assert [(run.label, run.offered_rate) for run in ranked(series)] == [("b", 2), ("a", 1)]
    conclude(series)
    ResultFile(tmp_path / "s.json").save(series)
    outcome = kvrelay("report", tmp_path / "s.json", "--plot", tmp_path / "s.svg")
    assert " 2 a second" in outcome.stdout.splitlines()[-1]
    assert "arrivals a second" in (tmp_path / "s.svg").read_text()


def test_a_narrow_terminal_breaks_no_name_and_drops_no_column(capsys):
    terminal = Terminal()
    terminal.console.width = 50
    print_result(load_result(COMPARE_V1), terminal)
    shown = capsys.readouterr().out
    rows = [
        line.split("decode")[1] for line in shown.splitlines() if "1 prefill + 1 decode " in line
    ]
    assert len(" ".join(rows).split()) == 9 + 6


def test_ratios_favour_the_better_side_and_skip_flawed_rounds():
    ours = [run_with(output_tokens_per_s=300.0), run_with(output_tokens_per_s=900.0, failed=1)]
    theirs = [run_with(output_tokens_per_s=100.0)] * 2
    assert THROUGHPUT.advantages(ours, theirs) == [3]
    lower_is_better = type(THROUGHPUT)("", THROUGHPUT.path)
    assert lower_is_better.advantages(theirs, ours) == [3]


def test_rounds_are_ranked_by_their_medians_and_hide_no_failure():
    lucky = [run_with(share, label="lucky") for share in (1.0, 0.5, 0.6)]
    steady = [run_with(share, label="steady") for share in (0.8, 0.1, 0.7)]
    steady[1] = replace(steady[1], failed=2, errors={"broke": 2})
    series = Series(purpose="compare", runs=[*lucky, *steady])
    conclude(series)
    assert series.best == "steady"
    assert [figures.goodput.share for figures in series.medians.values()] == [0.6, 0.7]
    assert (series.medians["steady"].failed, series.medians["steady"].errors) == (2, {"broke": 2})


def holds(loaded, saved):
    """Whether everything that was saved is in what was loaded."""
    if isinstance(saved, dict):
        return all(key in loaded and holds(loaded[key], saved[key]) for key in saved)
    if isinstance(saved, list):
        return len(loaded) == len(saved) and all(map(holds, loaded, saved))
    return loaded == saved


@pytest.mark.parametrize("path", [RUN_V1, COMPARE_V1])
def test_version_1_loads_whole(path):
    assert holds(msgspec.to_builtins(load_result(path)), msgspec.json.decode(path.read_bytes()))
