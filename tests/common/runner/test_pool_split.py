"""How memory is split between a model's two pools, on a host and on a GPU."""

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import WHOLE
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.runner import pool_size
from kvrelay.common.runner.build import build_runner
from kvrelay.common.runner.pool_size import size_gpu_pool, size_host_pool
from support.models.driving import config_for, described_model
from support.models.ranks import on_ranks

GIB = 1 << 30
STATES, WINDOWS = "qwen3.5-27b", "gemma-4-31b"


def model_of(shape):
    return replace(described_model(32, 32), spec=SHAPES[f"shape:{shape}"])


def block_bytes(shape):
    pools = SHAPES[f"shape:{shape}"].pools
    return pools.paged_block_bytes(WHOLE, 16, 2), pools.bounded_block_bytes(WHOLE, 16, 2)


def pool_bytes(shape, pool):
    paged, bounded = block_bytes(shape)
    return pool.num_blocks * paged, pool.bounded_blocks * bounded


@pytest.fixture
def on_gpu(monkeypatch):
    """Sizes the pools on a GPU on which all else leaves that much room."""

    def size(shape, room_gib, **settings):
        paged, bounded = block_bytes(shape)
        total = int(room_gib * GIB) + pool_size.CONTEXT_BYTES + pool_size.HEADROOM_BYTES + bounded
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total, total))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
        config = RunnerConfig(model=model_of(shape), gpu_memory_utilization=1.0, **settings)
        return size_gpu_pool(config, paged, bounded, 0, 0)

    return size


@pytest.mark.parametrize("shape", [STATES, WINDOWS, "gpt-oss-120b", "mistral-7b"])
@pytest.mark.parametrize("room_gib", [3, 11, 25, 60])
def test_the_two_pools_fill_a_gpus_room_and_any_one_job_fits(on_gpu, shape, room_gib):
    pool = on_gpu(shape, room_gib)
    unused_bytes = room_gib * GIB - sum(pool_bytes(shape, pool))
    assert 0 <= unused_bytes < 3 * sum(block_bytes(shape))
    retention = model_of(shape).spec.pools.retention
    assert pool.bounded_blocks >= retention.least_blocks(pool.max_model_len, 16)
    assert pool.max_model_len <= 16 * pool.num_blocks


@pytest.mark.parametrize(
    ("room_gib", "least", "most"), [(11, 0.58, 0.6), (25, 0.3, 0.4), (60, 0.58, 0.6)]
)
def test_states_take_three_fifths_unless_less_leaves_the_context_whole(
    on_gpu, room_gib, least, most
):
    pool = on_gpu(STATES, room_gib)
    assert least < pool_bytes(STATES, pool)[1] / (room_gib * GIB) <= most
    assert (pool.max_model_len == 262_144) == (room_gib > 11) == (not pool.notices)


def test_states_take_no_more_than_the_rows_and_the_prefix_cache_can_use(on_gpu):
    pool = on_gpu(STATES, 60, max_rows=8, num_blocks=64 * 20)
    assert pool.bounded_blocks == 12  # the paged pool is 1.25 GiB
    assert on_gpu("tiny-recurrent", 60, max_rows=8, num_blocks=64 * 20).bounded_blocks == 3 * 8 + 20


def test_at_eight_windows_both_pools_hold_about_as_many_sequences(on_gpu):
    pool = on_gpu("gemma-4-26b-a4b", 30, max_model_len=8192)
    paged_sequences, window_sequences = pool.num_blocks / 512, pool.bounded_blocks / 64
    assert 80 < paged_sequences < window_sequences < 1.15 * paged_sequences


def test_a_context_that_was_asked_for_takes_what_the_states_can_spare(on_gpu):
    pool = on_gpu(STATES, 17, max_model_len=262_144)
    assert (pool.num_blocks, pool.bounded_blocks) == (16_384, 6)
    with pytest.raises(ConfigError, match="too few for --max-model-len 262144"):
        on_gpu(STATES, 16.5, max_model_len=262_144)


