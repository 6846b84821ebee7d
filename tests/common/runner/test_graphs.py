"""Captured steps: under the strict fake on any machine, and for real on a GPU."""

import contextlib
import random

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.engine.step import PromptScoring
from kvrelay.common.protocol.retention import Retention
from kvrelay.common.runner.build import build_runner
from kvrelay.common.runner.load import load_model
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.common.runner.staging import Staging
from kvrelay.common.runner.warm_up import warm_up
from kvrelay.decode_node.graphs import StepGraphs, graph_sizes, token_buckets
from support.fake_graphs import CapturableRanks, CaptureError
from support.kernels.batches import PADDING, Entry, make_batch
from support.models import decoders
from support.models.driving import (
    GREEDY,
    Driver,
    Seq,
    TableModel,
    config_for,
    described_model,
    fill_pool_with_nan,
    mask_of,
    prompt_of,
    read_blocks,
    run_plan,
    tiny_model,
)
from support.models.ranks import on_ranks

pytest.importorskip("triton")
from kvrelay.kernels.gpu import launch

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="needs TRITON_INTERPRET=1")

RANDOM = replace(GREEDY, temperature=0.9, top_k=20, top_p=0.9, seed=3)
FEATURED = replace(RANDOM, repetition_penalty=1.5, frequency_penalty=0.5, logprobs=2)
SMALL = {"max_rows": 4, "max_step_tokens": 12, "num_blocks": 12, "max_model_len": 16}
DRAFTS = 4
SERVING = {"max_rows": 12, "num_blocks": 256, "max_drafts": DRAFTS}


def small_model():
    return tiny_model(num_hidden_layers=1, num_key_value_heads=1)


def mix_then_shrink(runner, device="cpu"):
    """Prompts, a mixed step, and then 3, 2 and 1 decodes. Returns the outputs, and the pool.

    The sequence that runs longest has the pool's first and last blocks, and the last row. That is
    where padding writes if -1 is taken for an index, or is clamped.
    """
    fill_pool_with_nan(runner, device)
    driver = Driver(runner)
    seqs = [
        Seq(prompt_of(8, 0), RANDOM, 3, blocks=[driver.free.pop(0), driver.free.pop()]),
        Seq(prompt_of(2, 1), FEATURED, 0),
        Seq(prompt_of(3, 2), GREEDY, 1),
    ]
    outputs = driver.generate(seqs, [4, 3, 4], chunk=5)
    return outputs, read_blocks(runner.model, range(runner.num_blocks), device).view(torch.float32)


def assert_same_run(run, expected):
    assert run[0] == expected[0]
    torch.testing.assert_close(run[1], expected[1], equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("max_rows", "sizes"),
    [(1, [1]), (3, [1, 2, 3]), (8, [1, 2, 4, 8]), (27, [1, 2, 4, 8, 16, 24, 27])],
)
def test_the_sizes_cover_every_batch(cuda, max_rows, sizes):
    graphs = StepGraphs(max_rows, 1)
    assert graphs.sizes == sizes
    for count in range(1, max_rows + 1):
        assert graphs.padded(count) == min(size for size in sizes if size >= count)


@pytest.mark.parametrize(
    ("budget", "count", "last"), [(5, 1, 5), (40, 3, 40), (256, 10, 256), (4096, 18, 512)]
)
def test_the_buckets_cover_every_short_step_with_little_padding(cuda, budget, count, last):
    graphs = StepGraphs(1, budget)
    assert (len(graphs.buckets), graphs.bucket(last), graphs.bucket(last + 1)) == (
        count,
        last,
        None,
    )
    assert all(0 <= graphs.bucket(tokens) - tokens < 32 for tokens in range(1, last + 1))


@interpreted
def test_padded_steps_give_the_tokens_and_the_kv_of_eager_ones(cuda, closing):
    config = config_for(small_model(), **SMALL)
    eager = closing(ModelRunner(load_model(config, "reference"), config))
    graphed = closing(ModelRunner(load_model(config, "triton"), config, StepGraphs))
    assert_same_run(mix_then_shrink(graphed), mix_then_shrink(eager))
    mixed, *decodes = (graph.replays for graph in cuda.graphs)
    # By size, from 4 down to 1. Sampling is eager while the featured sequence runs.
    assert (mixed, decodes[0::2], decodes[1::2]) == (2, [1, 1, 1], [0, 1, 1])


