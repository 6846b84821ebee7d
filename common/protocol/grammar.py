"""The vocabulary that grammars are compiled against, the same in the proxy and the workers."""

from pathlib import Path

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from kvrelay.common.checkpoint.files import TOKENIZER_FILE
from kvrelay.common.checkpoint.fingerprint import check_tokenizer
from kvrelay.common.config import ModelInfo
from kvrelay.common.protocol.vocabulary import Vocabulary


def load_grammar_vocabulary(model: ModelInfo) -> LLTokenizer:
    """This takes up to a second, so do it once and off any loop."""
    wrapper = TokenizerWrapper(_LiteralTokenizer(model))
    return LLTokenizer(wrapper, eos_token=list(model.eos_token_ids) or None)


def control_tokens(vocabulary: Vocabulary, model: ModelInfo) -> set[int]:
    """The tokens that a grammar matches only by name or id, and never as text."""
    tags = [id_ for text, id_ in vocabulary.added.items() if text[0] + text[-1] == "<>"]
    return {*vocabulary.special, *model.special_token_ids, *model.eos_token_ids, *tags}


class _LiteralTokenizer:
    """Encodes text to tokens that spell exactly that text. `TokenizerWrapper` reads its fields.

    Where a grammar leaves one way to go on, llguidance encodes that text and allows only the first
    token. The checkpoint's own tokenizer would normalise the text, and would turn `<filename>`
    into a control token, which a grammar matches only by its name or its id.
    """

    bos_token_id = None

    def __init__(self, model: ModelInfo) -> None:
        tokenizer = Tokenizer.from_file(str(Path(model.tokenizer_dir) / TOKENIZER_FILE))
        check_tokenizer(model)
        vocabulary = Vocabulary(tokenizer, model.spec.vocab_size)
        control = control_tokens(vocabulary, model)
        added = tokenizer.get_added_tokens_decoder()
        tokenizer.add_special_tokens([added[token].content for token in control & added.keys()])
        tokenizer.encode_special_tokens = True  # that is, as ordinary text
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        # The space that SentencePiece puts first then goes before this line break, and is dropped.
        self._prefix = "\n" if vocabulary.pads_start else ""
        self._text_bytes = {
            token: data
            for token, data in enumerate(vocabulary.token_bytes)
            if data and token not in control
        }
        self._by_byte = {data[0]: id_ for id_, data in self._text_bytes.items() if len(data) == 1}
        self.tokens = [data or b"<[%d]>" % id_ for id_, data in enumerate(vocabulary.token_bytes)]
        self.special_token_ids = [t for t in range(len(self.tokens)) if t not in self._text_bytes]
        # llguidance needs an EOS even if the model has none.
        self.eos_token_id = min(model.eos_token_ids or self.special_token_ids, default=0)

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            self._prefix + text.decode(), add_special_tokens=False
        ).ids
        start, spelled_bytes = len(tokens), 0
        while start and spelled_bytes < len(text):
            start -= 1
            spelled_bytes += len(self._text_bytes.get(tokens[start], b""))
        spelling = [self._text_bytes.get(token, b"") for token in tokens[start:]]
        if all(spelling) and b"".join(spelling) == text:
            return tokens[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
