"""The vocabulary that grammars are compiled against, the same in the proxy and the workers."""

from pathlib import Path

from llguidance import LLTokenizer

from kvrelay.common.config import ModelInfo


def load_grammar_vocabulary(model: ModelInfo) -> LLTokenizer:
    """This takes up to a second, so do it once and off any loop."""
    source = (Path(model.tokenizer_dir) / "tokenizer.json").read_text(encoding="utf-8")
    return LLTokenizer(
        source, n_vocab=model.spec.vocab_size, eos_token=list(model.eos_token_ids) or None
    )
