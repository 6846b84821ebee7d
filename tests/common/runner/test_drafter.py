"""A draft model's sizes, and how it starts beside the model on a host and on a fake of a GPU."""

import gc

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.config import RunnerConfig, Speculation
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import weight_bytes
from kvrelay.common.models.cuts import WHOLE, Shard
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.parallel.messages import Setup
from kvrelay.common.runner import build, drafter, drafter_size, pool_size
from kvrelay.common.runner.drafter import plan_drafter
from kvrelay.common.runner.drafter_size import size_drafter
from kvrelay.decode_node.graphs import StepGraphs, graph_sizes, token_buckets
from kvrelay.worker import rank
from support.fake_graphs import FakeCuda
from support.models.driving import TableModel, described_model

MIB, GIB = 1 << 20, 1 << 30


def shaped(shape):
    return replace(described_model(32, 32), name=shape, spec=SHAPES[f"shape:{shape}"])


def drafting(model, **settings):
    return Speculation(method="draft_model", max_drafts=4, drafter=model, **settings)


def size_of(shape, left_gib=60, given_context=None, **model):
    model = {"block_size": 16, "max_rows": 256, "context": 32768, "most_blocks": None} | model
    settings = drafting(shaped(shape), drafter_max_model_len=given_context)
    return size_drafter(settings, "bfloat16", 2, left_bytes=left_gib * GIB, **model)


def pool_bytes(shape, size):
    pools = SHAPES[f"shape:{shape}"].pools
    paged, bounded = pools.paged_block_bytes(WHOLE, 16, 2), pools.bounded_block_bytes(WHOLE, 16, 2)
    return size.num_blocks * paged + size.bounded_blocks * bounded


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "gpt-oss-20b", "qwen3.5-27b"])
def test_the_pools_take_a_tenth_of_what_the_weights_leave(shape):
    size = size_of(shape, left_gib=100)
    held_bytes = pool_bytes(shape, size)
    assert 0.099 < held_bytes / (100 * GIB - size.weight_bytes) <= 0.1
    assert 512 * MIB < size.gpu_bytes - size.weight_bytes - held_bytes < 1.5 * GIB


def test_windows_get_equal_pools_and_states_get_fewer_rows():
    windows, states = size_of("gpt-oss-20b"), size_of("qwen3.5-27b", left_gib=100)
    assert (windows.max_rows, windows.bounded_blocks) == (64, windows.num_blocks)
    assert windows.with_at_most(7).bounded_blocks == 7
    assert 1 < states.max_rows < 16 and states.bounded_blocks == 2 * states.max_rows


def test_the_pool_holds_a_given_context_and_nothing_that_it_cannot_use():
    assert size_of("qwen3-0.6b", max_rows=3, context=160).num_blocks == 30
    assert size_of("qwen3-0.6b", most_blocks=5).num_blocks == 5
    assert size_of("qwen3-0.6b", left_gib=3).num_blocks < 1000
    assert size_of("qwen3-0.6b", left_gib=3, given_context=16000).num_blocks == 1000
    assert size_of("qwen3-0.6b", context=800, given_context=16000).context == 800


def test_the_allowance_for_graphs_covers_those_that_are_captured():
    sizes, buckets = graph_sizes(drafter_size.MAX_ROWS), token_buckets(drafter_size.MAX_STEP_TOKENS)
    assert len(sizes) + len(buckets) <= drafter_size.MAX_GRAPHS


def test_the_models_formats_and_ranks_do_not_pass_to_the_draft_model(monkeypatch):
    monkeypatch.setattr(pool_size, "host_memory_bytes", lambda: 64 * GIB)
    config = RunnerConfig(
        model=shaped("qwen3-8b"), quantization="int8", kv_cache_dtype="fp8", shard=Shard(0, 2),
        max_drafts=4, max_model_len=999, dtype="float16",
    )  # fmt: skip
    plan = plan_drafter(config, drafting(shaped("qwen3-0.6b")))
    assert plan.reserved_bytes == 0 and plan.config == RunnerConfig(
        model=shaped("qwen3-0.6b"), max_rows=64, max_step_tokens=512, max_model_len=999,
        dtype="float16",
    )  # fmt: skip


