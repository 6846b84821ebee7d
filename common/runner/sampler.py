"""Logits processors: logit bias, penalties, `min_tokens`, grammar masks and log-probabilities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.step import RowSetup
from kvrelay.common.runner.logprobs import SampleLogprobs, candidates_for
from kvrelay.common.runner.penalties import LOGIT_LIMIT, Penalties, PenaltySlice
from kvrelay.common.runner.rows import PARAMETER_LIMIT
from kvrelay.common.runner.staging import Array, Staging, Upload
from kvrelay.common.runner.step_inputs import Samples

# Far below any other logit, yet finite: where a grammar allows nothing but a stop token, that
# token is sampled in spite of `min_tokens`, rather than one that breaks the grammar.
_BANNED_STOP_LOGIT = -100 * LOGIT_LIMIT

_TokenValues = tuple[Array, Array]  # ids, and a float32 for each


@dataclass(slots=True)
class _SparseValues:
    """N distinct (sample, token) positions in the logits, with a value for each."""

    samples: Tensor  # [N] int64
    ids: Tensor  # [N] int64
    values: Tensor  # [N] float32


@dataclass(slots=True)
class LogitsProcessing:
    """What one step does to its logits before the grammar masks, in the order of the fields."""

    logprobs: list[SampleLogprobs]
    biases: _SparseValues | None
    penalties: list[PenaltySlice]
    bans: _SparseValues | None


@dataclass(slots=True)
class GrammarMasks:
    samples: Tensor  # [N] int64
    allowed: Tensor  # [N, bytes] uint8, a bit for each token


class Sampler:
    """Holds each row's logits processors. A row that has none is skipped."""

    def __init__(self, config: RunnerConfig, max_model_len: int) -> None:
        rows = config.max_rows
        self._token_limit = config.model.token_limit
        self._penalties = Penalties(config, max_model_len)
        self._biases: dict[int, _TokenValues] = {}
        self._bans: dict[int, _TokenValues] = {}
        self._biased = np.zeros(rows, bool)
        self._stops_from = np.zeros(rows, np.int64)  # the first position whose sample may stop
        self._alternatives = np.full(rows, -1)  # -1: no log-probabilities
        self._plain_from = np.zeros(rows, np.int64)  # the first position that needs no processing
        self._never = max_model_len
        self._bits = torch.tensor([1 << i for i in range(8)], dtype=torch.uint8).to(config.device)

    def set_up(self, setup: RowSetup, staging: Staging) -> Upload:
        """Set up a row. Returns the device-side copies to make after the step's upload."""
        row, sampling = setup.row, setup.sampling
        copies = self._penalties.set_up(setup, staging)
        biases = {
            token: min(max(bias, -PARAMETER_LIMIT), PARAMETER_LIMIT)
            for token, bias in sampling.logit_bias.items()
        }
        bans = dict.fromkeys(
            sampling.stop_token_ids if sampling.min_tokens else (), _BANNED_STOP_LOGIT
        )
        self._biases[row], self._bans[row] = _token_values(biases), _token_values(bans)
        self._biased[row] = bool(biases)
        self._stops_from[row] = setup.prompt_len + sampling.min_tokens - 1 if bans else 0
        self._alternatives[row] = -1 if sampling.logprobs is None else sampling.logprobs
        always = (
            biases
            or self._penalties.active[row]
            or sampling.logprobs is not None
            or sampling.grammar is not None
        )
        self._plain_from[row] = self._never if always else self._stops_from[row]
        return copies

    def pack(self, samples: Samples, staging: Staging) -> LogitsProcessing | None:
        """Stage the step's processing. Returns None if the logits are to be sampled unchanged."""
        rows, positions = samples.host_rows, samples.host_positions
        if not (positions < self._plain_from[rows]).any():
            return None
        alternatives = self._alternatives[rows]
        reported = np.flatnonzero(alternatives >= 0)
        candidates = np.array([candidates_for(count) for count in alternatives[reported].tolist()])
        groups = [reported[candidates == count] for count in set(candidates.tolist())]
        return LogitsProcessing(
            logprobs=[SampleLogprobs(group, alternatives[group], staging) for group in groups],
            biases=_pack_sparse(self._biases, self._biased[rows], rows, staging),
            penalties=self._penalties.pack(samples, staging),
            bans=_pack_sparse(self._bans, positions < self._stops_from[rows], rows, staging),
        )

    def adjust(self, logits: Tensor, tokens: Tensor, processing: LogitsProcessing) -> None:
        """logits: [K, vocab], changed in place. tokens: [T] int32, the batch's input ids."""
        for group in processing.logprobs:
            group.normalise(logits)
        if sparse := processing.biases:
            logits[sparse.samples, sparse.ids] += sparse.values
        for part in processing.penalties:
            self._penalties.apply(logits, tokens, part)
        if sparse := processing.bans:
            logits[sparse.samples, sparse.ids] = sparse.values

    def pack_masks(self, masks: dict[int, bytes], staging: Staging) -> GrammarMasks | None:
        if not masks:
            return None
        width = -(-self._token_limit // 8)
        host, allowed = staging.reserve(len(masks) * width, torch.uint8)
        for line, mask in zip(host.reshape(-1, width), masks.values(), strict=True):
            line[:] = np.frombuffer(mask, np.uint8, width)
        return GrammarMasks(staging.put(list(masks), torch.int64), allowed.view(-1, width))

    def mask(self, logits: Tensor, masks: GrammarMasks) -> None:
        """logits: [K, vocab], changed in place."""
        limit = self._token_limit
        banned = ((masks.allowed[:, :, None] & self._bits) == 0).flatten(1)
        masked = logits.index_select(0, masks.samples)
        masked[:, :limit].masked_fill_(banned[:, :limit], -torch.inf)
        logits.index_copy_(0, masks.samples, masked)


def _token_values(values: dict[int, float]) -> _TokenValues:
    return np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)


def _pack_sparse(
    by_row: dict[int, _TokenValues], applies: Array, rows: Array, staging: Staging
) -> _SparseValues | None:
    """applies: [K] bool, and rows: [K], both by sample."""
    samples = np.flatnonzero(applies)
    if not len(samples):
        return None
    ids, values = zip(*(by_row[row] for row in rows[samples].tolist()), strict=True)
    return _SparseValues(
        samples=staging.put(np.repeat(samples, [len(part) for part in ids]), torch.int64),
        ids=staging.put(np.concatenate(ids), torch.int64),
        values=staging.put(np.concatenate(values), torch.float32),
    )
