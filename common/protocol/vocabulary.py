"""The bytes that each token stands for."""

import re
from typing import Any

import msgspec
from tokenizers import Tokenizer

from kvrelay.common.errors import ConfigError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = frozenset({"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"})


class Vocabulary:
    """A table by token id. Ids that the tokenizer does not know stand for no bytes.

    With it, decoding is concatenation: a token's text never depends on how many came before.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        steps = _decoder_steps(tokenizer)
        if "ByteLevel" in steps:
            spell = _ByteLevelAlphabet().spell
        elif steps and steps.keys() <= _SENTENCEPIECE_STEPS:
            spell = _spell_sentencepiece
        else:
            raise ConfigError(
                f"The tokenizer's decoder ({', '.join(steps) or 'none'}) is not supported: "
                "it must be byte-level BPE or SentencePiece."
            )
        added = tokenizer.get_added_tokens_decoder()
        self.token_bytes: list[bytes] = [b""] * size
        for name, token in tokenizer.get_vocab(with_added_tokens=False).items():
            if token < size:
                self.token_bytes[token] = spell(name)
        for token, entry in added.items():
            if token < size:
                verbatim = entry.special or "ByteLevel" in steps
                self.token_bytes[token] = (
                    entry.content.encode() if verbatim else spell(entry.content)
                )
        # None where the token holds part of a character.
        self.texts: list[str | None] = [_whole_text(data) for data in self.token_bytes]
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.added: dict[str, int] = {
            entry.content: token for token, entry in added.items() if token < size
        }
        self.pads_start = steps.get("Strip", {}).get("start", 0) > 0 or (
            steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

    def decode(self, tokens: list[int], *, skip_special: bool = False) -> str:
        """The text of a sequence from its start, where SentencePiece has put a space."""
        hidden = self.special if skip_special else frozenset()
        data = b"".join([self.token_bytes[token] for token in tokens if token not in hidden])
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text

    def label(self, token: int) -> str:
        """The token's name in logprobs. Parts of characters are spelled out, to keep them apart."""
        text = self.texts[token]
        if text is None:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes[token])
        return text


class _ByteLevelAlphabet:
    """Byte-level BPE writes visible bytes as themselves, and the rest from U+0100 upwards."""

    def __init__(self) -> None:
        moved = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
        self._bytes = {0x100 + rank: byte for rank, byte in enumerate(moved)}

    def spell(self, name: str) -> bytes:
        try:
            return name.translate(self._bytes).encode("latin-1")
        except UnicodeEncodeError:
            return name.encode()


def _spell_sentencepiece(name: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace("▁", " ").encode()


def _whole_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _decoder_steps(tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    if tokenizer.decoder is None:
        return {}
    decoder = msgspec.json.decode(tokenizer.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}
