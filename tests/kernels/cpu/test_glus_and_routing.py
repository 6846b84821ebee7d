"""The core joins a gated matrix's halves, and routes tokens, as the reference kernels do."""

import pytest
import torch

from kvrelay.kernels.cpu import build
from kvrelay.kernels.operations import Glu, Routing
from kvrelay.kernels.reference.glu import join_halves
from kvrelay.kernels.reference.matmul import mix_experts, route
from support.kernels.core_matrices import load_program, new_core

GLUS = [Glu(), Glu("gelu"), Glu("clamped", 7.0)]
EXPERTS, TOKENS = 36, 50


@pytest.fixture(scope="module")
def library():
    return build.load_core()


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("glu", GLUS, ids=lambda glu: glu.kind)
def test_a_gated_matrix(glu, library):
    halves = 5 * random(TOKENS, 2 * 21)
    halves[0, :6] = torch.tensor([0, 1e-20, 200, -200, 1e10, -1e10])
    core = new_core(2, library)
    matrix = core.take_matrix(torch.eye(2 * 21), None, glu)
    run = load_program(core, halves, lambda ops, x: ops.gated_linear(x, matrix), 21)
    expected = join_halves(halves.double(), glu).float()
    torch.testing.assert_close(run(range(TOKENS)), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("glu", GLUS, ids=lambda glu: glu.kind)
def test_experts_with_biases(glu, library):
    x, routing = random(TOKENS, EXPERTS), Routing(3, True)
    stacks = random(EXPERTS, 2 * 21, EXPERTS, seed=1), random(EXPERTS, EXPERTS, 21, seed=2) / 20
    biases = random(EXPERTS, 2 * 21, seed=3), random(EXPERTS, EXPERTS, seed=4)
    expected = mix_experts(x, *route(x, routing), *stacks, glu, *biases)
    core = new_core(2, library)
    router = core.take_matrix(torch.eye(EXPERTS), None, None)
    gate_up, down = map(core.take_matrix, stacks, biases, [glu, None])

    def program(ops, rows):
        return ops.mix_experts(rows, ops.route(rows, router, routing), gate_up, down)

    found = load_program(core, x, program, EXPERTS)(range(TOKENS))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def routed(library, logits, routing, vectors=(None, None)):
    """The experts and their routing weights. The logits are the router's bias if they are 1-D."""
    one = logits.dim() == 1
    x = torch.zeros(1, EXPERTS) if one else logits

    def part(index):
        core = new_core(2, library)
        router = core.take_matrix(torch.eye(EXPERTS), logits if one else None, None)
        taken = [None if vector is None else core.take_tensor(vector) for vector in vectors]

        def program(ops, rows):
            return ops.route(rows, router, routing, *taken)[index]

        return load_program(core, x, program, routing.per_token)(range(len(x)))

    return part(0).int(), part(1)


@pytest.mark.parametrize("with_vectors", [False, True], ids=["plain", "bias and scales"])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(4, False),
        Routing(4, True, scale=2.5),
        Routing(4, False, sigmoid=True),
        Routing(5, True, sigmoid=True, groups=4, top_groups=2, scale=2.5),
        Routing(6, False, groups=12, top_groups=2),
        Routing(3, True, sigmoid=True, groups=3, top_groups=3),
    ],
    ids=repr,
)
def test_routing(routing, with_vectors, library):
    logits = random(TOKENS, EXPERTS)
    # With this bias every rank is negative, so a dropped group must not count as 0.
    vectors = (random(EXPERTS, seed=1) / 20 - 2, 1 + random(EXPERTS, seed=2).abs())
    vectors = vectors if with_vectors else (None, None)
    expected = route(logits, routing, None, None, *vectors)
    torch.testing.assert_close(routed(library, logits, routing, vectors), expected)


GROUPED = Routing(5, True, sigmoid=True, groups=12, top_groups=2)


@pytest.mark.parametrize(("logit", "weight"), [(1.0, 0.2), (-1000.0, 0.0)])
def test_ties_go_to_the_first_groups_and_experts(logit, weight, library):
    chosen, weights = routed(library, torch.full((EXPERTS,), logit), GROUPED)
    assert chosen.tolist() == [[0, 1, 2, 3, 4]]
    torch.testing.assert_close(weights, torch.full((1, 5), weight))


@pytest.mark.parametrize("routing", [GROUPED, Routing(5, True)], ids=["groups", "softmax"])
@pytest.mark.parametrize("step", [1, 2])
def test_logits_that_are_nan_still_give_experts_that_exist(routing, step, library):
    logits = random(EXPERTS)
    logits[::step] = torch.nan
    chosen = set(routed(library, logits, routing, (random(EXPERTS), None))[0].flatten().tolist())
    assert len(chosen) == 5 and chosen <= set(range(EXPERTS))
