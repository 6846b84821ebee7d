"""The decoder under tensor parallelism, with its ranks as threads."""

import pytest
import torch

from support.kernels.batches import DEVICE, Entry
from support.models.checkpoints import tiny_checkpoint
from support.models.decoders import FORMS, TABLES, check_against_transformers, load, oracle, step
from support.models.ranks import on_ranks


@pytest.mark.parametrize(
    ("kernels", "family", "size", "shape"),
    [
        ("reference", "llama", 4, {"vocab_size": 387}),
        ("reference", "qwen3_moe", 2, {}),
        pytest.param("triton", "qwen3_moe", 2, {}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_rank_matches_transformers_with_the_same_bits(kernels, family, size, shape):
    expected = oracle(family, **shape)

    def work(shard, ranks):
        decoder = load(kernels, family, shape, ranks, shard=shard)
        return check_against_transformers(decoder, expected, atol=2e-4)

    first, *others = on_ranks(size, work)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kernels", FORMS)
def test_heads_written_by_two_ranks_serve_one(kernels):
    tiny_checkpoint("qwen3")
    blocks = TABLES[0, :2].to(DEVICE)

    def work(shard, ranks):
        decoder = load(kernels, ranks=ranks, shard=shard)
        assert step(decoder, [Entry(0, 0, 6)], keep=[]).shape == (0, 384)
        data = torch.empty((2, decoder.block_bytes), dtype=torch.uint8, device=DEVICE)
        decoder.gather_heads(blocks, range(1), data)
        return data

    whole = load(kernels)
    for head, data in enumerate(on_ranks(2, work)):
        whole.scatter_heads(blocks, range(head, head + 1), data)
    logits = step(whole, [Entry(0, 6, 1)], 1)
    torch.testing.assert_close(logits[0], oracle("qwen3")[0, 6], atol=2e-4, rtol=0)
