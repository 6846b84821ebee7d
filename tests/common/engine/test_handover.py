"""The hand-over between a prefill and a decode worker, against fakes."""

import pytest

from kvrelay.proxy.cluster.attempt import Phase
from support.fake_device import BLOCK as B
from support.fake_device import undisturbed
from support.simulation import Simulation

SHAPES = {"split": ("prefill", "decode"), "colocated": ("colocated",)}
any_shape = pytest.mark.parametrize("roles", SHAPES.values(), ids=SHAPES)


def blocks_received(node):
    return node.stats.kv_bytes_received // node.links.block_bytes


def phases(sim):
    return [attempt.phase for attempt in sim.cluster.dispatcher.attempts.values()]


@any_shape
@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B, 2 * B + 1])
def test_prompts_around_block_edges_twice_then_eight_at_once(roles, length):
    sim = Simulation(*roles)
    prompt = sim.text(length)
    assert sim.ask(prompt).report.cached_tokens == 0
    assert sim.ask(prompt).report.cached_tokens == (length - 1) // B * B
    requests = [sim.submit(prompt) for _ in range(8)]
    sim.assert_clean()
    for request in requests:
        request.assert_same()
        assert request.report.cached_tokens < length


@pytest.mark.parametrize(("warm_p", "warm_d"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_only_what_the_decode_worker_lacks_is_sent(warm_p, warm_d):
    sim = Simulation("prefill", "decode", node={"max_num_batched_tokens": B + 1})
    prefix = sim.text(5 * B)
    sim.ask([*prefix, 1])
    for node, warm in zip(list(sim.nodes), (warm_p, warm_d), strict=True):
        if not warm:
            node.kill()
            sim.add(node.worker.role)
    sim.wait(1)
    p, d = sorted(sim.nodes, key=lambda node: node.worker.role, reverse=True)
    received, prefilled = blocks_received(d), p.stats.tokens_prefilled

    request = sim.ask(prefix + sim.text(2 * B + 1))

    assert blocks_received(d) - received == (3 if warm_d else 8)
    assert request.report.cached_tokens == (5 * B if warm_p else 0)
    assert p.stats.tokens_prefilled - prefilled == 7 * B + 1 - request.report.cached_tokens
    assert d.stats.tokens_prefilled == 0
    sim.assert_clean()


def test_chunks_are_sent_while_the_prefill_goes_on():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    request = sim.submit(sim.text(200))
    sim.run(until=lambda: p.stats.tokens_prefilled >= 48)
    p.device_paused = True
    sim.run()
    assert 0 < blocks_received(d) < 200 // B
    assert request.read().outputs == [[]]


def test_the_first_token_does_not_wait_for_the_transfer():
    sim = Simulation("prefill", "decode")
    sim.nodes[1].links_paused = True
    request = sim.submit(sim.text(30))
    sim.run()
    assert request.read().outputs == [undisturbed(request.prompt)[:1]]


def test_the_prefill_worker_takes_no_block_before_the_grant():
    sim = Simulation("prefill", "decode")
    p, d = sim.nodes
    d.frozen = True
    sim.submit(sim.text(30))
    sim.run()
    assert (p.stats.blocks_held, p.stats.tokens_prefilled) == (0, 0)


@any_shape
def test_an_equal_suffix_after_another_prefix_is_no_hit(roles):
    sim = Simulation(*roles)
    z = sim.text(3 * B)
    sim.ask(sim.text(2 * B) + z)
    assert sim.ask(sim.text(2 * B) + z).report.cached_tokens == 0


@any_shape
def test_eviction_takes_the_tail_of_the_oldest_prompt_first(roles):
    sim = Simulation(*roles, node={"blocks": 12})
    prompt = sim.text(8 * B + 1)
    sim.ask(prompt, 2)
    sim.ask(sim.text(6 * B + 1), 2)
    assert sim.ask(prompt, 2).report.cached_tokens == 5 * B
    sim.ask(sim.text(11 * B + 1), 2)
    assert sim.ask(prompt, 2).report.cached_tokens == 0


@any_shape
def test_a_prompt_again_after_a_cancel_in_mid_prefill(roles):
    sim = Simulation(*roles)
    prompt = sim.text(200)
    first = sim.submit(prompt)
    sim.run(until=lambda: sim.nodes[0].stats.tokens_prefilled >= 48)
    first.hang_up()
    sim.run()
    assert 0 < sim.ask(prompt).report.cached_tokens < 196
    sim.assert_clean()


def test_salts_keep_caches_apart_on_both_workers():
    sim = Simulation("prefill", "decode")
    prompt, seen = sim.text(3 * B + 1), []
    for salt in ("a", "a", "b", None, ""):
        before = blocks_received(sim.nodes[1])
        cached = sim.ask(prompt, salt=salt).report.cached_tokens
        seen.append((cached, blocks_received(sim.nodes[1]) - before))
    assert seen == [(0, 4), (3 * B, 1), (0, 4), (0, 4), (0, 4)]


def test_generated_blocks_are_published_too():
    sim = Simulation("colocated")
    prompt = sim.text(B)
    answer = sim.ask(prompt, 3 * B + 1).outputs[0]
    assert sim.ask(prompt + answer).report.cached_tokens == 4 * B


@any_shape
def test_without_prefix_caching_nothing_hits(roles):
    sim = Simulation(*roles, node={"caching": False})
    prompt = sim.text(5 * B)
    assert [sim.ask(prompt).report.cached_tokens for _ in range(2)] == [0, 0]
    assert all(node.stats.blocks_cached == 0 for node in sim.nodes)


@any_shape
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("max_tokens", [0, 1, 2])
def test_the_shortest_answers(roles, n, max_tokens):
    sim = Simulation(*roles)
    assert sim.ask(sim.text(9), max_tokens, n).finishes == ["length"] * n
    sim.assert_clean()


@any_shape
@pytest.mark.parametrize("n", [1, 3])
def test_eos_as_the_first_token(roles, n):
    sim = Simulation(*roles)
    prompt = sim.text(9)
    first = sim.ask(prompt).outputs[0][0]
    request = sim.ask(prompt, n=n, stop_token_ids=(first,))
    assert (request.outputs[0], request.finishes[0]) == ([first], "stop")
    sim.assert_clean()


@any_shape
@pytest.mark.parametrize("length", [1, B, B + 1, 3 * B - 1])
def test_choices_share_one_prefill_even_when_they_outnumber_max_num_seqs(roles, length):
    sim = Simulation(*roles, node={"caching": False, "max_num_seqs": 3})
    request = sim.ask(sim.text(length), n=7)
    assert len({tuple(output) for output in request.outputs}) == 7
    assert sum(node.stats.tokens_prefilled for node in sim.nodes) == length
    sim.assert_clean()


def test_stopping_the_first_choice_in_mid_transfer_spares_the_others():
    sim = Simulation("prefill", "decode")
    sim.nodes[1].links_paused = True
    request = sim.submit(sim.text(9), 40, n=2)
    sim.run()
    request.read().generation.stop(0)
    sim.nodes[1].links_paused = False
    sim.assert_clean()
    assert request.outputs == [undisturbed(request.prompt)[:1], undisturbed(request.prompt, 1)]
    assert sim.nodes[1].stats.tokens_decoded < 60


@any_shape
def test_prompt_logprobs_cover_every_token_cold_and_warm(roles):
    sim = Simulation(*roles)
    prompt = sim.text(41)
    for max_tokens in (0, 5):
        scores = sim.ask(prompt, max_tokens, prompt_logprobs=0).report.logprobs
        assert [-score.logprob for score in scores] == prompt[1:]


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("seed", range(10))
def test_a_disconnect_in_any_phase_frees_all_and_spares_the_next_request(phase, seed):
    sim = Simulation("prefill", "decode", seed=seed, node={"blocks": 16})
    first = sim.submit(sim.text(50), 14)
    sim.run(until=lambda: phases(sim) == [phase])
    for _ in range(seed):
        sim.step()
    first.hang_up()
    sim.ask(sim.text(50), 14)
    sim.assert_clean()


def test_a_transfer_keeps_its_blocks_after_a_cancel_until_it_has_really_ended():
    sim = Simulation("prefill", "decode")
    for node in sim.nodes:
        node.links_paused = True
    request = sim.submit(sim.text(5 * B))
    sim.run()
    request.hang_up()
    sim.run()
    assert [node.stats.blocks_held for node in sim.nodes] == [5, 3]  # two are not announced yet
    for node in sim.nodes:
        node.links_paused = False
    sim.assert_clean()


def test_a_backed_up_decode_worker_fails_nothing():
    sim = Simulation("prefill", "decode", node={"max_num_seqs": 2})
    sim.nodes[1].device_paused = True
    requests = [sim.submit(sim.text(9)) for _ in range(10)]
    sim.wait(10 * sim.cluster.config.no_worker_timeout_s)
    sim.nodes[1].device_paused = False
    sim.assert_clean()
    for request in requests:
        request.assert_same()
        assert request.report.breakdown.attempts == 1
