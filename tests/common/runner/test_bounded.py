"""Steps on a pool of windows or recurrent states, and on a latent cache: eager, and in graphs."""

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.engine.step import RowSetup, StepPlan
from kvrelay.common.runner.build import build_runner
from kvrelay.common.runner.load import load_model
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.decode_node.graphs import StepGraphs
from support.models.driving import (
    BLOCK_SIZE,
    GREEDY,
    Driver,
    Seq,
    TableModel,
    config_for,
    fill_pool_with_nan,
    prompt_of,
    read_blocks,
    run_plan,
    two_layer_shape,
)

pytest.importorskip("triton")
from kvrelay.kernels.gpu import launch

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="needs TRITON_INTERPRET=1")

SCORED = replace(GREEDY, logprobs=0)
SMALL = {"max_rows": 4, "max_step_tokens": 16, "num_blocks": 24, "max_model_len": 64}


class Recording(TableModel):
    """Keeps the batches that it is given. Those of its graphs show every later replay's values."""

    def __init__(self):
        super().__init__(torch.eye(512), lambda logits, *_: logits.argmax(1).int())
        self.bounded = TableModel(self.table)
        self.batches = []

    def forward(self, batch, keep):
        self.batches.append(batch)
        return super().forward(batch, keep)


def recording(closing, kind, graphs):
    config = config_for(two_layer_shape(kind), num_bounded_blocks=40, **SMALL)
    return closing(ModelRunner(Recording(), config, graphs))


def batch_of(runner, plan):
    """The batch that the model reads in the plan's step."""
    run_plan(runner, plan)
    if not runner.graphs:
        return runner.model.batches[-1]
    size = runner.graphs.padded(plan.num_decodes) if plan.num_decodes == len(plan.rows) else 0
    return next(batch for batch in runner.model.batches if batch.num_decodes == size)


def plan_of(*entries, **fields):
    """entries: each a row, a start and a count."""
    rows, starts, counts = map(list, zip(*entries, strict=True))
    decodes = len(counts) if max(counts) == 1 else 0
    return StepPlan(
        rows=rows, starts=starts, counts=counts, tokens=[1] * sum(counts), num_decodes=decodes,
        **fields,
    )  # fmt: skip


def slots_of(runner, plan):
    slots = batch_of(runner, plan).bounded_slots.tolist()
    assert set(slots[len(plan.tokens) :]) <= {-1}
    return slots[: len(plan.tokens)]


@pytest.mark.parametrize("graphs", [None, StepGraphs])
def test_a_windows_slots_follow_its_own_table(cuda, closing, graphs):
    runner = recording(closing, "windowed", graphs)
    writes = [(3, 0, 9), (3, 1, 30), (1, 15, 2), (3, 1, 5), (0, 0, 7)]
    first = plan_of((3, 2, 4), (1, 60, 2), bounded_writes=writes)
    assert slots_of(runner, first) == [38, 39, 20, 21, 8, 9]
    assert slots_of(runner, plan_of((0, 0, 1), (1, 62, 1), (3, 6, 1), (2, 0, 1)))[:3] == [
        28,
        10,
        22,
    ]
    again = plan_of(
        (3, 7, 1), (1, 63, 1), (0, 1, 1), setups=[RowSetup(3, GREEDY, 0, 7, [], [1, 1])]
    )
    assert slots_of(runner, again) == [23, 11, 29]
    tables = runner.model.batches[-1].bounded_tables
    assert (tables.shape, tables[3, :2].tolist(), tables[1, 15]) == ((4, 16), [9, 5], 2)


@pytest.mark.parametrize("graphs", [None, StepGraphs])
def test_only_a_snapshot_gives_a_token_a_states_slot_and_only_for_one_step(cuda, closing, graphs):
    runner = recording(closing, "recurrent", graphs)
    writes = [(2, 0, 8), (2, 1, 9), (2, 0, 6)]
    first = plan_of((0, 0, 2), (2, 4, 3), bounded_writes=writes, snapshots=[(4, 0), (1, 31)])
    assert slots_of(runner, first) == [-1, 31, -1, -1, 0]
    assert runner.model.batches[-1].bounded_tables.tolist() == [[0, 0], [0, 0], [6, 9], [0, 0]]
    assert slots_of(runner, plan_of((0, 2, 2))) == [-1, -1]
    decodes = [(row, 9, 1) for row in range(4)]
    assert slots_of(runner, plan_of(*decodes, snapshots=[(3, 7)])) == [-1, -1, -1, 7]
    assert slots_of(runner, plan_of(*decodes[:3])) == [-1] * 3


