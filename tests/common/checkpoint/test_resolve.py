"""What is learnt from a folder, and how a bad one is refused."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import asdict
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.tokenizer import load_tokenizer
from kvrelay.common.models.rope import Llama3Rope, Rope
from kvrelay.common.models.shapes import SHAPES
from kvrelay.kernels.cache_dir import cache_dir
from support.models.checkpoints import EOS_IDS, SMOLLM, TOKENIZER_SIZE, tiny_checkpoint
from support.models.editing import edit_tensors, refusal

TEXT = "Hello there, 세계 🙂"
DOWN = "model.layers.1.mlp.down_proj.weight"


def remove(folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()


@pytest.mark.parametrize(
    ("family", "switches"),
    [
        ("llama", {"qkv_bias", "out_bias", "bias"}),
        ("llama3", set()),
        ("qwen2", {"qkv_bias"}),
        ("qwen3", {"tied_embeddings"}),
    ],
)
def test_each_family_is_described(family, switches):
    model = resolve_model(str(tiny_checkpoint(family)))
    spec = model.spec
    (layer,) = set(spec.layers)
    fields = asdict(spec) | asdict(layer.mixer) | asdict(layer.mlp)
    assert {name for name, value in fields.items() if value is True} == switches
    assert layer.mixer.qk_norm_eps == (1e-6 if family == "qwen3" else 0)
    assert layer.mixer.rope.scaling == (Llama3Rope(8, 1, 4, 64) if family == "llama3" else None)
    assert (model.token_limit, model.eos_token_ids) == (TOKENIZER_SIZE, EOS_IDS)
    assert (spec.vocab_size > model.token_limit) == (family == "qwen2")


def test_a_real_model_resolves_by_name():
    model = resolve_model(SMOLLM)
    assert (len(model.spec.layers), model.spec.checkpoint_dtype) == (30, "bfloat16")
    assert (model.token_limit, model.eos_token_ids) == (49_152, (2,))
    assert resolve_model(model.weights_dir).fingerprint == model.fingerprint


def test_a_config_from_before_transformers_5_means_the_same(checkpoint):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    old = {"rope_parameters": None, "head_dim": None, "dtype": None, "torch_dtype": "float16"}
    folder = checkpoint("llama3", **old, rope_theta=500_000, rope_scaling=scaling)
    spec = resolve_model(str(folder), dummy=True).spec
    assert spec.layers[0].mixer.rope == Rope(500_000, Llama3Rope(8, 1, 4, 64))
    assert (spec.layers[0].mixer.head_dim, spec.checkpoint_dtype) == (16, "float16")
    assert resolve_model(str(folder)).spec.checkpoint_dtype == "float32"  # what the files hold


def test_a_window_that_is_named_but_unused_is_accepted(checkpoint):
    folder = checkpoint("qwen2", sliding_window=128, use_sliding_window=False, layer_types=None)
    assert resolve_model(str(folder)).spec.family == "qwen2"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": None}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling replaces"),
        ({"rope_parameters": {"factor": 4.0}}, "no rope_type"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "one kind of layer"),
        ({"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 0}, "intermediate_size"),
        ({"intermediate_size": 128}, "calls for [128, 64]"),
        ({"vocab_size": 300}, "tokenizer has 384 tokens"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no place for"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(checkpoint, changes, cause):
    assert cause in refusal(checkpoint(**changes))


@pytest.mark.parametrize("content", [b"{broken", b"[]", b"\xff\xfe\xfd"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
    ],
)
def test_broken_json_names_its_file(checkpoint, name, content):
    folder = checkpoint("llama")
    (folder / name).write_bytes(content)
    assert name in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs\noid sha256:0"), "git lfs pull"),
    ],
)
def test_a_damaged_shard_is_named(checkpoint, damage, cause):
    folder = checkpoint("llama")
    shard = sorted(folder.glob("*.safetensors"))[1]
    damage(shard)
    message = refusal(folder)
    assert cause in message
    assert shard.name in message


@pytest.mark.parametrize(
    ("weight_map", "cause"), [({}, "no weight_map"), ({"a": "../b"}, "outside its folder")]
)
def test_a_bad_index_is_refused(checkpoint, weight_map, cause):
    folder = checkpoint("llama")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lack the tensor {DOWN}"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), "stored as I8"),
        (lambda tensors: tensors.update({f"{DOWN}_scale": torch.ones(1)}), "no place for"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(checkpoint, edit, cause):
    folder = checkpoint()
    edit_tensors(folder, edit)
    assert cause in refusal(folder)


def test_missing_parts_are_named(checkpoint, tmp_path):
    folder = checkpoint()
    assert "no such folder" in refusal(tmp_path / "absent")
    assert "it is a file" in refusal(folder / "config.json")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only in .bin files" in refusal(folder)
    (folder / "pytorch_model.bin").rename(folder / "consolidated.safetensors")
    assert "Mistral's own format" in refusal(folder)
    remove(folder, "consolidated*")
    assert "no weights" in refusal(folder)
    remove(folder, "tokenizer*")
    assert "no tokenizer" in refusal(folder)
    remove(folder, "config.json")
    assert "no config.json" in refusal(folder)


@pytest.mark.parametrize(("scale", "tied"), [(1, True), (2, False)])
def test_a_stored_head_is_used_if_it_is_not_the_embedding(checkpoint, scale, tied):
    folder = checkpoint()
    head = "lm_head.weight"
    edit_tensors(folder, lambda t: t.update({head: scale * t["model.embed_tokens.weight"]}))
    assert resolve_model(str(folder)).spec.tied_embeddings == tied


def test_the_fingerprint_follows_the_weights_and_not_the_place(checkpoint):
    original = resolve_model(str(tiny_checkpoint("qwen3"))).fingerprint
    moved, tuned = checkpoint(), checkpoint()
    edit_tensors(moved, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    edit_tensors(tuned, lambda tensors: tensors[DOWN].mul_(1.001))
    assert resolve_model(str(moved)).fingerprint == original
    others = [
        resolve_model(str(tuned)),
        resolve_model(str(moved), dummy=True),
        resolve_model(str(checkpoint(rms_norm_eps=1e-3))),
    ]
    assert len({original, *(model.fingerprint for model in others)}) == 4


def test_generation_settings(checkpoint):
    folder = checkpoint(eos_token_id=7)
    path = folder / "generation_config.json"
    path.write_text('{"temperature": 0.6, "top_k": 20, "top_p": null, "num_beams": 1}')
    model = resolve_model(str(folder))
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert model.eos_token_ids == (7, EOS_IDS[0])  # the config's, then the tokenizer's
    path.write_text('{"temperature": "warm"}')
    assert "temperature must be a number" in refusal(folder)
    path.write_text('{"eos_token_id": [2, 9999]}')
    assert "eos_token_id" in refusal(folder)


def write_tekken(folder: Path) -> None:
    names = ["<unk>", "<s>", "</s>", "<pad>", "[INST]", "[/INST]"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    config = {"default_vocab_size": len(names) + len(pieces), "default_num_special_tokens": 6}
    tekken = {
        "config": {**config, "pattern": r" ?\w+|\W", "num_vocab_tokens": 257, "version": "v7"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def test_tekken_is_converted_unless_there_is_a_tokenizer_json(checkpoint, monkeypatch):
    # With mistral-common installed, AutoTokenizer gives a class that has no tokenizer.json.
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    folder = checkpoint()
    write_tekken(folder)
    assert resolve_model(str(folder)).tokenizer_dir == str(folder)
    remove(folder, "tokenizer*")
    tokenizer = load_tokenizer(resolve_model(str(folder)).tokenizer_dir)
    assert tokenizer.encode("[INST]hi!") == [1, 4, 6 + 256, 6 + ord("!")]
    assert tokenizer.chat_template == (folder / "chat_template.jinja").read_text()


def test_a_sentencepiece_model_names_the_package_that_it_needs(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    folder = checkpoint()
    remove(folder, "tokenizer.json")
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    assert "`pip install sentencepiece" in refusal(folder) and "tiktoken" not in refusal(folder)


def test_an_old_tokenizer_is_converted_into_the_cache(checkpoint):
    folder = checkpoint("qwen2")
    expected = AutoTokenizer.from_pretrained(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    remove(folder, "tokenizer.json")
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    converted = Path(resolve_model(str(folder)).tokenizer_dir)
    assert converted.is_relative_to(cache_dir())
    assert Tokenizer.from_file(str(converted / "tokenizer.json")).encode(TEXT).ids == (
        expected.encode(TEXT)
    )
    assert AutoTokenizer.from_pretrained(converted).chat_template == expected.chat_template
    whole = (converted / "tokenizer.json").read_bytes()
    (converted / "tokenizer.json").write_bytes(whole[: len(whole) // 2])
    resolve_model(str(folder))
    assert (converted / "tokenizer.json").read_bytes() == whole


def test_dummy_needs_only_a_config(checkpoint):
    folder = checkpoint("qwen2")
    remove(folder, "*.safetensors")
    assert resolve_model(str(folder), dummy=True).tokenizer_dir == str(folder)
    remove(folder, "tokenizer*", "*.jinja", "generation_config.json")
    model = resolve_model(str(folder), dummy=True)
    tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_dir)
    assert model.weights_dir is None
    assert len(tokenizer) == model.token_limit == model.spec.vocab_size
    assert model.eos_token_ids == (tokenizer.eos_token_id,)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert all(tokenizer.decode([token]) for token in range(model.token_limit))
    assert TEXT in tokenizer.apply_chat_template(
        [{"role": "user", "content": TEXT}], tokenize=False
    )


def test_a_stand_in_that_cannot_be_made_says_why(checkpoint, tmp_path, monkeypatch):
    folder = checkpoint(vocab_size=100)
    remove(folder, "tokenizer*")
    assert "at least 258" in refusal(folder, dummy=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert "XDG_CACHE_HOME" in refusal("shape:tiny", dummy=True)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("shape:qwen3-0.6b", 0.60),
        ("shape:qwen3-8b", 8.19),
        ("shape:llama-3.1-8b", 8.03),
        ("shape:llama-3.1-70b", 70.55),
        ("shape:mistral-7b", 7.24),
        ("shape:mixtral-8x7b", 46.70),
        ("shape:qwen3-30b-a3b", 30.53),
    ],
)
def test_built_in_shapes_have_their_models_sizes(name, billions):
    count = sum(torch.Size(fused.shape).numel() for fused in SHAPES[name].held_tensors())
    assert round(count / 1e9, 2) == billions


def test_built_in_shapes_resolve_only_as_dummies():
    model = resolve_model("shape:qwen3-0.6b", dummy=True)
    tokenizer = Tokenizer.from_file(f"{model.tokenizer_dir}/tokenizer.json")
    assert tokenizer.get_vocab_size() == model.spec.vocab_size
    assert model.eos_token_ids == (tokenizer.token_to_id("<|im_end|>"),)
    assert "--load-format dummy" in refusal("shape:tiny")
    assert "shape:qwen3-8b" in refusal("shape:huge", dummy=True)


def test_a_worker_does_not_import_transformers():
    code = (
        "import sys, kvrelay.common.runner.load,"
        "kvrelay.common.transfer.pair_links; sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
