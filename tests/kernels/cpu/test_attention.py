"""Each form of attention follows its formula, with the same bits however the work is divided."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import functional as F

from kvrelay.kernels.executor import PoolShape
from support.kernels.core_programs import VOCAB, assert_any_batches_give, noise, on_core
from support.kernels.core_steps import Chunk, int32, random_tokens, same_bits

EPS, POSITIONS = 1e-3, 1024
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Form:
    """One layer. It is in the bounded pool if it has a window."""

    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    dtype: torch.dtype = torch.float32
    window: int = 0
    scale: float | None = None
    sinks: bool = False
    v_norm: bool = False
    keys_as_values: bool = False
    shared: bool = False  # the result is that of a second layer, which reads the first's cache
    latent: bool = False
    interleaved: bool = False

    @property
    def value_dim(self):
        return self.head_dim - self.rope_dim * self.latent

    def pool(self, block_size):
        sizes = {"kv_heads": self.kv_heads, "head_dim": self.head_dim, "block_size": block_size}
        return PoolShape(
            caches=2, **sizes, dtype=self.dtype, latent_rank=self.value_dim * self.latent
        )


FORMS = {
    "partial RoPE in heads of 256": Form(4, 2, 256, 64),
    "keys as values in heads of 512": Form(
        2, 1, 512, 512, scale=0.05, v_norm=True, keys_as_values=True
    ),
    "sinks and a window": Form(6, 2, 22, 22, window=128, sinks=True),
    "sinks over several spans": Form(3, 3, 6, 2, torch.float16, sinks=True),
    "a shared window": Form(6, 3, 10, 6, torch.bfloat16, window=300, v_norm=True, shared=True),
    "a window of one": Form(2, 1, 8, 8, window=1, keys_as_values=True),
    "scaled FP8": Form(4, 2, 24, 24, FP8, window=40),
    "published latent": Form(2, 1, 576, 64, scale=0.03, latent=True, interleaved=True),
    "odd latent": Form(5, 1, 46, 6, latent=True),
    "latent with many heads": Form(100, 1, 10, 4, torch.bfloat16, latent=True, interleaved=True),
    "float16 latent": Form(3, 1, 38, 18, torch.float16, latent=True),
    "scaled FP8 latent": Form(3, 1, 42, 8, FP8, latent=True),
}


class Layer:
    def __init__(self, form):
        self.form, dim = form, form.head_dim
        self.q, self.later_q = (noise(VOCAB, form.heads * dim, seed=s) for s in (1, 2))
        self.k, self.v = (noise(VOCAB, form.kv_heads * dim, seed=s) for s in (3, 4))
        self.q_norm, self.k_norm = (1 + noise(form.value_dim, seed=s) / 4 for s in (5, 6))
        self.angles = noise(POSITIONS, form.rope_dim // 2)
        self.rope = torch.cat([self.angles.cos(), self.angles.sin()], dim=1)
        self.sinks = 3 + 4 * noise(form.heads) if form.sinks else None
        # Small enough that some keys reach FP8's limit.
        self.scales = torch.tensor([0.006, 0.3]) if form.dtype == FP8 else None

    def forward(self, p):
        form, ops, scales = self.form, p.ops, {"kv_scales": self.scales}
        cache = 2 if form.window else 1  # the second of its pool
        if form.latent:
            queries = ops.write_latent(
                p.rows(self.q), p.rows(self.k), cache, self.rope, self.k_norm, EPS,
                interleaved=form.interleaved, **scales,
            )  # fmt: skip
        else:
            qkv = torch.cat([self.q, self.k, self.v][: 3 - form.keys_as_values], dim=1)
            queries = ops.write_kv(
                p.rows(qkv), cache, self.rope, self.q_norm, self.k_norm, EPS,
                v_norm=form.v_norm, keys_as_values=form.keys_as_values, **scales,
            )  # fmt: skip
        if form.shared:
            queries = ops.rotate_queries(p.rows(self.later_q), cache, self.rope, self.q_norm, EPS)
        return ops.attend(queries, cache, form.window, scale=form.scale, sinks=self.sinks, **scales)

    def on_core(self, block_size=16, **settings):
        pools = [self.form.pool(block_size)]
        if self.form.window:
            other = {"kv_heads": 1, "head_dim": 4, "dtype": torch.float32}
            pools.insert(0, replace(pools[0], caches=1, **other))
        return on_core(self.forward, self.form.heads * self.form.value_dim, *pools, **settings)

    def rotate(self, x):
        form, out = self.form, x.clone()
        pairs = torch.arange(form.rope_dim) + form.value_dim * form.latent
        first, second = pairs.view(-1, 2).T if form.interleaved else pairs.view(2, -1)
        turned = torch.complex(x[..., first], x[..., second])
        turned = turned * torch.exp(1j * self.angles[: len(x), None])
        out[..., first], out[..., second] = turned.real, turned.imag
        return out

    def stored(self, x, which):
        if self.scales is None:
            return x.to(self.form.dtype).float()
        return (x / self.scales[which]).clamp(-448, 448).to(FP8).float() * self.scales[which]

    def formula(self, tokens):
        form, dim = self.form, self.form.value_dim
        tables = self.later_q if form.shared else self.q, self.k, self.v
        q, k, v = (table[tokens].unflatten(1, (-1, form.head_dim)) for table in tables)
        if form.latent:
            k[..., :dim] = F.rms_norm(k[..., :dim], [dim], self.k_norm, EPS)
            k = self.stored(self.rotate(k), 0)
            v = k[..., :dim]
        else:
            v = k if form.keys_as_values else v
            v = self.stored(F.rms_norm(v, [dim], None, EPS) if form.v_norm else v, 1)
            k = self.stored(self.rotate(F.rms_norm(k, [dim], self.k_norm, EPS)), 0)
            q = F.rms_norm(q, [dim], self.q_norm, EPS)
        k, v = (x.repeat_interleave(form.heads // form.kv_heads, 1) for x in (k, v))
        scale = form.scale or form.head_dim**-0.5
        scores = torch.einsum("qhd,khd->hqk", self.rotate(q), k) * scale
        behind = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
        scores.masked_fill_((behind < 0) | (behind >= (form.window or POSITIONS)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if form.sinks:
            total = torch.logaddexp(total, self.sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v).flatten(1)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_follows_the_formula(form):
    layer, tokens = Layer(form), random_tokens(310 if form.heads < 50 else 70)
    errors = (layer.on_core().hidden(Chunk(0, 0, tokens)) - layer.formula(tokens)).abs()
    # In a narrow type, a last bit may tip one key's rounding.
    assert (errors.max() if form.dtype == torch.float32 else errors.mean()) < 2e-5


@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS.values())), ids=FORMS)
def test_bits_do_not_depend_on_batch_chunks_threads_or_blocks(seed, form):
    layer = Layer(form)
    prompts = [random_tokens(n, n) for n in (1, 17, 600 if form.head_dim < 100 else 280)]
    alone = layer.on_core(threads=1)
    expected = [alone.logits(Chunk(0, 0, prompt)) for prompt in prompts]
    block_size, threads = (4, 64, 1, 32, 2)[seed % 5], (2, 3, 8)[seed % 3]
    mixed = layer.on_core(block_size, threads=threads, rows=len(prompts), seed=seed)
    assert_any_batches_give(mixed, prompts, expected, seed)


@pytest.mark.parametrize("block_size", [1, 16, 64])
def test_entries_behind_a_window_are_neither_read_nor_refused(block_size):
    tokens, steps = random_tokens(700), Layer(FORMS["a shared window"]).on_core(block_size)
    expected, table = steps.hidden(Chunk(0, 0, tokens)), steps.bounded_tables[0]
    for start, end in [(603, 699), (699, 700)]:
        first = (start - 299) // block_size
        table[:first] = 2**30
        assert same_bits(steps.hidden(Chunk(0, start, tokens[start:end])), expected[start:end])
    table[first] = 2**30
    with pytest.raises(ValueError, match="pool"):
        steps.hidden(Chunk(0, 699, tokens[699:]))


@pytest.mark.parametrize("name", ["odd latent", "scaled FP8 latent", "a shared window"])
def test_blocks_carry_a_sequence_to_another_model(name):
    layer, tokens = Layer(FORMS[name]), random_tokens(71)
    sender, receiver, bounded = layer.on_core(8), layer.on_core(8, seed=1), bool(layer.form.window)
    sender.hidden(Chunk(0, 0, tokens[:70]), keep=[])
    sent, received = (
        (steps.bounded_tables if bounded else steps.tables)[0, :9] for steps in (sender, receiver)
    )
    size = replace(layer.form.pool(8), kv_heads=1).block_bytes
    for head in range(layer.form.kv_heads):
        # The row after them shows a copy that is too long.
        heads, packed = range(head, head + 1), torch.full((10, size), 7, dtype=torch.uint8)
        sender.model.gather_heads(sent, heads, packed[:9], bounded)
        receiver.model.scatter_heads(received, heads, packed[:9], bounded)
        assert packed[9].eq(7).all()
    last = Chunk(0, 70, tokens[70:])
    assert same_bits(receiver.hidden(last), sender.hidden(last))


def test_each_kind_of_pool_has_its_own_layout():
    names = ["partial RoPE in heads of 256", "sinks and a window", "scaled FP8", "odd latent"]
    assert len({Layer(FORMS[name]).on_core().model.kv_layout for name in names}) == len(names)


def test_a_model_with_one_pool_refuses_another():
    model = Layer(FORMS["odd latent"]).on_core().model
    with pytest.raises(ValueError, match="no bounded pool"):
        model.allocate_pool(4, 4)
    with pytest.raises(ValueError, match="no bounded pool"):
        model.gather_heads(int32([0]), range(1), torch.empty(0), bounded=True)
