"""What a user sees when starting and stopping `kvrelay serve`."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from kvrelay import cli
from kvrelay.common.errors import ConfigError
from kvrelay.launch.launcher import next_backoff_s
from kvrelay.settings import placement
from support.cluster import Cluster, Command, until
from support.models.checkpoints import tiny_checkpoint


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_summary_names_the_workers_and_gives_a_curl_line_that_works(tiny_cluster):
    output = tiny_cluster.command.output
    for worker in tiny_cluster.workers():
        (row,) = [line for line in output.splitlines() if worker["id"] in line][:1]
        assert worker["role"] in row and "cpu" in row and f"{worker['blocks_total'] * 16:,}" in row
    assert "KV transport: gloo" in output
    if shutil.which("curl") is None:
        pytest.skip("needs curl")
    (line,) = [line for line in output.splitlines() if line.startswith("curl ")]
    answer = subprocess.run(f"{line} -s --noproxy '*'", shell=True, capture_output=True, check=True)
    assert json.loads(answer.stdout)["usage"]["completion_tokens"] > 0


def test_no_process_outlives_the_launcher_and_the_same_command_starts_again(tmp_path):
    shutil.copy(tiny_checkpoint("llama") / "config.json", tmp_path)
    flags = ["--load-format", "dummy", "--colocated", 1, "--api-key", "key"]
    port = None
    for stop, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 0)]:
        with Cluster(tmp_path, *flags, port=port) as cluster:
            port, launcher = cluster.port, cluster.command.process
            assert len(cluster.tokens("Hello")) == 8
            if stop == signal.SIGINT:
                (worker,) = cluster.workers()
                children = psutil.Process(launcher.pid).children()
                (proxy,) = [child for child in children if child.pid != worker["pid"]]
                proxy.kill()
                cluster.wait_ready(1)
                assert [w["pid"] for w in cluster.workers()] == [worker["pid"]]
            children = psutil.Process(launcher.pid).children(recursive=True)
            assert len(children) == 2
            launcher.send_signal(stop)
            assert launcher.wait(60) == status
            until(lambda: all(map(is_gone, children)), "the children to exit", 20)  # noqa: B023
            assert "Traceback" not in cluster.command.output


def test_a_pool_too_small_for_the_context():
    flags = ["--port", 0, "--device", "cpu", "--num-blocks", 4, "--max-model-len", 512]
    with Command("serve", tiny_checkpoint("llama"), *flags) as command:
        assert command.process.wait(120) == 1
        warning = "WARNING proxy: The chat template has no format of tool calls"
        (line,) = [line for line in command.output.splitlines() if warning not in line]
        assert line.startswith("kvrelay: error:") and "--max-model-len" in line


@pytest.fixture
def error_of(monkeypatch, capsys):
    """Runs a command that must fail before it starts a process, and gives its one line."""
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvrelay", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("./no/such/model", "./no/such/model"),
        ("--device cuda", "too few GPUs"),
        ("--gpus 0,1", "too few GPUs"),
        ("--gpus 0 --device cpu", "--gpus"),
        ("--prefill 0 --decode 0", "no workers"),
        ("--block-size 24", "--block-size"),
        ("--kv-transport nccl", "needs GPUs"),
        ("--gpu-memory-utilization 0.5", "needs a GPU"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--local-prefill-tokens 9", "--disaggregate auto"),
        ("--worker-timeout inf", "finite"),
        ("--listen nonsense", "HOST:PORT"),
        ("--listen 0.0.0.0:8100", "cluster secret"),
        ("--cluster-secret short", "16 characters"),
    ],
)
def test_a_bad_flag_gives_one_line(error_of, flags, cause):
    assert cause in error_of("serve", "--port", 0, *flags.split())


def test_a_busy_port(error_of):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in error_of("serve", "--port", port)


def test_an_unsupported_architecture(error_of, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "gpt2" in error_of("serve", tmp_path, "--port", 0).lower()


@pytest.mark.parametrize(
    ("found", "workers", "gpus", "expected"),
    [
        (1, 2, None, [("cuda:0", 2), ("cuda:0", 2)]),
        (8, 2, None, [("cuda:0", 1), ("cuda:1", 1)]),
        (8, 2, "5", [("cuda:5", 2), ("cuda:5", 2)]),
        (2, 3, "1, 0,1", [("cuda:1", 2), ("cuda:0", 1), ("cuda:1", 2)]),
        (2, 3, None, "pass --gpus 0,1,0"),
        (2, 2, "0,2", "names GPU 2"),
        (4, 2, "0,1,2", "3 GPUs for 2 workers"),
        (2, 2, "0;1", "commas"),
    ],
)
def test_placement_on_gpus(monkeypatch, found, workers, gpus, expected):
    monkeypatch.setattr(placement, "count_gpus", lambda: found)
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            placement.place_workers(workers, "auto", gpus)
    else:
        places = placement.place_workers(workers, "auto", gpus)
        assert [(place.device, place.workers_on_device) for place in places] == expected


@pytest.mark.parametrize(("cores", "threads"), [(2, [1, 1, 1]), (8, [3, 3, 2])])
def test_cpu_workers_split_the_cores(monkeypatch, cores, threads):
    monkeypatch.setattr(placement, "count_cores", lambda: cores)
    assert [place.threads for place in placement.place_workers(3, "cpu", None)] == threads


@pytest.mark.parametrize(("cores", "shared"), [(1, 0), (2, 2)])
def test_a_single_core_is_not_lent(monkeypatch, cores, shared):
    monkeypatch.setattr(placement, "count_cores", lambda: cores)
    assert [p.shared_cores for p in placement.place_workers(2, "cpu", None)] == [shared] * 2


def test_restarts_back_off_until_a_process_has_served_for_a_while():
    waits_s = [0.0]
    for served_s in [0] * 9 + [60, 1]:
        waits_s.append(next_backoff_s(waits_s[-1], served_s))
    assert waits_s[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0.25, 0.5]


@pytest.mark.parametrize(
    "command", ["serve", "proxy", "worker", "chat", "status", "bench", "compare", "doctor"]
)
def test_every_command_is_there(command):
    assert CliRunner().invoke(cli.build_app(), [command, "--help"]).exit_code == 0
