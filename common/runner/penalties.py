"""Repetition, frequency and presence penalties, from each row's tokens on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.step import RowSetup
from kvrelay.common.runner.rows import PARAMETER_LIMIT
from kvrelay.common.runner.staging import Array, Staging, Upload
from kvrelay.common.runner.step_inputs import Samples

LOGIT_LIMIT = 1e30  # stays finite in float32 when divided by the lowest temperature
SLICE_TOKENS = 1 << 22  # a slice's rows times its longest row; bounds the temporary tensors


@dataclass(slots=True)
class PenaltySlice:
    """N penalised samples."""

    coordinates: Tensor  # [5, N, 1] int64: sample, row, position, prompt length, index in the batch
    strengths: Tensor  # [3, N, 1] float32: repetition, frequency, presence
    longest: int
    counts_output: bool  # whether any of them has a frequency or presence penalty


class Penalties:
    """The only state is each penalised row's tokens, by position.

    Counts are taken afresh at each step, so a resumed sequence cannot differ from one that was
    never interrupted. Only the logits of tokens that occur are read and written.
    """

    def __init__(self, config: RunnerConfig, max_model_len: int) -> None:
        rows, device = config.max_rows, config.device
        self.active = np.zeros(rows, bool)
        self._strengths = np.zeros((3, rows), np.float32)
        self._prompt_lens = np.zeros(rows, np.int64)
        self._history = torch.empty(rows, max_model_len, dtype=torch.int32, device=device)
        self._positions = torch.arange(max_model_len, device=device)

    def set_up(self, setup: RowSetup, staging: Staging) -> Upload:
        """Set up a row. Returns the device-side copy that rebuilds its token history."""
        row, sampling = setup.row, setup.sampling
        repetition = max(sampling.repetition_penalty, 1 / PARAMETER_LIMIT)
        strengths = (repetition, sampling.frequency_penalty, sampling.presence_penalty)
        self.active[row] = sampling.penalised
        if not self.active[row]:
            return []
        self._strengths[:, row] = np.clip(strengths, -PARAMETER_LIMIT, PARAMETER_LIMIT)
        self._prompt_lens[row] = setup.prompt_len
        tokens = setup.tokens[: len(self._positions)]
        return [(self._history[row, : len(tokens)], staging.put(tokens, torch.int32))]

    def pack(self, samples: Samples, staging: Staging) -> list[PenaltySlice]:
        penalised = np.flatnonzero(self.active[samples.host_rows])
        if not len(penalised):
            return []
        size = max(1, SLICE_TOKENS // (int(samples.host_positions[penalised].max()) + 1))
        return [
            self._pack_slice(penalised[start : start + size], samples, staging)
            for start in range(0, len(penalised), size)
        ]

    def apply(self, logits: Tensor, tokens: Tensor, part: PenaltySlice) -> None:
        """logits: [K, vocab], changed in place. tokens: [T] int32, the batch's input ids."""
        samples, rows, positions, prompt_lens, indices = part.coordinates
        repetition, frequency, presence = part.strengths
        self._history[rows, positions] = tokens[indices]
        at = self._positions[: part.longest]
        known = at <= positions
        ids = self._history[rows, at]
        # Past its end a row repeats its first token. Every repeat of an id writes the same logit.
        ids = torch.where(known, ids, ids[:, :1]).long()
        values = logits[samples, ids]
        values = torch.where(values > 0, values / repetition, values * repetition)
        if part.counts_output:
            in_output = (known & (at >= prompt_lens)).int()
            counts = in_output.new_zeros(len(ids), logits.shape[1])
            counts = counts.scatter_add_(1, ids, in_output).gather(1, ids)
            values = values - frequency * counts - presence * (counts > 0)
        logits[samples, ids] = values.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)

    def _pack_slice(self, chosen: Array, samples: Samples, staging: Staging) -> PenaltySlice:
        rows, positions = samples.host_rows[chosen], samples.host_positions[chosen]
        coordinates = (
            chosen,
            rows,
            positions,
            self._prompt_lens[rows],
            samples.host_indices[chosen],
        )
        strengths = self._strengths[:, rows]
        return PenaltySlice(
            coordinates=staging.put(np.concatenate(coordinates), torch.int64).view(5, -1, 1),
            strengths=staging.put(strengths.ravel(), torch.float32).view(3, -1, 1),
            longest=int(positions.max()) + 1,
            counts_output=bool(strengths[1:].any()),
        )
