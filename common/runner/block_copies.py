"""Copies blocks within the paged pool, for choices that share a prompt's last, partial block."""

import torch
from torch import Tensor

from kvrelay.common.runner.interface import BlockStore
from kvrelay.common.runner.staging import Staging

_SCRATCH_BYTES = 16 << 20

CopyRound = tuple[Tensor, Tensor]  # sources and destinations, each [N] int32


class BlockCopier:
    """Copies in batched rounds, with the same result as copying the blocks one by one, in order."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        self._store = store
        self.round_blocks = max(1, _SCRATCH_BYTES // max(1, store.block_bytes))
        self._scratch = torch.empty(
            self.round_blocks, store.block_bytes, dtype=torch.uint8, device=device
        )

    def pack(self, copies: list[tuple[int, int]], staging: Staging) -> list[CopyRound]:
        rounds: list[dict[int, int]] = []  # source by destination
        for source, destination in copies:
            if not rounds or len(rounds[-1]) == self.round_blocks or source in rounds[-1]:
                rounds.append({})
            rounds[-1][destination] = source
        return [
            (staging.put(list(moves.values()), torch.int32), staging.put(list(moves), torch.int32))
            for moves in rounds
        ]

    def copy(self, rounds: list[CopyRound]) -> None:
        for sources, destinations in rounds:
            scratch = self._scratch[: len(sources)]
            self._store.gather_blocks(sources, scratch)
            self._store.scatter_blocks(destinations, scratch)
