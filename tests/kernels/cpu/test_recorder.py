"""The core runs any sequence of operations as the eager executor does, and refuses a wrong one."""

import random
from dataclasses import replace

import pytest
import torch

from kvrelay.common.models.rope import Rope
from kvrelay.common.models.rope_table import rope_table
from kvrelay.kernels.cpu.build import load_core
from kvrelay.kernels.cpu.executor import CpuExecutor
from kvrelay.kernels.eager import EagerExecutor
from kvrelay.kernels.executor import PoolShape
from kvrelay.kernels.operations import DeltaWeights, Glu, Routing
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import Entry, make_batch

VOCAB, HIDDEN, HEAD_DIM, TOKENS = 50, 24, 6, 20
POOL = PoolShape(caches=3, kv_heads=2, head_dim=HEAD_DIM, block_size=4, dtype=torch.float32)
TABLES = torch.arange(10, dtype=torch.int32).view(2, 5)


class Twice:
    """The `Ranks` of two ranks that hold the same."""

    def sum(self, x):
        return x.mul_(2)  # in place, as NCCL sums


def on_core(ranks=None, pool=POOL):
    return CpuExecutor(load_core(), 2, pool, VOCAB, torch.float32, ranks)


def eager(ranks=None):
    cpu = torch.device("cpu")
    return EagerExecutor(ReferenceKernels(), cpu, POOL, VOCAB, torch.float32, ranks)


def random_model(executor, seed):
    """Blocks of any kind and width, that read and add to any earlier result."""
    dice, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def matrix(*shape, glu=None):
        values = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        bias = torch.randn(shape[0], generator=generator) if len(shape) == 2 else None
        return executor.take_matrix(values, bias, glu)

    def vector(length):
        return executor.take_tensor(1 + torch.rand(length, generator=generator))

    def attention(cache):
        width, window = HEAD_DIM * dice.choice([2, 4, 10]), dice.choice([0, 3])
        rope = executor.take_tensor(rope_table(Rope(dice.choice([10, 1e4])), HEAD_DIM, TOKENS))
        qkv, out = matrix(width + 4 * HEAD_DIM, HIDDEN), matrix(HIDDEN, width)
        norms = dice.choice([(None, None), (vector(HEAD_DIM), vector(HEAD_DIM))])
        gains, earlier = dice.choice([None, vector(width)]), dice.randint(0, cache)

        def run(ops, x, into):
            queries = ops.write_kv(ops.linear(x, qkv), cache, rope, *norms, 1e-5)
            attended = ops.attend(
                queries if gains is None else ops.norm(queries, gains, 1), cache, 0
            )
            return ops.linear(ops.attend(attended, earlier, window), out, into)

        return run

    def mlp():
        width = dice.choice([HIDDEN, 37])
        gate_up, down = matrix(2 * width, HIDDEN, glu=Glu()), matrix(HIDDEN, width)
        return lambda ops, x, into: ops.linear(ops.gated_linear(x, gate_up), down, into)

    def experts():
        count, per_token, width = dice.randint(3, 6), dice.randint(1, 3), dice.choice([9, 40])
        router = executor.take_matrix(torch.randn(count, HIDDEN, generator=generator), None, None)
        stacks = matrix(count, 2 * width, HIDDEN, glu=Glu()), matrix(count, HIDDEN, width)
        normalise = dice.random() < 0.5
        return lambda ops, x, into: ops.mix_experts(
            x, ops.route(x, router, Routing(per_token, normalise)), *stacks, into
        )

    blocks = []
    for cache in range(POOL.caches):
        blocks += [attention(cache), *(dice.choice([mlp, experts])() for _ in range(2))]
    norms = [vector(HIDDEN) for _ in blocks]
    table = executor.take_matrix(torch.randn(VOCAB, HIDDEN, generator=generator), None, None)

    def forward(ops):
        choices, results = random.Random(seed), [ops.embed(table, 0)]
        for block, norm in zip(blocks, norms, strict=True):
            x, into = ops.norm(choices.choice(results), norm, 1e-5), choices.choice(results)
            match choices.randrange(3):
                case 0:
                    block(ops, x, into)
                case 1:
                    results.append(ops.all_reduce(block(ops, x, None)))
                case 2:
                    results.append(block(ops, x, None))
                    ops.add(results[-1], into)
                    ops.all_reduce(results[-1])
        for result in results[1:]:
            ops.add(result, into=results[0])
        return results[0]

    executor.set_forward(forward, table)
    executor.allocate_pool(TABLES.numel())
    return executor


