"""Routing in Triton and in the reference, against the rule worked out for one token at a time."""

import pytest
import torch
from torch.testing import assert_close

from kvrelay.kernels.operations import Routing
from kvrelay.kernels.reference.kernels import ReferenceKernels
from support.kernels.batches import DEVICE, int32
from support.kernels.gpus import operations

GROUPED = Routing(8, True, sigmoid=True, groups=8, top_groups=4, scale=2.5)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def by_the_rule(logits, routing, router_bias, selection_bias, expert_scales):
    logits = logits.double() + (0 if router_bias is None else router_bias)
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(0)
    keys = (scores + (0 if selection_bias is None else selection_bias)).tolist()
    groups = torch.arange(len(keys)).view(routing.groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(keys[expert] for expert in group)[-2:]))
    allowed = sorted(expert for group in groups[: routing.top_groups] for expert in group)
    chosen = sorted(allowed, key=lambda expert: -keys[expert])[: routing.per_token]
    weights = scores[chosen] * routing.scale / (scores[chosen].sum() if routing.normalise else 1)
    return chosen, weights * (1 if expert_scales is None else expert_scales[chosen])


@pytest.mark.parametrize(
    ("tokens", "experts", "routing", "vectors"),
    [
        (70, 6, Routing(3, False), ""),
        (2, 1, Routing(1, False), ""),
        (2, 4, Routing(4, True), "router"),
        (3, 512, Routing(10, True), "scales"),
        (3, 256, GROUPED, "selection"),
        (3, 384, GROUPED._replace(groups=1, top_groups=1), "selection"),
        (3, 160, Routing(6, False, groups=8, top_groups=3, scale=16.0), ""),
        (9, 15, Routing(6, False, True, groups=5, top_groups=2), "router selection scales"),
    ],
    ids=str,
)
def test_routing(tokens, experts, routing, vectors):
    logits = 2 * randn(tokens, experts)
    logits[0] = logits[0].sign() - (0 if routing.sigmoid else 200)  # ties; too little for exp
    given = {"router": randn(experts).half(), "selection": randn(2, experts)[0] / 4 - 1}
    given["scales"] = randn(3, experts)[0]
    extras = [vector if name in vectors else None for name, vector in given.items()]
    chosen, weights = zip(*(by_the_rule(row, routing, *extras) for row in logits), strict=True)
    for ops in (operations(), ReferenceKernels()):
        actual = ops.route(logits, routing, None, *extras)
        assert_close(actual, (int32(chosen), torch.stack(weights).float()), atol=1e-5, rtol=1e-4)


def test_padding_is_routed_like_the_first_token():
    logits = randn(4, 32)
    expected = ReferenceKernels().route(logits[[0, 1, 0, 0]], GROUPED)
    for ops in (operations(), ReferenceKernels()):
        assert_close(ops.route(logits, GROUPED, int32([7, 0, -1, -1])), expected)


@pytest.mark.parametrize("routing", [Routing(3, True), Routing(3, True, True, 3, 1)], ids=str)
def test_any_logits_choose_experts_that_exist_and_differ(routing):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=DEVICE)[:, None].repeat(1, 9)
    for bias in (None, logits[0]):
        assert operations().route(logits, routing, None, None, bias)[0].tolist() == [[0, 1, 2]] * 3


def test_sigmoids_that_are_all_zero_give_weights_of_zero():
    for ops in (operations(), ReferenceKernels()):
        assert not ops.route(randn(1, 32) - 200, GROUPED)[1].any()
