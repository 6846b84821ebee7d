"""Loads a checkpoint's tokenizer and turns text into tokens."""

from tokenizers import Tokenizer

from kvrelay.common.checkpoint.fingerprint import check_tokenizer
from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.text.encoder import Encoder

# A cut through a word can give a prefix a few tokens that the whole text does not have.
_CUT_SLACK_TOKENS = 256
_TYPICAL_CHARS_PER_TOKEN = 6
_ALWAYS_COUNTED_CHARS = 1 << 16


class TextTokenizer:
    """Safe to use from several threads."""

    def __init__(self, model: ModelInfo) -> None:
        # transformers takes seconds to import, which importing this module should not.
        from kvrelay.common.checkpoint.tokenizer import load_tokenizer

        self.pretrained = load_tokenizer(model.tokenizer_dir)
        check_tokenizer(model)
        self._native: Tokenizer = self.pretrained.backend_tokenizer
        self._native.no_truncation()
        self._native.no_padding()
        self._encode = Encoder(self._native).encode
        self.vocabulary = Vocabulary(self._native, model.spec.vocab_size)
        self.bos: int | None = self.pretrained.bos_token_id

    def encode(self, text: str, *, add_special: bool, limit: int) -> list[int] | None:
        """The text's tokens, or None if there are more than `limit`."""
        tokens = self.encode_or_bound(text, add_special=add_special, limit=limit)
        return tokens if isinstance(tokens, list) and len(tokens) <= limit else None

    def encode_or_bound(self, text: str, *, add_special: bool, limit: int) -> list[int] | int:
        """The text's tokens or, if it is far too long, a lower bound on their count above `limit`.

        A long text is tried by growing prefixes, so that refusing it costs time in proportion
        to the limit and not to the text.
        """
        chars = max((limit + _CUT_SLACK_TOKENS) * _TYPICAL_CHARS_PER_TOKEN, _ALWAYS_COUNTED_CHARS)
        while chars < len(text):
            at_least = len(self._encode(text[:chars], add_special)) - _CUT_SLACK_TOKENS
            if at_least > limit:
                return at_least
            chars *= 2
        return self._encode(text, add_special)

    def token_names(self, tokens: list[int]) -> list[str]:
        """The tokens as the tokenizer's own files spell them."""
        return [self._native.id_to_token(token) or "" for token in tokens]
