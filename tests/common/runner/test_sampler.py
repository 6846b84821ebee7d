"""Every sampling feature against a plain oracle, on a model whose logits are a table."""

import math
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.engine.step import PromptScoring
from kvrelay.common.protocol.request import Sampling
from kvrelay.common.runner import penalties
from kvrelay.common.runner.load import load_model
from kvrelay.common.runner.logprobs import LOWEST_LOGPROB, SCORING_SLICE_TOKENS
from kvrelay.common.runner.rows import noise_key
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.kernels.reference.sampling import sample as reference_sample
from support.models.driving import (
    GREEDY,
    Driver,
    Seq,
    TableModel,
    config_for,
    described_model,
    mask_of,
    prompt_of,
    run_plan,
)

VOCAB, LIMIT = 48, 43
MODEL = described_model(VOCAB, LIMIT)
TABLE = 2 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
TABLE[:, LIMIT:] += 9  # padding ids would win every time
TABLE[:, 30] += 3  # a favourite, for penalties and bans to push down

FEATURES = {
    "bias": {"logit_bias": {30: -100.0, 7: 2.5, 11: 1.5, LIMIT: 100.0}},
    "repetition": {"repetition_penalty": 1.8},
    "reward": {"repetition_penalty": 0.4},
    "frequency": {"frequency_penalty": 0.3},
    "presence": {"presence_penalty": 1.7},
    "min_tokens": {"min_tokens": 12, "stop_token_ids": (30, 2, 30)},
    "all": {
        "logit_bias": {30: 4.0, 5: -1.0, 9: 3.0},
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.6,
        "presence_penalty": -0.8,
        "min_tokens": 5,
        "stop_token_ids": (30,),
        "logprobs": 2,
    },
}


def oracle(prompt, sampling, length, allowed=range(LIMIT)):
    output = []
    for _ in range(length):
        scores = {}
        for token in allowed:
            x = TABLE[(prompt + output)[-1], token].item() + sampling.logit_bias.get(token, 0)
            if token in prompt + output:
                x = x / sampling.repetition_penalty if x > 0 else x * sampling.repetition_penalty
            x -= sampling.frequency_penalty * output.count(token)
            x -= sampling.presence_penalty * (token in output)
            if len(output) >= sampling.min_tokens or token not in sampling.stop_token_ids:
                scores[token] = x
        output.append(max(scores, key=scores.get))
    return output


def seq_with(features, row=0, length=6):
    return Seq(prompt_of(length, seed=row, limit=VOCAB), replace(GREEDY, **features), row)


@pytest.fixture
def drive(closing):
    def drive(table=TABLE, sample=reference_sample, model=MODEL, **settings):
        config = config_for(model, **{"num_blocks": 1024, **settings})
        return Driver(closing(ModelRunner(TableModel(table, sample), config)))

    return drive


@pytest.fixture(params=["cpu", "reference"])
def sample(request):
    return (
        load_model(config_for(MODEL), "cpu").sample if request.param == "cpu" else reference_sample
    )


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_follows_the_oracle_and_spares_its_neighbour(drive, feature):
    plain, seq = seq_with({}, row=4), seq_with(FEATURES[feature], row=9)
    drive().generate([plain, seq], 30)
    assert seq.output == oracle(seq.prompt, seq.sampling, 30) != oracle(seq.prompt, GREEDY, 30)
    assert plain.output == oracle(plain.prompt, GREEDY, 30)


@pytest.mark.parametrize("slice_tokens", [penalties.SLICE_TOKENS, 70])
def test_all_features_share_a_batch_of_chunks_and_decodes(drive, monkeypatch, slice_tokens):
    monkeypatch.setattr(penalties, "SLICE_TOKENS", slice_tokens)
    seqs = [seq_with(f, row=14 - 2 * i, length=1 + 4 * i) for i, f in enumerate(FEATURES.values())]
    drive().generate(seqs, 25, chunk=3)
    assert [seq.output for seq in seqs] == [oracle(s.prompt, s.sampling, 25) for s in seqs]


@pytest.mark.parametrize("min_tokens", [0, 1, 2, 7])
def test_a_stop_token_comes_exactly_when_min_tokens_allows(drive, min_tokens):
    table = TABLE.clone()
    table[:, 2] = 50
    seq = seq_with({"min_tokens": min_tokens, "stop_token_ids": (2,)})
    assert drive(table).generate([seq], 9)[0].index(2) == min_tokens


