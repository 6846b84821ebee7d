"""Loads tiny decoders, runs steps on them and compares them with transformers."""

import functools
import weakref
from dataclasses import replace

import torch

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import RunnerConfig
from kvrelay.common.runner.load import load_model
from kvrelay.kernels.cpu.executor import CpuExecutor
from support.kernels.batches import DEVICE, PADDING, Entry, int32, make_batch, shuffled_tables
from support.models.checkpoints import oracle_model, tiny_checkpoint

BLOCK_SIZE = 4
TABLES = shuffled_tables(3, 80, BLOCK_SIZE)
TEXTS = torch.randint(4, 384, (3, 80), generator=torch.Generator().manual_seed(0))
FORMS = ["reference", "triton"]

_RETENTIONS = weakref.WeakKeyDictionary()  # by decoder


def load(kernels, family="qwen3", shape=None, ranks=None, folder=None, **settings):
    """folder: in place of the family's checkpoint. A built-in shape gets dummy weights."""
    name = str(folder or tiny_checkpoint(family, **(shape or {})))
    model = resolve_model(name, dummy=name.startswith("shape:"))
    config = RunnerConfig(model=model, device=DEVICE, block_size=BLOCK_SIZE, **settings)
    decoder = load_model(config, kernels, ranks)
    decoder.allocate_pool(TABLES.numel(), TABLES.numel() if decoder.bounded else 0)
    for pool in filter(None, (decoder, decoder.bounded)):
        nan = torch.full((TABLES.numel(), pool.block_bytes), 0xFF, dtype=torch.uint8, device=DEVICE)
        pool.scatter_blocks(TABLES.flatten().to(DEVICE), nan)
    _RETENTIONS[decoder] = model.spec.pools.retention
    return decoder


def of_entries(by_position, entries):
    return torch.cat([by_position[row, start : start + count] for row, start, count in entries])


def step(decoder, entries, num_decodes=0, keep=None):
    batch = make_batch(
        entries, num_decodes, TABLES, BLOCK_SIZE, of_entries(TEXTS, entries).tolist()
    )
    retention = _RETENTIONS.get(decoder)
    if retention and retention.window:
        batch = replace(batch, bounded_slots=batch.slots, bounded_tables=batch.block_tables)
    elif retention:  # each row keeps its state in one block, and asks for no snapshot
        states = batch.block_tables[:, :1].repeat(1, 2)
        no_slots = torch.full_like(batch.slots, -1)
        batch = replace(batch, bounded_slots=no_slots, bounded_tables=states)
    return decoder.logits(decoder.forward(batch, None if keep is None else int32(keep))).cpu()


@functools.cache
@torch.no_grad()
def oracle(family, **shape):
    return oracle_model(tiny_checkpoint(family, **shape))(TEXTS).logits


def check_against_transformers(decoder, expected, atol):
    def check(actual, wanted):
        torch.testing.assert_close(actual, wanted, atol=atol, rtol=0)

    prompts = [Entry(0, 0, 70), Entry(1, 0, 5)]
    check(step(decoder, prompts), of_entries(expected, prompts))
    mixed = [Entry(0, 70, 1), Entry(1, 5, 9), Entry(2, 0, 3)]
    check(step(decoder, mixed, 1, keep=[0, 9]), of_entries(expected, mixed)[[0, 9]])
    decodes = [Entry(2, 3, 1), Entry(0, 71, 1)]
    padding = [] if isinstance(decoder, CpuExecutor) else [PADDING]  # only a graph pads
    padded = step(decoder, decodes + padding, len(decodes + padding))
    check(padded[:2], of_entries(expected, decodes))
    assert padded.isfinite().all()
    return padded
