"""The launcher and the proxy use transformers with no torch, and must read a model alike."""

import shutil
import subprocess
import sys

import msgspec
from tokenizers import Tokenizer

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelInfo
from support.models.checkpoints import FAMILIES, fp8_checkpoint, tiny_checkpoint

RESOLVE = """
import sys, msgspec
from kvrelay.process.imports import import_transformers_alone
import_transformers_alone()
from kvrelay.common.checkpoint.resolve import resolve_model
models = [resolve_model(name) for name in sys.argv[1:]]
assert "torch" not in sys.modules
import torch  # a worker still can
sys.stdout.buffer.write(msgspec.json.encode(models))
"""


def test_every_family_resolves_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old = shutil.copytree(tiny_checkpoint("qwen2", "bfloat16"), tmp_path / "old-tokenizer")
    Tokenizer.from_file(str(old / "tokenizer.json")).model.save(str(old))
    (old / "tokenizer.json").unlink()
    (old / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    names = list(map(str, [*map(tiny_checkpoint, FAMILIES), fp8_checkpoint("mistral")[0], old]))
    done = subprocess.run([sys.executable, "-P", "-c", RESOLVE, *names], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert msgspec.json.decode(done.stdout, type=list[ModelInfo]) == list(map(resolve_model, names))
