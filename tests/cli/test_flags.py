"""What the flags for ranks, GPUs and Ray come to, up to where a process would start."""

import functools
import shlex
import signal
import socket
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kvrelay import cli
from kvrelay.cli import serve
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ApiConfig
from kvrelay.common.errors import ConfigError
from kvrelay.launch.summary import print_summary
from kvrelay.settings import placement

command_line = functools.cache(cli.build_app)


@pytest.fixture
def run(monkeypatch):
    """Runs a command on a host with 8 cores and these GPUs, and gives its workers and output."""
    specs = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve, "start_logging", lambda *_: None)
    monkeypatch.setattr(placement, "count_cores", lambda: 8)
    monkeypatch.setattr(serve, "run_then_exit", lambda body, _: body())
    monkeypatch.setattr(serve, "run_worker", lambda spec, **_: specs.append(spec))
    monkeypatch.setattr(
        serve,
        "Launcher",
        lambda _, workers, *__: SimpleNamespace(run=lambda: specs.extend(workers)),
    )

    def run(line, gpus=0, model="shape:llama-3.1-70b"):
        monkeypatch.setattr(placement, "count_gpus", lambda: gpus)
        monkeypatch.setattr(placement, "gpu_memory_bytes", lambda: [80 << 30] * gpus)
        command, *flags = shlex.split(line)
        flags += ["--port", "0"] * (command == "serve")
        specs.clear()
        result = CliRunner().invoke(
            command_line(),
            [command, model, "--load-format", "dummy", *flags],
            catch_exceptions=False,
        )
        assert result.exit_code == 0, result.output
        return list(specs), result.output

    return run


def gpus_of(specs):
    return [",".join(spec.place.devices).replace("cuda:", "") for spec in specs]


@pytest.mark.parametrize(
    ("line", "found", "expected", "sharing"),
    [
        ("serve --tensor-parallel-size 2", 8, ["0,1", "2,3"], 1),
        ("serve --tensor-parallel-size 2", 2, ["0,1", "0,1"], 2),
        ("serve --decode-tensor-parallel-size 2 --gpus 3,0,2", 4, ["3", "0,2"], 1),
        (
            "serve --prefill 1 --colocated 1 --tensor-parallel-size 2 "
            "--prefill-tensor-parallel-size 1 --decode-tensor-parallel-size 4",
            8,
            ["0", "1,2,3,4", "5,6"],
            1,
        ),
        ("worker --role decode --decode-tensor-parallel-size 2", 4, ["0,1"], 1),
        ("worker --role prefill --tensor-parallel-size 2 --gpus 2,3", 4, ["2,3"], 1),
        ("worker --role prefill --gpus all --workers-on-device 2", 4, ["0,1,2,3"], 2),
    ],
)
def test_each_rank_gets_a_gpu(run, line, found, expected, sharing):
    specs, _ = run(line, found)
    assert gpus_of(specs) == expected
    assert {spec.place.workers_on_device for spec in specs} == {sharing}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve --tensor-parallel-size 2", [(2, 2), (2, 2)]),
        ("serve --prefill-tensor-parallel-size 4", [(4, 1), (1, 2)]),
        ("serve --tensor-parallel-size 8", [(8, 1), (8, 1)]),
        ("worker --role decode --tensor-parallel-size 2 --workers-on-device 2", [(2, 2)]),
    ],
)
def test_the_cores_are_split_among_all_ranks(run, line, expected):
    specs, _ = run(line)
    assert [(len(spec.place.devices), spec.place.threads) for spec in specs] == expected


@pytest.mark.parametrize(
    ("flags", "found", "expected"),
    [
        ("", 1, ["colocated 0"]),
        ("--gpus all --tensor-parallel-size 1 --max-num-seqs 8", 1, ["colocated 0"]),
        ("--gpus 1", 2, ["colocated 1"]),
        ("", 2, ["prefill 0", "decode 1"]),
        ("--device cpu", 1, ["prefill cpu", "decode cpu"]),
        ("--gpus 0 --tensor-parallel-size 2", 1, ["prefill 0,0", "decode 0,0"]),
        *(
            (flags, 1, ["prefill 0", "decode 0"])
            for flags in (
                "--prefill 1",
                "--gpus all --decode 1",
                "--gpus 0,0",
                "--disaggregate always",
                "--kv-transport gloo",
                "--decode-max-num-seqs 8",
                "--prefill-tensor-parallel-size 1",
                "--rebalance",
                "--max-links 2",
                "--listen 127.0.0.1:8100",
            )
        ),
    ],
)
def test_one_gpu_gets_one_worker_unless_a_flag_is_for_the_split(run, flags, found, expected):
    specs, output = run(f"serve {flags}", found, "shape:tiny")
    assert [f"{s.role} {gpus}" for s, gpus in zip(specs, gpus_of(specs), strict=True)] == expected
    assert ("One GPU" in output and "--prefill 1 --decode 1" in output) == (len(specs) == 1)


