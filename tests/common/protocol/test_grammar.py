"""A grammar's literal comes out as its text, whatever token the tokenizer would make of it."""

import json
import random

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace
from tokenizers import Tokenizer, normalizers

from kvrelay.common.checkpoint.fingerprint import tokenizer_digest
from kvrelay.common.protocol.grammar import load_grammar_vocabulary
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.text import grammars
from kvrelay.proxy.text.schemas import schema_part
from support.api.models import plain_model, sentencepiece_tokenizer

SPECIAL = ["<filename>", "[INST]"]
ORDINARY = ["<think>", "[PLAIN]", "é é", "<END>", "DONE"]


@pytest.fixture(scope="module", params=["byte-level", "strip", "metaspace"])
def parts(request, tmp_path_factory):
    model, folder = plain_model(), tmp_path_factory.mktemp("tokenizer")
    if request.param == "byte-level":
        tokenizer = Tokenizer.from_file(f"{model.tokenizer_dir}/tokenizer.json")
        tokenizer.normalizer = normalizers.NFC()
    else:
        tokenizer = sentencepiece_tokenizer(request.param)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([*ORDINARY, "[HIDDEN]"])
    size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<pad>"])  # which the model has no row for
    tokenizer.save(str(folder / "tokenizer.json"))
    model = replace(
        model,
        spec=replace(model.spec, vocab_size=size),
        tokenizer_dir=str(folder),
        tokenizer_digest=tokenizer_digest(folder),
        eos_token_ids=(tokenizer.token_to_id("<END>"), tokenizer.token_to_id("DONE")),
        special_token_ids=(tokenizer.token_to_id("[HIDDEN]"),),  # as tokenizer_config.json may say
    )
    return model, tokenizer, load_grammar_vocabulary(model)


def generate(parts, part: grammars.Part) -> list[int]:
    """Any tokens that the masks allow, until the grammar is complete."""
    model, _, vocabulary = parts
    matcher = LLMatcher(vocabulary, grammars.compose(part), log_level=0)
    draw, tokens = random.Random(0), []
    while not matcher.is_stopped():
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        tokens.append(draw.choice([t for t in range(model.spec.vocab_size) if mask >> t & 1]))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
    return tokens


@pytest.mark.parametrize(
    "literal", [*SPECIAL, *ORDINARY, "[HIDDEN]", "<pad>", "e\u0301", "▁", " hi"]
)
def test_a_literal_is_spelled_out(parts, literal):
    model, tokenizer, _ = parts
    vocabulary = Vocabulary(tokenizer, model.spec.vocab_size)
    silent = {*vocabulary.special, *model.special_token_ids, *model.eos_token_ids}
    quoted = json.dumps(literal, ensure_ascii=False)
    for part, text in [
        (schema_part({"enum": [literal]}), quoted),
        (grammars.choice_part([literal]), literal),
        (grammars.regex_part("the " + literal.replace("[", r"\[") + "!"), f"the {literal}!"),
        (grammars.lark_part(f"start: {quoted} {quoted}"), literal * 2),
    ]:
        tokens = [token for token in generate(parts, part) if token not in silent]
        assert b"".join(vocabulary.token_bytes[token] for token in tokens).decode() == text


def test_a_grammar_may_still_name_a_token(parts):
    think, filename = map(parts[1].token_to_id, ("<think>", "<filename>"))
    assert generate(parts, grammars.lark_part(f"start: <think> <[{filename}]>")) == [
        think,
        filename,
    ]


def test_forced_text_has_the_tokenizers_own_tokens(parts):
    _, tokenizer, vocabulary = parts
    expected = tokenizer.encode("hi the hi", add_special_tokens=False).ids
    tokens = vocabulary.tokenize_str(" the hi")
    assert tokens == expected[-len(tokens) :] and len(tokens) < len(" the hi")
    assert vocabulary.decode_str(vocabulary.tokenize_str("the")) == "the"
