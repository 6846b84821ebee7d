"""Grammars are compiled once, and a mask that is late or costly holds up only its own request."""

import threading
import time

import pytest
from llguidance import LLMatcher, LLParserLimits

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.engine import grammars as grammars_module
from kvrelay.common.engine import matcher as matcher_module
from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.matcher import TOO_COSTLY, Account, Matcher
from kvrelay.common.engine.step import FED_FORWARD
from kvrelay.proxy.backend import Rejected
from support.fake_grammars import FakeMatcher
from support.models.checkpoints import tiny_checkpoint
from support.simulation import Simulation

SHAPES = {"split": ("prefill", "decode"), "colocated": ("colocated",)}
any_shape = pytest.mark.parametrize("roles", SHAPES.values(), ids=SHAPES)


@pytest.fixture
def costs(monkeypatch):
    """Takes the CPU time of each fake grammar's masks, by its text."""
    costs, spent, compute = {}, [0.0], FakeMatcher.compute_bitmask

    def compute_bitmask(self):
        spent[0] += costs.get(self.grammar, 0.0)
        return compute(self)

    monkeypatch.setattr(FakeMatcher, "compute_bitmask", compute_bitmask)
    monkeypatch.setattr(matcher_module.time, "thread_time", lambda: spent[0])
    return costs


@any_shape
def test_a_batch_compiles_its_grammar_once_a_worker(roles):
    sim = Simulation(*roles)
    requests = [sim.submit_batch([sim.text(5) for _ in range(20)], 4, 2, grammar="a") for _ in "12"]
    sim.assert_clean()
    for request in requests:
        request.assert_same()
    assert [node.grammars.compiled for node in sim.nodes] == [["a"]] * len(roles)


@pytest.mark.parametrize(("bound", "value"), [("CACHED_GRAMMARS", 2), ("CACHED_CHARS", 4)])
def test_the_least_recently_used_grammar_is_evicted(bound, value, monkeypatch):
    monkeypatch.setattr(grammars_module, bound, value)
    sim = Simulation("colocated")
    for grammar in ("aa", "bb", "aa", "cc", "aa", "bb"):
        sim.ask(sim.text(5), grammar=grammar)
    assert sim.nodes[0].grammars.compiled == ["aa", "bb", "cc", "bb"]


def test_masks_are_made_while_the_next_forward_pass_runs():
    sim = Simulation("colocated")
    (output,) = sim.ask(sim.text(5), 10, grammar="a").outputs
    assert len(output) == 10
    assert [plan.tokens for plan in sim.nodes[0].runner.plans[1:]] == [[FED_FORWARD]] * 9


@any_shape
def test_a_late_mask_holds_up_one_step_and_then_sits_out(roles):
    sim = Simulation(*roles)
    node = sim.nodes[-1]
    late, plain = sim.submit(sim.text(5), 20, n=3, grammar="a"), sim.submit(sim.text(5), 100)
    sim.run(until=lambda: all(late.read().outputs))
    node.grammars.maskers.paused = True
    sim.run()
    assert node.worker.engine.due_s < sim.now_s + 0.1
    sim.wait(0.2)
    plain.assert_same()
    assert not late.read().done and node.runner.plans[-1].num_decodes == 1
    node.grammars.maskers.paused = False
    sim.assert_clean()
    late.assert_same()


def test_no_step_waits_for_a_slow_grammar(costs):
    costs["slow"] = 0.024
    sim = Simulation("colocated")
    node = sim.nodes[0]
    slow = sim.submit(sim.text(5), 20, n=3, grammar="slow")
    sim.run(until=lambda: all(len(output) > 2 for output in slow.read().outputs))
    node.grammars.maskers.paused = True
    sim.ask(sim.text(5), 30)  # with no time passing
    node.grammars.maskers.paused = False
    sim.assert_clean()
    slow.assert_same()


@any_shape
@pytest.mark.parametrize(("mask_s", "most_tokens"), [(0.6, 1), (0.2, 30)])
def test_a_costly_grammar_fails_alone(roles, mask_s, most_tokens, costs):
    costs["costly"] = mask_s
    sim = Simulation(*roles)
    costly = sim.submit(sim.text(5), 40, n=8, grammar="costly")
    sim.ask(sim.text(5), 20, grammar="a")
    sim.assert_clean()
    assert isinstance(costly.error, Rejected) and TOO_COSTLY in str(costly.error)
    assert sum(map(len, costly.outputs)) <= most_tokens


class Held(FakeMatcher):
    """Each mask after the first waits for `gate`, if its grammar's name starts with "held"."""

    gate = threading.Event()

    def compute_bitmask(self):
        if self.output and self.grammar.startswith("held"):
            assert self.gate.wait(60)
        return super().compute_bitmask()


def caught_up(grammars, matcher):
    """Poll as the engine does, and return all that were done by the time that this one was."""
    grammars.submit([matcher])
    done, deadline_s = [], time.monotonic() + 60
    while matcher not in done:
        assert time.monotonic() < deadline_s
        time.sleep(0.002)
        grammars.submit([])
        done += grammars.take_done()
    return done


def test_masks_that_do_not_end_leave_a_thread_for_others(monkeypatch):
    grammars = Grammars(None)
    monkeypatch.setattr(grammars, "_new_matcher", Held)

    def matchers(text, count):
        account = Account(grammars.compile(text).result())
        return [Matcher(account, [account.grammar.first_mask[0]]) for _ in range(count)]

    try:
        for number in range(10):
            grammars.submit(matchers(f"held {number}", 128))
        (ordinary,) = matchers("a", 1)
        assert caught_up(grammars, ordinary) == [ordinary]
    finally:
        Held.gate.set()
        grammars.close()


def test_a_request_that_uses_up_the_shared_lexer_fails_no_other(monkeypatch):
    grammars = Grammars(resolve_model(str(tiny_checkpoint("llama"))))
    vocabulary, limits = grammars.vocabulary(), LLParserLimits(max_lexer_states=500)
    monkeypatch.setattr(
        grammars,
        "_new_matcher",
        lambda text: LLMatcher(vocabulary, text, log_level=0, limits=limits),
    )
    text = "start: /[ab]*a[ab]{18}c/"
    shared, (a,), (b,) = grammars.compile(text).result(), *map(vocabulary.tokenize_str, "ab")
    greedy = Matcher(Account(shared), [(a, b)[int(bit)] for bit in f"{3**3000:b}"])
    modest = Matcher(Account(shared), [b, a])
    caught_up(grammars, greedy)
    caught_up(grammars, modest)
    assert "too many states" in greedy.account.error
    assert not modest.account.error and modest.mask[a // 8] >> a % 8 & 1
    assert grammars.compile(text).result() is not shared
    grammars.close()


def test_quick_tokens_pay_back_what_rare_slow_ones_took():
    rare, steady = Account(None), Account(None)
    for token in range(50_000):
        rare.charge(0.0005 if token % 100 else 0.05)
        steady.charge(0.05)
    assert (rare.error, steady.error) == ("", TOO_COSTLY)
