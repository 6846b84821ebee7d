"""Real clusters of unequal parallel sizes, dense and with experts. 4 ranks share 2 KV heads."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from cluster.parallel_sizes import (
    arrange,
    assert_hand_over_matches_transformers,
    living,
    pids,
    size_flags,
)
from support.cluster import Cluster, until
from support.models.checkpoints import tiny_checkpoint

# The dense model at 2 and 1 is in test_lost_ranks.py, which has that cluster anyway.
# test_cache_kinds.py has experts at those sizes.
CLUSTERS = [
    ("llama", 2, 4),
    pytest.param(("qwen3_moe", 2, 1), marks=pytest.mark.long),
    pytest.param(("qwen3_moe", 2, 4), marks=pytest.mark.long),
]


@pytest.fixture(scope="module", params=CLUSTERS, ids=lambda p: "-".join(map(str, p)))
def cluster(request):
    family, *sizes = request.param
    with Cluster(tiny_checkpoint(family), *size_flags(*sizes)) as cluster:
        cluster.sizes = sizes
        yield cluster
        everyone = [pid for worker in cluster.workers() for pid in pids(worker)]
        assert "Traceback" not in cluster.command.output
    until(lambda: not living(everyone), "every rank to end with the launcher", 20)


def test_logprobs_are_those_of_transformers_in_both_directions(cluster, text):
    for sizes in (cluster.sizes, cluster.sizes[::-1]):
        arrange(cluster, *sizes)
        assert_hand_over_matches_transformers(cluster, text(150))


def test_an_answer_is_the_same_bits_alone_and_in_a_batch(cluster, text):
    def answer(prompt, salt):
        fields = {"temperature": 1, "seed": 3, "logprobs": 0, "cache_salt": salt}
        choice = cluster.complete(prompt, 8, **fields)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    prompts = [text(length) for length in (3, 16, 41, 90)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        together = list(threads.map(answer, prompts, ["together"] * len(prompts)))
    assert together == [answer(prompt, "alone") for prompt in prompts]


def test_choices_that_share_a_partial_block_each_get_it_on_every_rank(cluster, text):
    prompt = text(21)
    alone = cluster.complete(prompt, 8, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"]
    for choice in cluster.complete(prompt, 8, logprobs=0, n=3, temperature=1, top_k=1)["choices"]:
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(alone, abs=1e-3)


def test_prompt_logprobs_are_those_of_transformers(cluster, text):
    prompt = text(50)
    scores = cluster.complete(prompt, 1, logprobs=0, echo=True)["choices"][0]["logprobs"]
    model = AutoModelForCausalLM.from_pretrained(cluster.model, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = logprobs[range(49), prompt[1:]].tolist()
    assert scores["token_logprobs"][1:50] == pytest.approx(expected, abs=0.01)


def test_no_rank_listens_off_loopback_or_loads_what_it_does_not_need(cluster):
    for worker in cluster.workers():
        for pid in pids(worker):
            process = psutil.Process(pid)
            assert {end.laddr.ip for end in process.net_connections()} == {"127.0.0.1"}
            libraries = " ".join(library.path for library in process.memory_maps())
            assert ("llguidance" in libraries) == (pid == worker["pid"])
            assert "tokenizers" not in libraries or pid == worker["pid"]