@pytest.mark.parametrize(
    ("given", "found"),
    [("", 8), ("", 4), ("--quantization int8", 7), ("--quantization int8 --decode 0", 8)],
)
def test_the_flags_that_gpus_all_prints_repeat_its_choice(run, given, found):
    chosen, output = run(f"serve --gpus all {given}", found)
    flags = output.splitlines()[0].partition("chose: ")[2]
    repeated, _ = run(f"serve {flags} {given}", found)
    assert [(s.role, s.place) for s in repeated] == [(s.role, s.place) for s in chosen]


@pytest.mark.parametrize(
    ("line", "found", "cause"),
    [
        ("serve --tensor-parallel-size 3", 0, "^--tensor-parallel-size 3 .*do: 1, 2, 4, 8, 16"),
        ("serve --tensor-parallel-size 2 --decode-tensor-parallel-size 3", 8, "^--decode-tensor"),
        ("worker --role prefill --prefill-tensor-parallel-size 5", 0, "^--prefill-tensor"),
        ("worker --role prefill --decode-tensor-parallel-size 5", 1, "^--decode-tensor"),
        ("serve --colocated 2 --decode-tensor-parallel-size 2", 4, "and there are none"),
        ("serve --tensor-parallel-size 4", 2, "size of 4 needs that many"),
        ("serve --tensor-parallel-size 2 --gpus 0,1", 4, "2 GPUs for the 4 ranks of 2 workers"),
        ("serve --gpus all", 0, "torch sees none"),
        ("serve --gpus all --gpu-memory-utilization 0", 8, "must be above 0"),
        ("serve --gpus all --device cpu", 2, "contradicts"),
        ("worker --role decode --gpus all", 3, "^--gpus all: a parallel size of 3 does not divide"),
        ("worker --role decode --gpus all --tensor-parallel-size 2", 4, "contradicts"),
        ("serve --ray-address 127.0.0.1:6379", 0, "needs --launcher ray"),
        ("serve --launcher ray --gpus 0,1", 0, "Ray chooses"),
        ("serve --launcher ray --link-host 127.0.0.1", 0, "--link-host"),
        ("serve --launcher ray --ray-address local", 0, "neither starts one"),
        ("serve --launcher ray --ray-address ray://127.0.0.1:10001", 0, "Ray Client"),
        ("serve --launcher ray", 0, r"needs Ray.*\[ray\]"),
    ],
)
def test_refusals(run, monkeypatch, line, found, cause):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(ConfigError, match=cause):
        run(line, found)


def test_every_key_is_checked_and_vllms_variable_is_not_passed_over(run, monkeypatch, caplog):
    for flags, cause in (("a ''", "is empty"), ("a b --admin-api-key b", "must differ")):
        with pytest.raises(ConfigError, match=cause):
            run(f"serve --api-key {flags}")
    monkeypatch.setenv("VLLM_API_KEY", "a")
    run("serve --api-key a b")
    assert "VLLM_API_KEY" not in caplog.text
    run("serve")
    assert "asks for no key" in caplog.text


def test_a_ray_address_with_nothing_behind_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"found no running Ray cluster at 127\.0\.0\.1"):
            run("serve --launcher ray")


def test_the_summary_shows_ranks_hosts_and_8_bit_types(capsys):
    worker = {
        "id": "w1",
        "role": "decode",
        "state": "ready",
        "host": "far",
        "pid": 41,
        "device": "cuda:2",
        "followers": [{"device": "cuda:3"}],
        "threads": 1,
        "lends_cores": False,
        "kernels": "triton",
        "quantization": "int8",
        "arithmetic": "bfloat16",
        "kv_dtype": "fp8",
        "notices": [],
        "speculative_method": "draft_model",
        "drafter": "small",
        "max_drafts": 5,
        "blocks_total": 1024,
        "block_size": 16,
        "block_bytes": 1 << 20,
    }
    cluster = {
        "workers": [worker, worker | {"id": "w2", "speculative_method": ""}],
        "links": [],
        "max_model_len": 4096,
    }
    cluster["formats"] = {"tool_calls": "glm47", "reasoning": "qwen3"}
    api = ApiConfig(model=resolve_model("shape:tiny", dummy=True), served_model_names=("m",))
    print_summary(cluster, api, "http://127.0.0.1:8000", None)
    output = " ".join(capsys.readouterr().out.split())
    assert "w1 decode far 41 2 cuda:2,3 triton 16,384 tokens, 1,024 MiB" in output
    assert "Weights: int8" in output and "--join" not in output
    assert "Arithmetic: bfloat16 KV cache: fp8 Speculation: up to 5 draft tokens" in output
    assert "from small, on 1 of 2 workers Formats: tool calls glm47, reasoning qwen3" in output
