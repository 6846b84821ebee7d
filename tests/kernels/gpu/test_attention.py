"""Attention with both tiles against the reference, on pools whose unused slots hold NaN."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvrelay.decode_node.graphs import StepGraphs
from kvrelay.kernels.gpu import launch, tiling
from kvrelay.kernels.gpu.attention_plan import NUM_SPLITS
from kvrelay.kernels.reference import attention as reference
from support.fake_graphs import FakeCuda
from support.kernels.batches import (
    DEVICE,
    DTYPES,
    PADDING,
    Entry,
    make_batch,
    shuffled_tables,
    slots_of,
)
from support.kernels.gpus import operations

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
SHAPES = [  # heads, kv_heads, head_dim, block_size
    (2, 2, 16, 1),
    (3, 1, 10, 4),
    (8, 2, 128, 16),
    (7, 1, 40, 64),
    (18, 1, 16, 256),
]
# Enough to split keys, and few enough that the interpreter has few unused programs to run.
SPLITTING = {"multiprocessors": 4}


def make_case(entries, num_decodes, shape, dtype, latent=False):
    """Queries, a cache and a batch. Table entries past a sequence's end point far outside."""
    heads, kv_heads, head_dim, block_size = shape
    generator = torch.Generator().manual_seed(0)
    lengths = {row: start + count for row, start, count in entries if row >= 0}
    tables = shuffled_tables(max(lengths) + 1, max(lengths.values()), block_size)
    cache = torch.full((tables.numel(), 2 - latent, kv_heads, block_size, head_dim), torch.nan)
    for row, length in lengths.items():
        keys, values = torch.randn((2, length, kv_heads, head_dim), generator=generator)
        slots = torch.tensor(slots_of(tables, block_size, Entry(row, 0, length)))
        reference.write_kv(keys, None if latent else values, cache, slots)
        tables[row, -(-length // block_size) :] = 2**30
    batch = make_batch(entries, num_decodes, tables, block_size)
    queries = 2 * torch.randn((len(batch.tokens), heads, head_dim), generator=generator)
    return queries.to(DEVICE, dtype), cache.to(DEVICE, dtype), batch


def check(ops, queries, cache, batch, window=0, **options):
    actual = ops.attend(queries, cache, batch, window, **options)
    expected = reference.attend(queries, cache, batch, window, **options)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[queries.dtype], rtol=0)
    return actual


def in_types(values):
    """Each value in every type on a GPU. The slow interpreter takes the types in turn."""
    if DEVICE != "cpu":
        return [(value, dtype) for value in values for dtype in DTYPES]
    return [(value, DTYPES[(i + 1) % 2]) for i, value in enumerate(values)]


def check_split(ops, queries, cache, batch, window=0, **options):
    """As `check`, and that each launch split some entry's keys."""
    with mock.patch.object(launch, "launch", wraps=launch.launch) as launched:
        check(ops, queries, cache, batch, window, **options)
    plans = [call.args[2] for call in launched.call_args_list if "ITEMS" in call.kwargs]
    assert plans and all(items[0, NUM_SPLITS.value] > 1 for items in plans)


@pytest.mark.parametrize(("shape", "dtype"), in_types(SHAPES), ids=str)
def test_mixed_batch(shape, dtype):
    decodes = [Entry(2, 0, 1), PADDING, Entry(0, 64, 1)]
    chunks = [Entry(3, 0, 2), Entry(1, 0, 17), Entry(4, 127, 5)]
    out = check(operations(), *make_case(decodes + chunks, 3, shape, dtype))
    assert not out[1].any()


@pytest.mark.parametrize(("padding", "deterministic"), [(9, False), (9, True)])
def test_a_graphs_batch_has_its_lengths_only_on_the_device(padding, deterministic):
    entries = [Entry(0, 40, 1), Entry(1, 3, 11), Entry(-1, 0, padding), Entry(-1, 0, 0)]
    queries, cache, batch = make_case(entries, 0, (2, 1, 16, 16), DTYPES[-1])
    batch = replace(batch, longest_chunk=len(queries))
    assert not check(operations(deterministic), queries, cache, batch)[12:].any()


def test_a_graph_captured_on_padding_splits_the_keys_of_each_replay(monkeypatch):
    if DEVICE == "cpu":
        FakeCuda(monkeypatch).capture_triton_launches()
    entries = [Entry(0, 300, 1), Entry(1, 500, 9), Entry(-1, 0, 2)]
    queries, cache, live = make_case(entries, 0, (2, 1, 16, 16), DTYPES[-1])
    tables = live.block_tables.cpu()
    padding = [Entry(-1, 0, count) for count in (12, 0, 0)]
    batch, ops = make_batch(padding, 0, tables, 16), operations(capability=80, **SPLITTING)
    graphs = StepGraphs(2, 12)
    with mock.patch.object(launch, "launch", wraps=launch.launch) as launched:
        graphs.capture_mixed(12, lambda: ops.attend(queries, cache, batch))
    plans = [call.args[2] for call in launched.call_args_list if "ITEMS" in call.kwargs][-2:]

    # The second step has the first one's counters and scratch memory, and other numbers of splits.
    swapped = make_batch([Entry(1, 400, 1), Entry(0, 290, 11), Entry(-1, 0, 0)], 0, tables, 16)
    for step, splits in ((live, [2, 2]), (swapped, [3, 1])):
        for name in ("positions", "rows", "offsets"):
            getattr(batch, name).copy_(getattr(step, name))
        expected = reference.attend(queries, cache, step)
        actual = graphs.forward_mixed(12)
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[queries.dtype], rtol=0)
        assert [int(items[0, NUM_SPLITS.value]) for items in plans] == splits


