"""Turns a plan's lists into the tensors that the model and the sampler take."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.engine.step import StepPlan
from kvrelay.common.runner.logprobs import Scoring
from kvrelay.common.runner.rows import RowState
from kvrelay.common.runner.staging import Array, Staging
from kvrelay.kernels.interface import Batch


@dataclass(slots=True)
class Samples:
    """A step's K samples. The tensors may be padded past K; the host's arrays never are."""

    rows: Tensor  # int32; -1 for padding
    positions: Tensor  # int32
    destinations: Tensor  # int64, into the rows' last tokens
    host_rows: Array
    host_positions: Array
    host_indices: Array  # for each sample, the index in the batch of the token that it follows


@dataclass(slots=True)
class StepInputs:
    batch: Batch
    sources: Tensor  # [decodes] int32, into the rows' last tokens
    samples: Samples
    scorings: list[Scoring]
    keep: Tensor | None = None  # as `Model.forward` takes it
    picks: Tensor | None = None  # [K] int32: the samples among the kept states; None: all of them


def pack_decodes(plan: StepPlan, size: int, state: RowState, staging: Staging) -> StepInputs:
    """Pack a decode-only plan, padded to `size` entries. Addresses depend on `size` alone."""
    rows, positions = np.array(plan.rows, np.int64), np.array(plan.starts, np.int64)
    indices = np.arange(size + 1)
    batch = Batch(
        tokens=staging.reserve(size, torch.int32)[1],  # the device fills them in
        positions=staging.put_padded(positions, torch.int32, size, 0),
        slots=staging.put_padded(state.slots(rows, positions), torch.int32, size, -1),
        rows=staging.put_padded(rows, torch.int32, size, -1),
        offsets=staging.put(indices, torch.int32),
        block_tables=state.block_tables,
        num_decodes=size,
        longest_chunk=0,
        bounded_slots=_put_slots(state.bounded_slots(plan, rows, positions), size, staging),
        bounded_tables=state.bounded_tables,
    )
    sources = staging.put_padded(rows, torch.int32, size, state.blank_row)
    destinations = staging.put_padded(rows, torch.int64, size, state.spare_row)
    samples = Samples(
        batch.rows, batch.positions, destinations, rows, positions, indices[: len(rows)]
    )
    return StepInputs(batch, sources, samples, [])


def pack_batch(plan: StepPlan, bucket: int | None, state: RowState, staging: Staging) -> Batch:
    """Pack any plan's tokens, padded to `bucket` if there is one, which then fixes the addresses.

    The padding tokens make one entry, and the entries after it have none.
    """
    rows, counts = np.array(plan.rows, np.int64), np.array(plan.counts, np.int64)
    offsets = np.concatenate(([0], np.cumsum(counts)))
    starts = np.array(plan.starts, np.int64)
    positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
    token_rows = np.repeat(rows, counts)
    slots = state.slots(token_rows, positions)
    tokens = bucket or len(positions)
    entries = min(bucket, len(state.block_tables) + 1) if bucket else len(rows)
    return Batch(
        tokens=staging.put_padded(plan.tokens, torch.int32, tokens, 0),
        positions=staging.put_padded(positions, torch.int32, tokens, 0),
        slots=staging.put_padded(slots, torch.int32, tokens, -1),
        rows=staging.put_padded(rows, torch.int32, entries, -1),
        offsets=staging.put_padded(offsets, torch.int32, entries + 1, tokens),
        block_tables=state.block_tables,
        num_decodes=0 if bucket else plan.num_decodes,
        longest_chunk=bucket or max(plan.counts[plan.num_decodes :], default=0),
        bounded_slots=_put_slots(state.bounded_slots(plan, token_rows, positions), tokens, staging),
        bounded_tables=state.bounded_tables,
    )


def pack_mixed(plan: StepPlan, bucket: int | None, state: RowState, staging: Staging) -> StepInputs:
    """Pack any plan that has at least one entry. Only its batch is padded to `bucket`."""
    batch = pack_batch(plan, bucket, state, staging)
    rows, counts = np.array(plan.rows), np.array(plan.counts)
    offsets = np.concatenate(([0], np.cumsum(counts)))
    leading = offsets[plan.first_chunk]  # the tokens of decodes and verifies
    chunk_ends = offsets[np.array(plan.sampled_chunks, np.int64) + 1] - 1
    indices = np.concatenate((np.arange(leading), chunk_ends))
    entries = offsets.searchsorted(indices, "right") - 1
    positions = np.array(plan.starts)[entries] + indices - offsets[entries]
    destinations = rows[entries]
    destinations[plan.num_decodes : leading] = state.spare_row
    samples = Samples(
        rows=staging.put(rows[entries], torch.int32),
        positions=staging.put(positions, torch.int32),
        destinations=staging.put(destinations, torch.int64),
        host_rows=rows[entries],
        host_positions=positions,
        host_indices=indices,
    )

    wanted = np.zeros(offsets[-1], bool)
    wanted[indices] = True
    for scoring in plan.scorings:
        first = offsets[scoring.entry]
        wanted[first : first + len(scoring.targets)] = True
    keep = np.flatnonzero(wanted)
    scorings = [
        Scoring(scoring, int(keep.searchsorted(offsets[scoring.entry])), staging)
        for scoring in plan.scorings
    ]
    inputs = StepInputs(batch, batch.rows[: plan.num_decodes], samples, scorings)
    inputs.keep = staging.put(keep, torch.int32)
    if not np.array_equal(keep, indices):
        inputs.picks = staging.put(keep.searchsorted(indices), torch.int32)
    return inputs


def _put_slots(slots: Array | None, size: int, staging: Staging) -> Tensor | None:
    return None if slots is None else staging.put_padded(slots, torch.int32, size, -1)
