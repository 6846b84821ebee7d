"""Tries each new grammar in a child process before any worker sees it.

llguidance recurses over a grammar, so a long chain of definitions overflows the stack and kills
the process that compiles it; and a compilation cannot be interrupted. The child has a smaller
stack than a worker, a deadline and a memory limit, so what passes here is safe there.
"""

import contextlib
import functools
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.grammar import load_grammar_vocabulary

COMPILE_CPU_S = 3.0

_STACK_BYTES = 1 << 20
_MEMORY_BYTES = 4 << 30
_REMEMBERED_GRAMMARS = 128


class _TooComplex(Exception):
    """The child died on a grammar. An exception, so that the cache does not keep the verdict."""


class GrammarChecker:
    """Blocks, so call it from a thread. The child starts at the first grammar."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._remembered = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def fault(self, grammar: str) -> str:
        """What is wrong with the grammar, or nothing."""
        try:
            return self._remembered(grammar)
        except _TooComplex:
            return "too complex to compile"

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.communicate()

    def _compile(self, grammar: str) -> str:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            fault = self._ask(grammar)
            if fault is None:
                raise _TooComplex
            return fault

    def _start(self) -> None:
        self.close()
        # -P keeps the current directory, whatever is in it, off the child's import path.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        fault = self._ask(self._model)
        if fault != "":
            self.close()
            raise RuntimeError(f"The grammar checker did not start: {fault or 'it exited'}")

    def _ask(self, question: str | ModelInfo) -> str | None:
        child = self._child
        assert child is not None and child.stdin is not None and child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(msgspec.json.encode(question) + b"\n")
            child.stdin.flush()
        if answer := child.stdout.readline():
            return msgspec.json.decode(answer, type=str)
        self.close()
        return None


def _fault(vocabulary: LLTokenizer, grammar: str) -> str:
    matcher = LLMatcher(
        vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    if not matcher.is_error():
        matcher.compute_bitmask()  # a grammar that allows nothing fails only here
    return matcher.get_error()


def _answer(text: str) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(text) + b"\n")
    sys.stdout.buffer.flush()


def _serve() -> None:
    """Answer a line for each line, until the parent closes the pipe or dies."""
    try:
        model = msgspec.json.decode(sys.stdin.buffer.readline(), type=ModelInfo)
        vocabulary = load_grammar_vocabulary(model)
    except Exception as error:
        _answer(repr(error))
        return
    _answer("")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            # The timer's signal ends the process. It counts CPU time, so load fails no grammar.
            signal.setitimer(signal.ITIMER_PROF, COMPILE_CPU_S)
            grammar = msgspec.json.decode(line, type=str)
            _answer(small_stack.submit(_fault, vocabulary, grammar).result())


if __name__ == "__main__":
    _serve()
