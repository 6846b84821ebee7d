"""What the compiler makes of the kernels for real models in bfloat16."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.kernels.compiler_report import SHAPES, launches_of
from support.kernels.launches import GPUS

ON_TENSOR_CORES = {"attention", "matmul", "grouped_matmul"}
STREAMING = {"norm", "write_kv", "glu", "copy_blocks", "reduce_chunks", "embed", "combine"}
STREAMING |= {"quantize", "widen"}
OTHERS = {"plan_attention", "choose", "route", "group"}
OF_4_BITS = {"widen_4_bits", "reorder"}
OF_NEWER_FAMILIES = {"plan_delta", "delta_inputs", "delta_rule", "delta_outputs", "write_latent"}
OF_NEWER_FAMILIES |= {"head_matmul", "qk_squares", "norm_qk", "scale", "gate", "cap"}


def compile_all(arguments):
    # Triton chooses between its interpreter and its compiler when it is imported.
    left_out = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH")
    env = {name: value for name, value in os.environ.items() if name not in left_out}
    command = [sys.executable, "-m", "support.kernels.compiler_report", *arguments.split()]
    tests = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=tests, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(
    scope="module",
    params=["", pytest.param("--long", marks=[pytest.mark.long, pytest.mark.timeout(3600)])],
    ids=["usual", "long"],
)
def kernels(request):
    return compile_all(f"H100 A100 L40S {request.param}")


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_the_newer_families_shapes_compile_with_no_spills_and_within_shared_memory(gpu):
    kernels = compile_all(f"{gpu} --families")
    assert {kernel["kernel"] for kernel in kernels} >= OF_NEWER_FAMILIES
    test_nothing_spills(kernels)
    test_shared_memory_fits(kernels)
    test_no_product_runs_on_while_its_operand_in_registers_is_replaced(kernels)
    test_4_bit_weights_go_from_registers_to_the_tensor_cores(kernels)
    for kernel in kernels:
        if kernel["kernel"] in (*ON_TENSOR_CORES, "head_matmul"):
            assert kernel["tensor_cores"] and kernel["wide_async_loads"], kernel


def test_every_kernel_compiles(kernels):
    names = {kernel["kernel"] for kernel in kernels}
    assert names - OF_4_BITS == ON_TENSOR_CORES | STREAMING | OTHERS


def test_nothing_spills(kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []


def test_shared_memory_fits(kernels):
    for kernel in kernels:
        assert kernel["shared_bytes"] <= GPUS[kernel["gpu"]].shared_bytes, kernel


def test_an_l40s_runs_the_tiles_of_an_a100_and_has_room_for_them(kernels):
    keys = [[launch.key() for launch in launches_of(SHAPES[0], gpu)] for gpu in ("A100", "L40S")]
    assert keys[0] == keys[1]
    most = max(kernel["shared_bytes"] for kernel in kernels if kernel["gpu"] == "A100")
    assert most <= GPUS["L40S"].shared_bytes


def test_matmuls_use_tensor_cores_fed_by_asynchronous_16_byte_loads(kernels):
    for kernel in kernels:
        if kernel["kernel"] in ON_TENSOR_CORES:
            # Hopper's own instruction is for tiles of 64 rows or more.
            # 4-bit weights use it for every tile.
            large = kernel["rows"] not in (16, 32) or kernel["method"] == "unpacked"
            wide = kernel["gpu"] == "H100" and large
            assert kernel["tensor_cores"] == ["wgmma.mma_async" if wide else "mma.sync"], kernel
            assert kernel["wide_async_loads"], kernel
            # Triton copies 8 bytes at a time for 8-bit values in attention, and for 8-bit weights
            # that go to Hopper's instruction.
            in_8_bits = {"torch.int8", "torch.uint8"} & set(kernel["types"])
            converts = kernel["kernel"] == "attention" or (kernel["method"] == "direct" and wide)
            of_scales = 4 if kernel["method"] == "unpacked" else 0  # one copy in each stage
            assert (in_8_bits and converts) or kernel["narrow_async_loads"] <= of_scales, kernel


def test_8_bit_inputs_go_to_8_bit_tensor_cores(kernels):
    types = {"int8": "s8", "fp8": "e4m3", "direct": "bf16", "widened": "bf16", "unpacked": "bf16"}
    matmuls = [kernel for kernel in kernels if kernel["method"]]
    assert {(kernel["gpu"], kernel["method"]) for kernel in matmuls} >= {
        *((gpu, "int8") for gpu in GPUS),
        ("H100", "fp8"),
        ("L40S", "fp8"),
    }
    for kernel in matmuls:
        assert kernel["dot_types"] == [types[kernel["method"]]], kernel


def test_4_bit_weights_go_from_registers_to_the_tensor_cores(kernels):
    """If their layout did not suit Triton's, they would go through shared memory once unpacked."""
    unpacking = [kernel for kernel in kernels if kernel["method"] == "unpacked"]
    assert unpacking
    for kernel in unpacking:
        assert not kernel["stores_to_shared_in_loop"], kernel
        assert kernel["operands_in_registers"] == (kernel["gpu"] == "H100"), kernel


