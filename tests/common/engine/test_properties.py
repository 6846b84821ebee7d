"""Random arrivals, cancels, delays and faults: answers stay the same and nothing leaks."""

import random

import pytest

from support.fake_device import BLOCK, FakeLinks, undisturbed
from support.fake_drafters import RandomDrafts
from support.simulation import MODEL, STEP_TIMES, Simulation, recurrent_model, windowed_model

ROLES = ("prefill", "decode", "colocated")
SEEDS = [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 20)) for seed in range(60)]


def random_cluster(seed, cache="paged", drafts=None):
    rng = random.Random(seed)
    node = {
        "blocks": rng.choice([12, 20, 60]),
        "caching": rng.random() < 0.8,
        "policy": rng.choice(["fcfs", "priority"]),
        "max_num_seqs": rng.choice([1, 3, 8]),
        "max_num_batched_tokens": rng.choice([2, BLOCK + 1, 32]),
        "long_prefill_token_threshold": rng.choice([0, 3]),
        "step_times": rng.choice([None, STEP_TIMES]),
        "target_gap_s": rng.choice([0.0, None, 0.001, 0.02]),
    }
    roles = ["prefill"] * rng.randint(1, 2) + ["decode"] * rng.randint(1, 2)
    roles += ["colocated"] * (rng.random() < 0.2)
    disaggregate = rng.choice(["always", "auto"])
    model = MODEL
    if cache != "paged":
        model = (
            recurrent_model() if cache == "recurrent" else windowed_model(rng.choice([3, 8, 13]))
        )
        least = model.spec.pools.retention.least_blocks(node["blocks"] * BLOCK, BLOCK)
        node["bounded_blocks"] = least + rng.choice([0, 4, 40])
    if drafts:
        node |= {"drafts": drafts, "max_num_batched_tokens": rng.choice([BLOCK + 1, 32])}
    return Simulation(
        *roles,
        model=model,
        seed=seed,
        node=node,
        disaggregate=disaggregate,
        local_prefill_tokens=6,
        max_tries=99,
    )


def submit_random(sim, stems, lengths):
    rng, room = sim.random, sim.cluster.workers.max_model_len
    prompt = rng.choice(stems)[: rng.randrange(30)] + sim.text(rng.randint(1, 15))
    return sim.submit_batch(
        [prompt, *(sim.text(len(prompt)) for _ in range(rng.choice([0, 0, 0, 0, 0, 3])))],
        min(rng.choice(lengths), room - len(prompt)),
        n=rng.choice([1, 1, 1, 2, 5]),
        priority=rng.randrange(3),
        salt=rng.choice([None, None, "a"]),
        seed=rng.randrange(3),
        stop_token_ids=tuple(range(rng.choice([0, 150]))),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        grammar=rng.choice([None, None, None, "a", "bb"]),
    )


def disturb(sim):
    node = sim.random.choice(sim.nodes)
    handle = sim.cluster.workers.by_peer.get(node.peer)
    fault = sim.random.choice(["kill", "freeze", "drain", "role", "link"])
    if fault in ("kill", "drain"):
        getattr(node, fault)()
        sim.add(node.worker.role)
    elif fault == "freeze" and handle is not None:
        handle.silent_s = 99  # the proxy drops it at the next tick, although it is alive
        sim.cluster.tick(0)
    elif fault == "role" and handle is not None:
        sim.cluster.set_role(handle, sim.random.choice(ROLES))
    elif node.links.open:
        node.links.close(sim.random.choice(list(node.links.open)), "broken")


def drive(sim, requests, fault_rate, lengths=(0, 1, 2, 9, 40), pauses=(0, 5, 60)):
    """Returns the choices that were cut short on purpose."""
    rng, stems, cut = sim.random, [sim.text(30) for _ in range(3)], set()
    for _ in range(requests):
        submit_random(sim, stems, lengths)
        for _ in range(rng.choice(pauses)):
            sim.step()
        request = rng.choice(sim.requests[-4:]).read()
        if rng.random() < 0.2:
            request.hang_up()
            cut.update((request, n) for n in range(len(request.outputs)))
        elif rng.random() < 0.2:
            choice = rng.randrange(request.prompt.n)
            request.generation.stop(choice)
            cut.add((request, choice))
        if rng.random() < 0.3:  # masks that are due by now are late
            sim.now_s += 1
        if rng.random() < fault_rate:
            disturb(sim)
        if fault_rate:
            sim.tick()
    return cut


def assert_answers(sim, cut):
    for request in sim.requests:
        assert request.error is None
        for choice, output in enumerate(request.outputs):
            place, number = divmod(choice, request.prompt.n)
            whole = undisturbed(request.prompts[place], number, sim.retention)
            assert output == (whole[: len(output)] if (request, choice) in cut else whole)
            if output and not place and request.prompt.sampling.prompt_logprobs is not None:
                assert [-s.logprob for s in request.report.logprobs] == request.prompt.tokens[1:]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic(seed, monkeypatch):
    monkeypatch.setattr(FakeLinks, "max_blocks", (3, 16)[seed % 2])
    sim = random_cluster(seed)
    cut = drive(sim, 40, fault_rate=0)
    sim.assert_clean()
    assert_answers(sim, cut)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_and_faults(seed, monkeypatch):
    monkeypatch.setattr(FakeLinks, "max_blocks", (3, 16)[seed % 2])
    sim = random_cluster(seed)
    cut = drive(sim, 40, fault_rate=0.25)
    sim.wait(5)
    sim.assert_clean()
    assert_answers(sim, cut)


@pytest.mark.parametrize("cache", ["windowed", "recurrent"])
@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_random_traffic_with_a_bounded_pool(seeds, cache):
    for seed in seeds:
        print("seed", seed)
        sim = random_cluster(seed, cache)
        cut = drive(sim, 40, fault_rate=0.25 * (seed % 2))
        sim.wait(5 * (seed % 2))
        sim.assert_clean()
        assert_answers(sim, cut)


@pytest.mark.parametrize("cache", ["paged", "windowed", "recurrent"])
@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_random_traffic_with_drafts_that_are_accepted_and_rejected(seeds, cache):
    drafted = accepted = 0
    for seed in seeds:
        print("seed", seed)
        sim = random_cluster(seed, cache, RandomDrafts(seed))
        cut = drive(sim, 12, 0.25 * (seed % 2), lengths=(2, 9, 40, 40), pauses=(5, 60, 200))
        sim.wait(5 * (seed % 2))
        sim.assert_clean()
        assert_answers(sim, cut)
        drafted += sum(node.stats.draft_tokens for node in sim.nodes)
        accepted += sum(sum(node.stats.accepted_tokens) for node in sim.nodes)
    assert 50 < accepted < drafted - 50
