"""--dtype and w8a8 on the core: what is rounded, to what, and what auto chooses."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.runner.precision import choose_precision
from kvrelay.kernels.cpu import build
from kvrelay.kernels.cpu.executor import CpuExecutor
from kvrelay.kernels.executor import PoolShape
from kvrelay.kernels.interface import Quantized
from support.kernels.core_steps import (
    Chunk,
    Stepper,
    load_oracle,
    odd_checkpoint,
    odd_experts,
    random_tokens,
    same_bits,
)
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint
from support.models.four_bit import four_bit_checkpoint

BF16, F16, F32 = "bfloat16", "float16", "float32"
host_core = build.load_core


@functools.cache
def core(dot):
    """The host's build if it is of that kind, and otherwise a quickly made portable one."""
    if bool(host_core().core_has_bfloat16_dot()) == dot:
        return host_core()
    flags = [*build._FLAGS, "-O0", "-DLANES=8", *(["-DEMULATE_BFLOAT16_DOT"] if dot else [])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_FLAGS", flags)
        patch.delenv("CC", raising=False)
        return host_core()


@pytest.fixture(params=[True, False], ids=["dot products", "no dot products"])
def dot(request, monkeypatch):
    monkeypatch.setattr(build, "load_core", lambda: core(request.param))
    return request.param


@pytest.mark.parametrize(
    ("stored", "settings", "with_dot", "without"),
    [
        # The weights in memory, the arithmetic, and the KV.
        (BF16, {}, (BF16, BF16, BF16), (BF16, F32, F32)),
        (BF16, {"dtype": F32}, (BF16, F32, F32), None),
        (BF16, {"dtype": BF16}, (BF16, BF16, BF16), (BF16, F32, BF16)),
        (BF16, {"dtype": F16}, (F16, F32, F16), None),
        (BF16, {"quantization": "int8"}, (BF16, F32, F32), None),
        (BF16, {"quantization": "w8a8"}, (BF16, BF16, BF16), (BF16, F32, BF16)),
        (BF16, {"kv_cache_dtype": "fp8"}, (BF16, BF16, "fp8"), (BF16, F32, "fp8")),
        (F16, {}, (F16, F32, F32), None),
        (F32, {}, (F32, F32, F32), None),
        (F32, {"dtype": BF16}, (BF16, BF16, BF16), (BF16, F32, BF16)),
        ("fp8", {}, (BF16, F32, F32), None),
        ("awq", {}, (F32, "int8", F32), None),
        ("awq", {"dtype": BF16}, (BF16, "int8", BF16), None),
        ("awq", {"dtype": F32}, (F32, F32, F32), None),
    ],
)
def test_what_the_flags_come_to(stored, settings, with_dot, without, dot):
    if stored == "fp8":
        folder = fp8_checkpoint("llama", dtype=BF16)[0]
    elif stored == "awq":
        folder = four_bit_checkpoint("llama", stored)[0]
    else:
        folder = tiny_checkpoint("llama", stored)
    config = RunnerConfig(model=resolve_model(str(folder)), **settings)
    precision = choose_precision(config, "cpu")
    assert precision[1:] == (with_dot if dot else without or with_dot)
    element_bytes = {F32: 4, "fp8": 1}.get(precision.kv, 2)
    layers, heads = len(config.model.spec.layers), config.model.spec.kv_heads
    elements = layers * 2 * len(heads.held_units(config.shard)) * heads.unit_length * 16
    assert Stepper(folder, length=16, **settings).model.block_bytes == elements * element_bytes


def test_float32_keeps_each_matrix_in_the_narrowest_type_that_holds_it(tmp_path, monkeypatch):
    source = tiny_checkpoint("qwen2", BF16)
    tensors = load_file(source / "model.safetensors")
    for name in "model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.down_proj.weight":
        tensors[name] = tensors[name].float() * 1.001
    folder = shutil.copytree(source, tmp_path / "mixed")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    taken, take = [], CpuExecutor.take_matrix

    def take_matrix(executor, matrix, *rest):
        taken.append(matrix.dtype)
        return take(executor, matrix, *rest)

    monkeypatch.setattr(CpuExecutor, "take_matrix", take_matrix)
    tokens = random_tokens(20)
    found = Stepper(folder, dtype=F32).logits(Chunk(0, 0, tokens))
    assert taken.count(torch.float32) == 2 and taken.count(torch.bfloat16) == len(taken) - 2
    expected = load_oracle(folder)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def multiply(library, matrix, x, bfloat16_dot=False):
    """x times the matrix, as the output head of a model with no layers."""
    pool = PoolShape(caches=1, kv_heads=1, head_dim=2, block_size=16, dtype=torch.float32)
    executor = CpuExecutor(library, 2, pool, matrix.shape[0], torch.bfloat16, None, bfloat16_dot)
    head = executor.take_matrix(matrix, None, None)
    executor.set_forward(lambda operations: operations.embed(head, 0), head)
    return executor.logits(x)


def activations(rows, inputs, seed=0):
    """With outliers, as a real model's have."""
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(seed))
    x[:, ::37] *= 30
    return x


