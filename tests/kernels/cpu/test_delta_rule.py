"""The gated delta rule follows its formula, and its states resume a sequence bit for bit."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from kvrelay.kernels.executor import StateShape
from kvrelay.kernels.operations import DeltaWeights
from support.kernels.core_programs import VOCAB, assert_any_batches_give, noise, on_core
from support.kernels.core_steps import Chunk, int32, random_tokens, same_bits

EPS = 1e-3
SHAPES = {
    "odd": StateShape(caches=2, kv_heads=3, group=2, key_dim=11, value_dim=53, taps=4),
    "published": StateShape(caches=1, kv_heads=2, group=1, key_dim=128, value_dim=128, taps=4),
    "one tap": StateShape(caches=1, kv_heads=1, group=3, key_dim=16, value_dim=16, taps=1),
    "long taps": StateShape(caches=1, kv_heads=2, group=1, key_dim=4, value_dim=3, taps=9),
}
ODD = SHAPES["odd"]


def layer(shape, cache, heads=None):
    """A table of qkvz, one of ba, and the weights, for some of the key heads."""
    all_heads, values = shape.kv_heads, shape.group * shape.value_dim
    chosen = slice(heads.start, heads.stop) if heads else slice(None)

    def columns(rows, *widths, seed):
        parts = [noise(rows, all_heads, w, seed=10 * seed + i) for i, w in enumerate(widths)]
        return torch.cat([part[:, chosen].flatten(1) for part in parts], dim=1)

    qkv = shape.key_dim, shape.key_dim, values
    log_decay, time_bias = columns(2, shape.group, seed=10 + cache)
    convolution = columns(shape.taps, *qkv, seed=20 + cache).T.contiguous()
    weights = DeltaWeights(convolution, 2 * log_decay - 3, time_bias, noise(shape.value_dim))
    ba = 3 * columns(VOCAB, shape.group, shape.group, seed=30 + cache)
    return columns(VOCAB, *qkv, values, seed=cache), ba, weights


def model(shape, heads=None, **settings):
    layers = [layer(shape, cache, heads) for cache in range(shape.caches)]
    shape = replace(shape, kv_heads=len(heads or range(shape.kv_heads)))

    def forward(p):
        total, *others = (
            p.ops.delta_rule(p.rows(qkvz), p.rows(ba), 1 + cache, weights, EPS)
            for cache, (qkvz, ba, weights) in enumerate(layers)
        )
        for other in others:
            p.ops.add(other, total)
        return total

    width = shape.kv_heads * shape.group * shape.value_dim
    return on_core(forward, width, bounded=shape, **settings)


def formula(shape, cache, tokens):
    qkvz, ba, w = layer(shape, cache)
    qkv, z = qkvz[tokens].double().tensor_split([len(w.convolution)], dim=1)
    b, a = ba[tokens].double().chunk(2, dim=1)
    padded = F.pad(qkv, (0, 0, shape.taps - 1, 0))
    qkv = F.silu((padded.unfold(0, shape.taps, 1) * w.convolution).sum(-1))
    keys = shape.kv_heads * shape.key_dim
    *qk, v = qkv.tensor_split([keys, 2 * keys], dim=1)
    qk = [x.unflatten(1, (-1, shape.key_dim)).repeat_interleave(shape.group, 1) for x in qk]
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in qk)
    v = v.unflatten(1, (-1, shape.value_dim))
    decay = (-w.log_decay.exp() * F.softplus(a + w.time_bias)).exp()
    state, outputs = q.new_zeros(b.shape[1], shape.key_dim, shape.value_dim), []
    for t in range(len(tokens)):
        state = state * decay[t, :, None, None]
        error = (v[t, :, None] - k[t, :, None] @ state) * b[t, :, None, None].sigmoid()
        state = state + k[t, :, :, None] * error
        outputs.append((q[t, :, None] @ state)[:, 0] * shape.key_dim**-0.5)
    normed = F.rms_norm(torch.stack(outputs), [shape.value_dim], w.norm.double(), EPS)
    return (normed.flatten(1) * F.silu(z)).float()


def packed(steps, blocks, heads=None):
    heads = heads or range(steps.bounded.kv_heads)
    size = replace(steps.bounded, kv_heads=len(heads)).block_bytes
    out = torch.empty(len(blocks), size, dtype=torch.uint8)
    steps.model.bounded.gather_heads(int32(blocks), heads, out)
    return out


def own_block(steps, row=0):
    return int(steps.bounded_tables[row, 1])


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_follows_the_formula(shape):
    tokens = random_tokens(150)
    expected = sum(formula(shape, cache, tokens) for cache in range(shape.caches))
    found = model(shape).hidden(Chunk(0, 0, tokens))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES.values())), ids=SHAPES)
def test_bits_do_not_depend_on_batch_chunks_or_threads(seed, shape):
    prompts = [random_tokens(count, count) for count in (1, 2, 17, 300, 700)]
    alone = model(shape, threads=1)
    expected = [alone.logits(Chunk(0, 0, prompt)) for prompt in prompts]
    mixed = model(shape, threads=(3, 8, 2, 1)[seed], rows=len(prompts), seed=seed)
    assert_any_batches_give(mixed, prompts, expected, seed)


@pytest.mark.parametrize("shape", [ODD, SHAPES["long taps"]], ids=["odd", "long taps"])
def test_a_snapshot_is_the_state_after_its_token_and_outlasts_its_readers(shape):
    tokens, steps = random_tokens(620), model(shape, rows=3)
    # The first tokens, neighbours, both sides of a slice's end, and the last token.
    snapshots = {at: block for block, at in enumerate([0, 1, 42, 43, 335, 336, 619])}
    expected = steps.hidden(Chunk(0, 0, tokens, snapshots=snapshots))
    assert same_bits(expected, model(shape).hidden(Chunk(0, 0, tokens)))
    for at, block in snapshots.items():
        steps.hidden(Chunk(1, 0, tokens[: at + 1]), keep=[])
        state = packed(steps, [own_block(steps, 1)])
        assert torch.equal(packed(steps, [block]), state)
        if rest := tokens[at + 1 :]:
            chunks = Chunk(1, at + 1, rest[:1], block), Chunk(2, at + 1, rest, block)
            found = steps.hidden(*chunks)
            assert same_bits(found, torch.cat([expected[at + 1 : at + 2], expected[at + 1 :]]))
            assert torch.equal(packed(steps, [block]), state)


def test_a_snapshot_may_go_to_the_source_or_the_destination():
    tokens, steps = random_tokens(12), model(ODD)
    expected = steps.hidden(Chunk(0, 0, tokens, snapshots={7: 0, 8: 1, 9: 2}))
    steps.hidden(Chunk(0, 8, tokens[8:10], 0, {8: 0, 9: own_block(steps)}))
    assert torch.equal(packed(steps, [0, own_block(steps)]), packed(steps, [1, 2]))
    assert same_bits(steps.hidden(Chunk(0, 10, tokens[10:])), expected[10:])


def test_a_key_heads_state_is_that_of_a_model_with_only_its_heads():
    tokens, whole, receiver = random_tokens(21), model(ODD), model(ODD, seed=1)
    whole.hidden(Chunk(0, 0, tokens[:20]))
    for heads in range(1), range(1, 3):
        part = model(ODD, heads)
        part.hidden(Chunk(0, 0, tokens[:20]))
        state = packed(part, [own_block(part)])
        assert torch.equal(state, packed(whole, [own_block(whole)], heads))
        receiver.model.bounded.scatter_heads(int32([3]), heads, state)
    found = receiver.hidden(Chunk(0, 20, tokens[20:], source=3))
    assert same_bits(found, whole.hidden(Chunk(0, 20, tokens[20:])))


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("bounded_tables", [[9, 0]], "pool"),
        ("bounded_tables", [[0, -1]], "pool"),
        ("bounded_tables", [[0]], "block table"),
        ("bounded_tables", torch.zeros(0, 2), "row"),
        ("bounded_slots", [-1, 9], "pool"),
        ("bounded_slots", [-2, 0], "pool"),
        ("bounded_slots", [-1], "expected"),
        ("bounded_slots", None, "bounded pool"),
    ],
)
def test_a_bad_batch_is_an_error(field, values, message):
    steps = model(SHAPES["one tap"])
    values = None if values is None else torch.as_tensor(values, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        steps.model.forward(replace(steps.batch([Chunk(0, 5, [5, 6])]), **{field: values}), None)


def test_a_sequences_start_ignores_its_source():
    steps = model(ODD)
    expected = steps.hidden(Chunk(0, 0, [5, 6]))
    for poisoned_or_absent in 0, -1, 10**9:
        assert same_bits(steps.hidden(Chunk(0, 0, [5, 6], poisoned_or_absent)), expected)