@interpreted
def test_a_captured_mixed_step_holds_the_experts_and_the_all_reduces(cuda):
    family = "mixtral"
    entries = [Entry(0, 0, 1), Entry(1, 0, 2)]
    tokens = [*decoders.of_entries(decoders.TEXTS, entries).tolist(), 0]

    def work(shard, threads):
        ranks = CapturableRanks(threads, shard.size, cuda)
        decoder = decoders.load("triton", family, ranks=ranks, shard=shard)
        padding = [Entry(-1, 0, count) for count in (4, 0, 0)]
        batch = make_batch(padding, 0, decoders.TABLES, decoders.BLOCK_SIZE)
        graphs = StepGraphs(2, 4)
        graphs.capture_mixed(4, lambda: decoder.logits(decoder.forward(batch, None)))
        live = make_batch([*entries, PADDING], 0, decoders.TABLES, decoders.BLOCK_SIZE, tokens)
        for name in ("tokens", "positions", "slots", "rows", "offsets"):
            getattr(batch, name).copy_(getattr(live, name))
        ranks.eager.clear()
        logits = graphs.forward_mixed(4)
        # After the embedding, and twice in each of two layers.
        assert (ranks.eager, ranks.replayed) == ([], ["sum"] * 5 + ["gather"])
        return logits

    first, second = on_ranks(2, work)
    assert torch.equal(first, second) and first.isfinite().all()
    expected = decoders.of_entries(decoders.oracle(family), entries)
    torch.testing.assert_close(first[:3], expected, atol=2e-4, rtol=0)


class Counting(TableModel):
    """Token t is followed by t + 1 if that is allowed, and by the first allowed token if not."""

    def __init__(self):
        super().__init__(torch.eye(64).roll(1, 1), self._sample)
        self.batches = []

    def forward(self, batch, keep):
        self.batches.append(batch)
        return super().forward(batch, keep)

    def _sample(self, logits, rows, positions, params):
        return torch.where(rows < 0, -7, logits.argmax(1)).int()  # padding's sample is undefined


@pytest.fixture
def counting(cuda, closing):
    config = config_for(described_model(64, 64), max_rows=8, max_step_tokens=32)
    return closing(ModelRunner(Counting(), config, StepGraphs))


def test_padding_is_reset_at_every_step(counting):
    captured = next(batch for batch in counting.model.batches if batch.num_decodes == 8)
    driver, seqs = Driver(counting), [Seq([7 * i], row=i) for i in range(8)]
    driver.generate(seqs, [4, 4, 4, 4, 4, 1, 1, 1])
    assert captured.rows.tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert captured.slots.tolist() == [3, 7, 11, 15, 19, -1, -1, -1]
    assert captured.tokens.tolist() == [3, 10, 17, 24, 31, 0, 0, 0]
    assert captured.positions.tolist() == [3, 3, 3, 3, 3, 0, 0, 0]


def test_a_mixed_steps_padding_is_reset_too(counting):
    captured = next(batch for batch in counting.model.batches if len(batch.tokens) == 16)
    driver, seqs = Driver(counting), [Seq([8 * i, 8 * i + 1], row=i) for i in range(8)]
    driver.step(seqs)
    assert captured.slots.min() == 0  # the bucket is full
    driver.step([seqs[5], Seq([3, 4, 5], row=2)])
    driver.drain()
    assert captured.rows.tolist() == [5, 2] + [-1] * 7
    assert captured.offsets.tolist() == [0, 1, 4] + [16] * 7
    assert captured.slots.tolist() == [22, 32, 33, 34] + [-1] * 12
    assert captured.tokens.tolist() == [42, 3, 4, 5] + [0] * 12
    assert captured.positions.tolist() == [2, 0, 1, 2] + [0] * 12


def test_every_row_may_run_beside_the_padding(counting):
    seqs = [Seq([8 * i] * (1 + i % 2), row=i) for i in range(8)]
    assert Driver(counting).generate(seqs, 1) == [[8 * i + 1] for i in range(8)]


def test_replays_and_eager_steps_feed_each_other(counting, cuda):
    driver, early, late = Driver(counting), Seq([1], row=7), Seq(list(range(60)), row=2)
    counting.model.batches.clear()
    for chunk in (0, 3, 32, 20, 5, 1, 0):
        driver.step([early, late] if chunk else [early], chunk or 1)
    driver.drain()
    assert (early.output, late.output) == ([2, 3, 4, 5, 6, 7, 8], [60, 61])
    assert [len(batch.tokens) for batch in counting.model.batches] == [33]
    assert [graph.replays for graph in cuda.graphs[:2]] == [1, 2]  # buckets of 32 and 16


