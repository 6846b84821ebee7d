"""Pool sizes on a host, and on a fake of a GPU that several workers share."""

import gc
import math
from contextlib import nullcontext

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.runner import pool_size
from kvrelay.common.runner.build import start_on_gpu
from kvrelay.common.runner.pool_size import check_weights_fit, size_host_pool
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.decode_node.graphs import StepGraphs
from support.fake_graphs import FakeCuda
from support.models.driving import TableModel, described_model

MIB, GIB = 1 << 20, 1 << 30


def host_pool(monkeypatch, context, memory_bytes=16 * GIB, **settings):
    monkeypatch.setattr(pool_size, "host_memory_bytes", lambda: memory_bytes)
    model = described_model(32, 32, max_positions=context)
    return size_host_pool(RunnerConfig(model=model, **settings), block_bytes=MIB)


@pytest.mark.parametrize(
    ("context", "settings", "num_blocks", "max_model_len"),
    [
        (2048, {}, 768, 2048),
        (2048, {"max_rows": 3}, 384, 2048),
        (32768, {}, 2048, 32768),
        (131072, {}, 4096, 65536),
        (131072, {"workers_on_device": 4}, 1024, 16384),
        (131072, {"workers_on_device": 8}, 768, 12288),
        (131072, {"max_model_len": 20001}, 1251, 20001),
        (2048, {"num_blocks": 5}, 5, 80),
    ],
)
def test_a_hosts_pool_is_modest(monkeypatch, context, settings, num_blocks, max_model_len):
    pool = host_pool(monkeypatch, context, **settings)
    assert (pool.num_blocks, pool.max_model_len) == (num_blocks, max_model_len)
    shortened = max_model_len < settings.get("max_model_len", context)
    assert [f"{max_model_len} tokens" in notice for notice in pool.notices] == [True] * shortened


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 65537}, "holds 65536 tokens, .* --max-model-len 65537"),
        ({"max_model_len": 81, "num_blocks": 5}, "holds 80 tokens"),
        ({"num_blocks": 20000}, "--num-blocks 20000 takes 19.5 GiB"),
    ],
)
def test_a_host_refuses_what_it_cannot_hold(monkeypatch, settings, message):
    with pytest.raises(ConfigError, match=message):
        host_pool(monkeypatch, 131072, **settings)


