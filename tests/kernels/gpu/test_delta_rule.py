"""The delta rule's kernels against the reference and transformers, on pools full of NaN."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.gpu import delta_rule, launch
from kvrelay.kernels.operations import DeltaWeights
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import DEVICE, DTYPES, PADDING, Entry, state_batch
from support.kernels.gpus import operations

EPS = 1e-3
REFERENCE = ReferenceKernels()
SMALL = StateShape(caches=1, kv_heads=1, group=1, key_dim=8, value_dim=8, taps=4)
ODD = StateShape(caches=1, kv_heads=2, group=2, key_dim=6, value_dim=20, taps=4)


class Layer(NamedTuple):
    shape: StateShape
    weights: DeltaWeights[Tensor]
    qkvz: Tensor
    ba: Tensor

    def pool(self, blocks):
        sizes = (blocks, self.shape.kv_heads, self.shape.head_floats)
        return torch.full(sizes, torch.nan, device=DEVICE)

    def run(self, ops, states, entries, tables, snapshots=None, tokens=None):
        """tokens: the rows of the inputs. By default, a token's is its position."""
        batch = state_batch(entries, tables, snapshots)
        tokens = batch.positions if tokens is None else tokens
        inputs = (self.qkvz[tokens], self.ba[tokens], self.weights, EPS)
        return ops.delta_rule(*inputs, states, self.shape, batch)


def make_layer(shape, tokens, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)

    def randn(*sizes):
        return torch.randn(sizes, generator=generator).to(DEVICE)

    heads = shape.kv_heads * shape.group
    channels = 2 * shape.kv_heads * shape.key_dim + heads * shape.value_dim
    vectors = (randn(heads) - 1, randn(heads), randn(shape.value_dim))
    qkvz, ba = randn(tokens, channels + heads * shape.value_dim), 2 * randn(tokens, 2 * heads)
    weights = DeltaWeights(randn(channels, shape.taps), *vectors)
    return Layer(shape, weights, qkvz.to(dtype), ba.to(dtype))


