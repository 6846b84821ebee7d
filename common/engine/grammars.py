"""Compiles grammars off the engine's thread."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.grammar import load_grammar_vocabulary


class Grammars:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")

    def vocabulary(self) -> LLTokenizer:
        """Loading holds the GIL, so a server calls this before it takes requests."""
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = load_grammar_vocabulary(self._model)
            return self._vocabulary

    def compile(self, grammar: str, output: list[int]) -> Future[LLMatcher]:
        """A matcher that has read `output`. A bad grammar gives one in its error state."""
        return self._threads.submit(self._compile, grammar, output)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str, output: list[int]) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0)
        for token in output:
            matcher.consume_token(token)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first mask builds most of the lexer
        return matcher
