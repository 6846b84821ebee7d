"""Steps that verify drafts, against successive decodes on the same runner."""

import pytest
import torch
from msgspec.structs import replace

from kvrelay.common.runner import penalties
from kvrelay.common.runner.build import build_runner
from kvrelay.common.runner.load import load_model
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.common.runner.warm_up import warm_up
from kvrelay.decode_node.graphs import StepGraphs
from support.kernels.interpreter import dot_treats_rows_alike  # noqa: F401
from support.models.driving import (
    GREEDY,
    Driver,
    Seq,
    TableModel,
    config_for,
    described_model,
    fill_pool_with_nan,
    mask_of,
    prompt_of,
    run_plan,
    tiny_model,
    two_layer_shape,
)

pytest.importorskip("triton")
from kvrelay.kernels.gpu import launch

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="needs TRITON_INTERPRET=1")

KINDS = ["paged", "latent", "windowed", "recurrent"]
FAVOURITES = (7, 9, 11)
RANDOM = replace(GREEDY, temperature=0.9, top_k=20, top_p=0.9, seed=3, logprobs=2)
# Each penalty, and the end of `min_tokens`, changes which favourite comes next.
FEATURED = replace(
    RANDOM,
    logit_bias=dict(zip(FAVOURITES, (60.0, 40.0, 39.0), strict=True)),
    repetition_penalty=1.1,
    frequency_penalty=6.0,
    presence_penalty=2.0,
    stop_token_ids=FAVOURITES[:1],
    min_tokens=3,
)
MASKED = replace(RANDOM, grammar="any", frequency_penalty=1.0)
SAMPLINGS = [FEATURED, MASKED, replace(GREEDY, logprobs=0), replace(RANDOM, logprobs=None)]
# A sequence's drafts in successive steps: how many, and how many of them are right.
ROUNDS = [(3, 1), (2, 2), (0, 0), (4, 0), (5, 4), (1, 0), (5, 5)]
MOST_DRAFTS = 5
TABLE = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))


def config_of(kind, **settings):
    model = tiny_model() if kind == "paged" else two_layer_shape(kind)
    if kind in ("windowed", "recurrent"):
        settings["num_bounded_blocks"] = 64
    sizes = {"max_rows": 4, "max_step_tokens": 32, "num_blocks": 64, "max_model_len": 64}
    return config_for(model, max_drafts=MOST_DRAFTS, **sizes | settings)


def mask_at(seq, position):
    return mask_of(range(3 * position, 3 * position + 3), 512) if seq.sampling.grammar else None


def prefilled(runner, samplings, device):
    fill_pool_with_nan(runner, device)
    driver = Driver(runner, device=device)
    seqs = [Seq(prompt_of(6 - i, i), sampling, 3 - i) for i, sampling in enumerate(samplings)]
    driver.generate(seqs, 1)
    return driver, seqs


def assert_drafts_change_nothing(runner, samplings, rounds, device="cpu"):
    """Sequence i starts at round i, so that a step mixes decodes and verifies of every outcome.

    The last step has only decodes. They read what rejected drafts left behind, if anything does.
    """
    driver, expected = prefilled(runner, samplings, device)
    length = 2 + sum(1 + right for _, right in rounds)
    for _ in range(length - 1):
        driver.verify({seq: [] for seq in expected}, mask_at)

    driver, seqs = prefilled(runner, samplings, device)
    for step in range(len(rounds)):
        drafts = {}
        for i, (seq, known) in enumerate(zip(seqs, expected, strict=True)):
            count, right = rounds[(step + i) % len(rounds)]
            coming = known.output[len(seq.output) :]
            # Wrong drafts are favourites, whose penalties would show if they were remembered.
            wrong = [token for token in FAVOURITES if token != coming[right]]
            drafts[seq] = coming[:right] + (wrong * count)[: count - right]
        driver.verify(drafts, mask_at)
    driver.verify({seq: [] for seq in seqs}, mask_at)
    assert [seq.output for seq in seqs] == [seq.output for seq in expected]
    assert [seq.logprobs for seq in seqs] == [seq.logprobs for seq in expected]
    assert set(seqs[0].output[:3]) == set(FAVOURITES[1:]) and seqs[0].output[3] == FAVOURITES[0]


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_core_verifies_bit_for_bit(closing, kind):
    runner = closing(build_runner(config_of(kind, kernels="cpu")))
    assert_drafts_change_nothing(runner, SAMPLINGS, ROUNDS)


