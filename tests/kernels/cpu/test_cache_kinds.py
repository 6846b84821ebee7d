"""Whole models with states, windows or a latent cache match transformers, and are exact."""

from functools import partial

import pytest
import torch

from support.kernels.core_programs import assert_any_batches_give
from support.kernels.core_steps import Chunk, Stepper, load_oracle, random_tokens, same_bits
from support.models.checkpoints import NEWER_FAMILIES, tiny_checkpoint
from support.models.ranks import on_ranks

# The last has layers that read another's cache after the step's last write.
KINDS = ("qwen3_5", "deepseek_v3", "gemma4_shared")
FAMILIES = [pytest.param(f, marks=() if f in KINDS else pytest.mark.long) for f in NEWER_FAMILIES]
SETTINGS = {
    "float32": {"dtype": "float32"},
    "8 bits": {"quantization": "w8a8", "kv_cache_dtype": "fp8"},
    "bfloat16": {"dtype": "bfloat16"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers(family):
    folder, tokens = tiny_checkpoint(family), random_tokens(300)
    expected = load_oracle(folder)(torch.tensor([tokens])).logits[0]
    found = Stepper(folder, threads=2, dtype="float32").logits(Chunk(0, 0, tokens))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("types", "block_size", "threads"),
    [
        ("float32", 4, 3),
        ("8 bits", 32, 2),
        pytest.param("bfloat16", 1, 8, marks=pytest.mark.long),
    ],
)
def test_logits_do_not_depend_on_batch_chunks_threads_or_blocks(family, types, block_size, threads):
    make = partial(Stepper, tiny_checkpoint(family), **SETTINGS[types])
    prompts, alone = [random_tokens(count, count) for count in (1, 17, 257, 600)], make()
    expected = [alone.logits(Chunk(0, 0, prompt)) for prompt in prompts]
    mixed = make(rows=len(prompts), block_size=block_size, threads=threads)
    assert_any_batches_give(mixed, prompts, expected, seed=block_size)


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_agree_with_one_and_unkept_tokens_still_reach_every_cache(family):
    make, tokens = partial(Stepper, tiny_checkpoint(family), dtype="float32"), random_tokens(600)

    def work(shard, ranks):
        stepper = make(shard=shard, ranks=ranks, rows=2)
        whole = stepper.logits(Chunk(0, 0, tokens))
        assert same_bits(stepper.logits(Chunk(1, 0, tokens[:599]), keep=[3]), whole[3:4])
        assert same_bits(stepper.logits(Chunk(1, 599, tokens[599:])), whole[599:])
        return whole

    first, second = on_ranks(2, work)
    assert same_bits(first, second)
    torch.testing.assert_close(first, make().logits(Chunk(0, 0, tokens)), atol=5e-4, rtol=0)