def test_a_host_must_hold_both_models(monkeypatch):
    monkeypatch.setattr(pool_size, "host_memory_bytes", lambda: 16 * GIB)
    config, small = RunnerConfig(model=shaped("qwen3-8b")), shaped("qwen3-0.6b")
    with pytest.raises(ConfigError, match=r"take 15.3 GiB and its draft model needs 1.1 GiB"):
        plan_drafter(config, drafting(small))
    size = plan_drafter(config, drafting(small, drafter_quantization="int8")).size
    assert size.weight_bytes == weight_bytes(small.spec, "bfloat16", "int8")


class GpuModel(TableModel):
    block_bytes = MIB
    capturable = True

    def gather_blocks(self, blocks, out):
        assert out.shape == (len(blocks), self.block_bytes)

    scatter_blocks = gather_blocks


@pytest.fixture
def start_on_gpu(monkeypatch, closing):
    """Gives both runners, and the making and closing of graphs in order."""
    FakeCuda(monkeypatch)
    events = []

    class Graphs(StepGraphs):
        def __init__(self, *limits):
            super().__init__(*limits)
            events.append("made")

        def close(self):
            super().close()
            events.append("closed")

    def load_model(*_, **__):
        return GpuModel(torch.eye(32), lambda logits, *_: logits.argmax(1).int())

    memory = {"memory_reserved": 0, "max_memory_reserved": GIB, "reset_peak_memory_stats": None}
    for name, value in (memory | {"mem_get_info": (8 * GIB, 8 * GIB)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    for module in (build, drafter):
        monkeypatch.setattr(module, "select_device", lambda name: True)
    monkeypatch.setattr(build, "load_model", load_model)
    monkeypatch.setattr(rank, "StepGraphs", Graphs)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, and the fake's memory needs none

    def start(speculation):
        events.clear()
        config = RunnerConfig(
            model=described_model(32, 32), kernels="reference", max_rows=2, max_step_tokens=16,
            reserved_bytes=GIB,
        )  # fmt: skip
        runner, draft = rank.build_leader(Setup(config, ("cpu",), ""), None, speculation)
        return closing(runner), draft and closing(draft.runner), events, config

    return start


def test_on_a_gpu_the_model_leaves_room_and_no_graph_goes_once_one_must_last(start_on_gpu):
    alone, _, events, _ = start_on_gpu(None)
    assert events == ["made", "closed", "made"]
    settings = drafting(described_model(32, 32, max_positions=512))
    model, draft, events, config = start_on_gpu(settings)
    assert events == ["made", "closed", "made", "made"]
    reserved_mib = plan_drafter(config, settings).reserved_bytes / MIB
    assert reserved_mib > 512
    assert alone.num_blocks - model.num_blocks == pytest.approx(reserved_mib, abs=1)
    assert (draft.num_blocks, draft.max_model_len, draft.graph_sizes) == (64, 512, [1, 2])


def test_a_pool_that_is_short_of_the_context_is_announced(start_on_gpu):
    wide = described_model(32, 32, num_layers=150, heads=8, kv_heads=8, head_dim=128)
    _, draft, _, _ = start_on_gpu(drafting(wide))
    assert draft.max_model_len == 16 * draft.num_blocks < 4096
    assert f"holds {draft.max_model_len} tokens, so a longer" in draft.notices[0]
    _, draft, _, _ = start_on_gpu(drafting(wide, drafter_max_model_len=2000))
    assert (draft.max_model_len, draft.notices) == (2000, [])
    with pytest.raises(ConfigError, match="any draft model need"):
        start_on_gpu(drafting(wide, drafter_max_model_len=4096))
