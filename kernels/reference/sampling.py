"""Sampling by a full sort, as `SamplingRows` defines it."""

import math

import torch
from torch import Tensor

from kvrelay.kernels.interface import SamplingRows
from kvrelay.kernels.tensor_kernels import LEAST_TEMPERATURE

_LOW32 = 2**32 - 1
_LOW64 = 2**64 - 1


def _mix64(k: int) -> int:
    k = (k ^ (k >> 30)) * 0xBF58476D1CE4E5B9 & _LOW64
    k = (k ^ (k >> 27)) * 0x94D049BB133111EB & _LOW64
    return k ^ (k >> 31)


def _mix32(h: Tensor) -> Tensor:
    """h: int64 holding 32 bits. A product may wrap, which leaves its low 32 bits right."""
    h = (h ^ (h >> 16)) * 0x85EBCA6B & _LOW32
    h = (h ^ (h >> 13)) * 0xC2B2AE35 & _LOW32
    return h ^ (h >> 16)


def gumbel_noise(noise_key: int, position: int, tokens: Tensor) -> Tensor:
    """tokens: [V] int64. Returns [V] float32."""
    k = _mix64((noise_key + position * 0x9E3779B97F4A7C15) & _LOW64)
    h = _mix32((tokens * 0x9E3779B1 & _LOW32) ^ (k & _LOW32))
    h = _mix32((h + (k >> 32)) & _LOW32)
    return -torch.log(-torch.log(((h >> 9).float() + 0.5) / 2**23))


def threshold(x: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """The least value that the filters keep. x: [V], with a finite maximum."""
    floor = -math.inf
    if 0 < top_k < len(x):
        floor = float(x.topk(top_k).values[-1])
    if top_p < 1:
        ranked = x[x >= floor].sort(descending=True).values
        mass = ranked.double().softmax(0).cumsum(0)
        floor = float(ranked[int((mass[:-1] < top_p).sum())])
    if min_p > 0:
        floor = max(floor, float(x.max() + math.log(min_p)))
    return floor


def sample(logits: Tensor, rows: Tensor, positions: Tensor, params: SamplingRows) -> Tensor:
    """logits: [K, V] float32. rows, positions: [K] int32. Returns [K] int32."""
    logits = logits.nan_to_num(nan=-math.inf, neginf=-math.inf)
    chosen = logits.argmax(-1)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    temperatures = params.temperature.tolist()
    for i, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        if row < 0 or temperatures[row] < LEAST_TEMPERATURE:
            continue
        x = (logits[i] / params.temperature[row]).nan_to_num(nan=-math.inf, neginf=-math.inf)
        if x.max() == -math.inf:
            continue
        floor = threshold(
            x, int(params.top_k[row]), float(params.top_p[row]), float(params.min_p[row])
        )
        noisy = x + gumbel_noise(int(params.noise_key[row]), position, tokens)
        chosen[i] = noisy.masked_fill(x < floor, -math.inf).argmax()
    return chosen.int()
