"""The core computes what transformers does, and the same bits however the work is divided."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import psutil
import pytest
import torch

from support.kernels.core_programs import assert_any_batches_give
from support.kernels.core_steps import (
    Chunk,
    Stepper,
    helpers_since,
    int32,
    is_asleep,
    load_oracle,
    odd_checkpoint,
    odd_experts,
    random_tokens,
    same_bits,
    thread_ids,
    windowed,
)
from support.link_ends import until
from support.models.checkpoints import FAMILIES, fp8_checkpoint, tiny_checkpoint


def assert_matches_transformers(folder: Path, count: int) -> None:
    tokens = random_tokens(count)
    expected = load_oracle(folder)(torch.tensor([tokens])).logits[0]
    found = Stepper(folder, threads=2, dtype="float32").logits(Chunk(0, 0, tokens))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *product(FAMILIES, ["float32"]),
        *product(["llama", "qwen2", "qwen3", "mixtral"], ["bfloat16", "float16"]),
    ],
)
def test_matches_transformers(family, dtype):
    assert_matches_transformers(tiny_checkpoint(family, dtype), 300)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(6, 2, 22), (3, 3, 2), (7, 1, 80), (50, 1, 6)]
)
def test_any_dimensions_match_transformers(heads, kv_heads, head_dim):
    assert_matches_transformers(odd_checkpoint(heads, kv_heads, head_dim), 610)


def test_any_experts_match_transformers():
    assert_matches_transformers(odd_experts(), 610)


@pytest.mark.parametrize("window", [1, 300])
def test_any_window_matches_transformers(window):
    assert_matches_transformers(windowed(window), 610)


@pytest.mark.parametrize("block_size", [1, 16])
def test_keys_before_the_window_are_not_used(block_size):
    tokens, stepper = random_tokens(700), Stepper(windowed(300), block_size=block_size, threads=2)
    expected = stepper.logits(Chunk(0, 0, tokens))
    for start, end in [(603, 699), (699, 700)]:
        passed = (start - 299) // block_size
        stepper.poison(stepper.tables[0, :passed])
        stepper.poison(stepper.bounded_tables[0, :passed], bounded=True)
        assert same_bits(stepper.logits(Chunk(0, start, tokens[start:end])), expected[start:end])


INT8, FP8_POOL = {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}
# A checkpoint, its settings, and the block sizes to try.
VARIANTS = {
    "odd": (odd_checkpoint, {"dtype": "float32"}, (1, 8, 64)),
    "bfloat16": (odd_checkpoint, {"dtype": "bfloat16"}, (1, 16)),
    "w8a8": (odd_experts, {"quantization": "w8a8"}, (32,)),
    "float16": (lambda: tiny_checkpoint("llama", "float16"), {"dtype": "float16"}, (2, 128)),
    "wide heads": (lambda: odd_checkpoint(7, 1, 80), {}, (4, 256)),
    "int8 and an fp8 pool": (odd_checkpoint, INT8 | FP8_POOL, (1, 64)),
    "short window": (lambda: tiny_checkpoint("mistral"), FP8_POOL, (4,)),
    "long window": (lambda: windowed(300), {}, (2, 256)),
    "some windows": (lambda: tiny_checkpoint("some_windows"), {}, (16,)),
    "experts": (odd_experts, {}, (16,)),
    "int8 experts": (odd_experts, INT8, (8,)),
    "fp8 experts": (lambda: fp8_checkpoint("mixtral", "block")[0], FP8_POOL, (32,)),
}
CASES = [(name, size) for name, (_, _, sizes) in VARIANTS.items() for size in sizes]


@pytest.mark.parametrize(("variant", "block_size"), CASES)
def test_logits_do_not_depend_on_batch_chunks_threads_or_blocks(variant, block_size):
    seed, (checkpoint, settings, _) = CASES.index((variant, block_size)), VARIANTS[variant]
    prompts = [random_tokens(count, seed + count) for count in (1, 17, 256, 257, 800)]
    alone = Stepper(checkpoint(), **settings)
    expected = [alone.logits(Chunk(0, 0, prompt)) for prompt in prompts]

    settings = {**settings, "block_size": block_size, "threads": (1, 2, 3, 8)[seed % 4]}
    mixed = Stepper(checkpoint(), len(prompts), seed=seed, **settings)
    assert_any_batches_give(mixed, prompts, expected, seed)


@pytest.mark.parametrize("variant", ["odd", "int8 and an fp8 pool", "long window", "fp8 experts"])
def test_decoding_gives_the_bits_of_prefill(variant):
    tokens, (checkpoint, settings, _) = random_tokens(570), VARIANTS[variant]
    expected = Stepper(checkpoint(), **settings).logits(Chunk(0, 0, tokens))
    decoder = Stepper(checkpoint(), threads=2, **settings)
    found = [decoder.logits(Chunk(0, at, [token])) for at, token in enumerate(tokens)]
    assert same_bits(torch.cat(found), expected)


@pytest.mark.parametrize("variant", ["odd", "short window"])
@pytest.mark.parametrize("keep", [[0], [0, 520], [1499], [3, 527, 528, 529, 1100]])
def test_a_step_longer_than_a_slice_keeps_the_right_tokens(keep, variant):
    chunks = [Chunk(0, 0, random_tokens(700)), Chunk(1, 0, random_tokens(800, seed=1))]
    checkpoint, settings, _ = VARIANTS[variant]
    stepper = Stepper(checkpoint(), rows=2, threads=2, **settings)
    found = stepper.logits(*chunks, keep=keep)
    assert same_bits(found, torch.cat([stepper.logits(chunk) for chunk in chunks])[keep])


@pytest.mark.parametrize("block_size", [4, 16, 64])
def test_blocks_carry_a_sequence_to_another_model(block_size):
    tokens = random_tokens(71)
    sender = Stepper(odd_checkpoint(), block_size=block_size)
    receiver = Stepper(odd_checkpoint(), block_size=block_size, seed=1, threads=2)
    assert sender.logits(Chunk(0, 0, tokens[:70]), keep=[]).shape == (0, 389)
    count = -(-70 // block_size)
    packed = torch.empty(count, sender.model.block_bytes, dtype=torch.uint8)
    sender.model.gather_blocks(sender.tables[0, :count], packed)
    receiver.model.scatter_blocks(receiver.tables[0, :count], packed)
    expected = sender.logits(Chunk(0, 0, tokens))[70:]
    assert same_bits(receiver.logits(Chunk(0, 70, tokens[70:])), expected)


def test_transfers_run_beside_steps():
    stepper = Stepper(odd_checkpoint(), rows=2, length=128, threads=2)
    chunk, blocks = Chunk(0, 0, random_tokens(128)), stepper.tables[1]
    expected = stepper.logits(chunk)
    finished = threading.Event()

    def transfer() -> None:
        while not finished.is_set():
            sent = torch.randint(256, (len(blocks), stepper.model.block_bytes), dtype=torch.uint8)
            back = torch.empty_like(sent)
            stepper.model.scatter_blocks(blocks, sent)
            stepper.model.gather_blocks(blocks, back)
            assert torch.equal(back, sent)

    with ThreadPoolExecutor() as threads:
        link = threads.submit(transfer)
        try:
            assert all(same_bits(stepper.logits(chunk), expected) for _ in range(30))
        finally:
            finished.set()
        link.result()


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("tokens", int32([0, 389]), "vocabulary"),
        ("tokens", int32([-1, 0]), "vocabulary"),
        ("tokens", torch.tensor([0, 1]), "int32"),
        ("positions", int32([0, 2048]), "context"),
        ("positions", int32([0, 32]), "block table"),
        ("slots", int32([0, 32]), "pool"),
        ("rows", int32([1]), "row"),
        ("offsets", int32([0, 3]), "offsets"),
        ("block_tables", int32([2, 0]).view(1, 2), "pool"),
    ],
)
def test_a_bad_batch_is_an_error(field, values, message):
    stepper = Stepper(odd_checkpoint(), length=32)
    batch = dataclasses.replace(stepper.batch([Chunk(0, 0, [5, 6])]), **{field: values})
    with pytest.raises(ValueError, match=message):
        stepper.model.forward(batch, None)


def test_bad_kept_tokens_and_blocks_are_errors():
    stepper = Stepper(odd_checkpoint(), length=32)
    for keep in ([2], [1, 0], [-1]):
        with pytest.raises(ValueError, match="kept"):
            stepper.logits(Chunk(0, 0, [5, 6]), keep=keep)
    packed = torch.empty(1, stepper.model.block_bytes, dtype=torch.uint8)
    with pytest.raises(ValueError, match="pool"):
        stepper.model.gather_blocks(int32([2]), packed)
    with pytest.raises(ValueError, match="expected"):
        stepper.model.scatter_blocks(int32([0, 1]), packed)


def test_the_pool_takes_no_memory_until_it_is_used():
    model = Stepper(odd_checkpoint()).model
    before = psutil.Process().memory_info().rss
    model.allocate_pool(2**30 // model.block_bytes)
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads thread states from /proc")
def test_threads_sleep_when_idle_and_end_with_the_model():
    Stepper(odd_checkpoint())  # whatever threads the libraries start are now running
    before = thread_ids()
    stepper = Stepper(odd_checkpoint(), threads=4)
    stepper.logits(Chunk(0, 0, random_tokens(50)))
    started = helpers_since(before, most=3)
    assert len(started) == 3
    until(lambda: all(map(is_asleep, started)))
    del stepper
    until(lambda: not thread_ids() & started)
