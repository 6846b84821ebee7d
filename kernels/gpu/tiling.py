"""Tile sizes, which depend on the card and the model but never on the batch.

A tile that changed with the batch would compile in the middle of serving, and would change the
order of sums that deterministic mode keeps fixed.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def dot_width(n: int) -> int:
    """The least side of a tile that holds n and that tensor cores take."""
    return max(16, power_of_two(n))


@dataclass(frozen=True, slots=True)
class Card:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            # The interpreter runs one program at a time, so few splits serve it best.
            return cls(capability=90, multiprocessors=1, shared_bytes=227 << 10)
        card = torch.cuda.get_device_properties(device)
        return cls(
            10 * card.major + card.minor,
            card.multi_processor_count,
            card.shared_memory_per_block_optin,
        )


@dataclass(frozen=True, slots=True)
class Tile:
    """For attention, rows are query heads of tokens, and a step is a run of keys.

    For a matrix product, a program computes rows by rows of the result, and a step is a run of
    the summed dimension.
    """

    rows: int
    step: int
    warps: int
    stages: int


def decode_tile(card: Card, group: int, head_dim: int, itemsize: int) -> Tile:
    """Small enough for three programs to share an H100's multiprocessor and hide latency."""
    head_bytes = dot_width(head_dim) * itemsize
    tile = Tile(dot_width(group), step=64 if head_bytes <= 256 else 32, warps=4, stages=5)
    return _fit_attention(tile, card, head_bytes)


def prefill_tile(card: Card, head_dim: int, itemsize: int, deterministic: bool) -> Tile:
    head_bytes = dot_width(head_dim) * itemsize
    if itemsize == 4:
        tile = Tile(32, 32, warps=8, stages=2)  # exact float32 products do not use tensor cores
    elif head_bytes > 256:
        tile = Tile(64, 32, warps=4, stages=3)
    elif deterministic:
        tile = Tile(64, 64, warps=4, stages=5)  # it decodes too, with most rows idle
    else:
        tile = Tile(128, 128 if card.capability == 90 else 64, warps=8, stages=5)
    return _fit_attention(tile, card, head_bytes)


def _fit_attention(tile: Tile, card: Card, head_bytes: int) -> Tile:
    """Give up the second buffer of keys and values where the card has no room for it."""
    needed = (tile.rows + 4 * tile.step) * head_bytes + 2 * tile.rows * tile.step
    return tile if needed <= card.shared_bytes else replace(tile, stages=min(tile.stages, 3))


def matmul_tile(card: Card, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(64, 32, warps=8, stages=2)
    return Tile(128, 64, warps=8, stages=4 if card.shared_bytes >= 128 << 10 else 3)
