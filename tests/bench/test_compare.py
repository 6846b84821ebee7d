"""`kvrelay compare`, and the benchmark against real clusters."""

import contextlib
import json
from collections import Counter

import psutil
import pytest

from kvrelay.bench.client.requests import Address
from kvrelay.bench.report.terminal import number
from kvrelay.bench.results import load_result
from kvrelay.bench.shapes import ParallelSizes, choose_shapes, given_flags
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import EngineOptions
from kvrelay.simulate.profile import load_profile
from support.cluster import Command, until

TINY = ("shape:tiny", "--load-format", "dummy", "--device", "cpu")
LOAD = ("--input-len", "20-40", "--output-len", "4", "--num-prompts", "4")


def test_the_usual_shapes():
    on_cpu = [shape.label for shape in choose_shapes([], "64,256", None, gpus=0)]
    assert on_cpu == [
        "1 colocated, chunk 64",
        "1 colocated, chunk 256",
        "1 colocated",
        "2 colocated, chunk 64",
        "2 colocated, chunk 256",
        "2 colocated",
        "1 prefill + 1 decode",
        "1 prefill + 1 decode, auto",
    ]
    assert [shape.flags(["4", "5", "6"]) for shape in choose_shapes([], "64", None, gpus=3)] == [
        ["--colocated=3", "--max-num-batched-tokens=64", "--gpus=4,5,6"],
        ["--colocated=3", "--gpus=4,5,6"],
        ["--prefill=1", "--decode=2", "--gpus=4,5,6"],
        ["--prefill=1", "--decode=2", "--disaggregate=auto", "--gpus=4,5,6"],
        ["--prefill=2", "--decode=1", "--gpus=4,5,6"],
        ["--prefill=2", "--decode=1", "--disaggregate=auto", "--gpus=4,5,6"],
    ]
    on_one_gpu = [shape.flags(["0"])[-1] for shape in choose_shapes([], "64", None, 1)]
    assert on_one_gpu == ["--gpus=0"] * 2 + ["--gpus=0,0"] * 2
    with pytest.raises(ConfigError, match="GPUs idle"):
        choose_shapes(["1p1d"], None, None, gpus=4)


def test_shapes_of_tensor_parallel_workers_fill_the_gpus():
    sizes, gpus = ParallelSizes(prefill=2, decode=4, colocated=4), list("01234567")
    shapes = choose_shapes([], "64", None, len(gpus), sizes)
    assert {(s.prefill, s.decode, s.colocated) for s in shapes} == {(0, 0, 2), (2, 1, 0)}
    assert {shape.flags(gpus, sizes)[-1] for shape in shapes} == {"--gpus=0,1,2,3,4,5,6,7"}
    with pytest.raises(ConfigError, match="GPUs idle"):
        choose_shapes(["1p1d"], None, None, len(gpus), sizes)


def test_many_gpus_get_a_handful_of_splits():
    shapes = choose_shapes([], None, None, gpus=64)
    assert [(s.prefill, s.decode) for s in shapes if s.auto] == [
        (p, 64 - p) for p in range(8, 64, 8)
    ]


def test_shapes_can_be_named_with_auto():
    def labels(*names, **flags):
        return [shape.label for shape in choose_shapes(list(names), None, None, 0, **flags)]

    assert labels("1p1d:auto", "1p1d:64:auto", "1p1d", "2c:auto") == [
        "1 prefill + 1 decode, auto",
        "1 prefill + 1 decode, chunk 64, auto",
        "1 prefill + 1 decode",
        "2 colocated",
    ]
    assert labels("1p1d", "1p1d:auto", "1c:8", disaggregate="auto") == labels("1p1d:auto", "1c:8")


