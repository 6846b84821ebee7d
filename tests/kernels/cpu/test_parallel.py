"""The ranks of a parallel worker compute one model, and their KV moves a few heads at a time."""

from functools import partial

import pytest
import torch

from kvrelay.common.models.cuts import Shard
from support.kernels.core_steps import Chunk, Stepper, int32, odd_experts, random_tokens, same_bits
from support.models.checkpoints import FAMILIES, fp8_checkpoint, tiny_checkpoint
from support.models.ranks import on_ranks


@pytest.mark.parametrize(
    ("checkpoint", "size", "settings"),
    [
        *(pytest.param(partial(tiny_checkpoint, name), 2, {}, id=name) for name in FAMILIES),
        pytest.param(lambda: tiny_checkpoint("llama"), 4, {}, id="biases"),
        pytest.param(lambda: tiny_checkpoint("qwen3", vocab_size=389), 4, {}, id="padded and tied"),
        pytest.param(lambda: tiny_checkpoint("mistral"), 2, {"quantization": "int8"}, id="int8"),
        pytest.param(odd_experts, 2, {"quantization": "int8"}, id="int8 experts"),
        pytest.param(lambda: fp8_checkpoint("qwen3_moe", "block")[0], 4, {}, id="fp8 experts"),
    ],
)
def test_ranks_agree_with_one_and_are_exact(checkpoint, size, settings):
    make, tokens = partial(Stepper, checkpoint(), **settings), random_tokens(600)

    def work(shard, ranks):
        whole = make(shard=shard, ranks=ranks).logits(Chunk(0, 0, tokens))
        pieces = make(shard=shard, ranks=ranks, threads=2, block_size=4)
        assert pieces.logits(Chunk(0, 0, tokens[:590]), keep=[]).shape == (0, whole.shape[1])
        assert same_bits(pieces.logits(Chunk(0, 590, tokens[590:599]), keep=[4]), whole[594:595])
        assert same_bits(pieces.logits(Chunk(0, 599, tokens[599:])), whole[599:])
        return whole

    first, *others = on_ranks(size, work)
    assert all(same_bits(first, other) for other in others)
    expected = make().logits(Chunk(0, 0, tokens))
    torch.testing.assert_close(first, expected, atol=2e-4, rtol=0)


def test_a_failed_sum_is_raised_and_the_next_step_starts_afresh():
    class Flaky:
        calls_left = -1

        def sum(self, x):
            self.calls_left -= 1
            if self.calls_left == 0:
                raise ConnectionResetError("rank 1 is gone")
            return x

    ranks = Flaky()
    stepper = Stepper(tiny_checkpoint("llama"), shard=Shard(0, 2), ranks=ranks)
    batch = stepper.batch([Chunk(0, 0, random_tokens(9))])
    expected = stepper.model.forward(batch, None)
    ranks.calls_left = 3
    with pytest.raises(ConnectionResetError, match="rank 1 is gone"):
        stepper.model.forward(batch, None)
    assert same_bits(stepper.model.forward(batch, None), expected)


@pytest.mark.parametrize(
    "settings", [{"block_size": 4}, {"block_size": 32}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_heads_carry_a_sequence_between_parallel_sizes(settings):
    folder, tokens = tiny_checkpoint("llama"), random_tokens(65)
    sender, receiver = Stepper(folder, **settings), Stepper(folder, **settings)
    expected = sender.logits(Chunk(0, 0, tokens))[64:]
    blocks = sender.tables[0, : 64 // sender.block_size]

    def work(shard, ranks):
        stepper, heads = (
            Stepper(folder, shard=shard, ranks=ranks, **settings),
            range(shard.rank // 2, shard.rank // 2 + 1),
        )
        packed = torch.empty(len(blocks), stepper.model.block_bytes, dtype=torch.uint8)
        sender.model.gather_heads(blocks, heads, packed)
        stepper.model.scatter_blocks(blocks, packed)
        receiver.model.scatter_heads(blocks, heads, packed)
        return stepper.logits(Chunk(0, 64, tokens[64:]))

    torch.testing.assert_close(on_ranks(4, work)[0], expected, atol=2e-4, rtol=0)
    assert same_bits(receiver.logits(Chunk(0, 64, tokens[64:])), expected)


@pytest.mark.parametrize("heads", [range(1, 3), range(-1, 1)])
def test_heads_outside_the_pool_are_an_error(heads):
    model = Stepper(tiny_checkpoint("llama"), length=16).model
    packed = torch.empty(1, model.block_bytes, dtype=torch.uint8)
    for move in (model.gather_heads, model.scatter_heads):
        with pytest.raises(ValueError, match="KV head"):
            move(int32([0]), heads, packed)
