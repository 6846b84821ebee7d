"""What the compiler makes of the mixers' kernels, for the newer families' shapes in every mode."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.kernels.launches import GPUS
from support.kernels.mixer_report import SHAPES

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("gpu", ["H100", "A100"])
@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_spills_and_every_loop_loads_ahead(shape, gpu):
    # Triton chooses between its interpreter and its compiler when it is imported.
    left_out = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH")
    env = {name: value for name, value in os.environ.items() if name not in left_out}
    command = [sys.executable, "-m", "support.kernels.mixer_report", gpu, shape]
    tests = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=tests, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert any(kernel["kernel"] == "attention" for kernel in kernels)
    for kernel in kernels:
        assert not kernel["spilled_bytes"], kernel
        assert kernel["shared_bytes"] <= GPUS[gpu].shared_bytes, kernel
        assert not (kernel["operands_in_registers"] and kernel["partial_waits"]), kernel
        assert bool(kernel["tensor_cores"]) == (kernel["kernel"] == "attention"), kernel
        assert kernel["wide_async_loads"] or kernel["kernel"] not in ("attention", "delta_rule")