@pytest.mark.parametrize("cut", [1, 4, 17])
def test_penalties_are_rebuilt_for_a_resumed_sequence(drive, cut):
    seq = seq_with(FEATURES["all"])
    whole = oracle(seq.prompt, seq.sampling, 30)
    seq.output = whole[:cut]
    assert drive().generate([seq], 30, chunk=4) == [whole]


@pytest.mark.parametrize("features", [{}, {"presence_penalty": 0.5}, FEATURES["all"]])
def test_a_reused_row_keeps_nothing_of_its_last_sequence(drive, features):
    driver = drive()
    noisy = {**FEATURES["all"], "min_tokens": 99, "temperature": 5.0, "top_k": 9, "seed": 1}
    driver.generate([seq_with(noisy, length=40)], 30)
    longer, successor = seq_with(FEATURES["all"], row=1, length=70), seq_with(features, length=2)
    driver.generate([longer, successor], 20)
    assert successor.output == oracle(successor.prompt, successor.sampling, 20)


@pytest.mark.parametrize("features", [{}, {**FEATURES["all"], "grammar": "any"}])
def test_a_mask_binds_its_own_sample_only(drive, features):
    allowed = [0, 7, 8, 9, 23, 30, 42]
    free, bound = seq_with({}), seq_with(features, row=1)
    bound.mask = mask_of([*allowed, LIMIT], VOCAB) + b"\xff\xff"
    drive().generate([free, bound], 20)
    assert bound.output == oracle(bound.prompt, bound.sampling, 20, allowed)
    assert free.output == oracle(free.prompt, GREEDY, 20)


def test_a_grammar_that_must_end_overrides_min_tokens(drive, sample):
    features = {"min_tokens": 9, "stop_token_ids": (2,), "top_p": 0.5, "grammar": "any"}
    seqs = [seq_with({**features, "temperature": t}, i) for i, t in enumerate([0.0, 1e-5, 1.0])]
    for seq in seqs:
        seq.mask = mask_of([2], VOCAB)
    assert drive(sample=sample).generate(seqs, 1) == [[2]] * 3


@pytest.mark.parametrize(
    "features",
    [{"temperature": 1e-5}, {"temperature": 1.0, "top_p": 1e-300}, {"temperature": 9, "min_p": 1}],
)
def test_vanishing_randomness_is_greedy(drive, sample, features):
    seq = seq_with(features)
    assert drive(sample=sample).generate([seq], 20) == [oracle(seq.prompt, GREEDY, 20)]


@pytest.mark.parametrize("temperature", [0.0, 1e-5, 1e300])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_values_keep_logits_numbers_and_bans_in_force(drive, sample, temperature, sign):
    def checked(logits, rows, positions, params):
        if temperature:
            scaled = logits / params.temperature[rows.long(), None]
            assert not scaled.isnan().any() and scaled.max(1).values.isfinite().all()
        assert not logits.isnan().any()
        return sample(logits, rows, positions, params)

    table = TABLE.clone()
    table[:, ::3] = 0
    extremes = {
        "temperature": temperature,
        "top_p": 0.9,
        "top_k": LIMIT + 1,
        "repetition_penalty": 1e300**sign,
        "frequency_penalty": sign * 1e300,
        "presence_penalty": -sign * 1e300,
        "logit_bias": {4: 1e300, 5: -1e300},
        "min_tokens": 99,
        "stop_token_ids": (4,),
    }
    seq = seq_with(extremes, length=60)
    seq.mask = mask_of([4, 5, 6, 7], VOCAB)
    assert set(drive(table, checked).generate([seq], 12)[0]) <= {5, 6, 7}


def test_padding_ids_are_neither_sampled_nor_reported(drive, sample):
    seq = seq_with({"temperature": 3.0, "logprobs": VOCAB})
    drive(sample=sample).generate([seq], 50)
    assert max(seq.output) < LIMIT
    assert all(sorted(entry.top_ids) == list(range(LIMIT)) for entry in seq.logprobs)


def test_logprobs_are_finite_whatever_the_logits(drive):
    table = torch.full_like(TABLE, -math.inf)
    table[:, 6] = 1
    table[6] = math.nan
    seq = Seq([1], replace(GREEDY, logprobs=3, temperature=1.0, top_k=1))
    drive(table).generate([seq], 2)
    assert seq.logprobs[0].top_logprobs == [0, LOWEST_LOGPROB, LOWEST_LOGPROB]
    assert {seq.logprobs[1].logprob, *seq.logprobs[1].top_logprobs} == {LOWEST_LOGPROB}


