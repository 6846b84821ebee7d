"""Encodes a long text as segments in parallel, where that cannot change its tokens."""

import itertools
import re

from tokenizers import Tokenizer, normalizers

SEGMENT_CHARS = 1024
_BETWEEN_WORDS = re.compile(r"(?<=[a-z]) (?=[a-z])")
_PROBE = "one of the words in a row"


class Encoder:
    """The tokenizer runs a batch on all cores and without the GIL, but one text on one core."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._specials = _specials_around(tokenizer) if _words_stand_alone(tokenizer) else None

    def encode(self, text: str, add_special: bool) -> list[int]:
        encode = self._tokenizer.encode_batch_fast
        if self._specials is None:
            ids: list[int] = encode([text], add_special_tokens=add_special)[0].ids
            return ids
        before, after = self._specials if add_special else ([], [])
        segments = encode(_cut(text), add_special_tokens=False)
        return [*before, *itertools.chain.from_iterable(one.ids for one in segments), *after]


def _cut(text: str) -> list[str]:
    cuts = [0]
    for start in range(SEGMENT_CHARS, len(text), SEGMENT_CHARS):
        if gap := _BETWEEN_WORDS.search(text, start, start + SEGMENT_CHARS):
            cuts.append(gap.start())
    return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


def _words_stand_alone(tokenizer: Tokenizer) -> bool:
    """Whether a space between two words always starts a token, whatever came before it."""
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if splitter is None or not (normalizer is None or isinstance(normalizer, normalizers.NFC)):
        return False
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or " " in token.content for token in added):
        return False
    first, *rest = _PROBE.split()
    words = [first, *(f" {word}" for word in rest)]
    alone = [[part for part, _ in splitter.pre_tokenize_str(word)] for word in words]
    return alone == [[part] for part, _ in splitter.pre_tokenize_str(_PROBE)]


def _specials_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """The tokens that the tokenizer puts before and after a text."""
    bare = tokenizer.encode(_PROBE, add_special_tokens=False).ids
    whole = tokenizer.encode(_PROBE).ids
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    return None