@pytest.mark.parametrize("seed", range(24))
def test_any_program_gives_what_it_gives_eagerly(seed):
    ranks = Twice() if seed % 2 else None
    models = [random_model(make(ranks), seed) for make in (on_core, eager)]
    steps = [([Entry(0, 0, 9)], []), ([Entry(0, 9, 8), Entry(1, 0, 5)], [2, 7, 12])]
    for entries, keep in [*steps, ([Entry(1, 5, 1), Entry(0, 17, 1)], None)]:
        tokens = random.Random(seed).choices(range(VOCAB), k=sum(e[2] for e in entries))
        batch = make_batch(entries, 0, TABLES, POOL.block_size, tokens, device="cpu")
        keep = None if keep is None else torch.tensor(keep, dtype=torch.int32)
        found, expected = (model.forward(batch, keep) for model in models)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_layers_share_their_activations(monkeypatch):
    def widths_taken(layers):
        core, taken = on_core(), []
        take = core._take_rows
        monkeypatch.setattr(core, "_take_rows", lambda width: taken.append(width) or take(width))
        table = core.take_matrix(torch.ones(VOCAB, HIDDEN), None, None)
        up = core.take_matrix(torch.ones(80, HIDDEN), None, Glu())
        down = core.take_matrix(torch.ones(HIDDEN, 40), None, None)

        def forward(ops):
            x = ops.embed(table, 0)
            for _ in range(layers):
                ops.linear(ops.gated_linear(x, up), down, into=x)
            return x

        core.set_forward(forward, table)
        return taken

    assert widths_taken(1) == widths_taken(9) == [HIDDEN, 40]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ops, x, w: ops.linear(x, w["narrow"]),
        lambda ops, x, w: ops.linear(x, w["wide"], into=ops.linear(x, w["square"])),
        lambda ops, x, w: ops.linear(x, w["square"], into=x),
        lambda ops, x, w: ops.gated_linear(x, w["square"]),
        lambda ops, x, w: ops.norm(x, w["rope"], 1e-5),
        lambda ops, x, w: ops.attend(x, 1, 0),
        lambda ops, x, w: ops.write_kv(x, 0, w["rope"], None, None, 0),
        lambda ops, x, w: [
            ops.write_kv(qkv, 0, w["rope"], None, None, 0) for qkv in [ops.linear(x, w["wide"])] * 2
        ],
        lambda ops, x, w: ops.route(x, w["square"], Routing(HIDDEN + 1, True)),
        lambda ops, x, w: ops.route(x, w["square"], Routing(2, True, groups=5)),
        lambda ops, x, w: ops.route(x, w["square"], Routing(7, True, groups=4)),
        lambda ops, x, w: ops.gate(x, ops.linear(x, w["wide"]), "sigmoid"),
        lambda ops, x, w: ops.scale(x, w["rope"]),
        lambda ops, x, w: ops.head_linear(x, w["square"]),
        lambda ops, x, w: ops.rotate_queries(x, 0, torch.ones(TOKENS, HEAD_DIM + 2), None, 0),
        lambda ops, x, w: ops.attend(x, 0, 0, sinks=torch.ones(3)),
        lambda ops, x, w: ops.write_latent(x, x, 0, w["rope"], w["rope"], 0, interleaved=True),
        lambda ops, x, w: ops.delta_rule(x, x, 1, DeltaWeights(*[w["rope"]] * 4), 0),
        lambda ops, x, w: ops.mix_experts(
            x, ops.route(x, w["square"], Routing(2, True)), w["gate_up"], w["down"]
        ),
    ],
)
def test_a_program_that_would_run_out_of_bounds_is_refused_at_load(mistake):
    core = on_core(pool=replace(POOL, caches=1))
    shapes = {"square": (HIDDEN, HIDDEN), "narrow": (HIDDEN, 8), "wide": (36, HIDDEN)}
    shapes |= {"gate_up": (3, 16, HIDDEN), "down": (3, HIDDEN, 8)}
    w = {
        k: core.take_matrix(torch.ones(s), None, Glu() if k == "gate_up" else None)
        for k, s in shapes.items()
    }
    w["rope"] = core.take_tensor(torch.ones(TOKENS, HEAD_DIM))

    def forward(ops):
        x = ops.embed(w["square"], 0)
        with pytest.raises(AssertionError):
            mistake(ops, x, w)
        return x

    core.set_forward(forward, w["square"])
