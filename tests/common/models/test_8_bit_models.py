"""Decoders with 8-bit weights, against transformers with the same weights widened."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.kernels.gpu.grouped_matmul import GroupedMatmul
from kvrelay.kernels.interface import Quantized
from kvrelay.kernels.reference import matmul as reference
from support.kernels.batches import Entry
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint
from support.models.decoders import FORMS, TEXTS, load, step
from support.models.ranks import on_ranks


@torch.no_grad()
def widened_logits(folder, int8=False, fp8=False):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        whole = "embed_tokens" in name and not model.config.tie_word_embeddings
        if int8 and weight.dim() > 1 and not whole and not name.endswith("gate.weight"):
            scale = weight.abs().amax(-1, keepdim=True) * (1 / 127)
            weight.copy_((weight / scale).round() * scale)
        if fp8 and weight.dim() > 1 and ".layers." in name and not name.endswith("gate.weight"):
            scale = weight.abs().amax(-1, keepdim=True) * (1 / 448)
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
    return model(TEXTS[:1, :9]).logits[0]


def check(decoder, expected):
    actual = step(decoder, [Entry(0, 0, len(expected))])
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", FORMS)
def test_int8_with_a_tied_embedding(kernels):
    expected = widened_logits(tiny_checkpoint("qwen3"), int8=True)
    check(load(kernels, "qwen3", quantization="int8"), expected)


@pytest.mark.parametrize("kernels", [*FORMS, "cpu"])
def test_fp8_made_at_load(kernels):
    expected = widened_logits(tiny_checkpoint("qwen3"), fp8=True)
    check(load(kernels, "qwen3", quantization="fp8"), expected)


@pytest.mark.parametrize("form", ["int8", "fp8"])
def test_8_bit_experts_and_a_dense_layer_on_four_ranks(form):
    expected = widened_logits(tiny_checkpoint("qwen3_moe"), **{form: True})

    def work(shard, ranks):
        check(load("reference", "qwen3_moe", None, ranks, shard=shard, quantization=form), expected)

    on_ranks(4, work)


@pytest.mark.parametrize(
    ("kernels", "family"),
    [
        ("reference", "qwen3_moe"),
        ("triton", "qwen3"),
        pytest.param("triton", "qwen3_moe", marks=pytest.mark.long),
    ],
)
def test_w8a8_rounds_the_inputs_of_every_8_bit_matmul(kernels, family, monkeypatch):
    owner, name = (GroupedMatmul, "multiply") if kernels == "triton" else (reference, "linear")
    rounds, multiply = [], getattr(owner, name)

    def note_and_multiply(*args, **options):
        rounds.extend(arg.int8_inputs for arg in args if isinstance(arg, Quantized))
        return multiply(*args, **options)

    monkeypatch.setattr(owner, name, note_and_multiply)
    expected = widened_logits(tiny_checkpoint(family), int8=True)[:3]
    actual = step(load(kernels, family, quantization="w8a8"), [Entry(0, 0, 3)])
    assert rounds and all(rounds)
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 0.08


@pytest.mark.parametrize("kernels", FORMS)
def test_fp8_experts_with_block_scales(kernels):
    narrow, twin = fp8_checkpoint("mixtral")
    check(load(kernels, folder=narrow), widened_logits(twin))
