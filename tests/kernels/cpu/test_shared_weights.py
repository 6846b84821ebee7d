"""Workers with the same weights map one copy, and never one that is unfinished or another's."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.checkpoint.weights import Weights
from kvrelay.common.config import RunnerConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.common.runner import weight_sharing
from kvrelay.common.runner.build import build_runner
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.cpu import build, weight_bindings
from kvrelay.kernels.cpu.shared_weights import share_weights
from support.kernels import core_steps
from support.kernels.core_steps import Chunk, Stepper, odd_experts, random_tokens, same_bits
from support.models.checkpoints import fp8_checkpoint, tiny_checkpoint
from support.models.four_bit import four_bit_checkpoint, gpt_oss_checkpoint

ROOM_BYTES = 8 << 20
MATRIX = {"type": 2, "count": 1, "outputs": 5, "inputs": 7}
WORKER = f"""
import ctypes, sys
from kvrelay.kernels.cpu import bindings, weight_bindings
from kvrelay.kernels.cpu.shared_weights import share_weights

core = bindings.declare_functions(ctypes.CDLL(sys.argv[1]))
with share_weights(core, sys.argv[2], {ROOM_BYTES}, 60) as shared:
    shared.append(weight_bindings.Weights(**{MATRIX}), 3)
    print("packing", flush=True)
    input()
