"""Tiny seeded checkpoints of every family, saved by transformers.

| family | what it exercises |
|---|---|
| llama  | sharded files; attention and MLP biases |
| llama3 | RoPE scaling that matters within 64 positions; a tokenizer and a template that add BOS |
| qwen2  | QKV biases; a vocabulary padded past the tokenizer's |
| qwen3  | QK-norm; a tied head; heads wider than hidden / heads |
| mistral | a sliding window of 24; linear RoPE; 8 heads and 4 KV heads |
| mixtral | 2 of 4 experts, with normalised routing weights, under their published names |
| qwen3_moe | 3 of 8 experts, not normalised; a dense layer between two with experts; YaRN |
| some_windows | a Qwen2 with a window of 24 in its first and last layers, and none between |

`newer_configs.py` has those of NEWER_FAMILIES. Each divides among 4 ranks.
`fp8_checkpoint` gives any of them in the published FP8 formats.
"""

import atexit
import copy
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging as transformers_logging

from support.models.newer_configs import NEWER_CONFIGS, WRAPPERS

FAMILIES = (
    "llama",
    "llama3",
    "qwen2",
    "qwen3",
    "mistral",
    "mixtral",
    "qwen3_moe",
    "some_windows",
)
NEWER_FAMILIES = tuple(NEWER_CONFIGS)
FP8_FORMATS = ("block", "tensor", "ct-channel", "ct-tensor", "ct-block", "fbgemm")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOKENIZER_SIZE = 384
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin|>")  # ids 0 to 3
EOS_IDS = (2, 0)
BOS_ID = 3

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TEXT = (
    "The user asks and the assistant answers. The system sends the blocks of a prompt from one "
    "worker to another, and then the other worker writes the rest of the answer, token by token. "
    "Hello world, hello there: what is the weather in the north this morning? It is raining in "
    "the hills, and the river is running higher than it was when the winter started."
)

_BASE = {
    "vocab_size": TOKENIZER_SIZE,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_IDS[0],
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {"model_type": "qwen2", "vocab_size": TOKENIZER_SIZE + 32},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "mistral": {
        "model_type": "mistral",
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "sliding_window": 24,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0},
    },
    "mixtral": {
        "model_type": "mixtral",
        "intermediate_size": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": False,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10_000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "some_windows": {
        "model_type": "qwen2",
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def tiny_checkpoint(family: str, dtype: str = "float32", **config_overrides: Any) -> Path:
    """The checkpoint's folder, which is shared within the process: copy it before changing it."""
    return _build(family, dtype, json.dumps(config_overrides, sort_keys=True))


def oracle_model(folder: Path, **options: Any) -> Any:
    """transformers' model of a checkpoint, in float32, with its vision tower if it has one."""
    options.setdefault("dtype", torch.float32)
    return _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def _auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


@functools.cache
def _build(family: str, dtype: str, overrides: str) -> Path:
    folder = _scratch() / f"tiny-{family}"
    own = copy.deepcopy((_CONFIGS | NEWER_CONFIGS)[family])  # transformers changes what it is given
    settings = {**_BASE, **own, **json.loads(overrides)}
    if family in WRAPPERS:
        outer = {"text_config": settings, "tie_word_embeddings": settings["tie_word_embeddings"]}
        settings = copy.deepcopy(WRAPPERS[family]) | outer
    config = AutoConfig.for_model(**settings)
    with torch.random.fork_rng(devices=[]):
        model = _auto_class(config).from_config(config)
    if family in FAMILIES:
        _randomise(model, seed=FAMILIES.index(family))
    else:
        _randomise_newer(model, seed=100 + NEWER_FAMILIES.index(family))
    model.generation_config = GenerationConfig(bos_token_id=BOS_ID, eos_token_id=list(EOS_IDS))
    transformers_logging.disable_progress_bar()
    shard_size = "150KB" if family == "llama" else "1GB"
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    if family == "kimi_k25":  # transformers saves the text model's layers as if they were a tower's
        stored = load_file(folder / "model.safetensors")
        published = {
            name.replace(".model.blocks.", ".model.layers."): stored[name] for name in stored
        }
        save_file(published, folder / "published", {"format": "pt"})
        (folder / "published").replace(folder / "model.safetensors")
    _tokenizer(adds_bos=family == "llama3").save_pretrained(folder)
    return folder


@functools.cache
def fp8_checkpoint(
    family: str, form: str = "block", dtype: str = "float32", block: tuple[int, int] = (32, 32)
) -> tuple[Path, Path]:
    """A checkpoint in one of FP8_FORMATS, and its twin: the same values, widened to float32.

    transformers needs a GPU for FP8, so the twin is the oracle. Scales differ several-fold from
    block to block. `dtype` is that of the other tensors, and of compressed-tensors' scales.
    """
    source, root = tiny_checkpoint(family, dtype), _scratch()
    generator = torch.Generator().manual_seed(FP8_FORMATS.index(form))
    tensors = {}
    for path in source.glob("*.safetensors"):
        tensors.update(load_file(path))
    narrow, wide = {}, {}
    for name, tensor in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        # Meta's checkpoints leave attention in 16 bits.
        converted = (
            r"\.(gate_proj|up_proj|down_proj|w\d)$" if form == "fbgemm" else r"(_proj|\.w\d)$"
        )
        if not re.search(converted, module):
            narrow[name], wide[name] = tensor, tensor.float()
            continue
        rows, columns = tensor.shape
        span = {"block": block, "tensor": (rows, columns)}.get(form.split("-")[-1], (1, columns))
        grid = (-(-rows // span[0]), -(-columns // span[1]))
        scales = tensor.abs().max() / 448 * (1.01 + 7 * torch.rand(grid, generator=generator))
        scales = scales.to(tensor.dtype if form.startswith("ct-") else torch.float32)
        spread = torch.kron(scales.float(), torch.ones(span))[:rows, :columns]
        narrow[name] = (tensor / spread).to(torch.float8_e4m3fn)
        wide[name] = narrow[name].float() * spread
        if form.endswith("tensor"):
            scales = scales.reshape(() if form == "tensor" else (1,))
            narrow[f"{module}.input_scale"] = torch.full_like(scales, 0.02)
        narrow[name + ("_scale_inv" if form == "block" else "_scale")] = scales
    folders = root / f"tiny-{family}-fp8", root / f"tiny-{family}-widened"
    changes = {"quantization_config": fp8_config(form, block)}, {"dtype": "float32"}
    for folder, weights, change in zip(folders, (narrow, wide), changes, strict=True):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | change))
    return folders


def fp8_config(form: str, block: tuple[int, int] = (128, 128)) -> dict[str, Any]:
    """The `quantization_config` of Qwen's, AutoFP8's, Meta's or a compressed-tensors checkpoint."""
    if form == "block":
        settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
        return {"quant_method": "fp8", **settings}
    if form == "tensor":
        return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    if form == "fbgemm":
        settings = {
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": ["lm_head", "self_attn"],
        }
        return {"quant_method": "fbgemm_fp8", **settings}
    strategy = form.removeprefix("ct-")
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None}
    structure = block if strategy == "block" else None
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": strategy, "block_structure": structure, "dynamic": False},
        "input_activations": {**fp8, "strategy": "token", "dynamic": strategy != "tensor"},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "quantization_status": "compressed",
    }


