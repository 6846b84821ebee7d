"""Random answers under a schema's grammar, one byte at a time."""

import functools
import json
import random

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

EOS = 256
# Each of these ends something, so a walk that favours them finishes.
CLOSERS = [EOS, *b'"]},']


class Refused(Exception):
    """As the proxy's grammar check would."""


class DeadEnd(Exception):
    """The grammar compiled, and then allowed no way on."""


class _Bytes:
    bos_token_id = None
    eos_token_id = EOS
    special_token_ids = (EOS,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<eos>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def _vocabulary() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()))


def compiled(*parts: dict) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_vocabulary(), json.dumps({"grammars": parts}), log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    if matcher.is_error():
        raise Refused(matcher.get_error())
    return matcher


def allows(start: LLMatcher, value: object) -> bool:
    return allows_text(start, json.dumps(value, ensure_ascii=False))


def allows_text(start: LLMatcher, text: str) -> bool:
    matcher, tokens = start.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walk(start: LLMatcher, draw: random.Random, most_bytes: int = 400) -> str | None:
    """None if the answer is not finished in time."""
    matcher, text, haste = start.deep_copy(), bytearray(), draw.choice([0.03, 0.15, 0.5])
    while len(text) < most_bytes:
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = [token for token in range(EOS + 1) if mask >> token & 1]
        closers = [token for token in CLOSERS if mask >> token & 1]
        if closers and draw.random() < haste + len(text) / most_bytes:
            allowed = closers
        elif draw.random() < 0.3:
            allowed = [token for token in allowed if not chr(token).isalnum()] or allowed
        token = draw.choice(allowed or [EOS])
        if matcher.is_error() or (token == EOS and not matcher.is_accepting()):
            raise DeadEnd(f"after {bytes(text)!r}: {matcher.get_error()}")
        if token == EOS:
            return text.decode()
        matcher.consume_token(token)
        text.append(token)
    return None


def answers(start: LLMatcher, count: int, seed: int = 0) -> list[str]:
    draw = random.Random(seed)
    return [text for _ in range(count) if (text := walk(start, draw)) is not None]


def may_count_a_key_twice(schema: dict, text: str) -> bool:
    """A repeated key under `minProperties` is the one way for an answer to miss its schema."""
    every = json.loads(text, object_pairs_hook=list)
    distinct = json.loads(text, object_pairs_hook=lambda pairs: list(dict(pairs).items()))
    return every != distinct and "minProperties" in json.dumps(schema)