print("sealed", flush=True)
input()
"""


@pytest.fixture(scope="module")
def core():
    library = build.load_core()
    with share_weights(library, uuid.uuid4().hex, ROOM_BYTES, 1) as shared:
        if shared is None:
            pytest.skip("this system has no shared memory on huge pages")
    return library


@pytest.fixture(autouse=True)
def key(core, monkeypatch):
    """Tiny models share too, but not with those of another test."""
    unique, real = uuid.uuid4().hex, weight_sharing._key
    monkeypatch.setattr(weight_sharing, "_key", lambda *arguments: unique + real(*arguments))
    monkeypatch.setattr(weight_sharing, "LEAST_SHARED_BYTES", 0)
    monkeypatch.setattr(build, "load_core", lambda: core)
    return unique


@pytest.fixture
def packer(core, key):
    """Another process, in the middle of packing."""
    command = [sys.executable, "-c", WORKER, core._name, key]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        assert process.stdout.readline() == "packing\n"
        yield process
        process.kill()


def mappings(key):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split() for line in lines if key in line]


def copies(key):
    return len({inode for _, _, _, _, inode, *_ in mappings(key)})


def open_and_look(core, key, patience_s=60):
    """The weights, and whether another worker had packed them."""
    with share_weights(core, key, ROOM_BYTES, patience_s) as shared:
        return shared, shared.sealed


@pytest.mark.parametrize(
    ("checkpoint", "settings"),
    [
        (partial(tiny_checkpoint, "qwen2", "bfloat16"), {}),
        (odd_experts, {"quantization": "w8a8"}),
        (lambda: fp8_checkpoint("llama")[0], {}),
        (lambda: four_bit_checkpoint("mixtral", "gptq-ordered")[0], {}),
        (lambda: gpt_oss_checkpoint()[0], {}),
    ],
    ids=["biases", "experts in w8a8", "FP8", "ordered 4-bit experts", "MXFP4 with a clamped GLU"],
)
def test_later_workers_read_no_matrix_and_give_the_same_bits(
    checkpoint, settings, key, monkeypatch
):
    load, prompt = partial(Stepper, checkpoint(), **settings), Chunk(0, 0, random_tokens(20))
    expected = load().logits(prompt)
    monkeypatch.setattr(core_steps, "load_model", partial(load_model, share=True))
    first = load()
    monkeypatch.delattr(Weights, "linear")
    second = load(threads=2, block_size=32)
    assert same_bits(first.logits(prompt), expected)
    assert copies(key) == 1
    assert [access for _, access, *_ in mappings(key)] == ["r--s"] * 2
    del first
    gc.collect()
    restarted = load()
    assert same_bits(second.logits(prompt), expected)
    assert same_bits(restarted.logits(prompt), expected)
    del second, restarted
    gc.collect()
    assert copies(key) == 0
    assert not open_files(key)


def open_files(key):
    return [path for path in Path("/proc/self/fd").iterdir() if key in os.path.realpath(path)]


def test_runners_share_and_nobody_can_write_to_their_file(key):
    config = RunnerConfig(model=resolve_model(str(tiny_checkpoint("llama"))), num_blocks=8)
    with closing(build_runner(config)), closing(build_runner(config)):
        assert (len(mappings(key)), copies(key)) == (2, 1)
        with open_files(key)[0].open("r+b", buffering=0) as file, pytest.raises(PermissionError):
            file.write(b"x")


def test_other_weights_types_and_shards_get_copies_of_their_own(key):
    folder = str(tiny_checkpoint("llama"))
    config = RunnerConfig(model=resolve_model(folder))
    changes = [
        {},
        {"model": resolve_model(folder, dummy=True)},
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"shard": Shard(0, 2)},
        {"shard": Shard(1, 2)},
    ]
    models = [
        load_model(replace(config, **change), "cpu", object() if "shard" in change else None,
                   share=True)
        for change in changes
    ]  # fmt: skip
    assert copies(key) == len(models)


def test_weights_that_changed_while_they_were_packed_are_not_offered(key, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model")
    config, read = RunnerConfig(model=resolve_model(str(folder))), Weights.linear
    reads = []

    def touch_then_read(*arguments):
        reads.append(os.utime(folder / "model.safetensors", (1, 1)))
        return read(*arguments)

    monkeypatch.setattr(Weights, "linear", touch_then_read)
    with pytest.raises(ConfigError, match="changed while it was being read") as refusal:
        load_model(config, "cpu", share=True)
    assert refusal.traceback and copies(key) == 1  # the traceback keeps the file open
    reads.clear()
    load_model(config, "cpu", share=True)
    assert reads


def test_a_worker_waits_for_the_one_that_packs_and_outlives_it(core, key, packer):
    threading.Timer(0.1, packer.stdin.write, ["\n"]).start()
    shared, found = open_and_look(core, key)
    packer.kill()
    packer.wait()
    weights, experts = shared.read_next()
    assert found and experts == 3
    assert {name: getattr(weights, name) for name in MATRIX} == MATRIX


def test_a_worker_packs_if_the_one_that_it_waits_for_is_killed(core, key, packer):
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(open_and_look, core, key)
        packer.kill()
        assert not waiter.result()[1]


def test_a_worker_gives_up_on_one_that_is_stuck(core, key, packer, caplog):
    assert not open_and_look(core, key, patience_s=0.05)[1]
    assert "stopped waiting" in caplog.text


def test_nothing_outlives_the_last_worker(core, key, packer):
    packer.stdin.write("\n")
    assert packer.stdout.readline() == "sealed\n"
    packer.kill()
    packer.wait()
    assert not open_and_look(core, key)[1]


def test_weights_past_the_hosts_memory_are_refused(core, key):
    with share_weights(core, key, ROOM_BYTES, 1) as shared, pytest.raises(MemoryError):
        shared.append(weight_bindings.Weights(**MATRIX | {"inputs": ROOM_BYTES}), 0)


@pytest.mark.parametrize("missing", ["memory files", "huge pages"])
def test_without_the_mechanism_a_worker_keeps_its_own_copy(core, key, missing, monkeypatch):
    load, prompt = partial(Stepper, tiny_checkpoint("llama")), Chunk(0, 0, random_tokens(5))
    expected = load().logits(prompt)
    monkeypatch.setattr(core_steps, "load_model", partial(load_model, share=True))
    if missing == "memory files":
        monkeypatch.delattr(os, "memfd_create")
    else:
        monkeypatch.setattr(core, "core_collapse_pages", lambda *_: 0)
    own = load()
    assert same_bits(own.logits(prompt), expected)
    assert copies(key) == 0