def test_a_replayed_chunk_is_scored_and_sampled_from_its_own_tokens(counting, cuda):
    plan, _ = Driver(counting).plan([Seq([9], row=0), Seq([20, 21, 30, 31], row=1)])
    plan.scorings = [PromptScoring(1, [21, 30, 31], 1)]
    result = run_plan(counting, plan)
    assert (result.tokens, cuda.graphs[1].replays) == ([10, 32], 1)
    assert [score.top_ids for score in result.scores[0]] == [[21], [22], [31]]


def test_the_warm_up_replays_every_graph(cuda):
    config = config_for(described_model(64, 64), max_rows=8, max_step_tokens=100)
    with contextlib.closing(ModelRunner(Counting(), config, StepGraphs)) as runner:
        warm_up(runner, config, runner.graph_sizes, runner.graph_buckets, deep=False)
    assert runner.graph_buckets == [16, 32, 48, 64, 96, 100]
    assert all(graph.replays for graph in cuda.graphs)


@pytest.mark.parametrize("grammar", ["any", None])
def test_a_mask_may_depend_on_the_step_before(counting, cuda, grammar):
    driver = Driver(counting)
    seqs = [Seq([1], row=3), Seq([30], replace(GREEDY, grammar=grammar)), Seq([9], row=5)]
    last, outputs = None, []
    for _ in range(4):
        plan, _ = driver.plan(seqs)
        counting.forward(plan)
        allowed = last.result().tokens[1] + 5 if last else 40
        last = counting.sample(plan, {1: mask_of([allowed], 64)})
        outputs.append(last)
    assert [step.result().tokens for step in outputs] == [
        [2 + i, 40 + 5 * i, 10 + i] for i in range(4)
    ]
    assert sum(graph.replays for graph in cuda.graphs) == 4


def test_stale_padding_would_be_noticed(counting, monkeypatch):
    """A row that sits out a step has its last token overwritten if padding is left as it was."""

    def generate():
        driver, seqs = Driver(counting), [Seq([10 * i], row=i) for i in range(4)]
        plans = [driver.plan(running)[0] for running in (seqs, seqs[:3], seqs)]
        return [run_plan(counting, plan).tokens for plan in plans][-1]

    def put_stale(staging, values, dtype, size, padding):
        host, device = staging.reserve(size, dtype)
        host[:] = [*values, *range(len(values), size)]  # as the full batch left it
        return device

    assert generate() == [3, 13, 23, 32]
    monkeypatch.setattr(Staging, "put_padded", put_stale)
    assert generate() == [3, 13, 23, 33]


def test_the_reference_kernels_cannot_be_captured(cuda):
    config = config_for(small_model())
    with pytest.raises(CaptureError):
        ModelRunner(load_model(config, "reference"), config, StepGraphs)