@pytest.mark.parametrize(("deterministic", "capability"), [(False, 90), (False, 80), (True, 80)])
def test_chunks_that_end_around_a_tile_edge(deterministic, capability):
    entries = [Entry(0, 127, 65), Entry(1, 128, 63), Entry(2, 1, 64)]
    ops = operations(deterministic, capability=capability)
    check(ops, *make_case(entries, 0, (2, 1, 16, 16), DTYPES[-1]))


@pytest.mark.parametrize(("shape", "dtype"), in_types([(6, 1, 128, 16)]), ids=str)
def test_split_decodes_and_short_chunks_merge(shape, dtype):
    # The long one has more splits, and more rows, than one pass of the merge takes.
    entries = [Entry(1, 63, 1), Entry(0, 639, 2)]
    check_split(operations(**SPLITTING), *make_case(entries, 1, shape, dtype))


@pytest.mark.parametrize(("shape", "dtype"), in_types([(6, 2, 16, 16), (5, 1, 10, 4)]), ids=str)
def test_split_chunks_merge_and_can_run_again(shape, dtype):
    length = 250 if dtype == torch.float32 else 500  # the splits' last step is the diagonal's
    queries, cache, batch = make_case([Entry(0, length, 9)], 0, shape, dtype)
    ops = operations(capability=80, **SPLITTING)
    check_split(ops, queries, cache, batch)
    check(ops, -queries, cache, batch)


def test_a_split_may_hold_no_key_that_some_rows_see():
    """The first split is before the last tokens' windows, and the last after the first tokens."""
    case = make_case([Entry(0, 100, 128)], 0, (1, 1, 16, 16), DTYPES[-1])
    with mock.patch.object(tiling, "prefill_splitting", return_value=tiling.Splitting(4, 4, 1)):
        check_split(operations(capability=80), *case, window=50)


def test_scores_far_below_zero_still_merge():
    queries, cache, batch = make_case([Entry(0, 260, 1)], 1, (2, 1, 16, 16), torch.float16)
    queries.fill_(-16)
    cache[:, 0] = 16
    check_split(operations(**SPLITTING), queries, cache, batch)


@pytest.mark.parametrize(
    ("window", "deterministic", "capability"),
    [(1, False, 90), (37, False, 80), (260, False, 80), (64, True, 80)],
)
def test_a_window_hides_older_keys(window, deterministic, capability):
    decodes = [Entry(0, 5, 1), Entry(1, window + 63, 1), Entry(2, window + 126, 1)]
    ops = operations(deterministic, capability=capability, **SPLITTING)
    check(ops, *make_case([*decodes, Entry(3, 383, 60)], 3, (2, 1, 16, 16), DTYPES[-1]), window)


@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_behind_the_window_is_read(deterministic):
    """The window starts in the middle of a tile and of a block."""
    entries, window = [Entry(0, 164, 1), Entry(1, 164, 9)], 15
    queries, cache, batch = make_case(entries, 1, (2, 1, 16, 4), DTYPES[-1])
    ops = operations(deterministic)
    expected = check(ops, queries, cache, batch, window)
    blocks, slots = divmod(164 + 1 - window, 4)
    cache[batch.block_tables[:, :blocks]] = torch.nan
    cache[batch.block_tables[:, blocks], :, :, :slots] = torch.nan
    assert torch.equal(check(ops, queries, cache, batch, window), expected)


def test_the_reference_treats_a_sink_as_a_key_with_no_value():
    queries, cache, batch = make_case([Entry(0, 2, 1)], 1, (4, 2, 8, 4), torch.float32)
    sinks = torch.tensor([0.5, -1, 3, 0], device=DEVICE)
    keys, values = cache[0, :, :, :3].repeat_interleave(2, 1)
    weights = (0.3 * keys @ queries[0, :, :, None]).exp()
    expected = (weights * values).sum(1) / (weights.sum(1) + sinks.exp()[:, None])
    actual = reference.attend(queries, cache, batch, scale=0.3, sinks=sinks)
    torch.testing.assert_close(actual[0], expected)


def test_a_sink_counts_once_however_the_keys_are_split():
    entries = [Entry(0, 400, 1), PADDING, Entry(1, 520, 9)]
    case = make_case(entries, 2, (4, 2, 16, 16), DTYPES[-1])
    sinks = torch.tensor([7, -torch.inf, 9, 200], device=DEVICE)
    check_split(operations(capability=80, **SPLITTING), *case, scale=0.3, sinks=sinks)


