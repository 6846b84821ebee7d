"""Settings are honoured or refused, never ignored."""

import sys
from unittest import mock

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.common.runner.build import build_runner, choose_kernels
from kvrelay.decode_node.graphs import StepGraphs
from kvrelay.kernels.cpu import build as core_build
from kvrelay.kernels.eager import EagerExecutor
from support.models.driving import config_for, described_model

MODEL = described_model(64, 64, checkpoint_dtype="bfloat16")


@pytest.fixture
def no_compiler(monkeypatch):
    def load_core():
        raise core_build.CoreUnavailable("no C compiler was found")

    monkeypatch.setattr(core_build, "load_core", load_core)


def test_a_cpu_gets_the_core_and_no_graphs(closing):
    config = config_for(MODEL, threads=2, deterministic=True, num_blocks=None, max_model_len=None)
    runner = closing(build_runner(config, StepGraphs))
    assert (runner.kernels, runner.dtype, runner.device_id) == ("cpu", "bfloat16", "cpu")
    assert (runner.graph_sizes, runner.notices, runner.max_model_len) == ([], [], 4096)
    assert torch.get_num_threads() == 1


def test_without_the_core_the_reference_is_announced(closing, no_compiler):
    runner = closing(build_runner(config_for(MODEL, threads=2, num_blocks=5, max_model_len=None)))
    assert (runner.kernels, runner.dtype, runner.max_model_len) == ("reference", "float32", 20)
    fallback, context = runner.notices
    assert "reference" in fallback and "no C compiler was found" in fallback
    assert "20 tokens" in context
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("settings", [{"kernels": "cpu"}, {"deterministic": True}])
def test_there_is_no_fallback_from_what_was_asked_for(no_compiler, settings):
    with pytest.raises(ConfigError, match="no C compiler was found"):
        build_runner(config_for(MODEL, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernels": "triton"}, "TRITON_INTERPRET=1"),
        ({"kernels": "reference", "deterministic": True}, "--deterministic"),
        ({"compile": True}, "--kernels reference"),
        ({"max_model_len": 4097}, "past the 4096 positions"),
        ({"num_blocks": 2}, "holds 8 tokens"),
        ({"num_blocks": 0}, "--num-blocks must be at least 1"),
        ({"max_model_len": 0}, "--max-model-len must be at least 1"),
        ({"block_size": 24}, "power of two"),
        ({"gpu_memory_utilization": 1.5}, "at most 1"),
        ({"device": "cuda:99"}, "There is no cuda:99"),
        ({"device": "mps"}, "cpu or cuda:N"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(closing, monkeypatch, settings, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match=message):
        build_runner(config_for(MODEL, **settings))


def test_weights_that_cannot_fit_are_refused_before_loading(closing):
    huge = described_model(64, 64, hidden_size=1 << 16, width=1 << 18, num_layers=999)
    with pytest.raises(ConfigError, match="The weights of described take"):
        build_runner(config_for(huge))


def test_running_out_of_memory_at_start_up_is_explained(closing, monkeypatch):
    def allocate_pool(model, *counts):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(EagerExecutor, "allocate_pool", allocate_pool)
    with pytest.raises(ConfigError, match="cpu ran out of memory"):
        build_runner(config_for(MODEL, kernels="reference"))


@pytest.fixture
def gpu(monkeypatch):
    """What torch and Triton say of a GPU."""
    triton = pytest.importorskip("triton")
    gpu = mock.Mock()
    gpu.capability.return_value = (8, 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpu.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(triton.runtime, "driver", gpu.driver)
    return gpu


@pytest.mark.parametrize("problem", ["Tesla T4 has 7.5", "no C compiler"])
def test_a_gpu_that_triton_cannot_use_gets_the_reference_unless_triton_was_asked_for(gpu, problem):
    if "T4" in problem:
        gpu.capability.return_value = (7, 5)
    else:
        gpu.driver.active.get_current_target.side_effect = RuntimeError(problem)
    kernels, (notice,) = choose_kernels(config_for(MODEL), on_gpu=True)
    assert kernels == "reference" and problem in notice
    for settings in ({"kernels": "triton"}, {"deterministic": True}):
        with pytest.raises(ConfigError, match=problem):
            choose_kernels(config_for(MODEL, **settings), on_gpu=True)


def test_a_gpu_gets_triton_if_it_is_installed(monkeypatch, gpu):
    assert choose_kernels(config_for(MODEL), on_gpu=True) == ("triton", [])
    with pytest.raises(ConfigError, match="--kernels cpu cannot run on cuda:0"):
        choose_kernels(config_for(MODEL, kernels="cpu", device="cuda:0"), on_gpu=True)
    monkeypatch.setitem(sys.modules, "triton", None)
    kernels, (notice,) = choose_kernels(config_for(MODEL), on_gpu=True)
    assert kernels == "reference" and "Triton is unavailable" in notice