@interpreted
def test_a_kernel_cannot_run_for_the_first_time_in_a_capture(cuda):
    model = load_model(config_for(small_model()), "triton")
    model.allocate_pool(1)
    blocks, data = torch.zeros(1, dtype=torch.int32), torch.empty(1, model.block_bytes).byte()
    with pytest.raises(CaptureError, match="compiled"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model.gather_blocks(blocks, data)


def specialisation(kernel, args, kwargs):
    """All that Triton's cache tells launches apart by."""
    general = kernel.kwargs.get("do_not_specialize") or ()
    unaligned = kernel.kwargs.get("do_not_specialize_on_alignment") or ()
    key = [kernel]
    for name, value in {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}.items():
        if isinstance(value, torch.Tensor):
            key.append((value.dtype, name in unaligned or value.data_ptr() % 16 == 0))
        elif name.isupper() or name not in kernel.arg_names or not isinstance(value, int):
            key.append(value)
        elif name not in general:
            key.append((value == 1, value % 16 == 0))
    return tuple(key)


def serve_at_random(runner, steps):
    rng, driver, running = random.Random(0), Driver(runner, overlap=False, ruin_freed=False), {}
    for _ in range(steps):
        for row in rng.sample(range(12), rng.choice([0, 0, 1, 3])):
            if row in running:
                driver.free += running[row].blocks
                ended = running[row]
                driver.free_bounded += {*ended.bounded.values(), *ended.snapshots.values()}
            sampling = rng.choice([GREEDY, RANDOM, FEATURED])
            running[row] = Seq(prompt_of(rng.randint(1, 30), row), sampling, row)
            running[row].mask = rng.choice([None, mask_of([5, 6], 512)])
        seqs = rng.sample(list(running.values()), rng.randint(0, len(running)))
        if rng.random() < 0.3:
            driver.verify({seq: [5] * rng.randint(0, DRAFTS) for seq in seqs if seq.output})
            continue
        plan, sampled = driver.plan(seqs, chunk=rng.choice([1, 3, 17]))
        plan.block_copies = [(0, driver.free[-1 - i]) for i in range(rng.choice([0, 1, 5]))]
        if plan.rows and runner.retention == Retention() and rng.random() < 0.3:
            plan.snapshots = [(rng.randrange(len(plan.tokens)), driver.free_bounded[-1])]
        if plan.rows and rng.random() < 0.3:
            plan.scorings = [PromptScoring(len(plan.rows) - 1, [5] * plan.counts[-1], 1)]
        masks = {i: seq.mask for i, seq in enumerate(sampled) if seq.mask}
        for seq, token in zip(sampled, run_plan(runner, plan, masks).tokens, strict=True):
            seq.output.append(token)


@interpreted
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "kind",
    [None, *(pytest.param(k, marks=pytest.mark.long) for k in ("recurrent", "windowed", "latent"))],
)
def test_serving_needs_no_kernel_that_the_warm_up_did_not_compile(
    monkeypatch, closing, deterministic, kind
):
    compiled = set()

    def note(kernel, grid, *args, **kwargs):
        compiled.add(specialisation(kernel, args, kwargs))

    monkeypatch.setattr(launch, "launch", note)
    info = resolve_model(f"shape:tiny-{kind}", dummy=True) if kind else tiny_model()
    bounded = {"num_bounded_blocks": 256} if kind == "recurrent" else {}  # for the snapshots
    config = config_for(info, max_step_tokens=64, deterministic=deterministic, **SERVING, **bounded)
    model = load_model(config, "triton")
    sample = model.sample
    model.sample = lambda *args: sample(*args).zero_()  # no kernel has written the tokens
    runner = closing(ModelRunner(model, config))
    warm_up(runner, config, graph_sizes(12), token_buckets(64), deep=False)
    warmed = set(compiled)
    compiled.clear()
    serve_at_random(runner, 80)
    assert compiled == warmed


def gpu_config(**settings):
    return config_for(small_model(), device="cuda:0", gpu_memory_utilization=0.2, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_gpu_agrees_with_the_cpu_as_a_batch_shrinks(closing, enforce_eager):
    gpu = closing(build_runner(gpu_config(enforce_eager=enforce_eager, **SMALL), StepGraphs))
    cpu = closing(build_runner(config_for(small_model(), kernels="reference", **SMALL)))
    assert gpu.kernels == "triton" and gpu.device_id != "cpu"
    assert gpu.graph_sizes + gpu.graph_buckets == ([] if enforce_eager else [1, 2, 4, 12])
    assert_same_run(mix_then_shrink(gpu, "cuda:0"), mix_then_shrink(cpu))


@pytest.mark.gpu
def test_a_warm_gpu_neither_compiles_nor_synchronises(closing, monkeypatch):
    from triton import knobs

    runner = closing(build_runner(gpu_config(**SERVING), StepGraphs))
    compiled = []
    monkeypatch.setattr(
        knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        serve_at_random(runner, 80)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.gpu
def test_a_gpus_pool_takes_most_of_its_memory_budget(closing):
    before_bytes = torch.cuda.memory_reserved(0)
    # Its KV is wide enough for the memory, and not the cap on blocks, to limit the pool.
    model = described_model(
        64, 64, num_layers=8, heads=8, kv_heads=8, head_dim=128, checkpoint_dtype="float16"
    )
    closing(build_runner(replace(gpu_config(num_blocks=None), model=model), StepGraphs))
    share_bytes = torch.cuda.mem_get_info(0)[1] // 5
    assert share_bytes - before_bytes - (2 << 30) < torch.cuda.memory_reserved(0) < share_bytes
