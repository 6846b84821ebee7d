"""Sizes and counts follow each layer's own description."""

import pytest
from msgspec.structs import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.costs import StepCosts, Steps, token_kv_elements
from kvrelay.common.models.layers.mlp import GatedMlp
from kvrelay.common.models.partition import check_parallel_size, parallel_sizes
from kvrelay.common.models.shapes import SHAPES

TINY = SHAPES["shape:tiny"]
FIRST = TINY.layers[0]


def test_a_window_saves_work_in_its_own_layer_alone():
    windowed = replace(TINY, layers=(FIRST, replace(FIRST, mixer=replace(FIRST.mixer, window=10))))
    decode = Steps(count=1, tokens=1, sampled=1, attention_pairs=100, kv_tokens_read=100)
    full, some = StepCosts(TINY, "float32"), StepCosts(windowed, "float32")
    assert full.flops(decode) - some.flops(decode) == 90 * 4 * 4 * 16
    assert (full.kv_elements_read(decode), some.kv_elements_read(decode)) == (200 * 64, 110 * 64)


def test_a_token_takes_a_ranks_own_kv_heads_and_at_least_one():
    assert [token_kv_elements(TINY, size) for size in (1, 2, 4)] == [128, 64, 64]


def test_one_layer_can_rule_a_parallel_size_out():
    spec = replace(TINY, layers=(FIRST, replace(FIRST, mlp=GatedMlp(width=30))))
    assert (parallel_sizes(TINY), parallel_sizes(spec)) == ([1, 2, 4], [1, 2])
    with pytest.raises(ConfigError, match=r"4 heads, 2 KV heads, .* 30 MLP columns"):
        check_parallel_size(spec, 4)


def test_a_recurrent_layer_costs_the_same_at_any_context():
    spec = SHAPES["shape:tiny-recurrent"]  # three such layers, and one that attends
    costs = StepCosts(spec, "float32")
    short, long = (
        Steps(count=1, tokens=2, sampled=2, attention_pairs=keys, kv_tokens_read=keys)
        for keys in (10, 110)
    )
    assert costs.flops(long) - costs.flops(short) == 100 * 4 * 4 * 32
    assert (token_kv_elements(spec), costs.kv_elements_read(long)) == (128, 110 * 128)
    state_floats = 8 * 16 * 16 + 3 * (2 * 4 * 16 + 8 * 16)
    assert costs.state_bytes_moved(long) == 2 * 2 * 3 * 4 * state_floats


def test_a_latent_is_whole_on_every_rank():
    spec = SHAPES["shape:deepseek-v3"]
    assert [token_kv_elements(spec, size) for size in (1, 8)] == [61 * 576] * 2
