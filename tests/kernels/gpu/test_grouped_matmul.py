"""Matmuls with 8-bit weights, by heads and of experts, against their references."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from kvrelay.kernels.gpu import grouped_matmul, matmul_tiling, operands
from kvrelay.kernels.gpu.tiling import Gpu
from kvrelay.kernels.interface import ACTIVATION_GROUP, Quantized
from kvrelay.kernels.operations import Glu, Routing
from kvrelay.kernels.reference import matmul as reference_matmul
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import DEVICE, DTYPES, int32
from support.kernels.gpus import operations

REFERENCE = ReferenceKernels()
INT8, E4M3, HALF = torch.int8, torch.float8_e4m3fn, DTYPES[-1]
W8A8 = "w8a8"
GPU = Gpu.of(torch.device(DEVICE))
needs_fp8 = pytest.mark.skipif(GPU.capability < 89, reason="needs FP8 tensor cores")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def methods(monkeypatch):
    """Collects the method of each matmul."""
    chosen, choose = [], grouped_matmul.choose_tile

    def choose_and_note(*args):
        tile = choose(*args)
        chosen.append(tile.method)
        return tile

    monkeypatch.setattr(grouped_matmul, "choose_tile", choose_and_note)
    return chosen


@pytest.fixture
def fp8_inputs(monkeypatch):
    """Makes the reference round each token to e4m3."""
    linear = reference_matmul.linear

    def rounded(x, *rest):
        values, scales = reference_matmul.quantize(x.float(), E4M3)
        return linear(values.float() * scales, *rest)

    monkeypatch.setattr(reference_matmul, "linear", rounded)


def randn(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def uneven(tokens, width, dtype=HALF):
    """Tokens and groups differ in size, so that no scale can stand in for another."""
    sizes = 0.1 + torch.rand(tokens, 1) * torch.rand(1, width // 32 + 1).repeat_interleave(32, 1)
    return (torch.randn(tokens, width) * sizes[:, :width]).to(DEVICE, dtype)


def matrix(*shape, dtype, group=None):
    """Its outputs are about as large as its inputs."""
    width = shape[-1]
    if dtype == W8A8:
        return replace(matrix(*shape, dtype=INT8), int8_inputs=True)
    if dtype not in (INT8, E4M3):
        return randn(*shape, dtype=dtype) / width**0.5
    values = torch.randint(-128, 128, shape) if dtype == INT8 else 70 * torch.randn(shape)
    scales = (0.2 + torch.rand(*shape[:-1], width // (group or width))) / (70 * width**0.5)
    return Quantized(values.to(dtype).to(DEVICE), scales.to(DEVICE))


def check(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def check_rows(actual, expected, limit):
    """For a second matmul with 8-bit inputs, some of which will have been rounded the other way."""
    errors = (actual - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    assert errors.max() < limit + TOLERANCE[actual.dtype] / 2


@pytest.mark.parametrize(
    ("tokens", "out", "width", "stored", "group", "dtype", "multiprocessors"),
    [
        (1, 75, 42, INT8, None, torch.float32, 132),
        (3, 40, 640, INT8, None, HALF, 132),  # five splits
        (17, 40, 896, E4M3, 128, HALF, 2),  # the last split is short
        (30, 70, 192, E4M3, 96, HALF, 132),  # splits and steps that end within a group
        (5, 20, 24, INT8, 8, HALF, 1),
        (600, 70, 24, E4M3, None, torch.float32, 1),  # more rows than a band
        (3, 20, 2 * ACTIVATION_GROUP + 42, W8A8, None, torch.float32, 132),  # a short last group
        (70, 130, 2 * ACTIVATION_GROUP, W8A8, None, HALF, 1),
    ],
    ids=str,
)
def test_8_bit_matmuls(tokens, out, width, stored, group, dtype, multiprocessors, methods):
    ops = operations(multiprocessors=multiprocessors)
    x, bias = uneven(tokens, width, dtype), randn(out, dtype=dtype)
    weight = matrix(out, width, dtype=stored, group=group)
    if dtype == HALF:
        assert_close(ops.logits(x, weight), REFERENCE.logits(x, weight), atol=1e-4, rtol=1e-4)
    if dtype != HALF or multiprocessors == 2:  # a second launch shows that counters are reset
        check(ops.linear(-x, weight, bias), REFERENCE.linear(-x, weight, bias))
    assert set(methods) == {"int8" if stored == W8A8 else "direct"}


@needs_fp8
@pytest.mark.parametrize(
    ("tokens", "width", "group", "multiprocessors"),
    [(70, 256, 128, 1), (40, 192, 96, 132), (33, 300, None, 1)],
)
def test_fp8_inputs(tokens, width, group, multiprocessors, methods, fp8_inputs):
    args = uneven(tokens, width), matrix(70, width, dtype=E4M3, group=group), randn(70)
    check(operations(multiprocessors=multiprocessors).linear(*args), REFERENCE.linear(*args))
    assert methods == ["fp8"]


@pytest.mark.parametrize(("stored", "group"), [(INT8, None), (E4M3, 8)], ids=str)
def test_widening_a_slab_at_a_time_rounds_no_weight(stored, group, methods, monkeypatch):
    """Each token picks one weight, and the bias takes it away unless it was rounded."""
    monkeypatch.setattr(matmul_tiling, "WIDEN_ABOVE_ROWS", 128)
    monkeypatch.setattr(matmul_tiling, "SCRATCH_BYTES", 128 * 24 * 2)
    weight = matrix(140, 24, dtype=stored, group=group)
    whole, picks = reference_matmul.select(weight, slice(None)), torch.arange(260) % 24
    x, bias = torch.eye(24, dtype=HALF, device=DEVICE)[picks], -whole[:, 0].to(HALF)
    actual = operations(multiprocessors=1).linear(x, weight, bias)
    assert methods == ["widened"] and actual[0].count_nonzero() > 100
    assert_close(actual, (whole.T[picks] + bias).to(HALF), atol=2e-7, rtol=torch.finfo(HALF).eps)


@pytest.mark.parametrize(
    ("dtype", "width", "group"), [(INT8, 150, ACTIVATION_GROUP), (E4M3, 4200, 4200)], ids=str
)
def test_quantized_inputs_equal_the_references(dtype, width, group):
    x = uneven(3, width)
    x[0], x[1, :64], x[1, 0], x[2, -1] = 0, torch.arange(64) - 31.5, 127, -9  # zeros; ties; last
    values, scales = operands.quantize(x, dtype, group, GPU)
    parts = [reference_matmul.quantize(part, dtype) for part in x.float().split(group, 1)]
    assert torch.equal(values.float(), torch.cat([part.float() for part, _ in parts], 1))
    assert torch.equal(scales, torch.cat([part for _, part in parts], 1))
    assert not values[0].float().any()


def test_w8a8_does_not_hide_an_input_that_is_not_finite():
    x, weight = randn(3, 2 * ACTIVATION_GROUP), matrix(20, 2 * ACTIVATION_GROUP, dtype=W8A8)
    x[1, 7], x[2, -7] = torch.nan, -torch.inf
    for ops in (operations(multiprocessors=1), REFERENCE):
        assert ops.logits(x, weight).isfinite().sum(1).tolist() == [20, 0, 0]


def test_in_w8a8_an_outlier_spoils_only_its_own_group():
    x, weight = randn(2, 2 * ACTIVATION_GROUP), matrix(20, 2 * ACTIVATION_GROUP, dtype=W8A8)
    x[:, 0], weight.values[:, 0] = 1e4, 0
    actual = REFERENCE.logits(x, weight)
    x[:, :ACTIVATION_GROUP] = 0
    expected = REFERENCE.logits(x, replace(weight, int8_inputs=False))
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 1.5e-2


@pytest.mark.parametrize("capability", [80, 89])
def test_deterministic_w8a8_has_the_references_bits_on_every_tile(capability):
    ops = operations(deterministic=True, capability=capability, multiprocessors=1)
    x, weight = uneven(70, 3 * ACTIVATION_GROUP), matrix(20, 3 * ACTIVATION_GROUP, dtype=W8A8)
    x[0], weight.values[:2] = 1, torch.tensor([[-128], [127]])  # the largest sums
    for tokens in (2, 70) if capability == 80 else (20, 40):
        assert torch.equal(ops.logits(x[:tokens], weight), REFERENCE.logits(x[:tokens], weight))


def test_the_reference_widens_a_few_rows_at_a_time(monkeypatch):
    x, bias = randn(3, 24, dtype=torch.float32), randn(10, dtype=torch.float32)
    weight = matrix(10, 24, dtype=E4M3, group=8)
    whole = weight.values.float() * weight.scales.repeat_interleave(8, 1)
    select, widened = reference_matmul.select, []
    monkeypatch.setattr(reference_matmul, "_WEIGHTS_AT_ONCE", 4 * 24)
    monkeypatch.setattr(
        reference_matmul, "select", lambda *a: widened.append(select(*a)) or widened[-1]
    )
    check(REFERENCE.linear(x, weight, bias), x @ whole.T + bias)
    assert [len(rows) for rows in widened] == [4, 4, 2]


@pytest.mark.parametrize(("stored", "group"), [(INT8, None), (E4M3, 30)], ids=str)
def test_an_8_bit_embedding(stored, group):
    args = (int32([-1, 4, 5, 9, 10]), matrix(5, 2100, dtype=stored, group=group), 5, HALF)
    assert torch.equal(operations().embed(*args), REFERENCE.embed(*args))


def mixture(tokens, experts, per_token, hidden, width, stored, group=None, dtype=HALF):
    """The first expert gets every token, and the second none."""
    logits = randn(tokens, experts, dtype=torch.float32)
    logits[:, 0], logits[:, 1] = logits.max() + 0.1, -99
    return (
        uneven(tokens, hidden, dtype),
        *REFERENCE.route(logits, Routing(per_token, normalise=True)),
        matrix(experts, 2 * width, hidden, dtype=stored, group=group),
        matrix(experts, hidden, width, dtype=stored, group=group),
    )


@pytest.mark.parametrize(
    ("case", "multiprocessors"),
    [
        ((1, 5, 2, 42, 35, torch.float32, None, torch.float32), 1),
        ((2, 3, 2, 136, 16, INT8), 132),  # with splits
        ((20, 9, 3, 32, 16, E4M3, 16), 1),  # an expert with two tiles
        ((350, 4, 3, 24, 20, HALF), 1),  # more choices than grouping takes at once
    ],
    ids=str,
)
def test_experts(case, multiprocessors):
    args = mixture(*case)
    actual = operations(multiprocessors=multiprocessors).mix_experts(*args)
    check(actual, REFERENCE.mix_experts(*args))


@pytest.mark.parametrize("glu", [Glu("gelu"), Glu("clamped", 0.7)], ids=lambda glu: glu.kind)
def test_experts_with_biases_and_other_glus(glu):
    args = mixture(3, 3, 2, 72, 20, torch.float32, None, torch.float32)
    x, chosen, routing_weights, gate_up, down = args
    biases = randn(3, 40, dtype=x.dtype), randn(3, 72, dtype=x.dtype)
    halves = torch.einsum("ti,tkoi->tko", x, gate_up[chosen]) + biases[0][chosen]
    gate, up = halves.chunk(2, 2)
    if glu.kind == "gelu":
        inner = (
            gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
        )
    else:
        gate = gate.clamp(max=0.7)
        inner = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.7, 0.7) + 1)
    outputs = torch.einsum("tki,tkoi->tko", inner, down[chosen]) + biases[1][chosen]
    for ops in (operations(multiprocessors=4), REFERENCE):  # a split sum gets its bias once
        check(ops.mix_experts(*args, glu, *biases), (outputs * routing_weights[..., None]).sum(1))


@pytest.mark.parametrize(
    ("tokens", "out", "width", "rest", "dtype"),
    [(66, 70, 20, 6, HALF), (2, 12, 72, 0, torch.float32)],
    ids=str,
)
@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_each_head_has_its_matrix_and_no_row_depends_on_the_batch(tokens, out, width, rest, dtype):
    x, matrices = randn(tokens, 2, width + rest, dtype=dtype), matrix(2, out, width, dtype=dtype)
    parts = [(x[:, h, :width] @ matrices[h].T, x[:, h, width:]) for h in range(2)]
    expected, x = torch.cat([*parts[0], *parts[1]], 1), x.flatten(1)
    check(REFERENCE.head_linear(x, matrices), expected)
    actual = operations().head_linear(x, matrices)
    check(actual, expected)
    assert torch.equal(operations().head_linear(x[-1:], matrices), actual[-1:])


def test_widened_experts(methods, monkeypatch):
    monkeypatch.setattr(matmul_tiling, "WIDEN_ABOVE_ROWS", 64)
    monkeypatch.setattr(matmul_tiling, "SCRATCH_BYTES", 3 * 128 * 70 * 2)  # gate and up in two
    args = mixture(130, 3, 2, 40, 70, INT8)
    check(operations(multiprocessors=1).mix_experts(*args), REFERENCE.mix_experts(*args))
    assert methods == ["widened"] * 2


def test_w8a8_experts(methods):
    args = mixture(40, 3, 2, ACTIVATION_GROUP + 16, 32, W8A8)
    expected = REFERENCE.mix_experts(*args)
    check_rows(operations(multiprocessors=1).mix_experts(*args), expected, 0.01)
    assert methods == ["int8"] * 2
    weight_only = [replace(stack, int8_inputs=False) for stack in args[3:]]
    assert not torch.equal(expected, REFERENCE.mix_experts(*args[:3], *weight_only))


@needs_fp8
def test_fp8_experts(methods, fp8_inputs):
    args = mixture(40, 3, 2, 64, 64, E4M3, 32)
    check_rows(operations(multiprocessors=1).mix_experts(*args), REFERENCE.mix_experts(*args), 0.04)
    assert methods == ["fp8"] * 2


@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_deterministic_matmuls_do_not_depend_on_the_batch():
    ops = operations(deterministic=True, multiprocessors=132)
    x, chosen, routing_weights, *weights = mixture(70, 3, 2, 96, 32, E4M3, 32)
    head = matrix(20, 192, dtype=INT8)

    def run(part):
        mixed = ops.mix_experts(
            x[part], chosen[part].clone(), routing_weights[part].clone(), *weights
        )
        return ops.logits(torch.cat((mixed, x[part]), 1), head)

    assert torch.equal(run(slice(67, 69)), run(slice(None))[67:69])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 60, 700, 3000])
@pytest.mark.parametrize("stored", [INT8, W8A8, E4M3, torch.bfloat16], ids=str)
def test_full_size_matmuls_repeat_bit_for_bit(stored, tokens):
    """The interpreter runs programs one by one, so only a GPU can show a race among splits."""
    ops, group = operations(), 128 if stored == E4M3 else None
    x, *rest = mixture(tokens, 16, 4, 2048, 384, stored, group)
    weight = matrix(768, 2048, dtype=stored, group=group)

    def run(ops, x):
        return torch.cat((ops.linear(x, weight, None), ops.mix_experts(x, *rest)), 1)

    first = run(ops, x)
    check_rows(first, run(REFERENCE, x), 0.05 if stored == E4M3 else 0.01)
    for _ in range(100):
        run(ops, -x)  # leaves other values in the scratch memory
        assert torch.equal(run(ops, x), first)
