"""On the CPU core, drafts change no token and no bit of a logprob."""

import json

import pytest

from cluster.test_cache_kinds import KINDS
from cluster.test_exactness import PROMPTS, SAMPLING, engine
from kvrelay.common.protocol.request import Sampling
from kvrelay.proxy.backend import Prompt
from support.cluster import Cluster
from support.models.checkpoints import TOKENIZER_SIZE, tiny_checkpoint

long = pytest.mark.long
FAMILIES = {"paged": "llama", **KINDS}
SEEDED = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
REQUESTS = (
    ({}, 1),
    (SEEDED, 3),
    ({"repetition_penalty": 1.1, "frequency_penalty": 0.02, "logit_bias": {9: 1.0}}, 1),
    ({**SEEDED, "presence_penalty": 0.5, "stop_token_ids": tuple(range(40)), "min_tokens": 9}, 2),
    ({"grammar": "start: /[a-z ]{70}/"}, 1),
    ({**SEEDED, "grammar": "start: /([a-z]+ ){30}/"}, 2),
)


def speculative_config(method, drafter="llama", **keys):
    """Tiny models are too quick for drafts to pay, so every step gets them."""
    if method == "draft_model":
        keys["model"] = str(tiny_checkpoint(drafter))
    return json.dumps({"method": method, "num_speculative_tokens": 4, "adaptive": False} | keys)


def answers(local, requests=REQUESTS):
    """For each choice, every token with the logprobs of the whole vocabulary, and its finish."""
    runs = [
        local.run([Prompt(prompt, Sampling(max_tokens=45, logprobs=TOKENIZER_SIZE, **fields), n)])
        for prompt, (fields, n) in zip(PROMPTS, requests, strict=False)
    ]
    found = {}
    for number, run in enumerate(runs):
        while deltas := run.read():
            for delta in deltas:
                seen = found.setdefault((number, delta.index), [])
                seen += zip(delta.tokens, delta.logprobs, strict=True)
                seen += filter(None, [delta.finish])
        run.close()
    return found


def assert_some_drafts_were_accepted_and_some_rejected(stats):
    assert 0 < sum(stats.accepted_tokens) < stats.draft_tokens


@pytest.fixture(scope="module", params=FAMILIES)
def plain(request):
    with engine(FAMILIES[request.param], threads=1) as local:
        return FAMILIES[request.param], answers(local)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_the_same_bits_with_every_sampling_feature(plain, method):
    family, expected = plain
    with engine(family, threads=1, speculative_config=speculative_config(method, family)) as local:
        assert answers(local) == expected
        assert_some_drafts_were_accepted_and_some_rejected(local.stats)
        if method == "draft_model":  # it is the model, and errs only where a grammar steps in
            before = local.stats
            answers(local, REQUESTS[:4])
            accepted = sum(local.stats.accepted_tokens) - sum(before.accepted_tokens)
            assert accepted == local.stats.draft_tokens - before.draft_tokens > 100


def test_the_same_bits_under_preemption_with_another_model_as_the_drafter(plain):
    family, expected = plain
    config = speculative_config("draft_model", "qwen3", quantization="int8")
    with engine(family, threads=1, num_blocks=16, speculative_config=config) as local:
        assert answers(local) == expected
        assert_some_drafts_were_accepted_and_some_rejected(local.stats)
        assert local.stats.preemptions > 0


@long
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_the_same_bits_when_drafts_follow_the_load(plain, method):
    family, expected = plain
    config = speculative_config(method, adaptive=True)
    with engine(family, threads=1, speculative_config=config) as local:
        assert answers(local) == answers(local) == expected


@long
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_same_answers_through_a_cluster_with_tensor_parallelism(kind, method):
    def served(*flags):
        model = tiny_checkpoint(FAMILIES[kind])
        with Cluster(model, "--tensor-parallel-size", 2, *flags) as cluster:
            seeded = {**SAMPLING, "seed": 7, "n": 2, "stop": ["the"], "logprobs": 3}
            replies = [cluster.complete(PROMPTS, **fields) for fields in (seeded, {"logprobs": 3})]
            cluster.wait_clean()
            return [
                (r["choices"], r["usage"]["completion_tokens"]) for r in replies
            ], cluster.describe()

    drafted, state = served("--speculative-config", speculative_config(method, FAMILIES[kind]))
    assert drafted == served()[0]
    assert state["speculation"]["accepted_tokens"] > 0