@interpreted
@pytest.mark.long
@pytest.mark.usefixtures("dot_treats_rows_alike")
@pytest.mark.parametrize("graphs", [None, StepGraphs])
@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_triton_verifies_bit_for_bit(cuda, closing, kind, graphs):
    config = config_of(kind, dtype="float32", deterministic=True, max_step_tokens=16)
    runner = closing(ModelRunner(load_model(config, "triton"), config, graphs))
    assert_drafts_change_nothing(runner, SAMPLINGS[:2], ROUNDS[:3])
    assert [graph.replays for graph in cuda.graphs[:1]] == ([5] if graphs else [])


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_deterministic_gpu_verifies_bit_for_bit(closing, kind, enforce_eager):
    config = config_of(
        kind, device="cuda:0", kernels="triton", gpu_memory_utilization=0.2,
        deterministic=True, enforce_eager=enforce_eager,
    )  # fmt: skip
    runner = closing(build_runner(config, StepGraphs))
    assert_drafts_change_nothing(runner, SAMPLINGS, ROUNDS, "cuda:0")


def table_runner(closing, graphs=None, model=None, **settings):
    torch.set_num_threads(1)
    config = config_for(described_model(512, 512), **{"max_drafts": MOST_DRAFTS} | settings)
    return closing(ModelRunner(model or TableModel(TABLE), config, graphs)), config


@pytest.mark.parametrize("slice_tokens", [1, 20])
def test_a_verifys_penalties_may_be_cut_into_slices(closing, monkeypatch, slice_tokens):
    monkeypatch.setattr(penalties, "SLICE_TOKENS", slice_tokens)
    assert_drafts_change_nothing(table_runner(closing)[0], SAMPLINGS, ROUNDS)


def counting_model():
    return TableModel(torch.eye(512).roll(1, 1), lambda logits, *_: logits.argmax(1).int())


@pytest.mark.parametrize("graphs", [None, StepGraphs])
def test_samples_are_numbered_by_kind_and_only_a_verify_feeds_no_token(cuda, closing, graphs):
    runner, _ = table_runner(closing, graphs, counting_model(), max_rows=4, max_step_tokens=16)
    driver = Driver(runner)
    decode, verify, chunk = Seq([10], row=2), Seq([20], row=0), Seq([30, 40], row=1)
    run_plan(runner, driver.plan([decode, verify])[0])
    verify.output = [21, 50, 60]
    plan, _ = driver.plan([decode, verify, chunk])
    plan.num_verifies, plan.sampled_chunks = 1, [2]
    assert run_plan(runner, plan).tokens == [12, 22, 51, 61, 41]
    assert run_plan(runner, driver.plan([decode, verify, chunk])[0]).tokens == [13, 22, 42]
    assert [graph.replays for graph in cuda.graphs[:1]] == ([1] if graphs else [])


@pytest.mark.parametrize(
    ("settings", "samples"),
    [
        ({"max_rows": 4}, 24),
        ({"max_rows": 4, "max_drafts": 0}, 4),
        ({"max_rows": 4, "max_step_tokens": 7}, 7),
        ({"max_rows": 4, "max_model_len": 3}, 12),
        ({"max_rows": 100, "max_step_tokens": 600}, 512),
    ],
)
def test_the_warm_up_processes_as_many_logits_as_any_step(closing, monkeypatch, settings, samples):
    """The pool gets the memory that the warm-up leaves."""
    runner, config = table_runner(closing, model=counting_model(), **settings)
    sample, seen = runner.sample, []

    def note(plan, masks):
        future = sample(plan, masks)
        result = future.result()
        seen.append((len(result.tokens), len(result.logprobs), len(masks)))
        return future

    monkeypatch.setattr(runner, "sample", note)
    warm_up(runner, config, [config.max_rows], [], deep=False)
    assert max(seen) == (samples,) * 3
