"""The incremental readers give the same result wherever their input is split."""

import itertools
import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, decoders

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.tokenizer import load_tokenizer
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.text.detokenizer import Detokenizer, StopStrings
from kvrelay.proxy.text.tokenizer import TextTokenizer
from support.api.models import sentencepiece_tokenizer
from support.models.checkpoints import SMOLLM, tiny_checkpoint


@pytest.fixture(scope="module")
def smol():
    return TextTokenizer(resolve_model(SMOLLM))


def splits(text: str) -> list[list[str]]:
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


def streamed(vocabulary: Vocabulary, tokens: list[int]) -> list[str]:
    detokenizer = Detokenizer(vocabulary)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_byte_level_text_equals_the_tokenizers_for_any_tokens(smol):
    native: Tokenizer = smol.pretrained.backend_tokenizer
    tokens = list(range(native.get_vocab_size()))
    random.Random(0).shuffle(tokens)
    partial = [token for token in tokens if smol.vocabulary.texts[token] is None]
    tokens += random.Random(1).choices(partial, k=5000)
    expected = native.decode(tokens, skip_special_tokens=False)
    assert "".join(streamed(smol.vocabulary, tokens)) == expected
    assert smol.vocabulary.decode(tokens) == expected


@pytest.mark.parametrize("style", ["strip", "metaspace"])
def test_sentencepiece_keeps_spaces_and_joins_fallback_bytes(style):
    native = sentencepiece_tokenizer(style)
    vocabulary = Vocabulary(native, native.get_vocab_size())
    text = "hi  théré 세계🙂\n the"
    tokens = native.encode(text).ids
    assert vocabulary.decode(tokens) == native.decode(tokens) == text
    pieces = streamed(vocabulary, tokens[1:])  # a continuation of the prompt "hi"
    assert "".join(pieces) == text.removeprefix("hi")
    assert "🙂" in pieces


@pytest.mark.parametrize("family", ["llama", "llama3", "qwen2", "mistral"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, family, label):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": label}))
    model, native = resolve_model(str(folder)), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer, text = TextTokenizer(model), "The  other worker's 2024 cafe\u0301\n<|im_end|> 세계"
    expected = native.encode(text).ids
    assert tokenizer.encode(text, add_special=True, limit=100) == expected
    assert tokenizer.pretrained.encode(text) == expected
    assert tokenizer.vocabulary.decode(expected).endswith(text)
    assert model.token_limit == native.get_vocab_size()


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("named", [{}, {"bos_token": "<s>", "eos_token": "</s>"}])
def test_llama_2s_special_tokens_are_found_and_named(tmp_path, normalized, named):
    written = json.loads(sentencepiece_tokenizer("strip").to_str())
    for token in written["added_tokens"]:
        token["normalized"] = normalized
    (tmp_path / "tokenizer.json").write_text(json.dumps(written))
    settings = named | {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.tokenize("<s>hi</s>the") == ["<s>", "▁hi", "</s>", "▁the"]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 2)


def test_an_unknown_kind_of_decoder_is_refused():
    native = sentencepiece_tokenizer("strip")
    native.decoder = decoders.WordPiece()
    with pytest.raises(ConfigError, match="WordPiece"):
        Vocabulary(native, native.get_vocab_size())


def test_a_long_text_is_refused_from_its_start_alone(smol, monkeypatch):
    seen, encode = [], smol._encode
    monkeypatch.setattr(smol, "_encode", lambda t, add: seen.append(len(t)) or encode(t, add))
    assert smol.encode("some words " * 500_000, add_special=True, limit=8192) is None
    assert sum(seen) < 200_000


def test_a_long_text_of_few_tokens_is_not_refused(smol):
    text = " internationalization" * 400
    tokens = smol.pretrained.encode(text)
    assert smol.encode(text, add_special=True, limit=len(tokens)) == tokens
    assert smol.encode(text, add_special=True, limit=len(tokens) - 1) is None


def test_stop_strings_against_brute_force():
    draw = random.Random(0)

    def word(longest: int) -> str:
        return "".join(draw.choices("abc", k=draw.randint(1, longest)))

    for _ in range(3000):
        stops, pieces = (word(6), word(6)), [word(3) for _ in range(8)]
        text = "".join(pieces)
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        cutter, result = StopStrings(stops, include=False), ""
        for piece in itertools.takewhile(lambda _: cutter.matched is None, pieces):  # noqa: B023
            result += cutter.feed(piece)
        assert result + cutter.flush() == (text[: min(ends)[1]] if ends else text)
