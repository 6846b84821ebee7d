"""Which kernels and grids a full-sized matmul with quantized weights gets."""

import math

import pytest
import torch

from kvrelay.kernels.gpu.matmul_tiling import SCRATCH_BYTES, MatmulShape, matmul_tiles
from support.kernels.launches import GPUS
from support.kernels.matmuls import FORMS, MetaMlp, method_of

TOKENS = (1, 17, 33, 65, 512, 513, 2052, 8192)


def methods(launches):
    return set(map(method_of, launches)) - {None}


@pytest.mark.parametrize(
    ("gpu", "form", "expected"),
    [
        ("H100", "int8", ["direct", "direct", "direct", "widened"]),
        ("A100", "fp8 blocks", ["direct", "direct", "direct", "widened"]),
        ("L40S", "fp8 rows", ["direct", "fp8", "fp8", "fp8"]),
        ("H100", "fp8 blocks", ["direct", "fp8", "fp8", "fp8"]),
        ("A100", "w8a8", ["int8"] * 4),
        ("H100", "nvfp4", ["unpacked", "unpacked", "unpacked", "widened"]),
    ],
)
def test_the_method_follows_the_rows_that_share_a_matrix(gpu, form, expected):
    for experts, sizes in ((False, (32, 33, 512, 513)), (True, (32, 128, 2048, 2052))):
        mlp = MetaMlp(gpu, form, experts)
        assert [methods(mlp.launches(tokens)) for tokens in sizes] == [{one} for one in expected]


@pytest.mark.parametrize("form", [*FORMS, "int4 zeros order", "mxfp4"])
def test_first_use_compiles_every_kernel_and_every_batch_fills_the_gpu(form):
    mlp = MetaMlp("H100", form, experts=form in ("int8", "fp8 blocks", "mxfp4"))
    serving = [one for tokens in TOKENS for one in mlp.launches(tokens)]
    assert {one.key() for one in serving} <= {one.key() for one in mlp.first_use}
    assert min(math.prod(one.grid) for one in serving if method_of(one)) >= 132
    assert sum(math.prod(one.grid) > 0 for one in mlp.first_use) == len(mlp.launches(1))


@pytest.mark.parametrize("experts", [False, True])
def test_a_long_prefill_widens_each_weight_once_into_bounded_scratch(experts):
    widenings = MetaMlp("H100", "int8", experts).launches(8192)[::2]
    assert {one.name for one in widenings} == {"widen"}
    slabs, matrices = [one.args[1] for one in widenings], {one.args[0] for one in widenings}
    assert max(slab.nbytes for slab in slabs) <= SCRATCH_BYTES
    assert 1 <= sum(map(torch.numel, slabs)) / sum(map(torch.numel, matrices)) < 1.05


def test_experts_too_many_for_the_scratch_are_not_widened():
    shape = MatmulShape(256, 8, 4096, 7168, 7168, torch.int8, False, torch.half, torch.half)
    assert {tile.method for tile in matmul_tiles(GPUS["H100"], shape, False)} == {"direct"}


@pytest.mark.parametrize(
    ("form", "method", "kernels"),
    [("int8", "direct", 1), ("fp8 blocks", "fp8", 1), ("w8a8", "int8", 4), ("int4", "unpacked", 1)],
)
def test_deterministic_sums_are_never_split_and_only_integer_ones_change_tile(
    form, method, kernels
):
    mlp = MetaMlp("H100", form, deterministic=True)
    matmuls = [one for tokens in TOKENS for one in mlp.launches(tokens) if method_of(one)]
    assert methods(matmuls) == {method} and {one.grid[1] for one in matmuls} == {1}
    assert len({one.key() for one in matmuls}) == kernels
