"""Tries each new grammar in a child process before any worker sees it.

llguidance recurses over a grammar, so a long chain of definitions overflows the stack and kills
the process that compiles it; and neither compiling nor reading GBNF, which can take minutes, can
be interrupted. The child has a smaller stack than a worker, a deadline and a memory limit.
"""

import contextlib
import functools
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.grammar import load_grammar_vocabulary
from kvrelay.proxy.text.spelling import Speller

COMPILE_CPU_S = 3.0

_STACK_BYTES = 1 << 20
_MEMORY_BYTES = 4 << 30
_REMEMBERED_GRAMMARS = 128

_Task = Literal["compile", "to_lark"]


class BadGrammar(Exception):
    """The message says what is wrong with the grammar."""


class _Reply(msgspec.Struct):
    error: str = ""
    lark: str = ""


class GrammarChecker:
    """Blocks, so call it from a thread. The child starts at the first grammar."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._remembered = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._run)

    def check(self, grammar: str) -> None:
        """Raises BadGrammar unless a worker can compile the grammar."""
        self._remembered("compile", grammar)

    def to_lark(self, source: str) -> str:
        """Converts Lark or GBNF to Lark. Raises BadGrammar."""
        return self._remembered("to_lark", source)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.communicate()

    def _run(self, task: _Task, text: str) -> str:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            reply = self._ask((task, text)) or _Reply("too complex to compile")
        if reply.error:
            raise BadGrammar(reply.error)
        return reply.lark

    def _start(self) -> None:
        self.close()
        # -P keeps the current directory, whatever is in it, off the child's import path.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        reply = self._ask(self._model) or _Reply("it exited")
        if reply.error:
            self.close()
            raise RuntimeError(f"The grammar checker did not start: {reply.error}")

    def _ask(self, request: tuple[_Task, str] | ModelInfo) -> _Reply | None:
        """None if the child died before it replied."""
        child = self._child
        assert child is not None and child.stdin is not None and child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(msgspec.json.encode(request) + b"\n")
            child.stdin.flush()
        if reply := child.stdout.readline():
            return msgspec.json.decode(reply, type=_Reply)
        self.close()
        return None


def _work(vocabulary: LLTokenizer, speller: Speller, task: _Task, text: str) -> _Reply:
    if task == "to_lark":
        try:
            return _Reply(lark=any_to_lark(text))
        except Exception as error:  # the converter raises bare Exceptions
            return _Reply(f"neither Lark with a `start` rule nor valid GBNF: {error}")
    matcher = LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # a grammar that allows nothing fails only here
    if matcher.is_error():
        return _Reply(matcher.get_error())
    if char := speller.lacking_char(text):
        return _Reply(f"this model has no tokens that spell U+{ord(char):04X}; leave it out")
    return _Reply()


def _send(reply: _Reply) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
    sys.stdout.buffer.flush()


def _serve() -> None:
    """Write one reply for each line read, until the parent closes the pipe or dies."""
    try:
        model = msgspec.json.decode(sys.stdin.buffer.readline(), type=ModelInfo)
        vocabulary = load_grammar_vocabulary(model)
        speller = Speller(vocabulary)
    except Exception as error:
        _send(_Reply(repr(error)))
        return
    _send(_Reply())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            # The timer's signal ends the process. It counts CPU time, so load fails no grammar.
            signal.setitimer(signal.ITIMER_PROF, COMPILE_CPU_S)
            task, text = msgspec.json.decode(line)
            _send(small_stack.submit(_work, vocabulary, speller, task, text).result())


if __name__ == "__main__":
    _serve()