def assert_same_bits(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_the_reference_gives_what_transformers_gives():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    layer, states = make_layer(ODD, 11), torch.zeros((1, 2, ODD.head_floats), device=DEVICE)
    weights, (b, a) = layer.weights, layer.ba[None].chunk(2, 2)
    qkv, z = layer.qkvz.split((104, 80), 1)
    qkv = functional.conv1d(functional.pad(qkv.T, (3, 0)), weights.convolution[:, None], groups=104)
    q, k, v = functional.silu(qkv.T).split((12, 12, 80), 1)
    read, matrices = modeling.torch_recurrent_gated_delta_rule(
        q.view(1, 11, 2, 6),
        k.view(1, 11, 2, 6),
        v.view(1, 11, 4, 20),
        g=-weights.log_decay.exp() * functional.softplus(a + weights.time_bias),
        beta=b.sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    expected = functional.rms_norm(read, (20,), weights.norm, EPS).view(11, 80) * functional.silu(z)
    parts = [layer.run(REFERENCE, states, [Entry(0, *run)], [[0, 0]]) for run in ((0, 2), (2, 9))]
    assert_close(torch.cat(parts), expected)
    assert_close(states[0, :, :240].flatten(), matrices.flatten())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (ODD, DTYPES[-1]),
        (replace(SMALL, key_dim=16, group=3, taps=2), torch.float32),
        pytest.param(
            replace(ODD, key_dim=128, value_dim=128), torch.float32, marks=pytest.mark.long
        ),
    ],
    ids=["odd", "two taps", "real"],
)
def test_a_mixed_batch(shape, dtype, monkeypatch):
    monkeypatch.setattr(delta_rule, "_ENTRIES_AT_ONCE", 2)
    layer, outputs, pools = make_layer(shape, 16, dtype), [], []
    tables = [[0, 0], [1, 4], [7, 5], [2, 2]]
    entries = [Entry(3, 5, 1), PADDING, Entry(1, 5, 4), Entry(2, 0, 2), Entry(-1, 0, 0)]
    before = layer.pool(9)  # blocks 7 and 8 stay NaN
    before[:3] = torch.randn(before[:3].shape, generator=torch.Generator().manual_seed(1))
    for ops in (operations(), REFERENCE):
        pools.append(before.clone())
        tokens = torch.arange(8)
        outputs.append(layer.run(ops, pools[-1], entries, tables, {3: 3, 7: 6}, tokens))
    assert_close(*outputs, **({"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {}))
    assert_close(*pools, equal_nan=True)
    assert not outputs[0][1].any()
    assert_same_bits(pools[0][[0, 1, 7, 8]], before[[0, 1, 7, 8]])


def test_bits_depend_neither_on_chunks_nor_on_snapshots():
    layer, ops = make_layer(SMALL, 9), operations()
    states = layer.pool(6)
    whole = layer.run(ops, states, [Entry(0, 0, 9)], [[0, 0]], {0: 1, 4: 2, 8: 3})
    runs = ((0, 1), (1, 2), (3, 1), (4, 5))
    parts = [layer.run(ops, states, [Entry(0, *run)], [[4, 4]]) for run in runs]
    assert torch.equal(torch.cat(parts), whole)
    for block in (3, 4):
        assert torch.equal(states[block], states[0])
    for start, snapshot in ((1, 1), (5, 2)):
        resumed = layer.run(ops, states, [Entry(0, start, 9 - start)], [[snapshot, 5]])
        assert torch.equal(resumed, whole[start:])
        assert torch.equal(states[5], states[0])


@pytest.mark.long
def test_many_short_entries_may_leave_a_snapshot_after_every_token():
    """As a verify does. There are more entries than programs take at once."""
    layer, ops, count = make_layer(SMALL, 64), operations(), 36
    entries = [Entry(row, 1 + row, 2 + row % 5) for row in range(count)]
    tokens = [(row, start + i) for row, start, length in entries for i in range(length)]
    tables = [[row, row] for row in range(count)]
    states = torch.randn_like(layer.pool(count + len(tokens)))
    stepped = states.clone()
    layer.run(ops, states, entries, tables, {i: count + i for i in range(len(tokens))})
    for step in range(6):
        decodes = [Entry(row, start + step, 1) for row, start, length in entries if step < length]
        layer.run(ops, stepped, decodes, tables)
        for row, position, _ in decodes:
            assert torch.equal(states[count + tokens.index((row, position))], stepped[row])
    assert torch.equal(states[:count], stepped[:count])


def test_a_slow_heads_decay_is_accurate():
    """Its softplus is near 1e-7, which log(1 + y) in float32 would round to 0 or to twice that."""
    layer = make_layer(SMALL, 3)
    layer.weights.log_decay.fill_(15)
    layer.weights.time_bias.fill_(-16)
    layer.ba[:, 1] = torch.tensor([0, -1, 0.5])
    pools = [layer.pool(1), layer.pool(1)]
    for ops, states in zip((operations(), REFERENCE), pools, strict=True):
        layer.run(ops, states, [Entry(0, 0, 3)], [[0, 0]])
    assert_close(*pools)


def test_no_launch_both_reads_and_writes_the_convolutions_inputs():
    """A GPU runs a launch's programs at once, so only its end can order a read before a write."""
    layer, matrix = make_layer(SMALL, 8), SMALL.key_dim * SMALL.value_dim
    states = torch.ones_like(layer.pool(2))
    expected_states = states.clone()
    step = ([Entry(0, 3, 2)], [[0, 0]], {0: 1})
    expected = layer.run(REFERENCE, expected_states, *step)
    real = launch.launch

    def ruin_once_read(kernel, *args, **kwargs):
        real(kernel, *args, **kwargs)
        if "inputs" in kernel.fn.__name__:
            assert (states == 1).all()
            states[..., matrix:] = torch.nan

    with mock.patch.object(launch, "launch", ruin_once_read):
        assert_close(layer.run(operations(), states, *step), expected)
    assert_close(states, expected_states)


@pytest.mark.gpu
def test_a_full_size_batch_repeats_bit_for_bit():
    """The interpreter runs programs one by one, so only a GPU can show a race."""
    layer = make_layer(replace(ODD, kv_heads=16, key_dim=128, value_dim=128), 600, torch.bfloat16)
    entries = [Entry(row, 1 + row, 1 + row % 4) for row in range(60)] + [Entry(60, 7, 500)]
    step = (entries, [[row, row] for row in range(61)], {1: 61, 400: 62})
    before = torch.randn_like(layer.pool(63))
    states, expected_states, ops = before.clone(), before.clone(), operations()
    first = layer.run(ops, states, *step)
    assert_close(first, layer.run(REFERENCE, expected_states, *step), atol=2e-2, rtol=2e-2)
    assert_close(states, expected_states, atol=1e-4, rtol=1e-4)
    for _ in range(100):
        again = before.clone()
        assert torch.equal(layer.run(ops, again, *step), first)
        assert torch.equal(again, states)
