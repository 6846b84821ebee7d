"""The operations on single tokens follow their formulas."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from support.kernels.core_programs import UNUSED_POOL, VOCAB, noise, on_core
from support.kernels.core_steps import Chunk, same_bits
from support.models.ranks import on_ranks

EVERY_TOKEN, EPS = Chunk(0, 0, range(VOCAB)), 0.1
X = noise(VOCAB, 39)
# From where a series serves to where an exponential would overflow.
WIDE = noise(VOCAB, 39, seed=1) * torch.logspace(-4, 2.5, 39)
STACK = noise(3, 21, 9)


def by_head(x, stack):
    heads, inputs = x.unflatten(1, (len(stack), -1)), stack.shape[-1]
    multiplied = torch.einsum("thi,hoi->tho", heads[..., :inputs], stack)
    return torch.cat([multiplied, heads[..., inputs:]], dim=-1).flatten(1)


CASES = {
    "norm": (lambda p: p.ops.norm(p.rows(X), None, EPS), F.rms_norm(X, [39], None, EPS)),
    "scale by a number": (lambda p: p.ops.scale(p.rows(X), 1.7), X * 1.7),
    "scale by a vector": (lambda p: p.ops.scale(p.rows(X), torch.tensor([-3.0])), X * -3),
    "sigmoid": (lambda p: p.ops.gate(p.rows(X), p.rows(WIDE), "sigmoid"), X * WIDE.sigmoid()),
    "GELU": (
        lambda p: p.ops.gate(p.rows(X), p.rows(WIDE), "gelu"),
        X * F.gelu(WIDE, approximate="tanh"),
    ),
    "one gate": (
        lambda p: p.ops.gate(p.rows(WIDE), p.rows(X[:, :1].contiguous()), "sigmoid"),
        WIDE * X[:, :1].sigmoid(),
    ),
    "heads with a rest": (
        lambda p: p.ops.head_linear(p.rows(X), p.matrix(STACK)),
        by_head(X, STACK),
    ),
    "whole heads": (
        lambda p: p.ops.head_linear(p.rows(X), p.matrix(noise(3, 5, 13).bfloat16())),
        by_head(X, noise(3, 5, 13).bfloat16().float()),
    ),
}


@pytest.mark.parametrize(("forward", "expected"), CASES.values(), ids=CASES)
def test_follows_the_formula(forward, expected):
    steps = on_core(forward, expected.shape[1])
    found = steps.hidden(EVERY_TOKEN)
    torch.testing.assert_close(found, expected, atol=3e-6, rtol=3e-6)
    assert same_bits(steps.hidden(Chunk(0, 0, [77])), found[77:78])


def test_capped_logits_are_close_at_any_size_and_the_same_bits_in_any_batch():
    steps = on_core(lambda p: p.rows(WIDE), 39, logit_cap=30)
    found = steps.logits(EVERY_TOKEN)
    torch.testing.assert_close(found, 30 * (WIDE / 30).tanh(), atol=0, rtol=1e-6)
    assert same_bits(steps.logits(Chunk(0, 0, [210, 211])), found[210:212])


@pytest.mark.parametrize("size", [1, 2, 4])
def test_q_and_k_are_normalised_over_the_heads_of_all_ranks(size):
    """Four ranks hold two copies of each KV head."""
    whole = [noise(VOCAB, width, seed=seed) for seed, width in enumerate([24, 12, 12])]
    norms = noise(24), noise(12)
    normed = [F.rms_norm(x, w.shape, w, EPS) for x, w in zip(whole, norms, strict=False)]

    def work(shard, ranks):
        def held(tensors):
            kv_parts = min(size, 2)
            q = tensors[0].chunk(size, dim=-1)[shard.rank]
            return [q, *(x.chunk(kv_parts, -1)[shard.rank * kv_parts // size] for x in tensors[1:])]

        qkv, pool = torch.cat(held(whole), 1), replace(UNUSED_POOL, head_dim=6)
        steps = on_core(
            lambda p: p.ops.norm_qk(p.rows(qkv), 0, *held(norms), EPS),
            qkv.shape[1],
            replace(pool, kv_heads=max(2 // size, 1)),
            ranks=ranks if size > 1 else None,
        )
        expected = torch.cat(held([*normed, whole[2]]), 1)
        torch.testing.assert_close(steps.hidden(EVERY_TOKEN), expected)

    on_ranks(size, work)
