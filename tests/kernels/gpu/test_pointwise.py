"""The norm, activation, RoPE, copy and matrix kernels against their references."""

import pytest
import torch
from torch.testing import assert_close

from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import (
    DEVICE,
    DTYPES,
    PADDING,
    Entry,
    int32,
    make_batch,
    shuffled_tables,
)

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)
REFERENCE = ReferenceKernels()


@pytest.fixture
def triton():
    return TritonKernels(torch.device(DEVICE), deterministic=True)


@pytest.fixture
def randn(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(DEVICE, dtype)


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 42), (37, 42), (3, 2560)])
def test_norms(triton, randn, tokens, hidden):
    # Small values, so that leaving out eps would show.
    x, residual, weight = 0.01 * randn(tokens, hidden), 0.01 * randn(tokens, hidden), randn(hidden)
    args = (x, residual, weight, 1e-4)
    assert_close(triton.add_norm(*args), REFERENCE.add_norm(*args))
    args = (x, None, weight, 1e-4)
    assert_close(triton.add_norm(*args), REFERENCE.add_norm(*args))


@pytest.mark.parametrize("first", [0, 5])
def test_tokens_outside_a_part_of_the_embedding_give_zeros(triton, randn, first):
    embedding, tokens = randn(5, 1100), int32([-1, 0, 4, 5, 9, 10])
    whole = embedding.new_zeros((11, 1100))
    whole[first : first + 5] = embedding
    for ops in (triton, REFERENCE):
        assert torch.equal(
            ops.embed(tokens, embedding, first, whole.dtype), whole[tokens.clamp(min=0)]
        )


@pytest.mark.parametrize(("tokens", "width"), [(1, 75), (37, 75), (3, 2500)])
def test_silu_mul(triton, randn, tokens, width):
    gate_up = 3 * randn(tokens, 2 * width)
    gate_up[0, 0], gate_up[0, 1] = -200, 200  # exp overflows for one of them
    assert_close(triton.silu_mul(gate_up), REFERENCE.silu_mul(gate_up))


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(3, 1, 10, 1), (4, 2, 128, 16), (5, 5, 24, 256)],
)
def test_write_kv(triton, randn, heads, kv_heads, head_dim, block_size, qk_norm):
    tables = shuffled_tables(2, 40, block_size)
    batch = make_batch([Entry(1, 39, 1), PADDING, Entry(0, 7, 20)], 2, tables, block_size)
    qkv = randn(22, (heads + 2 * kv_heads) * head_dim)
    norms = (randn(head_dim), randn(head_dim)) if qk_norm else (None, None)
    rope = randn(40, head_dim).float()
    # A guard block on each side, where a write to slot -1 would land.
    actual = randn(tables.numel() + 2, 2, kv_heads, block_size, head_dim)
    expected = actual.clone()
    assert_close(
        triton.write_kv(qkv, *norms, 1e-6, rope, actual[1:-1], batch),
        REFERENCE.write_kv(qkv, *norms, 1e-6, rope, expected[1:-1], batch),
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("form", ["reference", "triton"])
@pytest.mark.parametrize("block_shape", [(2, 1, 1, 10), (2, 3, 16, 48)])
def test_blocks_travel_bit_for_bit(triton, dtype, block_shape, form):
    ops = triton if form == "triton" else REFERENCE

    def random_pool():  # random bits, so with NaNs of many kinds
        shape = (3, 6, *block_shape[:-1], block_shape[-1] * dtype.itemsize)
        return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)

    source, target = random_pool(), random_pool()
    expected = target.clone()
    expected[:, [0, 3, 1]] = source[:, [5, 0, 2]]
    packed = torch.empty((3, source[:, 0].numel()), dtype=torch.uint8, device=DEVICE)
    ops.gather_blocks(source.view(dtype), int32([5, 0, 2]), packed)
    assert torch.equal(packed[0], source[:, 5].flatten())
    ops.scatter_blocks(target.view(dtype), int32([0, 3, 1]), packed)
    ops.scatter_blocks(target.view(dtype), int32([]), packed[:0])
    assert torch.equal(target, expected)


@pytest.mark.parametrize("form", ["reference", "triton"])
@pytest.mark.parametrize("head_shape", [(1, 5), (16, 48)])
def test_heads_travel_as_the_blocks_of_a_narrower_pool(triton, randn, head_shape, form):
    ops = triton if form == "triton" else REFERENCE
    source, target = randn(3, 6, 2, 4, *head_shape), randn(3, 6, 2, 3, *head_shape)
    expected = target.clone()
    expected[:, [0, 3], :, :2] = source[:, [5, 0], :, 1:3]
    narrow = source[:, [5, 0], :, 1:3].transpose(0, 1).flatten(1).view(torch.uint8)
    packed = torch.empty_like(narrow)
    ops.gather_blocks(source, int32([5, 0]), packed, range(1, 3))
    assert torch.equal(packed, narrow)
    ops.scatter_blocks(target, int32([0, 3]), packed, range(2))
    assert torch.equal(target, expected)


@pytest.mark.parametrize(("tokens", "out", "width"), [(1, 75, 42), (1200, 130, 24), (3, 40, 192)])
def test_matrix_matmuls(triton, randn, tokens, out, width):
    x, weight, bias = randn(tokens, width), randn(out, width) / width**0.5, randn(out)
    exact = x.double() @ weight.double().T
    assert_close(triton.linear(x, weight, bias), (exact + bias).to(x.dtype))
    assert_close(triton.logits(x, weight), exact.float())
