"""The table of rotary position embeddings."""

import math

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.config import ModelSpec

_TILE_POSITIONS = 256


def rope_table(spec: ModelSpec, length: int) -> Tensor:
    """[length, head_dim] float32: the cosines of a position's angles, then their sines.

    Workers with different context limits and thread counts must agree on every bit. Vectorised
    sines can round differently at the ends of an array or of a thread's share, so the table is
    always computed in whole tiles, by numpy on one thread.
    """
    frequencies = _frequencies(spec).numpy()
    half = spec.head_dim // 2
    table = np.empty((length, spec.head_dim), dtype=np.float32)
    for start in range(0, length, _TILE_POSITIONS):
        positions = np.arange(start, start + _TILE_POSITIONS).astype(np.float32)
        # The angle is rounded to float32 first, as it was when the model was trained.
        angles = np.outer(positions, frequencies).astype(np.float64)
        rows = table[start : start + _TILE_POSITIONS]
        rows[:, :half] = np.cos(angles)[: len(rows)]
        rows[:, half:] = np.sin(angles)[: len(rows)]
    return torch.from_numpy(table)


def _frequencies(spec: ModelSpec) -> Tensor:
    """[head_dim / 2] float32, in radians a position."""
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32, device="cpu") / spec.head_dim
    plain: Tensor = 1.0 / spec.rope_theta**exponents
    scaling = spec.rope_scaling
    if scaling is None:
        return plain
    # Llama 3 slows the pairs that turn few times within the original context, keeps those that
    # turn many times, and blends the ones between.
    turns = scaling.original_max_positions / (2 * math.pi / plain)
    band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-12)
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    scaled: Tensor = (1 - kept) * plain / scaling.factor + kept * plain
    return scaled