@pytest.mark.parametrize(
    ("heads", "rank", "rotated", "settings"),
    [
        (3, 24, 6, {}),
        (16, 512, 64, {}),
        pytest.param(128, 512, 64, {}, marks=pytest.mark.long),
        pytest.param(20, 512, 64, {"deterministic": True}, marks=pytest.mark.long),
        pytest.param(32, 512, 64, {"shared_bytes": 99 << 10}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_latent_keys_start_is_its_value(heads, rank, rotated, settings):
    entries, shape = [Entry(0, 130, 1), PADDING, Entry(1, 60, 6)], (heads, 1, rank + rotated, 16)
    case = make_case(entries, 2, shape, DTYPES[-1], latent=True)
    out = check(operations(**SPLITTING, **settings), *case, scale=0.04, latent_rank=rank)
    assert out.shape == (8, heads, rank)


@pytest.mark.long
@pytest.mark.parametrize(("heads", "latent"), [(128, True), (8, False)])
def test_wide_heads_merge(heads, latent):
    shape = (heads, 1, 576 if latent else 512, 16)
    case = make_case([Entry(0, 600, 1 if latent else 3)], 0, shape, DTYPES[-1], latent)
    check_split(operations(**SPLITTING), *case, latent_rank=512 * latent)


@pytest.mark.parametrize("head_dim", [pytest.param(256, marks=pytest.mark.long), 512])
def test_long_heads(head_dim):
    case = make_case([Entry(0, 70, 1), Entry(1, 30, 5)], 1, (4, 1, head_dim, 16), DTYPES[-1])
    check(operations(), *case, window=50)


@pytest.mark.parametrize("latent", [False, True])
def test_an_8_bit_cache_with_scales(latent):
    queries, cache, batch = make_case([Entry(0, 20, 2)], 0, (2, 1, 24, 4), DTYPES[-1], latent)
    scales, rank = torch.tensor([0.25, 0.5], device=DEVICE), 16 * latent
    narrow = (cache / scales[: 2 - latent, None, None, None]).to(torch.float8_e4m3fn)
    actual = check(operations(), queries, narrow, batch, kv_scales=scales, latent_rank=rank)
    unrounded = reference.attend(queries, cache, batch, latent_rank=rank)
    torch.testing.assert_close(actual, unrounded, atol=0.2, rtol=0)


def test_layers_share_a_plan_unless_their_windows_differ():
    queries, cache, batch = make_case([Entry(0, 70, 1)], 1, (2, 1, 16, 16), DTYPES[-1])
    ops, plans = operations(), {}
    for layer, window in enumerate((0, 4, 0)):
        actual = ops.attend(queries + layer, cache, batch, window, plans)
        expected = reference.attend(queries + layer, cache, batch, window)
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[queries.dtype], rtol=0)
    assert len(plans) == 2


@pytest.mark.usefixtures("dot_treats_rows_alike")
def test_a_deterministic_window_gives_a_decode_the_bits_of_a_chunk():
    ops, start = operations(deterministic=True, **SPLITTING), 140
    queries, cache, batch = make_case([Entry(0, start, 40)], 0, (2, 1, 16, 16), DTYPES[-1])
    whole = check(ops, queries, cache, batch, window=30)
    tokens = [0, 16, 17, 31, 39]  # the window of the third starts a tile
    decodes = make_batch([Entry(0, start + i, 1) for i in tokens], 5, batch.block_tables.cpu(), 16)
    assert torch.equal(ops.attend(queries[tokens], cache, decodes, 30), whole[tokens])


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        (SHAPES[1], torch.float32, {}),
        ((4, 1, 128, 16), DTYPES[-1], {}),
        ((4, 1, 16, 1), DTYPES[-1], {"has_fp8": False, "deterministic": True}),
    ],
    ids=str,
)
def test_an_8_bit_cache(shape, dtype, settings):
    entries = [Entry(0, 130, 1), Entry(1, 65, 6)]
    queries, cache, batch = make_case(entries, 1, shape, dtype)
    check(operations(**SPLITTING, **settings), queries, cache.to(torch.float8_e4m3fn), batch)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_full_size_batch_repeats_bit_for_bit(deterministic):
    """The interpreter runs programs one by one, so only a GPU can show a race in the merge."""
    decodes = [Entry(row, 1 + 13 * row, 1) for row in range(300)]
    chunks = [Entry(300, 1000, 3000), Entry(301, 0, 77)]
    ops = operations(deterministic)
    long = [Entry(0, 20_000, 1), *decodes[:3], Entry(0, 20_000, 3), Entry(0, 20_000, 50)]
    for entries, num_decodes in ((decodes + chunks, 300), (decodes[-3:], 3), (long, 4)):
        rows = [entry._replace(row=row) for row, entry in enumerate(entries)]
        queries, cache, batch = make_case(rows, num_decodes, (8, 2, 128, 16), torch.bfloat16)
        first = check(ops, queries, cache, batch)
        for _ in range(100):
            ops.attend(-queries, cache, batch)  # leaves other values in the scratch memory
            assert torch.equal(ops.attend(queries, cache, batch), first)
