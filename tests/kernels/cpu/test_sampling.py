"""The core's sampler against a plain reading of `SamplingRows`."""

import itertools
import math

import numpy as np
import pytest
import torch

from kvrelay.kernels.interface import SamplingRows
from support.kernels.core_steps import Stepper, int32
from support.models.checkpoints import tiny_checkpoint

NAN, INF = math.nan, math.inf
KEY = -0x1234_5678_9ABC_DEF0


@pytest.fixture(scope="module")
def model():
    return Stepper(tiny_checkpoint("llama"), threads=2).model


def one_row(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Row 1 has these settings, and row 0 is greedy."""
    return SamplingRows(
        torch.tensor([0.0, temperature]),
        int32([0, top_k]),
        torch.tensor([1.0, top_p]),
        torch.tensor([0.0, min_p]),
        torch.tensor([0, KEY]),
    )


def draws(model, logits, count, *settings, **named):
    """Samples of one row of logits at positions 0 to count - 1."""
    rows = torch.as_tensor(logits, dtype=torch.float32).expand(count, -1)
    params = one_row(*settings, **named)
    return model.sample(rows, int32([1] * count), int32(range(count)), params).tolist()


def noise(position, vocab):
    def mix32(h):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            h = (h ^ (h >> shift)) * np.uint32(factor)
        return h

    k = (KEY + position * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        k = (k ^ (k >> shift)) * factor % 2**64
    h = mix32(np.arange(vocab, dtype=np.uint32) * np.uint32(0x9E3779B1) ^ np.uint32(k % 2**32))
    h = mix32(h + np.uint32(k >> 32))
    return -np.log(-np.log(((h >> 9) + 0.5) / 2**23))


def filtered(logits, temperature, top_k, top_p, min_p):
    """logit / temperature in float64, with -inf for each token that is dropped."""
    x = (logits / np.float32(temperature)).astype(np.float64)
    if 0 < top_k < len(x):
        x[x < np.sort(x)[-top_k]] = -INF
    if top_p < 1:
        ranked = np.sort(x)[::-1]
        mass = np.cumsum(np.exp(ranked - ranked[0]))
        x[x < ranked[np.searchsorted(mass, top_p * mass[-1])]] = -INF
    x[np.exp(x - x.max()) < min_p] = -INF
    return x


@pytest.mark.parametrize("vocab", [1, 7, 389, 20_001])
@pytest.mark.parametrize("tied", [False, True])
def test_matches_the_definition(model, vocab, tied):
    chance = np.random.default_rng(vocab)
    noises = np.stack([noise(position, vocab) for position in range(12)])
    for settings in itertools.product((0.3, 1.0, 9.0), (0, 1, 5, 300), (1, 0.93, 0.31), (0, 0.07)):
        logits = chance.normal(0, 3, vocab).astype(np.float32)
        logits = logits.round() if tied else logits
        logits[1:][chance.random(vocab - 1) < 0.2] = -INF
        expected = (filtered(logits, *settings) + noises).argmax(1).tolist()
        assert draws(model, logits, len(noises), *settings) == expected, settings


@pytest.mark.parametrize(
    "settings", [(1.0, 0, 1, 0), (0.6, 0, 1, 0), (1.0, 4, 1, 0), (2.0, 0, 0.7, 0), (1.0, 0, 1, 0.3)]
)
def test_frequencies_follow_the_probabilities(model, settings):
    logits = np.array([0.5, 2.0, -1.0, 1.0, -INF, 0.0, -0.0, 1.5, -2.5], dtype=np.float32)
    count = 40_000
    expected = torch.tensor(filtered(logits, *settings)).softmax(0)
    found = torch.tensor(draws(model, logits, count, *settings)).bincount(minlength=9) / count
    assert ((found - expected).abs() <= 4 * (expected / count).sqrt()).all()


def test_greedy_takes_the_first_largest(model):
    for first in (0, 255, 256, 1000, 1998):
        logits = torch.zeros(2000)
        logits[[first, 1999]] = 1
        assert draws(model, logits, 1, temperature=0.0) == [first]


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (1e-6, 1e-30, 2e-38, 1e-45)),
        *({"top_p": value} for value in (0.0, 1e-45, 1e-9)),
        {"top_k": 1},
        {"min_p": 1.0},
    ],
)
def test_vanishing_settings_are_greedy(model, settings):
    assert set(draws(model, [9.0, NAN, 9.5, -INF, 9.4], 50, **settings)) == {2}


@pytest.mark.parametrize("settings", [(0.0,), (1.0,), (0.7, 2, 0.5, 0.1), (INF,)])
@pytest.mark.parametrize(
    ("logits", "allowed"),
    [
        ([NAN] * 3, {0, 1, 2}),
        ([-INF] * 3, {0, 1, 2}),
        ([NAN, -INF, NAN], {0, 1, 2}),
        ([NAN, -INF, -3e38], {2}),
        ([0.0, INF, NAN], {1}),
    ],
)
def test_rows_that_are_not_finite_give_a_valid_token(model, logits, allowed, settings):
    assert set(draws(model, logits, 20, *settings)) <= allowed


def test_rows_may_be_strided_padded_and_mixed(model):
    wide = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    wide[:, 40:] = 99
    before = wide.clone()
    found = model.sample(wide[:, :40], int32([1, 0, -1, 1]), int32([0, 0, 0, 5]), one_row(5.0))
    assert found[0] == draws(model, wide[0, :40], 1, 5.0)[0]
    assert found[1] == wide[1, :40].argmax()
    assert 0 <= found[2] < 40
    assert found[3] == draws(model, wide[3, :40], 6, 5.0)[5]
    assert torch.equal(wide, before)


def test_a_row_outside_the_parameters_is_an_error(model):
    with pytest.raises(ValueError, match="row"):
        model.sample(torch.zeros(1, 4), int32([2]), int32([0]), one_row())
