"""Builds batches and sampling rows as a runner would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch, SamplingRows

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
# The interpreter cannot compute in bfloat16.
DTYPES = [torch.float32, torch.float16] + ([] if DEVICE == "cpu" else [torch.bfloat16])


class Entry(NamedTuple):
    row: int
    start: int
    count: int


PADDING = Entry(-1, 0, 1)


def shuffled_tables(rows: int, length: int, block_size: int) -> Tensor:
    """[rows, blocks per sequence] on the CPU, in which every block of the pool appears once."""
    width = -(-length // block_size)
    order = torch.randperm(rows * width, generator=torch.Generator().manual_seed(0))
    return order.view(rows, width).int()


def slots_of(tables: Tensor, block_size: int, entry: Entry) -> list[int]:
    if entry.row < 0:
        return [-1] * entry.count
    positions = np.arange(entry.start, entry.start + entry.count)
    blocks = tables.cpu().numpy()[entry.row, positions // block_size].astype(np.int64)
    return (blocks * block_size + positions % block_size).tolist()


def make_batch(
    entries: Sequence[Entry],
    num_decodes: int,
    tables: Tensor,
    block_size: int,
    tokens: Sequence[int] | None = None,
    device: str = DEVICE,
) -> Batch:
    """Its tensors are slices of one buffer, so their alignment varies with the batch."""
    counts = [entry.count for entry in entries]
    parts = [
        [0] * sum(counts) if tokens is None else tokens,
        [entry.start + i for entry in entries for i in range(entry.count)],
        [slot for entry in entries for slot in slots_of(tables, block_size, entry)],
        [entry.row for entry in entries],
        [0, *accumulate(counts)],
    ]
    packed = torch.tensor([n for part in parts for n in part], dtype=torch.int32, device=device)
    return Batch(
        *packed.split([len(part) for part in parts]),
        block_tables=tables.to(device),
        num_decodes=num_decodes,
        longest_chunk=max(counts[num_decodes:], default=0),
    )


def state_batch(
    entries: Sequence[Entry],
    tables: Sequence[Sequence[int]],
    snapshots: Mapping[int, int] | None = None,
) -> Batch:
    """A batch as a pool of states sees it.

    tables: each row's source and destination. snapshots: blocks, by a token's index in the batch.
    """
    batch = make_batch(entries, 0, torch.zeros((len(tables), 1), dtype=torch.int32), 1 << 20)
    slots = [(snapshots or {}).get(token, -1) for token in range(len(batch.tokens))]
    return replace(batch, slots=int32(slots), block_tables=int32(tables))


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def make_rows(filters: Sequence[Filters], device: str = DEVICE) -> SamplingRows:
    temperature, top_k, top_p, min_p = zip(*filters, strict=True)
    generator = torch.Generator().manual_seed(1)
    return SamplingRows(
        torch.tensor(temperature, dtype=torch.float32, device=device),
        torch.tensor(top_k, dtype=torch.int32, device=device),
        torch.tensor(top_p, dtype=torch.float32, device=device),
        torch.tensor(min_p, dtype=torch.float32, device=device),
        torch.randint(-(2**63), 2**63 - 1, (len(filters),), generator=generator).to(device),
    )


def int32(values: Sequence[int] | Sequence[Sequence[int]], device: str = DEVICE) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)
