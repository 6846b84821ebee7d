"""What the compiler makes of the kernels for real models in bfloat16."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from operations.compiler_report import SHAPES, launches_of
from operations.recording import CARDS

COMPILED_FOR = ("H100", "A100")
ON_TENSOR_CORES = {"prefill", "decode", "matmul"}
STREAMING = {"norm", "rope_write", "silu_mul", "copy_blocks", "reduce_chunks"}


@pytest.fixture(scope="module")
def kernels():
    # Triton chooses between its interpreter and its compiler when it is imported.
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def report(card):
        command = [sys.executable, "-m", "operations.compiler_report", card]
        tests = Path(__file__).parents[1]
        result = subprocess.run(command, cwd=tests, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with ThreadPoolExecutor() as pool:
        return [kernel for rows in pool.map(report, COMPILED_FOR) for kernel in rows]


@pytest.mark.parametrize("card", COMPILED_FOR)
def test_every_kernel_compiles(kernels, card):
    names = {kernel["kernel"] for kernel in kernels if kernel["card"] == card}
    assert names == ON_TENSOR_CORES | STREAMING | {"choose"}


def test_nothing_spills(kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []


def test_shared_memory_fits(kernels):
    for kernel in kernels:
        assert kernel["shared_bytes"] <= CARDS[kernel["card"]].shared_bytes, kernel


def test_an_l40s_runs_the_tiles_of_an_a100_and_has_room_for_them(kernels):
    for shape in SHAPES:
        keys = [[launch.key() for launch in launches_of(shape, card)] for card in ("A100", "L40S")]
        assert keys[0] == keys[1]
    most = max(kernel["shared_bytes"] for kernel in kernels if kernel["card"] == "A100")
    assert most <= CARDS["L40S"].shared_bytes


def test_products_use_tensor_cores_fed_by_asynchronous_16_byte_loads(kernels):
    for kernel in kernels:
        if kernel["kernel"] in ON_TENSOR_CORES:
            # Hopper's own instruction takes 64 rows, and a decode has one for each query head.
            wide = kernel["card"] == "H100" and kernel["kernel"] != "decode"
            assert kernel["tensor_cores"] == ["wgmma.mma_async" if wide else "mma.sync"], kernel
            assert kernel["wide_async_loads"], kernel


def test_streaming_kernels_load_16_bytes_at_a_time(kernels):
    for kernel in kernels:
        assert not kernel["narrow_16_bit_loads"], kernel
        assert kernel["wide_loads"] or kernel["kernel"] not in STREAMING, kernel


def test_three_decode_programs_share_a_multiprocessor_of_an_h100(kernels):
    for kernel in kernels:
        if (kernel["card"], kernel["kernel"]) == ("H100", "decode"):
            assert 3 * (kernel["shared_bytes"] + 1024) <= 228 << 10, kernel
            assert 3 * 32 * kernel["warps"] * kernel["registers"] <= 1 << 16, kernel


def test_noise_uses_the_accurate_logarithm(kernels):
    """The fast one has a large relative error near 1, where the winning noise comes from."""
    for kernel in kernels:
        if kernel["kernel"] in ("reduce_chunks", "choose"):
            assert not kernel["approximate_logs"], kernel
