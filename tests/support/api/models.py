"""Tokenizers and chat templates in the styles that the text side must handle."""

from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvrelay.common.checkpoint.fingerprint import tokenizer_digest
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelInfo
from support.models.checkpoints import tiny_checkpoint

# Tagged calls, and thinking that a variable turns off.
TAGGED_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content + '' }}
{%- for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thought %}<think>{% endif %}
{% endif %}"""

# Calls as bare JSON, and a BOS that the tokenizer would add too.
BARE_TEMPLATE = """\
{{ bos_token }}
{%- if tools %}Functions: {{ tools | tojson }}{% endif %}
{%- for turn in messages %}[{{ turn.role }}] {{ turn.content }}{% endfor %}
{%- if add_generation_prompt %}[assistant] {% endif %}"""


def plain_model() -> ModelInfo:
    """Byte-level BPE, two EOS ids, a padded vocabulary, and a template with no place for tools."""
    return resolve_model(str(tiny_checkpoint("qwen2")))


def tagged_model(folder: Path) -> ModelInfo:
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint("llama"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    return with_tokenizer(tokenizer, TAGGED_TEMPLATE, folder)


def bare_model(folder: Path) -> ModelInfo:
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint("llama3"))
    tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    return with_tokenizer(tokenizer, BARE_TEMPLATE, folder)


def sentencepiece_tokenizer(style: str) -> Tokenizer:
    """`style` is how the file spells the leading space: "strip" or "metaspace"."""
    merges = [("▁", "h"), ("▁h", "i"), ("▁", "▁"), ("t", "h"), ("▁", "th"), ("▁th", "e")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁hiteré"]
    names += [left + right for left, right in merges]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    if style == "strip":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def with_tokenizer(
    tokenizer: PreTrainedTokenizerFast, template: str, folder: Path, **fields
) -> ModelInfo:
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return replace(
        plain_model(),
        tokenizer_dir=str(folder),
        tokenizer_digest=tokenizer_digest(folder),
        token_limit=len(tokenizer),
        **fields,
    )
