"""A worker loads the weights and the tokenizer that its cluster started with, or none."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.common.checkpoint import fingerprint
from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.grammar import load_grammar_vocabulary
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.cache_dir import cache_dir
from kvrelay.proxy.text.tokenizer import TextTokenizer
from support.models.editing import edit_tensors, refusal


def change_one_element(path):
    """In the largest matrix, far from its start, middle and end."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    matrix = max(tensors.values(), key=len)
    matrix[len(matrix) // 4, 3] += 1
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen3", "llama"], ids=["one file", "shards"])
def test_weights_that_were_replaced_are_refused_until_they_are_put_back(checkpoint, family):
    folder = checkpoint(family)
    config = RunnerConfig(model=resolve_model(str(folder)))
    path = max(folder.glob("*.safetensors"))
    backup = shutil.copy(path, folder.parent / "backup")
    change_one_element(path)
    assert resolve_model(str(folder)).fingerprint != config.model.fingerprint
    with pytest.raises(ConfigError, match="no longer those that the server started with"):
        load_model(config, "reference")
    backup.replace(path)
    assert load_model(config, "reference").block_bytes


def test_weights_that_change_while_they_load_are_refused(checkpoint, monkeypatch):
    folder, read = checkpoint(), Weights.vector

    def change_then_read(*arguments):
        change_one_element(folder / "model.safetensors")
        return read(*arguments)

    config = RunnerConfig(model=resolve_model(str(folder)))
    monkeypatch.setattr(Weights, "vector", change_then_read)
    with pytest.raises(ConfigError, match="changed while it was being read"):
        load_model(config, "reference")


def test_large_weights_are_hashed_once_until_a_file_is_touched(checkpoint, monkeypatch):
    hashed, hash_tensors = [], fingerprint._hash_tensors
    monkeypatch.setattr(fingerprint, "_hash_tensors", lambda t: hashed.append(1) or hash_tensors(t))
    monkeypatch.setattr(fingerprint, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_STEP_S", 0.05)
    monkeypatch.setattr(fingerprint, "_READ_BYTES", 1000)
    path = checkpoint() / "model.safetensors"
    config = RunnerConfig(model=resolve_model(str(path.parent)))
    load_model(config, "reference")
    assert len(hashed) == 1

    (entry,) = cache_dir().glob("weight-digests-v1/*")
    entry.write_text(entry.read_text()[:9])
    weights = Weights(config.model, None)
    os.link(path, path.with_name("link"))  # in mid-load, which changes no weight
    weights.check_unchanged()
    assert len(hashed) == 3

    times = path.stat()
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"edit")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ConfigError, match="no longer those"):
        weights.check_unchanged()


def test_a_head_that_differs_from_a_tied_embedding_in_one_element_is_used(checkpoint):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][100, 3] += 1

    edit_tensors(folder := checkpoint("qwen3"), add_head)
    assert not resolve_model(str(folder)).spec.tied_embeddings


def test_a_bias_on_the_head_is_refused(checkpoint):
    folder = checkpoint("qwen2")
    edit_tensors(folder, lambda t: t.update({"lm_head.bias": t["lm_head.weight"][:, 0].clone()}))
    assert "lm_head.bias, which config.json has no place for" in refusal(folder)


@pytest.mark.parametrize("load", [load_grammar_vocabulary, TextTokenizer])
def test_a_tokenizer_that_was_replaced_is_refused(checkpoint, load):
    folder = checkpoint()
    model, path = resolve_model(str(folder)), folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|begin|>", "<|start|>"))
    with pytest.raises(ConfigError, match="no longer the one that the server started with"):
        load(model)
