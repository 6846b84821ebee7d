"""In float32, the core's logits are, bit for bit, those of the first release, run beside it."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from support.kernels.core_steps import odd_checkpoint, odd_experts, same_bits
from support.models.checkpoints import SMOLLM, fp8_checkpoint, tiny_checkpoint

ROOT = Path(__file__).parents[3]
RELEASE = "3ce76f4"
FLOAT32 = {"dtype": "float32"}
FAMILIES = ("llama", "llama3", "qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe")

# Each tree brings its own test helpers, whose interfaces are the same.
HELPERS = {
    "released": "from cpu_core.steps import *\nfrom support.ranks import *",
    "current": "from support.kernels.core_steps import *\nfrom support.models.ranks import *",
}
PROGRAM = """
import json, sys

def run(folder, count, **settings):
    stepper = Stepper(folder, rows=2, length=count + 1, threads=2, **settings)
    prompts = [Chunk(0, 0, random_tokens(count)), Chunk(1, 0, random_tokens(9, seed=1))]
    prefill = stepper.logits(*prompts, keep=[0, count // 2, count - 1, count + 8])
    return torch.cat([prefill, stepper.logits(Chunk(0, count, [5]), Chunk(1, 9, [6]))])

results = {}
for name, (folder, count, size, settings) in json.loads(sys.argv[1]).items():
    def work(shard, ranks):
        return run(folder, count, shard=shard, ranks=ranks if size > 1 else None, **settings)
    results[name] = on_ranks(size, work)[0]
torch.save(results, sys.argv[2])
"""


def cases(long: bool) -> dict:
    """By name: a checkpoint, a prompt's length, a number of ranks, and settings."""
    narrow = {"quantization": "int8", "kv_cache_dtype": "fp8"}
    found = {
        "odd": (odd_checkpoint(), 600, 1, FLOAT32),
        "odd experts": (odd_experts(), 600, 2, FLOAT32),
    }
    # Its matmuls take their inputs in several chunks.
    wide = tiny_checkpoint(
        "qwen2", "bfloat16", hidden_size=800, intermediate_size=1700, head_dim=16
    )
    found |= {"wide": (wide, 130, 1, FLOAT32), "wide int8": (wide, 130, 1, narrow)}
    for size in (1, 3) if long else ():  # its 9 heads do not divide among 2 ranks
        found[f"SmolLM2 on {size}"] = (SMOLLM, 300, size, FLOAT32)
        found[f"SmolLM2 in 8 bits on {size}"] = (SMOLLM, 300, size, narrow)
    sizes = itertools.cycle([(1, 2)] if long else [(1,), (2,)])
    for family in FAMILIES:
        forms = {
            "bfloat16": (tiny_checkpoint(family, "bfloat16"), FLOAT32),
            "int8": (tiny_checkpoint(family), narrow),
            "FP8": (fp8_checkpoint(family)[0], {}),
        }
        for form, (folder, settings) in forms.items():
            found |= {f"{family} {form} on {n}": (folder, 70, n, settings) for n in next(sizes)}
    return found


@pytest.fixture(scope="module")
def released_paths(tmp_path_factory):
    tree = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in the checkout's history")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    (tree / "scripts/kvrelay/__init__.py").touch()
    for folder in ("common", "kernels"):
        (tree / "scripts/kvrelay" / folder).symlink_to(tree / folder)
    return [tree / "scripts", tree / "tests"]


def test_logits_are_those_of_the_release(request, released_paths, tmp_path):
    wanted = cases(request.config.getoption("--long"))
    paths = {"released": released_paths, "current": [ROOT / "scripts", ROOT / "tests"]}
    for tree, helpers in HELPERS.items():
        arguments = [msgspec.json.encode(wanted, enc_hook=str), tmp_path / tree]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths[tree]))}
        subprocess.run([sys.executable, "-Pc", helpers + PROGRAM, *arguments], env=env, check=True)
    released, current = (torch.load(tmp_path / tree) for tree in HELPERS)
    assert [name for name in wanted if not same_bits(released[name], current[name])] == []