def test_a_containers_limit_counts_as_the_hosts_memory(monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{5 * MIB}\n")
    paths = [tmp_path / name for name in ("missing", "unlimited", "limited")]
    monkeypatch.setattr(pool_size, "_CGROUP_LIMITS", paths)
    assert pool_size.host_memory_bytes() == 5 * MIB


class Worker(TableModel):
    """A model that also plays CUDA's memory calls, as its process sees them."""

    block_bytes = 2 * MIB
    TOTAL, CONTEXT, WEIGHTS, LOADING, PER_TOKEN = 80 * GIB, 600 * MIB, 15 * GIB, 9 * GIB, 64 * MIB

    def __init__(self, monkeypatch, others_bytes):
        super().__init__(torch.eye(32))
        self._others_bytes = others_bytes
        self._pool_bytes, self._cached_bytes = 0, self.LOADING
        self._peak_bytes = self.held_bytes()
        calls = {
            "mem_get_info": lambda device: (self.free_bytes(), self.TOTAL),
            "memory_reserved": lambda device: self.held_bytes(),
            "max_memory_reserved": lambda device: self._peak_bytes,
            "reset_peak_memory_stats": lambda device: self._reset_peak(),
            "empty_cache": lambda: setattr(self, "_cached_bytes", 0),
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cuda, name, call)

    def _reset_peak(self):
        self._peak_bytes = self.held_bytes()

    def held_bytes(self):
        return self.WEIGHTS + self._pool_bytes + self._cached_bytes

    def used_bytes(self):
        return self.CONTEXT + self.held_bytes()

    def free_bytes(self):
        return self.TOTAL - self.used_bytes() - self._others_bytes(self)

    def allocate_pool(self, num_blocks, bounded_blocks=0):
        self._pool_bytes = num_blocks * self.block_bytes
        assert self.free_bytes() >= 0

    def forward(self, batch, keep):
        self._cached_bytes = max(self._cached_bytes, len(batch.tokens) * self.PER_TOKEN)
        self._peak_bytes = max(self._peak_bytes, self.held_bytes())
        return super().forward(batch, keep)

    def gather_blocks(self, blocks, out):
        assert out.shape == (len(blocks), self.block_bytes)

    scatter_blocks = gather_blocks


@pytest.fixture
def start(monkeypatch, closing):
    FakeCuda(monkeypatch)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, and the fake's memory needs none

    def start(others_bytes=lambda worker: 0, graphs=None, context=4096, **settings):
        model = described_model(32, 32, max_positions=context)
        config = RunnerConfig(model=model, **{"max_rows": 4, "max_step_tokens": 32, **settings})
        worker = Worker(monkeypatch, others_bytes)
        worker.sample = lambda logits, *args: logits.argmax(1).int()
        return closing(start_on_gpu(config, lambda p: ModelRunner(worker, config, graphs, pool=p)))

    return start


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_warm_worker_nearly_fills_its_share(start, workers):
    runner = start(workers_on_device=workers, reserved_bytes=GIB, graphs=StepGraphs)
    spare_bytes = 72 * GIB // workers - GIB - runner.model.used_bytes()
    assert pool_size.HEADROOM_BYTES < spare_bytes < 700 * MIB
    assert (runner.graph_sizes, runner.graph_buckets, runner.notices) == ([1, 2, 4], [16, 32], [])


def test_a_larger_step_or_graphs_take_from_the_pool(start):
    base = start().num_blocks
    assert base - start(max_step_tokens=48).num_blocks == 16 * Worker.PER_TOKEN // (2 * MIB)
    assert base - start(graphs=StepGraphs).num_blocks == 5 * pool_size.GRAPH_BYTES // (2 * MIB)


def test_the_size_is_the_same_whenever_the_other_worker_starts(start):
    first = start(workers_on_device=2)
    settled_bytes = first.model.used_bytes()
    growth = (min(settled_bytes, 7 * GIB * i) for i in range(99))
    neighbours = [lambda worker: settled_bytes, Worker.used_bytes, lambda worker: next(growth)]
    for others_bytes in neighbours:
        assert start(others_bytes, workers_on_device=2).num_blocks == first.num_blocks


def test_a_context_is_shortened_to_the_pool_unless_it_was_asked_for(start):
    runner = start(context=1 << 19)
    assert runner.max_model_len == 16 * runner.num_blocks < 1 << 19
    assert f"{runner.max_model_len} tokens" in runner.notices[0]
    with pytest.raises(ConfigError, match="raise --gpu-memory-utilization"):
        start(context=1 << 19, max_model_len=runner.max_model_len + 999)


def test_a_number_of_blocks_is_honoured_if_it_fits(start):
    most = start().num_blocks
    assert start(num_blocks=math.isqrt(most)).num_blocks == math.isqrt(most)
    with pytest.raises(ConfigError, match=f"no room for --num-blocks {most + 1}"):
        start(num_blocks=most + 1)


@pytest.mark.parametrize(
    ("settings", "num_blocks"),
    [
        ({}, 1 << 18),
        ({"block_size": 256}, 1 << 14),
        ({"block_size": 1}, 1 << 19),
        ({"block_size": 1, "context": 1 << 18}, 1 << 20),
        ({"num_blocks": 3_000_000}, 3_000_000),
    ],
)
def test_a_tiny_model_does_not_fill_the_gpu(start, monkeypatch, settings, num_blocks):
    monkeypatch.setattr(Worker, "block_bytes", 4096)
    runner = start(**settings)
    assert (runner.num_blocks, runner.notices) == (num_blocks, [])


def test_a_gpu_without_room_is_refused(start):
    with pytest.raises(ConfigError, match="no room for a KV pool"):
        start(workers_on_device=4)
    with pytest.raises(ConfigError, match="other programs"):
        start(lambda worker: 10 * GIB)


@pytest.mark.parametrize(
    ("shape", "settings", "share_gib", "message"),
    [
        ("llama-3.1-70b", {}, 72, r"131.4 GiB in bf.*parallel-size 2 \(65.7.*int8 \(66.7"),
        ("llama-3.1-70b", {"shard": Shard(1, 2)}, 72, None),
        ("llama-3.1-70b", {"quantization": "int8"}, 72, None),
        (
            "mixtral-8x7b",
            {"shard": Shard(0, 2)},
            20,
            "43.5 GiB .* each of 2 ranks.*parallel-size 8",
        ),
        ("qwen3-30b-a3b", {"device": "cpu"}, 20, "56.9 GiB.*Try --quantization"),
        ("qwen3-8b-fp8", {}, 8, r"9.0 GiB in FP8.*a GPU\), fewer"),
        ("qwen3-8b-fp8", {"quantization": "int8"}, 72, "already in FP8"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_what_would(shape, settings, share_gib, message):
    model = replace(described_model(32, 32), spec=SHAPES[f"shape:{shape}"])
    config = RunnerConfig(model=model, **{"device": "cuda:0", **settings})
    with pytest.raises(ConfigError, match=message) if message else nullcontext():
        check_weights_fit(config, "bfloat16", share_gib * GIB)
