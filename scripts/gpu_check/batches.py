"""Block tables and batches for the stages that call kernels or a decoder with no runner."""

import dataclasses
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from gpu_check.rig import Rig
from kvrelay.common.protocol.retention import Retention
from kvrelay.kernels.interface import Batch

BLOCK_SIZE = 16

Entry = tuple[int, int]  # the first position and the number of tokens


def make_tables(rig: Rig, rows: int, length: int) -> Tensor:
    """[rows, blocks] int32, scattered over the pool as after long use."""
    width = -(-length // BLOCK_SIZE)
    return torch.randperm(rows * width, device=rig.device).view(rows, width).int()


def make_batch(rig: Rig, tables: Tensor, entries: list[Entry], decodes: int) -> Batch:
    """Entry i is of row i."""
    ints = partial(torch.tensor, dtype=torch.int32, device=rig.device)
    counts = [count for _, count in entries]
    positions = ints([start + i for start, count in entries for i in range(count)])
    rows = ints([row for row, count in enumerate(counts) for _ in range(count)])
    return Batch(
        tokens=ints(rig.prompt(len(positions))),
        positions=positions,
        slots=tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        rows=ints(range(len(entries))),
        offsets=ints([0, *accumulate(counts)]),
        block_tables=tables,
        num_decodes=decodes,
        longest_chunk=max(counts[decodes:], default=0),
    )


def for_states(batch: Batch) -> Batch:
    """As a pool of states takes it: row i's state is block i, and no snapshot is made."""
    blocks = torch.arange(len(batch.block_tables), dtype=torch.int32, device=batch.slots.device)
    tables, slots = blocks[:, None].repeat(1, 2), torch.full_like(batch.slots, -1)
    return dataclasses.replace(batch, slots=slots, block_tables=tables)


def with_bounded(batch: Batch, retention: Retention | None) -> Batch:
    """A window's blocks have the ids of the paged ones."""
    if retention is None:
        return batch
    own = batch if retention.window else for_states(batch)
    return dataclasses.replace(batch, bounded_slots=own.slots, bounded_tables=own.block_tables)
