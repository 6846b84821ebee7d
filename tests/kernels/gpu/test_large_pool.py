"""Blocks and experts whose offsets do not fit in 32 bits."""

import mmap

import pytest
import torch

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.gpu.routing import Groups
from kvrelay.kernels.interface import Quantized
from kvrelay.kernels.operations import DeltaWeights
from support.kernels.batches import DEVICE, Entry, int32, make_batch, state_batch

BLOCK = (2, 1, 16, 16)
BLOCK_BYTES = 1024
BLOCKS = 2**33 // BLOCK_BYTES + 2  # the last starts past 32-bit word 2 ** 31


def untouched_pool():
    shape = (1, BLOCKS, *BLOCK)
    if DEVICE != "cpu":
        return torch.empty(shape, dtype=torch.float16, device=DEVICE)
    # Anonymous pages take no memory until they are written.
    pages = mmap.mmap(-1, BLOCKS * BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=torch.float16).view(shape)


def test_the_last_block_behaves_like_the_first():
    ops, pool = TritonKernels(torch.device(DEVICE)), untouched_pool()
    qkv = torch.randn(17, 4 * 16).to(DEVICE, torch.float16)
    rope = torch.randn(16, 16).to(DEVICE)
    entries = [Entry(0, 15, 1), Entry(0, 0, 16)]
    qkv[0] = qkv[-1]  # both entries write position 15

    def run(block):
        batch = make_batch(entries, 1, torch.tensor([[block]], dtype=torch.int32), 16)
        queries = ops.write_kv(qkv, None, None, 0.0, rope, pool[0], batch)
        packed = torch.empty((1, BLOCK_BYTES), dtype=torch.uint8, device=DEVICE)
        ops.gather_blocks(pool, int32([block]), packed)
        attended = ops.attend(queries, pool[0], batch)
        ops.scatter_blocks(pool, int32([block]), torch.zeros_like(packed))
        assert not pool[0, block].any()
        return packed, attended

    torch.testing.assert_close(run(BLOCKS - 1), run(0), atol=0, rtol=0)


def test_the_last_state_behaves_like_the_first():
    shape = StateShape(caches=1, kv_heads=1, group=1, key_dim=8, value_dim=20, taps=2)
    floats = untouched_pool().flatten().view(torch.float32)
    blocks = len(floats) // shape.head_floats  # the last starts past float 2 ** 31
    pool = floats[: blocks * shape.head_floats].view(1, blocks, 1, 1, 1, -1)
    ops, sizes = TritonKernels(torch.device(DEVICE)), ((2, 56), (2, 2), (36, 2), 1, 1, 20)
    qkvz, ba, *vectors = (torch.randn(size).to(DEVICE) for size in sizes)

    def run(block):
        args = (qkvz, ba, DeltaWeights(*vectors), 1e-6, pool[0, :, 0, :, 0], shape)
        ops.delta_rule(*args, state_batch([Entry(0, 0, 2)], [[1, 1]], {0: block}))
        out = ops.delta_rule(*args, state_batch([Entry(0, 1, 2)], [[block, block]]))
        packed = torch.empty((1, shape.block_bytes), dtype=torch.uint8, device=DEVICE)
        ops.gather_blocks(pool, int32([block]), packed)
        return packed, out

    assert (blocks - 1) * shape.head_floats >= 2**31
    torch.testing.assert_close(run(blocks - 1), run(0), atol=0, rtol=0)


def test_the_last_latent_block_behaves_like_the_first():
    ops, cache = TritonKernels(torch.device(DEVICE)), untouched_pool().view(BLOCKS, 1, 1, 16, 32)
    queries, latent, norm = (torch.randn(size).to(cache) for size in ((3, 2, 32), (3, 32), 24))
    rope = torch.randn(3, 8).to(DEVICE)

    def run(block):
        batch = make_batch([Entry(0, 0, 3)], 0, torch.tensor([[block]], dtype=torch.int32), 16)
        heads = ops.write_latent(
            queries.clone(), latent, norm, 1e-6, rope, cache, batch, interleaved=True
        )
        return cache[block, :, :, :3], ops.attend(heads, cache, batch, latent_rank=24)

    torch.testing.assert_close(run(BLOCKS - 1), run(0), atol=0, rtol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's program cannot hold so many experts' counts")
def test_the_last_expert_behaves_like_the_first():
    experts, shape = 2**18 + 1, (32, 256)  # the last starts at weight 2 ** 31
    values = untouched_pool().flatten().view(torch.int8)[: experts * 32 * 256].view(-1, *shape)
    weight = Quantized(values, torch.empty((experts, 32, 1)))
    ops, x = TritonKernels(torch.device(DEVICE)), torch.ones((1, 256), dtype=torch.float16)
    for expert, value in ((0, 1), (experts - 1, 2)):
        values[expert], weight.scales[expert] = value, 0.5
        counts = torch.zeros(experts, dtype=torch.int32)
        counts[expert] = 1
        groups = Groups(1, int32([[expert]]), counts, torch.zeros((experts, 1), dtype=torch.int32))
        assert (ops._grouped.multiply(x, weight, x.dtype, groups=groups) == 128 * value).all()