SHAPES = [(1, 300, 1), (2, 64, 130), (7, 1601, 70), (50, 3200, 33), (600, 65, 17)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_bfloat16_dot_products_round_their_inputs_and_sum_in_float32(rows, inputs, outputs):
    x, weights = activations(rows, inputs), activations(outputs, inputs, 1).bfloat16()
    rounded, wide = x.bfloat16().double(), weights.double()
    error = multiply(core(True), weights, x, True) - rounded @ wide.T
    assert (error.abs() <= 1e-5 * (rounded.abs() @ wide.abs().T)).all()


def quantize(x):
    """The core's rule, restated: see inputs.c. Returns the rounded values, scaled back."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % 64)).unflatten(1, (-1, 64))
    fours = groups.unflatten(2, (2, 2, 8, 2))
    a, b = fours.unbind(3)
    doubled = (a.abs() + b.abs()).sum(-1) + (a + b).sum(-1).abs()
    scales = doubled.amax((2, 3))[..., None].clamp(min=2**-100) * (0.5 / 126)
    return ((groups * (1 / scales)).round().double() * scales).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_w8a8_sums_rounded_inputs_exactly(rows, inputs, outputs):
    x, generator = activations(rows, inputs), torch.Generator().manual_seed(2)
    values = torch.randint(-127, 128, (outputs, inputs), generator=generator, dtype=torch.int8)
    # The worst cases for 16-bit sums, and a group of zeros.
    values[0], values[-1] = 127, -127
    x[0], x[-1, :64] = x[0].abs().clamp(min=100), 0
    x[rows // 2, 64:] = -3
    scales = 0.5 + torch.rand(outputs, 1, generator=generator)
    rounded, wide = quantize(x), values.double() * scales
    error = multiply(host_core(), Quantized(values, scales, True), x) - rounded @ wide.T
    assert (error.abs() <= 1e-5 * (rounded.abs() @ wide.abs().T)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_w8a8_does_not_hide_an_input_that_is_not_finite(bad):
    x = activations(3, 100)
    x[1, 70] = bad
    matrix = Quantized(torch.ones(5, 100, dtype=torch.int8), torch.ones(5, 1), True)
    assert multiply(host_core(), matrix, x).isfinite().sum(1).tolist() == [5, 0, 5]


def relative_error(found, expected):
    return float((found - expected).abs().mean() / expected.abs().mean())


@pytest.mark.parametrize(
    ("checkpoint", "settings", "limit"),
    [
        (odd_checkpoint, {"dtype": BF16}, 0.02),
        (lambda: odd_checkpoint(7, 1, 80), {"dtype": BF16}, 0.02),
        (lambda: tiny_checkpoint("mistral", BF16), {"dtype": BF16}, 0.02),
        (lambda: tiny_checkpoint("qwen2", F16), {"dtype": F16}, 0.002),
        (odd_experts, {"quantization": "w8a8"}, 0.12),
        (lambda: tiny_checkpoint("qwen2", BF16), {"quantization": "w8a8"}, 0.08),
    ],
)
def test_narrow_arithmetic_is_near_float32_and_exact(checkpoint, settings, limit, dot):
    tokens = random_tokens(270)
    whole = Stepper(checkpoint(), **settings).logits(Chunk(0, 0, tokens))
    expected = load_oracle(checkpoint())(torch.tensor([tokens])).logits[0]
    assert 2e-5 < relative_error(whole, expected) < limit
    stepper, ends = (
        Stepper(checkpoint(), threads=2, block_size=2, **settings),
        [1, 8, 255, 256, 257],
    )
    chunks = [Chunk(0, a, tokens[a:b]) for a, b in zip([0, *ends], [*ends, 270], strict=True)]
    assert same_bits(torch.cat([stepper.logits(chunk) for chunk in chunks]), whole)


def test_4_bit_weights_meet_rounded_activations_unless_the_dtype_is_float32():
    (folder, widened), chunk = four_bit_checkpoint("llama", "awq"), Chunk(0, 0, random_tokens(30))
    expected = load_oracle(widened)(torch.tensor([chunk.tokens])).logits[0]
    assert relative_error(Stepper(folder, dtype=F32).logits(chunk), expected) < 2e-5
    assert 1e-3 < relative_error(Stepper(folder).logits(chunk), expected) < 0.05


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_16_bit_pool_rounds_to_even(dtype, monkeypatch):
    narrow = getattr(torch, dtype)
    codes = torch.randint(0x0000, 0x7BFF, (126,), generator=torch.Generator().manual_seed(0))
    codes[:4] = torch.tensor([0, 1, 0x3FF, 0x400]) + (0x100 if dtype == BF16 else 0)
    low, high = (c.to(torch.int16).view(narrow).float() for c in (codes, codes + 1))
    ties = (low + high) / 2
    beyond = torch.tensor([1e-30, 65504, 65519, 65520, 1e5, 1e30, 1, 2])
    sizes = torch.cat([low, ties, ties.nextafter(low), ties.nextafter(high), beyond])
    values = torch.cat([sizes, -sizes]).masked_fill(torch.cat([sizes, sizes]) < 2**-126, 0)
    load = Weights.linear

    def only_bias(weights, linear, prefix):
        matrix, bias = load(weights, linear, prefix)
        qkv = linear.outputs[0].name == "self_attn.q_proj"
        return (matrix * 0, torch.cat([torch.zeros(2048), values])) if qkv else (matrix, bias)

    monkeypatch.setattr(Weights, "linear", only_bias)
    folder = tiny_checkpoint("llama", num_attention_heads=2, head_dim=512, num_hidden_layers=1)
    stepper = Stepper(folder, length=1, block_size=1, dtype=dtype)
    stepper.logits(Chunk(0, 0, [5]))
    packed = torch.empty(1, stepper.model.block_bytes, dtype=torch.uint8)
    stepper.model.gather_blocks(stepper.tables[0], packed)
    found, largest = packed.view(narrow).view(2, 2, 512)[:, 1], torch.finfo(narrow).max
    assert torch.equal(found.flatten(), values.clamp(-largest, largest).to(narrow))
