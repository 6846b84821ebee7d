"""The eager executor with each kind of pool: unkept tokens, CUDA graphs and packed heads."""

from dataclasses import fields, replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kvrelay.decode_node.graphs import StepGraphs
from kvrelay.kernels.eager import EagerExecutor
from kvrelay.kernels.executor import PoolShape, StateShape
from kvrelay.kernels.operations import DeltaWeights
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.fake_graphs import FakeCuda
from support.kernels.batches import DEVICE, Entry, int32, make_batch, shuffled_tables, state_batch
from support.kernels.gpus import operations

HIDDEN, BLOCK_SIZE, BLOCKS = 16, 4, 8
PAGED = PoolShape(caches=1, kv_heads=1, head_dim=8, block_size=BLOCK_SIZE, dtype=torch.float32)
POOLS = {
    "recurrent": (
        PAGED,
        StateShape(caches=1, kv_heads=2, group=1, key_dim=4, value_dim=8, taps=4),
    ),
    "windowed": (PAGED, replace(PAGED, kv_heads=2, head_dim=4)),
    "latent": (replace(PAGED, head_dim=12, latent_rank=8), None),
}
kinds = pytest.mark.parametrize("kind", POOLS)


def make_model(kind, kernels):
    """The recurrent one writes its state last. The windowed one then reads both caches again."""
    paged, bounded = POOLS[kind]
    model = EagerExecutor(kernels, torch.device(DEVICE), paged, 9, torch.float32, None, bounded)
    generator = torch.Generator().manual_seed(0)

    def take(*shape):
        return model.take_tensor(0.5 * torch.randn(shape, generator=generator))

    table, rope, norm, sinks = take(9, HIDDEN), take(16, 4), take(8), take(4)
    to = {width: take(width, HIDDEN) for width in (4, 12, 16, 24, 32, 48)}
    delta = DeltaWeights(take(32, 4), take(2), take(2), take(8))

    def forward(ops):
        x = ops.embed(table, 0)
        gate = ops.linear(x, to[16])

        def project(width):
            return ops.linear(ops.norm(x, None, 1e-6), to[width])

        if kind == "latent":
            args = (project(24), project(12), 0, rope, norm, 1e-6)
            ops.add(ops.attend(ops.write_latent(*args, interleaved=True), 0, 0), x)
        else:
            ops.add(ops.attend(ops.write_kv(project(32), 0, rope, None, None, 0), 0, 0), x)
        if kind == "recurrent":
            ops.add(ops.delta_rule(project(48), project(4), 1, delta, 1e-6), x)
        if kind == "windowed":
            queries = ops.write_kv(project(32), 1, rope, None, None, 0)
            ops.add(ops.attend(queries, 1, 3, sinks=sinks), x)
            for cache, window in ((0, 0), (1, 3)):
                queries = ops.rotate_queries(project(16), cache, rope, None, 0)
                ops.add(ops.attend(queries, cache, window), x)
        return ops.gate(x, gate, "sigmoid")

    model.set_forward(forward, table)
    model.allocate_pool(BLOCKS, BLOCKS)
    for store in stores(model):
        nan = torch.full((BLOCKS, store.block_bytes), 255, dtype=torch.uint8, device=DEVICE)
        store.scatter_blocks(int32(range(BLOCKS)), nan)
    return model


def stores(model):
    return [model, model.bounded] if model.bounded else [model]


def contents(model):
    pools = [torch.empty((BLOCKS, s.block_bytes // 4), device=DEVICE) for s in stores(model)]
    for store, pool in zip(stores(model), pools, strict=True):
        store.gather_blocks(int32(range(BLOCKS)), pool.view(torch.uint8))
    return pools


def batch_of(kind, entries, num_decodes=0, snapshots=None):
    tokens = [(row + 5 * (start + i)) % 9 for row, start, count in entries for i in range(count)]
    tables = shuffled_tables(2, 16, BLOCK_SIZE)
    batch = make_batch(entries, num_decodes, tables, BLOCK_SIZE, tokens)
    if kind == "recurrent":
        bounded = state_batch(entries, [[3, 3], [0, 0]], snapshots)
    else:
        bounded = make_batch(entries, num_decodes, BLOCKS - 1 - tables, BLOCK_SIZE)
    return replace(batch, bounded_slots=bounded.slots, bounded_tables=bounded.block_tables)


@kinds
@pytest.mark.parametrize("form", ["reference", pytest.param("triton", marks=pytest.mark.long)])
def test_dropping_tokens_changes_neither_the_kept_ones_nor_the_pools(kind, form):
    kernels = operations() if form == "triton" else ReferenceKernels()
    batch = batch_of(kind, [Entry(1, 0, 6), Entry(0, 0, 5)], snapshots={2: 5})
    whole = make_model(kind, kernels)
    expected = whole.forward(batch, None)
    for keep in ([], [0, 5, 6, 9], list(range(11))):
        model = make_model(kind, kernels)
        assert_close(model.forward(batch, int32(keep)), expected[keep])
        assert_close(contents(model), contents(whole), atol=0, rtol=0, equal_nan=True)


@kinds
def test_a_graph_captured_on_padding_replays_any_step(kind, monkeypatch):
    if DEVICE == "cpu":
        FakeCuda(monkeypatch).capture_triton_launches()
    model, reference = make_model(kind, operations()), make_model(kind, ReferenceKernels())
    static = batch_of(kind, [Entry(-1, 0, count) for count in (6, 0, 0)])
    graphs = StepGraphs(2, 6)
    graphs.capture_mixed(6, partial(model.forward, static, None))
    assert all(pool.isnan().all() for pool in contents(model))

    first = [Entry(1, 0, 4), Entry(-1, 0, 2), Entry(-1, 0, 0)]
    for entries in (first, [Entry(0, 0, 3), Entry(1, 4, 1), Entry(-1, 0, 2)]):
        step = batch_of(kind, entries, snapshots={1: 5})
        for field in fields(step):
            if isinstance(tensor := getattr(static, field.name), torch.Tensor):
                tensor.copy_(getattr(step, field.name))
        hidden = graphs.forward_mixed(6)
        assert hidden.isfinite().all()
        assert_close(hidden[:4], reference.forward(step, None)[:4], atol=1e-4, rtol=1e-4)
    assert_close(contents(model), contents(reference), atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kind", ["recurrent", "windowed"])
def test_a_packed_head_is_the_block_of_a_rank_that_has_only_that_head(kind):
    paged, bounded = POOLS[kind]
    both, one = (
        EagerExecutor(
            operations(), torch.device(DEVICE), paged, 9, torch.float32, None,
            bounded=replace(bounded, caches=3, kv_heads=heads),
        )
        for heads in (2, 1)
    )  # fmt: skip
    both.allocate_pool(1, 4)
    assert both.kv_layout == one.kv_layout != make_model("latent", ReferenceKernels()).kv_layout
    heads = torch.randint(256, (2, 2, one.bounded.block_bytes), dtype=torch.uint8).to(DEVICE)
    for head in range(2):
        both.bounded.scatter_heads(int32([3, 1]), range(head, head + 1), heads[head])
    whole = heads.new_empty((2, both.bounded.block_bytes))
    both.bounded.gather_blocks(int32([3, 1]), whole)
    parts = 3 if kind == "recurrent" else 6
    assert torch.equal(whole.view(2, parts, 2, -1).permute(2, 0, 1, 3).flatten(2), heads)