def test_engine_options_become_flags_again():
    engine = EngineOptions(enforce_eager=True, enable_prefix_caching=False, block_size=32)
    assert given_flags(engine) == [
        "--enforce-eager",
        "--block-size=32",
        "--no-enable-prefix-caching",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape 1p", "--shape takes"),
        ("--shape 1c --workers 4", "cannot go with"),
        ("--shape 1p1d --chunk-sizes 8", "needs a colocated shape"),
        ("--chunk-sizes 8,big", "token counts"),
        ("--shape 1c:8:auto", "--shape takes"),
        ("--threads 1", "taskset"),
        ("--threads 1 --shape 1c --shape 1p1d", "taskset"),
        ("--repeat 2 --sweep", "does not apply to --sweep"),
        ("--hardware h100", "needs --simulate"),
        ("--num-gpus 2", "needs --simulate"),
        ("--max-num-batched-tokens 64", "--chunk-sizes"),
        ("--shape 1c --decode-max-num-seqs 2", "needs a disaggregated shape"),
        ("--block-size 3", "power of two"),
        ("--workload solo --workload batch", "one --workload"),
    ],
)
def test_unfair_or_useless_flags_are_refused(kvrelay, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        kvrelay("compare", *TINY, *flags.split())


def test_compare_runs_each_shape_on_one_load(kvrelay, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    shapes = ("--shape", "1c:16", "--shape", "1p1d", "--block-size", 8)
    outcome = kvrelay("compare", *TINY, *LOAD, *shapes, "--output", tmp_path / "c.json")
    result = json.loads((tmp_path / "c.json").read_bytes())
    colocated, split = result["runs"]
    workers = [
        [(w["role"], w["block_size"]) for w in r["server"]["workers"]] for r in result["runs"]
    ]
    assert [sorted(w) for w in workers] == [[("colocated", 8)], [("decode", 8), ("prefill", 8)]]
    lengths = [[record["input_tokens"] for record in run["requests"]] for run in result["runs"]]
    assert lengths[0] == lengths[1] and len(set(lengths[0])) > 1
    assert colocated["breakdown"]["kv_bytes"] == 0 < split["breakdown"]["kv_bytes"]
    assert outcome.exit_code == 0 and result["best"] in outcome.stdout.splitlines()[-1]
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not any(
        psutil.pid_exists(w["pid"]) for r in result["runs"] for w in r["server"]["workers"]
    )


def test_a_server_that_cannot_start_is_reported_in_its_own_words(kvrelay, tmp_path):
    with pytest.raises(ConfigError, match="no such folder"):
        kvrelay("compare", tmp_path / "nothing", "--device", "cpu", "--shape", "1c:16")


def test_a_shape_that_fails_is_listed_and_the_rest_still_run(kvrelay, server, monkeypatch):
    @contextlib.asynccontextmanager
    async def serving(arguments, start_timeout_s):
        if "--colocated=2" in arguments:
            raise ConfigError("out of memory")
        yield Address(server.url)

    monkeypatch.setattr("kvrelay.bench.served.serving", serving)
    outcome = kvrelay("compare", *TINY, *LOAD, "--chunk-sizes", 16)
    prompts = Counter(tuple(exchange.body["prompt"]) for exchange in server.seen)
    assert list(prompts.values()) == [4] * 4
    assert outcome.exit_code == 1
    assert "2 colocated, chunk 16 did not run: out of memory" in outcome.stdout


def test_rounds_take_the_shapes_in_turn(kvrelay, server, monkeypatch, tmp_path):
    started = []

    @contextlib.asynccontextmanager
    async def serving(arguments, start_timeout_s):
        started.append(arguments)
        yield Address(server.url)

    monkeypatch.setattr("kvrelay.bench.served.serving", serving)
    flags = "--threads 1 --shape 2c:16 --shape 1p1d:auto --repeat 3 --target-gap-ms 50"
    outcome = kvrelay("compare", *TINY, *LOAD, *flags.split(), "--output", tmp_path / "c.json")
    assert ["--disaggregate=auto" in one for one in started] == [0, 1, 1, 0, 0, 1]
    assert all({"--threads=1", "--target-gap-ms=50.0"} <= set(one) for one in started)
    series = load_result(tmp_path / "c.json")
    for label, runs in series.by_label().items():
        assert series.medians[label].ttft_ms.p90 == sorted(run.ttft_ms.p90 for run in runs)[1]
        assert number(series.medians[label].e2e_ms.mean) in outcome.stdout
    assert "Medians of 3 rounds" in outcome.stdout


def test_even_a_killed_compare_leaves_no_process():
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with Command("compare", *TINY, "--shape", "1c:16") as command:
        parent = psutil.Process(command.process.pid)
        until(lambda: len(parent.children(recursive=True)) >= 3, "a launcher and its children")
        family = parent.children(recursive=True)
        parent.kill()
        until(lambda: not any(map(running, family)), "the cluster to end", 30)


def test_our_server_gives_exact_counts_and_its_breakdown(kvrelay, tiny_cluster, tmp_path):
    sharing = ("--prefix-len", 32, "--turns", 2, "--max-concurrency", 1)
    path = tmp_path / "r.json"
    files = ("--output", path, "--save-profile", tmp_path / "profile.json")
    outcome = kvrelay("bench", "--url", tiny_cluster.url, *LOAD, *sharing, *files)
    result = json.loads(path.read_bytes())
    for record in result["requests"]:
        assert (record["output_tokens"], record["counted"]) == (4, "each")
        assert record["input_tokens"] == record["asked_input_tokens"]
        assert record["breakdown"]["prefill_ms"] > 0
    assert [record["cached_tokens"] >= 32 for record in result["requests"]] == [False] + [True] * 7
    assert result["breakdown"]["requests_by_worker"] == {w["id"]: 8 for w in tiny_cluster.workers()}
    assert "transfer not hidden by prefill" in outcome.stdout

    profile, worker = load_profile(tmp_path / "profile.json"), tiny_cluster.workers()[0]
    assert profile.token_bytes * worker["block_size"] == worker["block_bytes"]
    assert profile.step_times.lone_decode_s > 0 and profile.link.bytes_per_s > 0


def test_only_our_server_can_be_profiled(kvrelay, server, tmp_path):
    with pytest.raises(ConfigError, match="needs a kvrelay server"):
        kvrelay("bench", "--url", server.url, "--save-profile", tmp_path / "profile.json")
    assert not server.seen
