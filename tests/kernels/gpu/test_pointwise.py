"""The norm, activation, RoPE, copy and matrix kernels against their references."""

import pytest
import torch
from torch.testing import assert_close

from kvrelay.kernels.gpu.kernels import TritonKernels
from kvrelay.kernels.operations import Glu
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
    for weights in (weight.float(), None):
        args = (x, None, weights, 1e-4)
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
def test_activations(triton, randn, tokens, width):
    gate_up = 3 * randn(tokens, 2 * width)
    gate_up[0, 0], gate_up[0, 1] = -200, 200  # exp overflows for one of them
    gate, x = (half.contiguous() for half in gate_up.chunk(2, 1))
    calls = [("glu", gate_up, form) for form in (Glu(), Glu("gelu"), Glu("clamped", 2))]
    calls += [("gate", x, gate, "gelu"), ("gate", x, gate, "sigmoid")]
    calls += [("gate", x, randn(tokens, 1), "sigmoid"), ("scale", x, 1.7), ("scale", x, randn(1))]
    for name, *args in calls:
        assert_close(getattr(triton, name)(*args), getattr(REFERENCE, name)(*args))


def test_capped_logits(triton, randn):
    logits = 40 * randn(3, 1100).float()
    logits[0, :4] = torch.tensor([-torch.inf, torch.inf, 0, 1e-3])
    for ops in (triton, REFERENCE):
        assert_close(ops.cap(logits.clone(), 30), 30 * torch.tanh(logits / 30))


def test_a_norm_across_heads_spans_ranks_that_share_a_kv_head(triton, randn):
    q, k, v, q_norm, k_norm = randn(3, 48), 0.01 * randn(3, 12), randn(3, 12), randn(48), randn(12)
    normed = [REFERENCE.add_norm(*args, 1e-4)[0] for args in ((q, None, q_norm), (k, None, k_norm))]
    for ops in (triton, REFERENCE):
        ranks = [torch.cat((half, k, v), 1) for half in q.chunk(2, 1)]
        squares = ops.qk_squares(ranks[0], 24, 12) + ops.qk_squares(ranks[1], 24, 12)
        actual = ops.norm_qk(ranks[1], squares, q_norm[24:], k_norm, 1e-4)
        assert_close(actual, torch.cat((normed[0][:, 24:], normed[1], v), 1))


def small_batch():
    return make_batch([Entry(1, 9, 1), PADDING, Entry(0, 1, 9)], 2, shuffled_tables(2, 12, 4), 4)


def assert_caches_agree(actual, expected):
    """In 8 bits, a value that the two computed a little differently may round to a neighbour."""
    if actual.dtype != torch.float8_e4m3fn:
        assert_close(actual, expected)
        return
    assert_close(actual.float(), expected.float(), atol=2**-9, rtol=2**-3)
    assert (actual.float() != expected.float()).float().mean() < 0.01


@pytest.mark.parametrize(
    ("head_dim", "rotated", "qk_norm", "options"),
    [
        (24, 6, True, {"v_norm": True, "keys_as_values": True}),
        (16, 16, False, {"v_norm": True}),
        (16, 16, True, {"keys_as_values": True}),
        (256, 64, True, {"kv_scales": (0.02, 3.0)}),
    ],
    ids=str,
)
def test_the_kinds_of_write_kv(triton, randn, head_dim, rotated, qk_norm, options):
    batch, rope = small_batch(), randn(12, rotated).float()
    qkv = randn(11, (6 if options.get("keys_as_values") else 8) * head_dim)
    norms = (randn(head_dim).float(), randn(head_dim).float()) if qk_norm else (None, None)
    actual = randn(8, 2, 2, 4, head_dim)
    if "kv_scales" in options:
        options = {"kv_scales": torch.tensor(options["kv_scales"], device=DEVICE)}
        actual = actual.to(torch.float8_e4m3fn)
    expected = actual.clone()
    queries = triton.write_kv(qkv, *norms, 1e-2, rope, actual[1:-1], batch, **options)
    assert_close(
        queries, REFERENCE.write_kv(qkv, *norms, 1e-2, rope, expected[1:-1], batch, **options)
    )
    assert_caches_agree(actual, expected)
    alone = qkv.unflatten(1, (-1, head_dim))[:, :4].contiguous()
    for ops in (triton, REFERENCE):
        assert_close(ops.rotate_queries(alone, norms[0], 1e-2, rope, batch), queries)


@pytest.mark.parametrize(
    ("rank", "rotated", "interleaved", "fp8"),
    [(20, 6, True, False), (20, 6, False, True), (512, 64, True, True)],
)
def test_write_latent(triton, randn, rank, rotated, interleaved, fp8):
    batch, width = small_batch(), rank + rotated
    queries, actual = randn(11, 5, width), randn(8, 1, 1, 4, width)
    args = (randn(11, width), randn(rank), 1e-2, randn(12, rotated).float())
    scales = torch.tensor([0.02, 3.0], device=DEVICE) if fp8 else None
    actual = actual.to(torch.float8_e4m3fn) if fp8 else actual
    expected, options = actual.clone(), {"interleaved": interleaved, "kv_scales": scales}
    real = batch.slots >= 0
    assert_close(
        triton.write_latent(queries.clone(), *args, actual[1:-1], batch, **options)[real],
        REFERENCE.write_latent(queries, *args, expected[1:-1], batch, **options)[real],
    )
    assert_caches_agree(actual, expected)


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
@pytest.mark.parametrize(("parts", "head_shape"), [(2, (1, 5)), (2, (16, 48)), (1, (1, 1403))])
def test_heads_travel_as_the_blocks_of_a_narrower_pool(triton, randn, parts, head_shape, form):
    ops = triton if form == "triton" else REFERENCE
    source, target = randn(3, 6, parts, 4, *head_shape), randn(3, 6, parts, 3, *head_shape)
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
