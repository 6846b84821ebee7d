"""Matrices in 4 bits give what their widened weights give, from inputs in float32 or in int8."""

import math
from dataclasses import replace

import pytest
import torch

from kvrelay.kernels.cpu import build
from kvrelay.kernels.cpu.matrices import _four_bit_weights
from kvrelay.kernels.operations import Glu, Routing
from support.kernels.core_matrices import (
    FORMS,
    load_program,
    new_core,
    random_four_bit,
    widened_columns,
)
from support.kernels.core_steps import same_bits

both_arithmetics = pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])


@pytest.fixture(scope="module")
def library():
    return build.load_core()


def activations(rows, inputs):
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(1))
    x[:, ::37] *= 30
    return x


def as_multiplied(x, group, order, int8):
    """The core's rule, restated: x in the order of the codes, and rounded in blocks."""
    x = x.float() if order is None else x.float()[:, order]
    if not int8:
        return x.double()
    blocks = x.unflatten(1, (-1, math.gcd(group, 32)))
    sizes = blocks.abs().amax(2, keepdim=True)
    rounded = (blocks * (torch.tensor(127.0) / sizes.clamp(min=2**-100))).round()
    return (rounded.double() * (sizes / 127)).flatten(1)


def linear(library, matrix, x, int8, bias=None, threads=2):
    core = new_core(threads, library, int8_inputs=int8)
    packed = core.take_matrix(matrix, bias, None)
    return load_program(core, x, lambda ops, rows: ops.linear(rows, packed), packed.outputs)


def assert_product(found, x, weights, bias=0):
    error = found - (x @ weights.T + bias)
    assert (error.abs() <= 3e-6 * (x.abs() @ weights.abs().T + abs(bias))).all()


@both_arithmetics
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("group", "inputs", "outputs"),
    [(8, 8, 1), (16, 400, 131), (24, 2424, 17), (128, 4224, 70), (2080, 2080, 33)],
)
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(
    form, group, inputs, outputs, int8, library
):
    def matrix():
        return random_four_bit(form, group, outputs, inputs)

    x, bias = activations(101, inputs), torch.linspace(-3, 5, outputs)
    whole = linear(library, matrix(), x, int8, bias, threads=1)(range(101))
    rounded = as_multiplied(x, group, matrix().order, int8)
    assert_product(whole, rounded, widened_columns(matrix()), bias)
    run = linear(library, matrix(), x, int8, bias, threads=3)
    for count in range(1, 8):
        assert same_bits(run(range(count, 2 * count)), whole[count : 2 * count])


@pytest.mark.parametrize(
    ("form", "codes", "zeros"),
    [("symmetric", (0, 15), None), ("zeros", (0, 15), (16, 0)), ("mxfp4", (7, 15), None)],
)
def test_the_largest_products_do_not_overflow(form, codes, zeros, library):
    matrix = random_four_bit(form, 64, 2, 128)
    matrix.codes[:] = torch.tensor(codes)[:, None] * 17
    if zeros:
        matrix.zeros[:] = torch.tensor(zeros)[:, None]
    x = torch.tensor([[1.0], [-1], [0]]) * torch.ones(128)
    x = torch.cat([x, torch.tensor([[1.0, 1, -1, -1]]).repeat(1, 32)])
    weights = widened_columns(matrix)
    assert_product(linear(library, matrix, x, True)(range(4)), x.double(), weights)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_does_not_hide_an_input_that_is_not_finite(bad, library):
    x = activations(3, 96)
    x[1, 70] = bad
    found = linear(library, random_four_bit("symmetric", 32, 5, 96), x, True)(range(3))
    assert found.isfinite().sum(1).tolist() == [5, 0, 5]


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_is_looked_up_in_its_codes(form, library):
    table = random_four_bit(form, 24, 70, 168)
    expected = widened_columns(table)
    if table.order is not None:
        expected = expected[:, table.order.argsort()]
    run = load_program(new_core(1, library, int8_inputs=True), table, lambda _, x: x, 168)
    torch.testing.assert_close(run(range(70)), expected.float(), rtol=2e-7, atol=0)


@both_arithmetics
@pytest.mark.parametrize("form", FORMS)
def test_stacks_of_experts_with_biases(form, int8, library):
    experts, hidden, width, tokens = 5, 96, 48, 40
    stacks = [
        random_four_bit(form, 16, experts, 2 * width, hidden),
        random_four_bit(form, 16, experts, hidden, width, seed=1),
    ]
    biases = [activations(experts, stack.shape[1]) / 10 for stack in stacks]
    weights, x = [widened_columns(stack) for stack in stacks], activations(tokens, hidden) / 30

    def through(index, expert, rows):
        order = stacks[index].order
        rounded = as_multiplied(rows, 16, None if order is None else order[expert], int8)
        return rounded @ weights[index][expert].T + biases[index][expert]

    shares, chosen = x[:, 1 : experts + 1].softmax(1).topk(2)
    expected = torch.zeros(tokens, hidden, dtype=torch.float64)
    for expert in range(experts):
        gate, up = through(0, expert, x).chunk(2, 1)
        result = through(1, expert, gate * gate.sigmoid() * up)
        expected += (shares * (chosen == expert)).sum(1, keepdim=True) * result

    core = new_core(2, library, int8_inputs=int8)
    router = core.take_matrix(torch.eye(hidden)[1 : experts + 1].clone(), None, None)
    gate_up, down = map(core.take_matrix, stacks, biases, [Glu(), None])

    def program(ops, rows):
        return ops.mix_experts(rows, ops.route(rows, router, Routing(2, False)), gate_up, down)

    run = load_program(core, x, program, hidden)
    found = run(range(tokens))
    # Between the two matmuls, a last bit of difference may round an input the other way.
    assert (found - expected).abs().mean() < (2e-4 if int8 else 1e-6) * expected.abs().mean()
    assert same_bits(torch.cat([run(range(t, t + 1)) for t in range(tokens)]), found)


@pytest.mark.parametrize(
    ("form", "group", "bits"),
    [
        ("symmetric", 128, 4.125),
        ("zeros", 128, 4.1875),
        ("mxfp4", 32, 4.25),
        ("nvfp4", 16, 4.53125),
    ],
)
def test_packing_adds_no_bytes(form, group, bits, library):
    matrix = random_four_bit(form, group, 64, 1024)
    native = _four_bit_weights(matrix, True)
    native.count, native.outputs, native.inputs = 1, 64, 1024
    assert library.core_packed_bytes(native) == 64 * 1024 * bits / 8


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("zeros", {"scales": torch.ones(4, 8)}, "multiple of 8"),
        ("zeros", {"scales": torch.ones(3, 2)}, "expected"),
        ("zeros", {"zeros": torch.full((4, 2), 17, dtype=torch.uint8)}, "above 16"),
        ("mxfp4", {"zeros": torch.zeros(4, 2, dtype=torch.uint8)}, "Only 4-bit integers"),
        ("mxfp4", {"floats": False}, "integers with scales of uint8"),
        ("zeros", {"floats": True}, "floats with scales of float16"),
        ("order", {"order": torch.arange(1, 33, dtype=torch.int32)}, "each input once"),
    ],
)
def test_a_malformed_matrix_is_an_error(form, change, message, library):
    with pytest.raises(ValueError, match=message):
        new_core(1, library).take_matrix(
            replace(random_four_bit(form, 16, 4, 32), **change), None, None
        )