def _scratch() -> Path:
    root = tempfile.mkdtemp(prefix="kvrelay-checkpoint-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)


@torch.no_grad()
def _randomise(model: torch.nn.Module, seed: int) -> None:
    """With transformers' own small weights, attention is flat and greedy text repeats one token."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif name == "model.norm.weight":
            # Mixed signs, or a tied head would favour the token that it has just been given.
            parameter.copy_((1 + 0.2 * noise) * (-1) ** torch.arange(len(noise)))
        elif "norm" in name:
            parameter.copy_((1.3 if "q_norm" in name or "k_norm" in name else 1) + 0.2 * noise)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.copy_(2 * noise * parameter.shape[1] ** -0.5)
            # Special and padding ids get logits near 0, so greedy text runs to its limit, and
            # transformers, which knows no padding, picks the same tokens. Sampling can draw them.
            if "lm_head" in name or model.config.tie_word_embeddings:
                parameter[: len(SPECIAL_TOKENS)] *= 0.2
                parameter[TOKENIZER_SIZE:] *= 0.2
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1
            if name.endswith("mlp.gate.weight"):
                gain = 2  # scores far apart, so that rounding does not choose other experts
            parameter.copy_(gain * noise * parameter.shape[-1] ** -0.5)


@torch.no_grad()
def _randomise_newer(model: Any, seed: int) -> None:
    """As `_randomise`, and then every vector is far enough from its default to be missed."""
    _randomise(model, seed)
    generator = torch.Generator().manual_seed(seed + 1000)
    family = model.config.get_text_config().model_type
    zero_centred = family.startswith(("qwen3_5", "qwen3_next", "gemma3"))
    for name, tensor in sorted(model.state_dict().items()):
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("model.norm.weight"):
            tensor.copy_((1 + 0.2 * noise) * (-1) ** torch.arange(len(noise)))
        elif family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.mul_(0.4)  # Gemma 4 does not scale its scores
        elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.copy_(0.9 + 0.15 * noise)
        elif name.endswith(("router.weight", "router.proj.weight")):
            tensor.mul_(2 * tensor.shape[-1] ** 0.5 if "proj" in name else 2)  # as for mlp.gate
        elif name.endswith("A_log"):
            tensor.copy_(noise - 2.5)  # a state remembers from a few tokens to a hundred
        elif name.endswith(("dt_bias", "sinks")):
            tensor.copy_(noise + 2 * name.endswith("sinks"))
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(0.15 * noise)
        if zero_centred and "norm" in name and tensor.dim() == 1 and "linear_attn" not in name:
            tensor.sub_(1)


def _tokenizer(adds_bos: bool) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    assert tokenizer.get_vocab_size() == TOKENIZER_SIZE
    bos = SPECIAL_TOKENS[BOS_ID]
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, BOS_ID)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos if adds_bos else None,
        eos_token=SPECIAL_TOKENS[EOS_IDS[0]],
        chat_template=("{{ bos_token }}" if adds_bos else "") + CHAT_TEMPLATE,
    )
