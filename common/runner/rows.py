"""Each row's block tables, sampling parameters and last token, kept on the device."""

import hashlib
import struct
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.step import FED_FORWARD, RowSetup, StepPlan
from kvrelay.common.protocol.retention import Retention
from kvrelay.common.runner.staging import Array, Staging, aligned
from kvrelay.kernels.interface import SamplingRows

# Valid parameters can be zero or infinite in float32, where they would make NaN of a logit.
PARAMETER_LIMIT = 1e20
_MIN_TEMPERATURE = 1e-5

# The state's columns. The noise keys take the first two, and each pool's tables come last.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _LAST_TOKEN, _TABLES = 2, 3, 4, 5, 6, 7


def noise_key(seed: int, choice: int) -> int:
    """A signed 64-bit key. Neighbouring seeds and choices give unrelated ones."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, choice), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(slots=True)
class Patch:
    """The int32 words of `RowState` that a step changes before it runs."""

    indices: Tensor  # [N] int64
    values: Tensor  # [N] int32


class RowState:
    """One int32 array on the device, so that a single scatter applies a step's changes.

    The host changes its own copy first, and looks KV slots up in that copy. A word that is written
    twice in a step is uploaded with its final value both times.
    """

    def __init__(
        self, config: RunnerConfig, max_model_len: int, retention: Retention | None
    ) -> None:
        rows = config.max_rows
        self.blank_row = rows  # padding reads its token here, and nothing writes it
        self.spare_row = rows + 1  # for the samples of padding and verifies; nothing reads it
        self._token_limit = config.model.token_limit
        self._block_size = config.block_size
        self._width = -(-max_model_len // config.block_size)
        self._stride = stride = aligned(4 * (rows + 2)) // 4
        self._tables_at = _TABLES * stride
        self._retention = retention
        bounded_width = 0 if retention is None else self._width if retention.window else 2
        paged = slice(self._tables_at, self._tables_at + rows * self._width)
        self._bounded_at = aligned(4 * paged.stop) // 4

        self._mirror = np.zeros(self._bounded_at + rows * bounded_width, np.int32)
        self._mirror_columns = self._mirror[: self._tables_at].reshape(_TABLES, stride)
        self._mirror_tables = self._mirror[paged].reshape(rows, self._width)
        self._mirror_bounded = self._mirror[self._bounded_at :].reshape(rows, bounded_width)
        self._changed: list[Array] = []

        self._words = torch.zeros(len(self._mirror), dtype=torch.int32, device=config.device)
        columns = self._words[: self._tables_at].view(_TABLES, stride)
        self.block_tables = self._words[paged].view(rows, self._width)
        self.bounded_tables = self._words[self._bounded_at :].view(rows, -1) if retention else None
        self.last_tokens = columns[_LAST_TOKEN]
        self.sampling = SamplingRows(
            temperature=columns[_TEMPERATURE, :rows].view(torch.float32),
            top_k=columns[_TOP_K, :rows],
            top_p=columns[_TOP_P, :rows].view(torch.float32),
            min_p=columns[_MIN_P, :rows].view(torch.float32),
            noise_key=self._words[: 2 * rows].view(torch.int64),
        )

    def update(self, plan: StepPlan) -> None:
        """Take in a plan's setups, its table writes and the tokens given for its decodes."""
        for setup in plan.setups:
            self._set_up(setup)
        self._write(self._mirror_tables, self._tables_at, plan.table_writes)
        self._write(self._mirror_bounded, self._bounded_at, plan.bounded_writes)
        tokens = plan.tokens[: plan.num_decodes]
        if tokens.count(FED_FORWARD) < len(tokens):
            values = np.array(tokens)
            given = values != FED_FORWARD
            words = _LAST_TOKEN * self._stride + np.array(plan.rows[: len(tokens)])[given]
            self._mirror[words] = values[given]
            self._changed.append(words)

    def slots(self, rows: Array, positions: Array) -> Array:
        """The slot mapping: the KV cache slot of each (row, position)."""
        return self._look_up(self._mirror_tables, rows, positions)

    def bounded_slots(self, plan: StepPlan, rows: Array, positions: Array) -> Array | None:
        """`Batch.bounded_slots` for the plan's tokens, which are at those rows and positions."""
        if self._retention is None:
            return None
        if self._retention.window:
            return self._look_up(self._mirror_bounded, rows, positions)
        slots = np.full(len(positions), -1)
        for index, block in plan.snapshots:
            slots[index] = block
        return slots

    def pack_changes(self, staging: Staging) -> Patch | None:
        if not self._changed:
            return None
        indices, self._changed = np.concatenate(self._changed), []
        return Patch(
            staging.put(indices, torch.int64), staging.put(self._mirror[indices], torch.int32)
        )

    def apply(self, patch: Patch) -> None:
        self._words.index_copy_(0, patch.indices, patch.values)

    def _look_up(self, tables: Array, rows: Array, positions: Array) -> Array:
        indices, offsets = np.divmod(positions, self._block_size)
        slots: Array = tables[rows, indices] * self._block_size + offsets
        return slots

    def _write(self, tables: Array, first_word: int, writes: list[tuple[int, int, int]]) -> None:
        if writes:
            rows, indices, blocks = map(np.array, zip(*writes, strict=True))
            tables[rows, indices] = blocks  # numpy keeps the last value for a repeated place
            self._changed.append(first_word + rows * tables.shape[1] + indices)

    def _set_up(self, setup: RowSetup) -> None:
        row, sampling, stride = setup.row, setup.sampling, self._stride
        temperature = sampling.temperature
        if temperature > 0:
            temperature = min(max(temperature, _MIN_TEMPERATURE), PARAMETER_LIMIT)
        floats = self._mirror_columns.view(np.float32)
        floats[_TEMPERATURE, row] = temperature
        floats[_TOP_P, row] = max(sampling.top_p, 1 / PARAMETER_LIMIT)
        floats[_MIN_P, row] = sampling.min_p
        top_k = sampling.top_k if sampling.top_k < self._token_limit else 0
        self._mirror_columns[_TOP_K, row] = top_k
        self._mirror[2 * row : 2 * row + 2].view(np.int64)[0] = noise_key(
            sampling.seed, setup.choice
        )
        self._mirror_tables[row, : len(setup.blocks)] = setup.blocks
        table_at = self._tables_at + row * self._width
        self._changed += [
            np.arange(2 * row, 2 * row + 2),
            np.arange(_TEMPERATURE * stride + row, _LAST_TOKEN * stride, stride),
            np.arange(table_at, table_at + len(setup.blocks)),
        ]