def sit_out_some_steps(runner, device="cpu"):
    """Mixed steps, and then 3 decodes beside padding. Returns the outputs, and both pools.

    The sequences that sit out have the first row and the last, and the first bounded block and the
    last. That is where padding writes if it takes -1 for an index, or clamps it.
    """
    fill_pool_with_nan(runner, device)
    driver = Driver(runner, device=device)
    driver.free_bounded[1:] = reversed(driver.free_bounded[1:])
    last, first = Seq(prompt_of(2, 0), row=3), Seq(prompt_of(3, 1), row=0)
    driver.generate([last, first], 1)
    long, short = Seq(prompt_of(15, 2), row=1, snapshot_at=(8,)), Seq(prompt_of(2, 3), row=2)
    driver.generate([long, short], [2, 1], chunk=9)
    for running in ([long, short, first], [long, short, last]):
        driver.step(running)
    driver.drain()
    pools = [(runner.model, runner.num_blocks), (runner.model.bounded, runner.bounded_blocks)]
    data = [read_blocks(store, range(count), device) for store, count in pools if count]
    return [seq.output for seq in (last, first, long, short)], [d.view(torch.float32) for d in data]


def assert_same_run(run, expected):
    assert run[0] == expected[0]
    torch.testing.assert_close(run[1], expected[1], equal_nan=True, atol=1e-4, rtol=1e-4)


@interpreted
@pytest.mark.long
@pytest.mark.parametrize("kind", ["recurrent", "windowed", "latent"])
def test_padded_steps_give_the_tokens_and_the_pools_of_eager_ones(cuda, closing, kind):
    config = config_for(two_layer_shape(kind), dtype="float32", **SMALL)
    eager = closing(ModelRunner(load_model(config, "reference"), config))
    graphed = closing(ModelRunner(load_model(config, "triton"), config, StepGraphs))
    assert_same_run(sit_out_some_steps(graphed), sit_out_some_steps(eager))
    assert [graph.replays for graph in cuda.graphs[:3]] == [3, 2, 2]  # mixed, and 4 decodes


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["recurrent", "windowed", "latent"])
def test_a_gpus_graphs_agree_with_the_cpu(closing, kind):
    config = config_for(two_layer_shape(kind), dtype="float32", **SMALL)
    on_gpu = replace(config, device="cuda:0", gpu_memory_utilization=0.2)
    gpu = closing(build_runner(on_gpu, StepGraphs))
    cpu = closing(build_runner(replace(config, kernels="reference")))
    assert gpu.kernels == "triton" and gpu.graph_sizes
    assert_same_run(sit_out_some_steps(gpu, "cuda:0"), sit_out_some_steps(cpu))


def test_a_sequence_goes_on_from_a_snapshot_bit_for_bit(closing):
    runner = closing(build_runner(config_for(two_layer_shape("recurrent"))))
    fill_pool_with_nan(runner)
    driver, whole = Driver(runner), Seq(prompt_of(21, 0), SCORED, 2, snapshot_at=(8, 20))
    driver.generate([whole], 4, chunk=10)
    hits = [whole.resumed(n, whole.prompt, sampling=SCORED, row=n // 4 + 1) for n in (8, 20)]
    driver.generate(hits, 4, chunk=5)
    assert [hit.logprobs for hit in hits] == [whole.logprobs] * 2


def test_a_window_runs_in_a_pool_that_is_far_shorter_than_its_context(closing):
    def logprobs(bounded_blocks, chunk):
        config = config_for(two_layer_shape("windowed"), num_bounded_blocks=bounded_blocks)
        runner = closing(build_runner(config))
        fill_pool_with_nan(runner)
        seq = Seq(prompt_of(200, 0), SCORED)
        Driver(runner).generate([seq], 20, chunk)
        return seq.logprobs

    least = two_layer_shape("windowed").spec.pools.retention.least_blocks(256, BLOCK_SIZE)
    assert least * BLOCK_SIZE < 50
    assert logprobs(least, chunk=7) == logprobs(64, chunk=200)
