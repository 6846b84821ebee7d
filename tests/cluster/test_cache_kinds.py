"""Recurrent, windowed and latent models through whole clusters: right, and exact."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.parallel_sizes import arrange, assert_hand_over_matches_transformers, size_flags
from cluster.test_against_transformers import assert_greedy_matches
from cluster.test_exactness import PROMPTS, SAMPLING, answers, engine
from cluster.test_failover import outputs
from support.cluster import Cluster, until
from support.models.checkpoints import NEWER_FAMILIES, tiny_checkpoint

long = pytest.mark.long
KINDS = {"recurrent": "qwen3_5_moe", "windowed": "gemma4", "latent": "deepseek_v3"}
# Of a prompt of 150 tokens: one state, or the blocks of 16 that a window of 24 touches.
BOUNDED_BLOCKS = {"recurrent": 1, "windowed": 3, "latent": 0}


@pytest.fixture(scope="module", params=KINDS)
def alone(request):
    family = KINDS[request.param]
    with engine(family, threads=1, enable_prefix_caching=False) as local:
        return family, [answers(local, [prompt])[0][0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2, "max_num_batched_tokens": 7},
        pytest.param({"threads": 3}, marks=long),
        pytest.param({"block_size": 2}, marks=long),
    ],
    ids=str,
)
def test_the_same_bits_in_any_batch_and_chunk_and_from_the_cache(alone, options):
    family, expected = alone
    with engine(family, **options) as local:
        cold, cold_hits = answers(local, PROMPTS)
        warm, warm_hits = answers(local, PROMPTS)
    assert cold_hits[-1] == 0 and warm_hits[-1] >= 112
    assert cold == warm == expected


def test_the_same_bits_with_several_choices_and_under_preemption(alone):
    family, expected = alone
    with engine(family, threads=1) as local:
        roomy, _ = answers(local, PROMPTS[-2:], n=3)
        assert local.stats.preemptions == 0
    assert roomy[::3] == expected[-2:]
    with engine(family, num_blocks=20, threads=1) as local:
        assert answers(local, PROMPTS[-2:], n=3)[0] == roomy
        assert local.stats.preemptions > 0


def test_every_choice_has_the_logits_of_the_first(alone):
    family, _ = alone
    with engine(family, threads=1) as local:
        (first, *others), _ = answers(local, PROMPTS[-1:], n=3, top_k=1)
    assert others == [first, first]


@pytest.mark.parametrize(
    "kind", ["recurrent", pytest.param("windowed", marks=long), pytest.param("latent", marks=long)]
)
def test_unequal_parallel_sizes_in_both_directions(kind, text):
    with Cluster(tiny_checkpoint(KINDS[kind]), "--dtype", "float32", *size_flags(2, 1)) as cluster:
        for sizes in ((2, 1), (1, 2)):
            arrange(cluster, *sizes)
            assert_hand_over_matches_transformers(cluster, text(150), BOUNDED_BLOCKS[kind])
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        body = {"model": cluster.model, "messages": [{"role": "user", "content": [image]}]}
        refusal = cluster.http.post("/v1/chat/completions", json=body)
        assert refusal.status_code == 400 and "image" in refusal.json()["error"]["message"]


@long
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_that_share_kv_heads(kind, text):
    with Cluster(tiny_checkpoint(KINDS[kind]), "--dtype", "float32", *size_flags(4, 2)) as cluster:
        for sizes in ((4, 2), (2, 4)):
            arrange(cluster, *sizes)
            assert_hand_over_matches_transformers(cluster, text(150), BOUNDED_BLOCKS[kind])


@long
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_same_bits_after_a_worker_is_killed(alone, gates, role):
    family, expected = alone
    fields = {**SAMPLING, "seed": 7, "logprobs": 0, "n": 2}
    flags = ["--worker-timeout", 4, "--prefill-max-num-batched-tokens", 17]
    with Cluster(tiny_checkpoint(family), *flags, env=gates.env) as cluster:
        (victim,) = cluster.workers(role)
        with ThreadPoolExecutor() as threads, gates.holding("step", [victim]):
            events = threads.submit(list, cluster.stream(PROMPTS[-1], **fields))
            until(lambda: cluster.total("running", role), "the request")
            os.kill(victim["pid"], signal.SIGKILL)
        choices = [choice for event in events.result() for choice in event["choices"]]
        logprobs = [p for c in choices if not c["index"] for p in c["logprobs"]["token_logprobs"]]
        assert logprobs == [scores.logprob for _, scores in expected[-1]]
        until(lambda: victim["id"] not in [w["id"] for w in cluster.workers()], "the loss to show")
        cluster.wait_ready(2)
        assert outputs(events.result()) == outputs(cluster.stream(PROMPTS[-1], **fields))
        cluster.wait_clean()


@long
@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_each_family_gives_the_logprobs_of_transformers(family, kernels, text):
    flags = ["--dtype", "float32", "--kernels", kernels, "--prefill-max-num-batched-tokens", 37]
    with Cluster(tiny_checkpoint(family), *flags, env={"TRITON_INTERPRET": "1"}) as cluster:
        assert_greedy_matches(cluster, text(60), 24 if kernels == "cpu" else 6)
        assert cluster.total("tokens_prefilled", "decode") == 0
