"""A driver that cannot run torch stops the install and each command, and names its cure."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from kvrelay import cli
from kvrelay.cli import serve
from kvrelay.llm import LLM
from kvrelay.settings import driver
from kvrelay.settings.driver import DriverError, TorchBuild
from support.fake_driver import build_driver, driver_env, write_torch

ROOT = Path(__file__).parents[2]
RELEASE = torch.__version__.partition("+")[0]
PINNED = (ROOT / "constraints.txt").read_text().partition("\ntorch==")[2].split()[0]
command_line = functools.cache(cli.build_app)


def cure(python, release):
    index = "--index-url https://download.pytorch.org/whl/cu126"
    return f"{python} -m pip install torch=={release}+cu126 {index}\n"


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def host(library_folder, monkeypatch):
    """A host with two GPUs, by default with a driver for CUDA 12.8 and a torch for CUDA 13."""

    def set_up(torch_cuda=13, **settings):
        for name, value in driver_env(library_folder, **settings).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(driver, "installed_torch", lambda: TorchBuild(RELEASE, torch_cuda))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # as NVML says with any driver
    set_up()
    driver.ask_driver.cache_clear()
    yield set_up
    driver.ask_driver.cache_clear()


def test_the_installed_build_is_read_without_torchs_help():
    cuda_major = torch.version.cuda and int(torch.version.cuda.split(".")[0])
    assert driver.installed_torch() == (RELEASE, cuda_major)


@pytest.mark.parametrize(
    "settings",
    [
        {"version": 13000},
        {"version": 12020, "torch_cuda": 12},
        {"version": 13010, "torch_cuda": 12},
        {"torch_cuda": None},
    ],
)
def test_a_driver_of_torchs_major_version_or_later_passes(host, settings):
    host(**settings)
    assert serve.place_workers(1, "auto", None)[0].device == "cuda:0"


@pytest.mark.parametrize(
    ("settings", "problem", "advice", "offers_cuda_12"),
    [
        ({}, "up to 12.8, and torch", "580 or later", True),
        ({"capability": 10}, "up to 12.8", "580 or later", False),
        ({"version": 11080, "torch_cuda": 12}, "up to 11.8", "525 or later", False),
        ({"version": 13000, "error": 802}, "system not ready (error 802)", "fabricmanager", False),
    ],
)
def test_each_problem_has_a_cure_that_fits_it(host, settings, problem, advice, offers_cuda_12):
    host(**settings)
    with pytest.raises(DriverError) as raised:
        driver.check_driver()
    assert problem in raised.value.problem and advice in raised.value.cure
    assert (cure(sys.executable, RELEASE) in f"{raised.value}\n") == offers_cuda_12


class Downloading(Exception):
    pass


@pytest.fixture
def no_download(monkeypatch):
    def download(*_, **__):
        raise Downloading

    monkeypatch.setattr("kvrelay.common.checkpoint.resolve.resolve_model", download)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve, "start_logging", lambda *_: None)


def run(line):
    return CliRunner().invoke(command_line(), line.split(), catch_exceptions=False)


@pytest.mark.parametrize("line", ["serve --port 0", "worker --role decode"])
def test_a_server_stops_before_the_download_unless_it_is_for_the_cpu(host, no_download, line):
    with pytest.raises(DriverError, match="--device cpu"):
        run(line)
    with pytest.raises(Downloading):
        run(f"{line} --device cpu")


def test_so_do_compare_and_an_offline_model(host, no_download):
    with pytest.raises(DriverError):
        run("compare")
    with pytest.raises(DriverError):
        LLM()
    with pytest.raises(Downloading):
        LLM(device="cpu")


def test_doctor_reports_a_fault_with_the_command_on_one_line(host):
    result = run("doctor")
    assert result.exit_code == 1 and cure(sys.executable, RELEASE) in result.output


@pytest.fixture
def checkout(tmp_path):
    """The scripts, and an environment whose pip and kvrelay only say that they ran."""
    for name in ("pyproject.toml", "constraints.txt", "scripts/setup.sh", "scripts/launch.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "scripts/kvrelay").symlink_to(ROOT / "scripts/kvrelay")
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "pip.py").write_text("import sys; print('pip', sys.argv[1])")
    (tmp_path / ".venv/bin/kvrelay").symlink_to(shutil.which("echo"))
    return tmp_path


def launch(checkout, *flags):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [checkout / "scripts/launch.sh", *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_install_stops_before_pip_and_goes_on_after_the_cure(host, checkout):
    refused = launch(checkout)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert cure(checkout / ".venv/bin/python", PINNED) in refused.stderr

    (packages,) = checkout.glob(".venv/lib/*/site-packages")
    write_torch(packages, "2.0.0+cu126", "12.6")
    assert launch(checkout).returncode == 1  # pip would replace that release
    write_torch(packages, f"{PINNED}+cu126", "12.6")
    assert launch(checkout).stdout == "pip install\nserve\n"


@pytest.mark.parametrize("flags", ["--device cpu", "model --device=cpu --port 0"])
def test_an_install_for_the_cpu_is_not_stopped(host, checkout, flags):
    assert launch(checkout, *flags.split()).stdout == f"pip install\nserve {flags}\n"
