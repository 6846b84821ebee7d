"""Encoding in pieces gives the tokens of encoding whole."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from kvrelay.proxy.text import encoder
from support.models.checkpoints import SMOLLM, tiny_checkpoint

PARTS = [
    *["the", "river", "is", " ", " ", " "] * 3,
    "  ",
    "\n",
    "'s",
    "42",
    "é",
    "e\u0301",
    "한",
    ".",
]


def load(name):
    return Tokenizer.from_str(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())


def assert_same_in_pieces(tokenizer):
    dice, ours = random.Random(0), encoder.Encoder(tokenizer)
    for _ in range(100):
        text = "".join(dice.choices([*PARTS, "<|im_end|>"], k=dice.randrange(150)))
        for add_special in (False, True):
            whole = tokenizer.encode(text, add_special_tokens=add_special).ids
            assert ours.encode(text, add_special) == whole


@pytest.fixture
def pieces(monkeypatch):
    """The number of pieces of each text that was cut."""
    counts, cut = [], encoder._cut
    monkeypatch.setattr(encoder, "SEGMENT_CHARS", 8)
    monkeypatch.setattr(encoder, "_cut", lambda text: counts.append(len(cut(text))) or cut(text))
    return counts


@pytest.mark.parametrize("family", [None, "llama3", "qwen2"])
def test_byte_level_tokenizers_are_cut(family, pieces):
    assert_same_in_pieces(load(tiny_checkpoint(family) if family else SMOLLM))
    assert max(pieces) > 5


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["the river"]),
        lambda t: t.add_tokens([AddedToken("river", rstrip=True)]),
        lambda t: setattr(t, "normalizer", normalizers.Prepend("x")),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
    ],
    ids=["a token of two words", "one that takes the next space", "a prefix", "no split"],
)
def test_a_tokenizer_whose_words_interact_is_not_cut(change, pieces):
    tokenizer = load(tiny_checkpoint("llama"))
    change(tokenizer)
    assert_same_in_pieces(tokenizer)
    assert not pieces
