"""The reference sampler against the definition, and the Triton sampler against the reference."""

import math

import pytest
import torch

from kvrelay.kernels.gpu import sampling as triton
from kvrelay.kernels.reference import sampling as reference
from support.kernels.batches import DEVICE, Filters, int32, make_rows

both_forms = pytest.mark.parametrize("form", [reference, triton], ids=["reference", "triton"])
FILTERS = [
    Filters(0),
    Filters(0, top_k=5, top_p=0.5),
    Filters(0.7),
    Filters(2, top_k=1),
    Filters(3, top_k=7),
    Filters(5, top_k=200),
    Filters(1, top_k=10**6),
    Filters(2, top_p=0.3),
    Filters(1, top_p=0.9),
    Filters(2, min_p=0.4),
    Filters(3, top_k=20, top_p=0.4),
    Filters(3, top_k=40, top_p=0.8, min_p=0.6),
]


def random_logits(rows, vocab):
    return 2 * torch.randn((rows, vocab), generator=torch.Generator().manual_seed(vocab))


def sample(form, logits, filters, rows=None):
    rows = int32(range(len(logits)) if rows is None else rows)
    positions = int32([1000 * i for i in range(len(logits))])
    return form.sample(logits.to(DEVICE), rows, positions, make_rows(filters)).tolist()


def test_noise_follows_its_definition():
    def mix32(h):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            h = (h ^ h >> shift) * factor % 2**32
        return h ^ h >> 16

    k = 0xE220A8397B1DCDAF  # SplitMix64's first output from the seed 0
    tokens = [0, 1, 151_935]
    hashes = [mix32((mix32((k ^ t * 0x9E3779B1) % 2**32) + (k >> 32)) % 2**32) for t in tokens]
    expected = [-math.log(-math.log(((h >> 9) + 0.5) / 2**23)) for h in hashes]
    actual = reference.gumbel_noise(0, 1, torch.tensor(tokens))
    assert actual.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        (Filters(), 5),
        (Filters(top_k=2), 3),  # the tie stays
        (Filters(top_p=0.35), 1),
        (Filters(top_p=0.85), 4),
        (Filters(top_k=3, top_p=0.45), 1),  # 0.4 is half of what top-k leaves
        (Filters(min_p=0.3), 4),
    ],
)
def test_reference_draws_from_the_filtered_distribution(filters, kept):
    draws, probabilities = 1000, torch.tensor([0.4, 0.2, 0.2, 0.15, 0.05])
    tokens = sample(reference, probabilities.log().expand(draws, 5), [filters], [0] * draws)
    assert set(tokens) == set(range(kept))
    expected = probabilities[:kept] / probabilities[:kept].sum()
    torch.testing.assert_close(torch.tensor(tokens).bincount() / draws, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("vocab", [97, 4500])
@pytest.mark.parametrize("ties", [False, True])
def test_triton_picks_what_the_reference_picks(vocab, ties):
    # The odd stride leaves some rows aligned and others not. What lies between them must not win.
    padded = random_logits(len(FILTERS), vocab + 3 - vocab % 2).to(DEVICE)
    padded[:, vocab:] = 100
    logits = (padded.round() if ties else padded)[:, :vocab]
    before = logits.clone()
    rows = [*range(len(FILTERS))][::-1]
    assert sample(triton, logits, FILTERS, rows) == sample(reference, logits, FILTERS, rows)
    assert torch.equal(logits, before)


@pytest.mark.parametrize("filters", [Filters(1e4, top_k=3), Filters(1e4, top_p=2.5 / 600)])
def test_exactly_the_tokens_above_the_threshold_are_drawn(filters):
    logits = random_logits(1, 600)
    tokens = sample(triton, logits.repeat(12, 1), [filters], [0] * 12)
    assert set(tokens) == set(logits[0].topk(3).indices.tolist())


def test_full_vocabulary():
    logits = random_logits(1, 151_669)
    filters = [Filters(4, top_k=50, top_p=0.7)]
    assert sample(triton, logits, filters) == sample(reference, logits, filters)


@both_forms
def test_vanishing_parameters_are_greedy(form):
    filters = [Filters(1e-44), Filters(1e-20), Filters(5, top_p=1e-44), Filters(5, top_p=0)]
    filters += [Filters(5, min_p=1), Filters(5, top_k=30, top_p=1e-9), Filters(5)]
    logits = random_logits(len(filters), 300)
    rows = [*range(len(filters) - 1), -1]
    assert sample(form, logits, filters, rows) == logits.argmax(1).tolist()


@both_forms
@pytest.mark.parametrize("filters", [Filters(0), Filters(0.5), Filters(0.5, 5, 0.9, 0.1)], ids=str)
def test_rows_with_few_or_no_finite_logits(form, filters):
    logits = torch.full((5, 2100), -math.inf)
    logits[1] = logits[3, ::2] = math.nan
    logits[2, 2099] = logits[3, 71] = -1e30
    logits[4] = 0
    logits[4, 9] = math.inf
    assert sample(form, logits, [filters], [0] * 5) == [0, 0, 2099, 71, 9]


@pytest.mark.gpu
def test_full_batch():
    filters = FILTERS * 21
    logits = random_logits(len(filters), 151_936).bfloat16().float()
    assert sample(triton, logits, filters) == sample(reference, logits, filters)
