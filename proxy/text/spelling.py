"""Finds text in a grammar that a vocabulary cannot write, because it lacks some bytes.

llguidance does not look ahead for that, so a reply would fail only on reaching the text.
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLTokenizer

from kvrelay.proxy.text.schemas.budget import Budget
from kvrelay.proxy.text.schemas.patterns import tree
from kvrelay.proxy.text.schemas.patterns.parser import parse
from kvrelay.proxy.text.schemas.patterns.tree import BadPattern, Chars

_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_ESCAPED_IN_JSON = frozenset(map(chr, (*range(0x20), 0x7F)))
_TRIED_IN_A_RANGE = 128
_STRING = r'"(?:\\.|[^"\\\n])*"'
# Comments, ranges and what is negated are passed over.
_LARK_LITERAL = re.compile(
    rf"(?://|#).*|{_STRING}\s*\.\.\s*{_STRING}|(~\s*)?(?:({_STRING})|/((?:\\.|[^/\\])+)/)"
)


class Speller:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        spelled = (vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size))
        self._lacking = set(_UTF8_BYTES) - {data[0] for data in spelled if len(data) == 1}

    def lacking_char(self, grammar: str) -> str | None:
        """A character that the grammar asks for and no tokens spell. The grammar has compiled."""
        budget = Budget(math.inf)  # the checker's process has a deadline of its own
        for part in json.loads(grammar)["grammars"] if self._lacking else ():
            if "json_schema" in part:
                wanted, escaped = _in_schema(part["json_schema"], budget), _ESCAPED_IN_JSON
            else:
                wanted, escaped = _in_lark(part["lark_grammar"], budget), frozenset()
            for ranges in dict.fromkeys(chars.ranges for chars in wanted):
                runs = (range(low, high + 1)[:_TRIED_IN_A_RANGE] for low, high in ranges)
                tried = map(chr, itertools.chain.from_iterable(runs))
                if ranges and not any(one in escaped or self._spells(one) for one in tried):
                    return chr(ranges[0][0])
        return None

    def _spells(self, char: str) -> bool:
        data = char.encode(errors="replace")
        if self._lacking.isdisjoint(data):
            return True
        return self._vocabulary.decode_bytes(self._vocabulary.tokenize_bytes(data)) == data


def _in_schema(schema: Any, budget: Budget) -> Iterator[Chars]:
    """For the few keywords that `schema_part` writes."""
    if not isinstance(schema, dict):
        return
    yield from _in_text(json.dumps(schema.get("enum"), ensure_ascii=False))
    yield from _in_text("".join(schema.get("properties", ())))
    for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
        yield from _in_pattern(pattern, budget) if pattern else ()
    parts = [schema.get("items"), schema.get("additionalProperties")]
    for keyword in ("properties", "patternProperties", "$defs"):
        parts += schema.get(keyword, {}).values()
    for keyword in ("prefixItems", "anyOf", "allOf"):
        parts += schema.get(keyword, ())
    for part in parts:
        yield from _in_schema(part, budget)


def _in_lark(source: str, budget: Budget) -> Iterator[Chars]:
    for negated, string, pattern in _LARK_LITERAL.findall(source):
        if pattern and not negated:
            yield from _in_pattern(pattern, budget)
        elif string and not negated:
            with contextlib.suppress(ValueError):
                yield from _in_text(json.loads(string, strict=False))


def _in_text(text: str) -> Iterator[Chars]:
    return (Chars(((ord(char), ord(char)),)) for char in dict.fromkeys(text))


def _in_pattern(pattern: str, budget: Budget) -> Iterator[Chars]:
    with contextlib.suppress(BadPattern):
        yield from (node for node in tree.walk(parse(pattern, budget)) if isinstance(node, Chars))
