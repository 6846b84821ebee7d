"""Matmuls with 8-bit weights, routing and experts, against their references."""

import pytest
import torch
from torch.testing import assert_close

from kvrelay.kernels.interface import Quantized
from kvrelay.kernels.reference import matmul as reference_matmul
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import DEVICE, DTYPES, int32
from support.kernels.gpus import operations

REFERENCE = ReferenceKernels()
INT8, E4M3, HALF = torch.int8, torch.float8_e4m3fn, DTYPES[-1]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def randn(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def matrix(*shape, dtype, group=None):
    """Its outputs are about as large as its inputs."""
    width = shape[-1]
    if dtype not in (INT8, E4M3):
        return randn(*shape, dtype=dtype) / width**0.5
    values = torch.randint(-128, 128, shape) if dtype == INT8 else 70 * torch.randn(shape)
    scales = (0.2 + torch.rand(*shape[:-1], width // (group or width))) / (70 * width**0.5)
    return Quantized(values.to(dtype).to(DEVICE), scales.to(DEVICE))


def check(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("tokens", "out", "width", "stored", "group", "dtype", "multiprocessors"),
    [
        (1, 75, 42, INT8, None, torch.float32, 132),
        (3, 70, 640, INT8, None, HALF, 132),  # five splits
        (17, 40, 896, E4M3, 128, HALF, 2),  # the last share is short
        (40, 130, 192, E4M3, 96, HALF, 132),  # splits and steps that end within a group
        (5, 20, 24, INT8, 8, HALF, 1),
        (1100, 130, 24, E4M3, None, HALF, 1),  # more rows than a band
    ],
    ids=str,
)
def test_8_bit_matmuls(tokens, out, width, stored, group, dtype, multiprocessors):
    ops = operations(multiprocessors=multiprocessors)
    x, bias = randn(tokens, width, dtype=dtype), randn(out, dtype=dtype)
    weight = matrix(out, width, dtype=stored, group=group)
    check(ops.linear(x, weight, bias), REFERENCE.linear(x, weight, bias))
    assert_close(ops.logits(-x, weight), REFERENCE.logits(-x, weight), atol=1e-4, rtol=1e-4)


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


@pytest.mark.parametrize(
    ("tokens", "experts", "per_token", "normalise"),
    [(70, 6, 3, False), (5, 128, 8, True), (2, 4, 4, True), (2, 1, 1, False)],
)
def test_routing(tokens, experts, per_token, normalise):
    logits = 3 * randn(tokens, experts, dtype=torch.float32)
    logits[0] = logits[0].sign() - 200  # ties, and nothing that exp could take as it is
    args = (logits, per_token, normalise)
    assert_close(operations().route(*args), REFERENCE.route(*args))


def test_padding_is_routed_like_the_first_token():
    logits = randn(4, 16, dtype=torch.float32)
    expected = REFERENCE.route(logits[[0, 1, 0, 0]], 2, True)
    for ops in (operations(), REFERENCE):
        assert_close(ops.route(logits, 2, True, int32([7, 0, -1, -1])), expected)


def test_any_logits_choose_experts_that_exist_and_differ():
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=DEVICE)[:, None].repeat(1, 5)
    assert operations().route(logits, 3, True)[0].tolist() == [[0, 1, 2]] * 3


def mixture(tokens, experts, per_token, hidden, width, stored, group=None, dtype=HALF):
    """The first expert gets every token, and the second none."""
    logits = randn(tokens, experts, dtype=torch.float32)
    logits[:, 0], logits[:, 1] = logits.max() + 0.1, -99
    return (
        randn(tokens, hidden, dtype=dtype),
        *REFERENCE.route(logits, per_token, normalise=True),
        matrix(experts, 2 * width, hidden, dtype=stored, group=group),
        matrix(experts, hidden, width, dtype=stored, group=group),
    )


@pytest.mark.parametrize(
    ("case", "multiprocessors"),
    [
        ((1, 5, 2, 42, 75, torch.float32, None, torch.float32), 1),
        ((2, 4, 2, 264, 40, INT8), 132),  # with splits
        ((20, 9, 3, 64, 32, E4M3, 16), 1),  # an expert with two tiles
        ((350, 5, 3, 24, 70, HALF), 1),  # more choices than grouping takes at once
    ],
    ids=str,
)
def test_experts(case, multiprocessors):
    args = mixture(*case)
    actual = operations(multiprocessors=multiprocessors).mix_experts(*args)
    check(actual, REFERENCE.mix_experts(*args))


@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_deterministic_matmuls_do_not_depend_on_the_batch():
    ops = operations(deterministic=True, multiprocessors=132)
    x, chosen, routing_weights, *weights = mixture(70, 4, 2, 256, 16, E4M3, 16)
    head = matrix(20, 512, dtype=INT8)

    def run(part):
        mixed = ops.mix_experts(
            x[part], chosen[part].clone(), routing_weights[part].clone(), *weights
        )
        return ops.logits(torch.cat((mixed, x[part]), 1), head)

    assert torch.equal(run(slice(67, 69)), run(slice(None))[67:69])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 60, 700])
@pytest.mark.parametrize("stored", [INT8, E4M3, torch.bfloat16], ids=str)
def test_full_size_matmuls_repeat_bit_for_bit(stored, tokens):
    """The interpreter runs programs one by one, so only a GPU can show a race among splits."""
    ops, group = operations(), 128 if stored == E4M3 else None
    x, *rest = mixture(tokens, 16, 4, 2048, 384, stored, group)
    weight = matrix(768, 2048, dtype=stored, group=group)

    def run(ops, x):
        return torch.cat((ops.linear(x, weight, None), ops.mix_experts(x, *rest)), 1)

    first = run(ops, x)
    check(first, run(REFERENCE, x))
    for _ in range(100):
        run(ops, -x)  # leaves other values in the scratch memory
        assert torch.equal(run(ops, x), first)