@pytest.mark.parametrize("threads", [1, 2])
def test_logprobs_and_their_ties_do_not_depend_on_the_batch(drive, threads):
    vocab = 40_003  # past the size at which torch shares one row's sum between threads
    table = torch.randn(16, vocab, generator=torch.Generator().manual_seed(1)).mul(2).round()
    table = table.clamp(max=5)  # hundreds of tokens tie for first place

    def report(alternatives):
        driver = drive(table, model=described_model(vocab, vocab))
        seqs = [Seq([i], replace(GREEDY, logprobs=n), row=i) for i, n in alternatives.items()]
        driver.generate(seqs, 1)
        return {seq.row: seq.logprobs for seq in seqs}

    wanted = {0: 40, 1: 0, 2: 5, 3: 20, 4: 1, 5: 700, 6: 5}
    torch.set_num_threads(1)
    alone = {row: report({row: count})[row] for row, count in wanted.items()}
    torch.set_num_threads(threads)
    assert report(wanted) == alone
    assert [len(entries[0].top_ids) for entries in alone.values()] == list(wanted.values())


def test_tied_alternatives_start_with_the_greedy_token(drive):
    table = TABLE.clone()
    table[:, [33, 8, 21]] = 30
    seq = seq_with({"logprobs": 2})
    assert drive(table).generate([seq], 1) == [[8]]
    assert seq.logprobs[0].top_ids == [8, 21]


def test_a_long_prompt_is_scored_in_slices(drive):
    driver, seq = drive(max_model_len=1024, max_step_tokens=1024), seq_with({}, length=1000)
    plan, _ = driver.plan([seq])
    plan.scorings = [PromptScoring(0, seq.prompt[1:], 1)]
    (scores,) = run_plan(driver.runner, plan).scores
    expected = TABLE.log_softmax(1)[seq.prompt[:-1], seq.prompt[1:]]
    assert [entry.logprob for entry in scores] == expected.tolist()
    assert driver.runner.model.most_logit_rows == SCORING_SLICE_TOKENS


def test_neighbouring_seeds_and_choices_get_unrelated_keys():
    seeds = [*range(-32, 32), 2**63 - 1, -(2**63)]
    keys = [noise_key(seed, choice) for seed in seeds for choice in range(16)]
    assert len(set(keys)) == len(keys)
    for distance in (1, 16):
        pairs = zip(keys, keys[distance:], strict=False)
        flips = [((a ^ b) % 2**64).bit_count() for a, b in pairs]
        assert min(flips) > 12 and 31 < sum(flips) / len(flips) < 33


def exact_distribution(logits, sampling):
    weights = {token: math.exp(x / sampling.temperature) for token, x in enumerate(logits)}
    ranked = sorted(weights, key=weights.get, reverse=True)[: sampling.top_k or None]
    needed, kept = sampling.top_p * sum(weights[token] for token in ranked), []
    for token in ranked:
        if sum(weights[other] for other in kept) < needed:
            kept.append(token)
    kept = [token for token in kept if weights[token] >= sampling.min_p * weights[ranked[0]]]
    return {token: weights[token] / sum(weights[other] for other in kept) for token in kept}


@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 1.4},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 14, "top_p": 0.9, "min_p": 0.27},
    ],
    ids=lambda filters: "+".join(filters),
)
def test_frequencies_match_the_exact_distribution(drive, sample, filters):
    logits = torch.linspace(0, -4, VOCAB)[torch.arange(VOCAB) * 11 % VOCAB]
    driver = drive(logits.expand(VOCAB, -1), sample, max_rows=64)
    seqs = [
        Seq([0], Sampling(max_tokens=64, seed=row // 4, **filters), row, choice=row % 4)
        for row in range(64)
    ]
    outputs = driver.generate(seqs, 64)
    assert len({tuple(output) for output in outputs}) == 64
    counts = Counter(token for output in outputs for token in output)
    exact = exact_distribution(logits[:LIMIT].tolist(), seqs[0].sampling)
    assert set(counts) == set(exact)
    chi_squared = sum((counts[t] - 4096 * p) ** 2 / (4096 * p) for t, p in exact.items())
    freedom = len(exact) - 1
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)
