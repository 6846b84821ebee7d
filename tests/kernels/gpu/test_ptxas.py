"""The choice of an assembler for Hopper."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from triton import knobs

from kvrelay.kernels.gpu import kernels, ptxas
from kvrelay.kernels.gpu.tiling import Gpu
from support.kernels.launches import GPUS

SHIPPED = {"ptxas-old": "12.8", "ptxas-blackwell": "13.1", "ptxas-a": "13.10", "ptxas-b": "14.0"}


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Starts the kernels on a GPU and a driver, and names the assembler that Triton then uses."""
    for name, version in SHIPPED.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho 'tools, release {version}, V{version}.1'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(ptxas, "_SHIPPED", tmp_path)
    monkeypatch.setattr(kernels, "new_counters", lambda device: None)
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)

    def start(gpu, driver):
        def tell_version(pointer):
            pointer._obj.value = driver

        with monkeypatch.context() as patch, knobs.nvidia.scope():
            knobs.nvidia.reset()  # on a Hopper GPU, an earlier test has chosen
            patch.setattr(
                ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=tell_version)
            )
            patch.setattr(Gpu, "of", lambda device: GPUS[gpu])
            kernels.TritonKernels(torch.device("cuda:0"))
            return Path(knobs.nvidia.ptxas.path).name

    return start


@pytest.mark.parametrize(
    ("gpu", "driver", "expected"),
    [
        ("H100", 13000, "ptxas-a"),
        ("H100", 12020, "ptxas-old"),
        ("H100", 11080, "ptxas"),
        ("A100", 13000, "ptxas"),
    ],
)
def test_hopper_gets_the_newest_that_its_driver_loads(chosen, gpu, driver, expected):
    assert chosen(gpu, driver) == expected


def test_a_users_own_choice_wins(chosen, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas-old"))
    assert chosen("H100", 13000) == "ptxas-old"
