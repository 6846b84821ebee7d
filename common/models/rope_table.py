"""The table of rotary position embeddings."""

import math

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.models.rope import LinearRope, Llama3Rope, ProportionalRope, Rope, YarnRope

_TILE_POSITIONS = 256


def rope_table(rope: Rope, head_dim: int, length: int) -> Tensor:
    """[length, head_dim] float32: the cosines of a position's angles, then their sines.

    Workers with different context limits and thread counts must agree on every bit. Vectorised
    sines can round differently at the ends of an array or of a thread's part, so the table is
    always computed in whole tiles, by numpy on one thread.
    """
    frequencies = _frequencies(rope, head_dim).numpy()
    half = head_dim // 2
    gain = rope.scaling.attention_factor if isinstance(rope.scaling, YarnRope) else 1.0
    table = np.empty((length, head_dim), dtype=np.float32)
    for start in range(0, length, _TILE_POSITIONS):
        positions = np.arange(start, start + _TILE_POSITIONS).astype(np.float32)
        # The angle is rounded to float32 first, as it was when the model was trained.
        angles = np.outer(positions, frequencies).astype(np.float64)
        rows = table[start : start + _TILE_POSITIONS]
        rows[:, :half] = gain * np.cos(angles)[: len(rows)]
        rows[:, half:] = gain * np.sin(angles)[: len(rows)]
    return torch.from_numpy(table)


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    """[head_dim / 2] float32, in radians a position."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    inverse: Tensor = rope.theta**exponents
    plain = inverse.reciprocal()
    # A last bit here moves a late position's angle by 0.01, so each rounds as transformers' does.
    match scaling := rope.scaling:
        case LinearRope():
            return plain / scaling.factor
        case ProportionalRope():
            plain[int(scaling.fraction * head_dim // 2) :] = 0
            return plain / scaling.factor
        case Llama3Rope():
            kept = _kept_by_llama3(scaling, plain)
            return (1 - kept) * plain / scaling.factor + kept * plain
        case YarnRope():
            kept = _kept_by_yarn(scaling, rope.theta, head_dim)
            return (1 - kept) * (scaling.factor * inverse).reciprocal() + kept * plain
    return plain


def _kept_by_llama3(scaling: Llama3Rope, plain: Tensor) -> Tensor:
    """1 for the pairs that turn many times within the original context, 0 for the slow ones."""
    turns: Tensor = scaling.original_max_positions / (2 * math.pi / plain)
    band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-12)
    return ((turns - scaling.low_freq_factor) / band).clamp(0, 1)


def _kept_by_yarn(scaling: YarnRope, theta: float, head_dim: int) -> Tensor:
    """As Llama 3's, but the blend is linear in a pair's index and not in its turns."""

    def pair_with(turns: float) -> float:
        inverse = scaling.original_max_positions / (turns * 2 * math.pi)
        return head_dim * math.log(inverse) / (2 * math.log(theta))

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