def test_a_given_size_is_kept_and_the_other_pool_gives_way(on_gpu):
    paged, bounded = block_bytes(STATES)
    pool = on_gpu(STATES, 20, num_bounded_blocks=100)
    assert (pool.num_blocks, pool.bounded_blocks) == ((20 * GIB - 100 * bounded) // paged, 100)
    pool = on_gpu(STATES, 20, num_blocks=18_432)
    assert (pool.num_blocks, pool.bounded_blocks) == (18_432, 2 * GIB // bounded)


def test_num_blocks_holds_as_many_tokens_of_short_sequences_if_every_layer_has_a_window(on_gpu):
    assert on_gpu("mistral-7b", 20, num_blocks=8192).bounded_blocks == 8192
    assert sum(pool_bytes("mistral-7b", on_gpu("mistral-7b", 10, num_blocks=8192))) <= 10 * GIB
    assert on_gpu(WINDOWS, 200, num_blocks=8192).bounded_blocks < 4096


@pytest.mark.parametrize(
    ("shape", "room_gib", "settings", "message"),
    [
        (STATES, 0.7, {}, "no room for a KV pool"),
        (STATES, 20, {"num_bounded_blocks": 140}, "no room for --num-bounded-blocks 140"),
        (STATES, 20, {"num_blocks": 20_000}, "no room for --num-blocks 20000"),
        (WINDOWS, 20, {"num_bounded_blocks": 134}, "134 is too few: one request can need 135"),
    ],
)
def test_pools_that_cannot_work_on_a_gpu_are_refused(on_gpu, shape, room_gib, settings, message):
    with pytest.raises(ConfigError, match=message):
        on_gpu(shape, room_gib, **settings)


@pytest.mark.parametrize(
    ("memory_gib", "settings", "least_gib", "most_gib", "context"),
    [
        (64, {}, 5, 5.5, 262_144),
        (64, {"max_model_len": 4096}, 0.7, 0.75, 4096),
        (8, {}, 1.95, 2, None),
        (8, {"num_blocks": 256}, 0.25, 0.3, 4096),
    ],
)
def test_a_hosts_pools_are_modest(monkeypatch, memory_gib, settings, least_gib, most_gib, context):
    monkeypatch.setattr(pool_size, "host_memory_bytes", lambda: memory_gib * GIB)
    shape = "qwen3.5-0.8b"
    pool = size_host_pool(RunnerConfig(model=model_of(shape), **settings), *block_bytes(shape))
    assert least_gib < sum(pool_bytes(shape, pool)) / GIB <= most_gib
    assert pool.max_model_len == (context or 16 * pool.num_blocks) and pool.bounded_blocks > 12


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ("tiny", {"num_bounded_blocks": 50}, "no such pool"),
        ("tiny-latent", {"num_bounded_blocks": 50}, "no such pool"),
        ("tiny-recurrent", {"num_bounded_blocks": 0}, "must be at least 1"),
        ("tiny-recurrent", {"num_bounded_blocks": 4}, "can need 5"),
        ("tiny-recurrent", {"num_bounded_blocks": 1 << 40}, "this host has"),
        ("tiny-windowed", {"num_bounded_blocks": 8}, "or lower --max-model-len"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(closing, shape, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_runner(config_for(model_of(shape), **settings))


def test_the_ranks_take_the_smallest_of_each_pool(closing):
    def work(shard, ranks):
        blocks, states = [(9, 5), (6, 8)][shard.rank]
        sizes = {"num_blocks": blocks, "num_bounded_blocks": states, "max_model_len": None}
        config = config_for(model_of("tiny-recurrent"), shard=shard, **sizes)
        runner = closing(build_runner(config, None, ranks))
        return runner.num_blocks, runner.bounded_blocks, runner.max_model_len

    assert on_ranks(2, work) == [(6, 5, 24)] * 2