def test_on_hopper_only_16_bit_sums_stay_in_the_tensor_cores_from_step_to_step(kernels):
    """Their FP8 sums are imprecise. A widened matmul is as quick as any only if it never waits."""
    for kernel in kernels:
        if (kernel["gpu"], kernel["method"]) == ("H100", "fp8"):
            assert not kernel["sums_in_place"], kernel
        if (kernel["gpu"], kernel["method"]) == ("H100", "widened"):
            assert kernel["sums_in_place"] and kernel["partial_waits"], kernel
            assert not kernel["operands_in_registers"], kernel


def test_hopper_is_compiled_for_a_ptxas_newer_than_12_8(kernels):
    """PTX 8.7 is that of ptxas 12.8. Triton 3.6 also ships 12.9, and Triton 3.7 ships 13.1."""
    assert min(float(kernel["ptx_version"]) for kernel in kernels if kernel["gpu"] == "H100") > 8.7


def test_no_product_runs_on_while_its_operand_in_registers_is_replaced(kernels):
    """After a partial wait, ptxas before 13.3 reuses registers that tensor cores still read."""
    exposed = [kernel for kernel in kernels if kernel["operands_in_registers"]]
    on_hopper = any(kernel["gpu"] == "H100" for kernel in kernels)
    assert any(kernel["method"] for kernel in exposed) == on_hopper
    assert [kernel for kernel in exposed if kernel["partial_waits"]] == []


def test_streaming_kernels_load_16_bytes_at_a_time(kernels):
    for kernel in kernels:
        narrow = kernel["narrow_16_bit_loads"] + kernel["narrow_8_bit_loads"]
        assert not narrow or kernel["kernel"] == "reorder", kernel  # which is a gather
        assert kernel["wide_loads"] or kernel["kernel"] not in STREAMING, kernel


def test_three_decode_programs_share_a_multiprocessor_of_an_h100(kernels):
    for kernel in kernels:
        if (kernel["gpu"], kernel["kernel"], kernel["rows"]) == ("H100", "attention", 16):
            assert 3 * (kernel["shared_bytes"] + 1024) <= 228 << 10, kernel
            assert 3 * 32 * kernel["warps"] * kernel["registers"] <= 1 << 16, kernel


def test_attention_merges_only_what_every_thread_of_every_split_has_stored(kernels):
    """One thread runs the atomic, so a barrier must come on each side. No load may hit in L1."""
    orders = [kernel["merge_order"] for kernel in kernels if kernel["kernel"] == "attention"]
    assert any(orders)
    for order in filter(None, orders):  # deterministic attention has no splits
        atomic = order.index("atom.global.gpu.acq_rel")
        assert order[atomic - 1] == order[atomic + 1] == "bar.sync", order
        assert {step for step in order[atomic:] if step.startswith("ld")} == {"ld.global.cg"}, order


def test_fp8_is_converted_by_one_instruction_where_there_is_one(kernels):
    """Going to e4m3 through float16 would round twice."""
    for kernel in kernels:
        expected = []
        if "torch.uint8" in kernel["types"] and GPUS[kernel["gpu"]].has_fp8:
            writes = kernel["kernel"] in ("write_kv", "quantize")
            expected = ["cvt.rn.satfinite.e4m3x2.f32" if writes else "cvt.rn.f16x2.e4m3x2"]
        assert kernel["fp8_conversions"] == expected, kernel


def test_noise_uses_the_accurate_logarithm(kernels):
    """The fast one has a large relative error near 1, where the winning noise comes from."""
    for kernel in kernels:
        if kernel["kernel"] in ("reduce_chunks", "choose"):
            assert not kernel["approximate_logs"], kernel
