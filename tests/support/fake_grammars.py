"""The real `Grammars` over fake matchers, and threads that run when the simulation says so."""

from collections import deque
from concurrent.futures import Future

from kvrelay.common.engine.grammars import Grammars
from support.fake_device import fake_grammar_ends, fake_mask


class FakeMatcher:
    def __init__(self, grammar, output=()):
        self.grammar, self.output = grammar, list(output)

    def deep_copy(self):
        return type(self)(self.grammar, self.output)

    def consume_token(self, token):
        assert token % 7 == fake_mask(self.grammar, self.output)[0]
        self.output.append(token)

    def try_consume_tokens(self, tokens):
        (token,) = tokens
        allowed = token % 7 == fake_mask(self.grammar, self.output)[0]
        self.output += [token] * allowed
        return int(allowed)

    def compute_bitmask(self):
        return fake_mask(self.grammar, self.output)

    def is_stopped(self):
        return fake_grammar_ends(self.output)

    def get_error(self):
        return ""


class FakeThreads:
    def __init__(self):
        self.calls = deque()
        self.paused = False

    def submit(self, function, *arguments):
        future = Future()
        self.calls.append(lambda: future.set_result(function(*arguments)))
        return future

    def run_one(self):
        self.calls.popleft()()


class FakeGrammars(Grammars):
    def __init__(self, clock):
        super().__init__(None, lambda count, name: FakeThreads(), clock)
        self.compilers, self.maskers = self._compilers, self._maskers
        self.compiled = []

    def _new_matcher(self, text):
        self.compiled.append(text)
        return FakeMatcher(text)

    def _consume_unlocked(self, state, token):
        state.consume_token(token)
        return 0.0
