"""A stand-in tokenizer, so that a model with only a config can take and give text."""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay.common.errors import ConfigError

_START, _END = "<|im_start|>", "<|im_end|>"
_SPACE = "Ġ"  # the byte-level alphabet's letter for a space
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_stand_in(folder: Path, vocab_size: int) -> None:
    """Text encodes to one token a byte. Every other id decodes to a made-up word."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    least = len(alphabet) + 2
    if vocab_size < least:
        raise ConfigError(
            f"it has no tokenizer, and a stand-in needs a vocab_size of at least {least}, "
            f"not {vocab_size}."
        )
    words = (
        _SPACE + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    pieces = [*alphabet, *itertools.islice(words, vocab_size - least)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
