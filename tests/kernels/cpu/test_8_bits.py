"""Weights and KV in 8 bits give what transformers gives from the same values, widened."""

import pytest
import torch
from transformers import DynamicCache

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.kernels.interface import FP8_MAX, Quantized
from support.kernels.core_steps import Chunk, Stepper, load_oracle, odd_checkpoint, random_tokens
from support.models.checkpoints import FAMILIES, fp8_checkpoint, tiny_checkpoint

FP8 = torch.float8_e4m3fn
TOKENS = random_tokens(70)


def assert_matches(stepper, oracle):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(stepper.logits(Chunk(0, 0, TOKENS)), expected, atol=2e-4, rtol=0)


def change_matrix(monkeypatch, module, change):
    """`change` maps the matrix and the bias that are loaded for a module to others."""
    load = Weights.linear

    def changed(weights, linear, prefix):
        loaded = load(weights, linear, prefix)
        return change(*loaded) if any(part.name == module for part in linear.outputs) else loaded

    monkeypatch.setattr(Weights, "linear", changed)


@pytest.mark.parametrize("family", [*FAMILIES, "odd"])
def test_int8_weights(family):
    folder = odd_checkpoint() if family == "odd" else tiny_checkpoint(family)
    oracle = load_oracle(folder)
    for name, weight in oracle.named_parameters():
        kept = "embed" in name and not oracle.config.tie_word_embeddings
        if weight.dim() > 1 and not kept and not name.endswith("mlp.gate.weight"):
            scale = weight.abs().amax(-1, keepdim=True) * (1 / 127)
            weight.copy_((weight / scale).round() * scale)
    assert_matches(Stepper(folder, threads=2, quantization="int8"), oracle)


@pytest.mark.parametrize(
    ("family", "form"),
    [*((family, "block") for family in FAMILIES), ("llama", "fbgemm"), ("mixtral", "ct-channel")],
)
def test_fp8_weights(family, form):
    folder, widened = fp8_checkpoint(family, form)
    assert_matches(Stepper(folder, threads=2), load_oracle(widened))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.int8, 0.01), (FP8, 0.3)])
def test_every_byte_of_an_embedding_is_widened_and_scaled(dtype, scale, monkeypatch):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes.view(dtype).float().isnan()] = 0
    # Sorted by size, so that the smallest numbers fill rows of their own and are not drowned out.
    codes = codes[codes.view(dtype).float().abs().argsort()].repeat_interleave(96)
    values = codes.view(dtype).view(384, 64)
    scales = scale * (0.5 + torch.rand(384, 4, generator=torch.Generator().manual_seed(0)))
    chunk, found = Chunk(0, 0, range(384)), []
    for matrix in values.float() * scales.repeat_interleave(16, 1), Quantized(values, scales):
        change_matrix(monkeypatch, "model.embed_tokens", lambda *_, matrix=matrix: (matrix, None))
        found.append(Stepper(tiny_checkpoint("llama")).logits(chunk))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out.to(torch.int8), "Tensor of int8"),
        (lambda out: Quantized(out, torch.ones(64, 1)), "Quantized of float32"),
        (lambda out: Quantized(out.to(FP8), torch.ones(64, 3)), "do not divide"),
        (lambda out: Quantized(out.to(FP8), torch.ones(1, 1)), "expected"),
    ],
)
def test_a_malformed_matrix_is_an_error(change, message, monkeypatch):
    change_matrix(monkeypatch, "self_attn.o_proj", lambda out, bias: (change(out), bias))
    with pytest.raises(ValueError, match=message):
        Stepper(tiny_checkpoint("llama"))


def pool_contents(stepper, count, layers, heads):
    """The first keys and values of 8-bit pools, each as [caches, heads, count, head_dim]."""
    pools, parts = [(stepper.model, stepper.tables)], []
    if stepper.bounded:
        pools.append((stepper.model.bounded, stepper.bounded_tables))
    for store, tables in pools:
        parts.append(torch.empty(len(tables[0]), store.block_bytes, dtype=torch.uint8))
        store.gather_blocks(tables[0], parts[-1])
    packed = torch.cat(parts, 1)
    groups = packed.view(FP8).float().view(len(packed), layers, heads, 2, -1).movedim(0, 3)
    keys = groups[:, :, 0].unflatten(-1, (-1, 16)).transpose(-1, -2)
    values = groups[:, :, 1].unflatten(-1, (16, -1))
    return keys.flatten(2, 3)[:, :, :count], values.flatten(2, 3)[:, :, :count]


@pytest.mark.parametrize("family", [*FAMILIES, "odd"])
def test_attention_over_an_fp8_pool(family, monkeypatch):
    folder = odd_checkpoint(7, 1, 80) if family == "odd" else tiny_checkpoint(family)
    stepper, oracle = (
        Stepper(folder, threads=2, dtype="float32", kv_cache_dtype="fp8"),
        load_oracle(folder),
    )
    tokens, config = random_tokens(300), oracle.config
    found = stepper.logits(Chunk(0, 0, tokens))
    pool = pool_contents(stepper, 300, config.num_hidden_layers, config.num_key_value_heads)
    caches = resolve_model(str(folder)).spec.pools.ids

    def update(cache, keys, values, layer, *args, **kwargs):
        """Gives the core's own KV, as a last bit of difference may round the other way."""
        stored = tuple(part[caches[layer], None] for part in pool)
        torch.testing.assert_close(stored, (keys, values), rtol=1 / 16, atol=1.1 / 1024)
        return stored

    monkeypatch.setattr(DynamicCache, "update", update)
    expected = oracle(torch.tensor([tokens]), use_cache=True).logits[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert "float8" in stepper.model.kv_layout


def test_the_pool_clamps_and_rounds_to_even(monkeypatch):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([1e-30, 449, 464, 465, 480, 1e30, torch.inf])
    sizes = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    values = torch.cat([sizes, -sizes])
    bias = torch.cat([torch.zeros(2048), values])
    change_matrix(monkeypatch, "self_attn.q_proj", lambda qkv, _: (qkv * 0, bias))
    folder = tiny_checkpoint("llama", num_attention_heads=2, head_dim=512, num_hidden_layers=1)
    stepper = Stepper(folder, length=16, kv_cache_dtype="fp8")
    stepper.logits(Chunk(0, 0, [5]))
    found = pool_contents(stepper, 1, layers=1, heads=2)[1]
    assert torch.equal(found.flatten(), values.clamp(-FP8_MAX, FP8_MAX).to(FP8).float())
