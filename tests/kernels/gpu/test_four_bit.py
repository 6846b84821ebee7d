"""Matmuls, experts and embeddings with 4-bit weights, against their references."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.testing import assert_close

from kvrelay.kernels.gpu import four_bit, four_bit_layout, launch, matmul_tiling
from kvrelay.kernels.interface import FourBit
from kvrelay.kernels.operations import Glu, Routing
from kvrelay.kernels.reference.kernels import ReferenceKernels
from kvrelay.kernels.reference.matmul import select
from support.kernels.batches import DEVICE, DTYPES, int32
from support.kernels.gpus import operations
from support.kernels.launches import recorded

REFERENCE, HALF, EVERY_ROW = ReferenceKernels(), DTYPES[-1], slice(None)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def bfloat16_products(monkeypatch):
    """Gives the interpreter the bfloat16 arithmetic that unpacking needs."""
    if not launch.INTERPRETED:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def wide(handle):
        return torch.tensor(handle.data.astype(np.int16)).view(torch.bfloat16).double()

    def narrow(values):
        return TensorHandle(values.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def replace_for_bfloat16(name, compute):
        usual = getattr(InterpreterBuilder, name)

        def run(builder, *args):
            if args[0].dtype != tl.bfloat16:
                return usual(builder, *args)
            return narrow(compute(*map(wide, args)))

        monkeypatch.setattr(InterpreterBuilder, name, run)

    replace_for_bfloat16("create_fmul", lambda a, b: a * b)
    replace_for_bfloat16("create_fma", lambda a, b, c: a * b + c)
    constant = staticmethod(lambda value: narrow(torch.tensor([value])))
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", constant, raising=False)


def matrix(form, group, *shape):
    """form: nvfp4, mxfp4, or int with any of zeros and order. Outputs are of the inputs' size."""
    *rows, width = shape
    codes = torch.randint(256, (*rows, width // 2), dtype=torch.uint8)
    sizes = 2 ** (3 * torch.rand(*rows, width // group)) / (20 * width**0.5)
    extras = {}
    if form == "mxfp4":
        scales = (sizes.log2() + 128).byte()
    elif form == "nvfp4":
        extras["row_scales"] = sizes.amax(-1) / 448
        scales = (sizes / extras["row_scales"][..., None]).to(torch.float8_e4m3fn)
    else:
        scales = sizes.half()
    if "zeros" in form:
        extras["zeros"] = torch.randint(17, scales.shape, dtype=torch.uint8)
    if "order" in form:
        extras["order"] = torch.rand(*rows[:-1], width).argsort().int()
    extras = {name: tensor.to(DEVICE) for name, tensor in extras.items()}
    return FourBit(codes.to(DEVICE), scales.to(DEVICE), "fp4" in form, **extras)


def randn(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def check(actual, expected):
    assert_close(actual, expected, atol=TOLERANCE[actual.dtype], rtol=TOLERANCE[actual.dtype])


def unpacked(weight, dtype, **gpu):
    """What the tensor cores are given, times the rows' scales."""
    packed = operations(**gpu).pack(weight, dtype, False)
    slab = torch.empty((1, *weight.shape), dtype=dtype, device=DEVICE)
    four_bit.widen_slab(packed, slab, 0)
    return slab[0].float() * packed.row_scales[:, None]


@pytest.mark.parametrize("form", ["int", "int zeros order", "nvfp4", "mxfp4"])
def test_the_reference_follows_the_definition(form):
    weight, expected = matrix(form, 8, 2, 24), torch.empty(2, 24, device=DEVICE)
    for row, column in np.ndindex(2, 24):
        code = int(weight.codes[row, column // 2]) >> 4 * (column % 2) & 15
        scale = float(weight.scales[row, column // 8])
        if form == "mxfp4":
            value = E2M1[code] * 2 ** (scale - 127)
        elif form == "nvfp4":
            value = E2M1[code] * scale * weight.row_scales[row]
        else:
            value = (code - (int(weight.zeros[row, column // 8]) if "zeros" in form else 8)) * scale
        expected[row, weight.order[column] if "order" in form else column] = value
    assert_close(select(weight, EVERY_ROW), expected, atol=0, rtol=1e-6)


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("form", "group", "width", "capability"),
    [
        ("int", 32, 224, 80),  # half a word of scales at the end
        ("int", 200, 200, 90),
        ("int zeros", 24, 168, 90),
        ("int zeros", 128, 256, 80),
        ("nvfp4", 16, 144, 90),
        ("mxfp4", 32, 160, 80),
        ("mxfp4", 64, 192, 90),
        ("nvfp4", 24, 48, 80),
    ],
)
def test_floats_are_unpacked_exactly_and_integers_rounded_once(
    form, group, width, capability, dtype
):
    weight = matrix(form, group, 5, width)
    if not weight.floats:
        weight = replace(weight, scales=weight.scales.to(dtype))
    expected, actual = select(weight, EVERY_ROW), unpacked(weight, dtype, capability=capability)
    rounded = not weight.floats and dtype != torch.float32
    assert_close(actual, expected, atol=0, rtol=torch.finfo(dtype).eps / 2 if rounded else 3e-6)


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_scale_is_kept_whatever_the_activations_range(dtype):
    every_byte = torch.arange(256, device=DEVICE).byte()
    e4m3 = every_byte.where(every_byte % 128 != 127, 0).view(torch.float8_e4m3fn)  # but NaN
    nvfp4 = replace(matrix("nvfp4", 16, 2, 2048), scales=e4m3.view(2, 128), row_scales=None)
    mxfp4 = replace(matrix("mxfp4", 32, 14, 512), scales=every_byte[16:240].view(14, 16))
    powers = torch.arange(-60.0, 60, device=DEVICE).exp2().view(15, 8)
    integers = replace(matrix("int zeros", 8, 15, 64), scales=1.5 * powers)
    for weight in (nvfp4, mxfp4, integers):
        assert_close(unpacked(weight, dtype), select(weight, EVERY_ROW), atol=0, rtol=0)


def test_large_float16_inputs_and_weights_do_not_overflow():
    weight, ops = matrix("int zeros", 32, 3, 64), operations()
    weight, x = replace(weight, scales=weight.scales * 0 + 6e4), randn(2, 64).half().sign() * 6e4
    actual = ops.logits(x, ops.pack(weight, x.dtype, False))
    assert_close(actual, REFERENCE.logits(x, weight), atol=1e8, rtol=1e-2)


@pytest.mark.parametrize(
    ("form", "group", "tokens", "out", "width", "dtype", "gpu"),
    [
        ("int zeros order", 64, 3, 70, 704, HALF, {"multiprocessors": 2}),  # with splits
        ("int zeros", 8, 17, 35, 40, torch.float32, {"multiprocessors": 1}),
        ("nvfp4", 16, 70, 130, 144, HALF, {"multiprocessors": 1}),
        ("mxfp4", 32, 13, 20, 288, HALF, {"multiprocessors": 132, "capability": 80}),
    ],
    ids=str,
)
def test_matmuls(form, group, tokens, out, width, dtype, gpu):
    ops, weight = operations(**gpu), matrix(form, group, out, width)
    x, bias = randn(tokens + 1, width, dtype=dtype), randn(out, dtype=dtype)
    x[-1] = torch.nan  # which a step that read past its row's end would meet
    actual = ops.linear(x[:-1], ops.pack(weight, dtype, True), bias)
    check(actual, REFERENCE.linear(x[:-1], weight, bias))


def mixture(form, group, tokens, hidden, width, ops, experts=3):
    """The arguments of `mix_experts` for the reference, and for `ops`."""
    chosen = REFERENCE.route(randn(tokens, experts).float(), Routing(2, True))
    gate_up = matrix(form, group, experts, 2 * width, hidden)
    down = matrix(form, group, experts, hidden, width)
    first = randn(tokens, hidden), *chosen
    rest = Glu("clamped", 2.0), randn(experts, 2 * width) / 2, randn(experts, hidden)
    packed = ops.pack(gate_up, HALF, True), ops.pack(down, HALF, False)
    return (*first, gate_up, down, *rest), (*first, *packed, *rest)


@pytest.mark.parametrize(("form", "group"), [("int zeros order", 8), ("nvfp4", 16)])
def test_experts_packed_a_few_at_a_time(form, group, monkeypatch):
    monkeypatch.setattr(four_bit_layout, "_BYTES_AT_ONCE", 144 * 80)
    ops = operations(multiprocessors=1)
    plain, packed = mixture(form, group, 5, 144, 80, ops)
    check(ops.mix_experts(*packed), REFERENCE.mix_experts(*plain))


def test_widened_experts(monkeypatch):
    monkeypatch.setattr(matmul_tiling, "WIDEN_ABOVE_ROWS", 64)
    monkeypatch.setattr(matmul_tiling, "SCRATCH_BYTES", 2 * 128 * 80 * 2)  # gate and up in two
    ops = operations(multiprocessors=1)
    plain, packed = mixture("nvfp4", 16, 130, 48, 80, ops, experts=2)
    check(ops.mix_experts(*packed), REFERENCE.mix_experts(*plain))
    with recorded() as launches:
        ops.mix_experts(*packed)
    assert [one.name for one in launches].count("widen_4_bits") == 3


@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_deterministic_matmuls_do_not_depend_on_the_batch():
    ops = operations(deterministic=True, multiprocessors=132)
    x, head = randn(70, 384), ops.pack(matrix("int", 32, 20, 384), HALF, False)
    assert torch.equal(ops.logits(x[67:69], head), ops.logits(x, head)[67:69])


@pytest.mark.parametrize("form", ["int zeros order", "nvfp4"])
def test_an_embedding(form):
    ops, table, tokens = operations(), matrix(form, 16, 5, 144), int32([-1, 4, 5, 9, 10])
    actual = ops.embed(tokens, ops.pack(table, HALF, False), 5, HALF)
    assert_close(actual, REFERENCE.embed(tokens, table, 5, HALF), atol=0, rtol=TOLERANCE[HALF])


@pytest.mark.parametrize(
    ("form", "group", "bits"),
    [("int zeros", 128, 4.25), ("int", 32, 4.5), ("nvfp4", 16, 4.5), ("mxfp4", 32, 4.25)],
)
def test_weights_stay_in_4_bits(form, group, bits):
    packed = operations().pack(matrix(form, group, 4, 1024), torch.bfloat16, False)
    assert 8 * (packed.codes.nbytes + packed.scales.nbytes) == bits * 4 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 60, 300, 3000])
@pytest.mark.parametrize(("form", "group"), [("int zeros order", 64), ("nvfp4", 16), ("mxfp4", 32)])
def test_full_size_experts_repeat_bit_for_bit(form, group, tokens):
    ops = operations()
    plain, (x, *packed) = mixture(form, group, tokens, 2880, 704, ops, experts=8)
    first, expected = ops.mix_experts(x, *packed), REFERENCE.mix_experts(*plain)
    assert ((first - expected).float().norm(dim=1) / expected.float().norm(dim=1)).max() < 0.02
    for _ in range(100):
        ops.mix_experts(-x, *packed)  # leaves other values in the scratch memory
        assert torch.equal(ops.mix_experts(x, *packed), first)
