"""`kvrelay compare --simulate`: its results, the shapes that it chooses, and what it refuses."""

import json

import pytest

from kvrelay.bench.results import load_result
from kvrelay.common.errors import ConfigError

LOAD = ("--input-len", "50-400", "--output-len", "8", "--num-prompts", "12")
PROFILE = {
    "profile_version": 1,
    "model": "shape:tiny",
    "processor": "abacus",
    "on_gpu": False,
    "tensor_parallel_size": 1,
    "threads": 2,
    "cores": 2,
    "pool_tokens": 8192,
    "token_bytes": 256,
    "step_times": {"tokens": [1, 256], "layers_s": [0.01, 0.2], "slowdowns": {"1": 1.5}},
    "link": {"latency_s": 0.004, "bytes_per_s": 1e9},
}


@pytest.fixture
def simulate(kvrelay, tmp_path):
    """The command's outcome and its result. `profile` has changes to the one above."""

    def run(flags, model="shape:tiny", profile=None):
        path, more = tmp_path / "result.json", []
        if profile is not None:
            (tmp_path / "profile.json").write_text(json.dumps(PROFILE | profile))
            more = ["--hardware", tmp_path / "profile.json"]
        outcome = kvrelay(
            "compare", model, "--simulate", *LOAD, "--output", path, *more, *flags.split()
        )
        return outcome, load_result(path)

    return run


def test_a_sweep_is_printed_saved_and_drawn_as_an_estimate(simulate, kvrelay, tmp_path):
    flags = "--threads 1 --shape 2c:64 --shape 1p1d:auto --sweep --ttft-limit-ms 900"
    outcome, series = simulate(flags, profile={})
    assert outcome.exit_code == 0 and all(run.simulated for run in series.runs)
    assert list(series.highest_rate) == ["2 colocated, chunk 64", "1 prefill + 1 decode, auto"]
    assert series.highest_rate[series.best] == max(series.highest_rate.values()) > 0
    again = kvrelay("report", tmp_path / "result.json", "--plot", tmp_path / "plot.svg")
    for text in (outcome.stdout, again.stdout, (tmp_path / "plot.svg").read_text()):
        assert "Estimates from a simulation of 2 cores of abacus" in text
        assert "Estimated best" in text and "gap p99" in text


def test_a_config_is_enough_and_a_large_model_gets_a_parallel_size(simulate, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 512, **sizes, **heads}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome, series = simulate("--chunk-sizes 512", model=tmp_path)
    assert list(series.medians) == [
        "2 colocated, chunk 512",
        "2 colocated",
        "1 prefill + 1 decode",
        "1 prefill + 1 decode, auto",
    ]
    assert "8 × H100, at tensor-parallel size 4" in outcome.stdout
    _, series = simulate("--num-gpus 2 --chunk-sizes 512", model=tmp_path)
    assert list(series.medians) == ["1 colocated, chunk 512", "1 colocated"]
    with pytest.raises(ConfigError, match="1 × L40S has room for 0 tokens"):
        simulate("--num-gpus 1 --hardware L40S", model=tmp_path)


def test_a_profile_without_a_link_still_serves_colocated_shapes(simulate):
    outcome, series = simulate("--shape 1p1d --shape 1c:auto", profile={"link": None})
    assert outcome.exit_code == 1 and series.best == "1 colocated"
    assert "no link's speed" in series.not_run["1 prefill + 1 decode"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hardware h1000", "takes h100, h200, a100, l40s or a profile"),
        ("--gpus 0,1", "use --num-gpus"),
        ("--workers 4", "use --num-gpus"),
        ("--repeat 2", "rounds would all be equal"),
        ("--enforce-eager", "--enforce-eager does not apply"),
        ('--speculative-config {"method":"ngram"}', "--speculative-config does not apply"),
        ("--kv-transport gloo", "--kv-transport does not apply"),
        ("--endpoint chat", "--endpoint does not apply"),
        ("--start-timeout 5", "--start-timeout does not apply"),
        ("--threads 1", "for workers on the CPU"),
        ("--dtype float32", "for 16 bits"),
        ("--num-gpus 2 --shape 2p2d", "4 ranks"),
        ("--num-gpus 4 --shape 1p1d", "GPUs idle"),
        ("--tensor-parallel-size 3", "does not divide"),
        ("--max-model-len 100", "the context is 100"),
        ("--max-model-len 5000", "4,096 positions"),
    ],
)
def test_flags_that_cannot_be_simulated_are_refused(simulate, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        simulate(flags)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"profile_version": 2}, "", "profile version 2"),
        ({"model": "someone/else"}, "", "profile is of someone/else"),
        ({"token_bytes": 100}, "", "another model named"),
        ({"cores": 0}, "", "not a profile.*cores"),
        ({"link": {"latency_s": 0, "bytes_per_s": 0}}, "", "not a profile.*bytes_per_s"),
        ({"step_times": {"tokens": [2, 1], "layers_s": [1, 1]}}, "", "must ascend"),
        ({"step_times": {"tokens": [1], "layers_s": [0]}}, "", "damaged"),
        ({"threads": 1}, "--shape 1p1d", "give --threads 1"),
        ({}, "--shape 1p1d --threads 2", "more than the profile's 2 cores"),
        ({}, "--quantization int8", "fixed by the profile"),
        ({}, "--num-gpus 2", "use --workers"),
        ({}, "--tensor-parallel-size 2", "Sizes that can: 1"),
    ],
)
def test_bad_profiles_are_refused(simulate, changes, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        simulate(flags, profile=changes)
