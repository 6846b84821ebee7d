"""What the proxy knows of a worker's pools: how full they are, and which prefixes they can skip."""

from collections import Counter
from typing import NamedTuple

from kvrelay.common.protocol.messages import CacheChanges, Hardware, Stats
from kvrelay.common.protocol.request import Job
from kvrelay.common.protocol.retention import Retention, checkpoint_blocks


class PoolUse(NamedTuple):
    """Fractions of a pool."""

    held: float
    reserved: float


def fullest_pool(stats: Stats, hardware: Hardware) -> PoolUse:
    total = hardware.blocks_total
    use = PoolUse(stats.blocks_held / total, stats.blocks_reserved / total)
    if total := hardware.bounded_blocks_total:
        return max(
            use, PoolUse(stats.bounded_blocks_held / total, stats.bounded_blocks_reserved / total)
        )
    return use


class BoundedCache:
    """The keys of a worker's windows or snapshots. Without those, paged blocks spare no compute."""

    def __init__(self, retention: Retention, block_size: int) -> None:
        self.retention = retention
        self.keys: set[bytes] = set()
        self.pending: Counter[bytes] = Counter()  # of the checkpoints that its prompts will leave
        self._block_size = block_size

    def apply(self, changes: CacheChanges) -> None:
        self.keys.update(changes.stored)
        self.keys.difference_update(changes.removed)

    def count_prefilling(self, job: Job, sign: int) -> None:
        size = self._block_size
        needed = self.retention.needed(checkpoint_blocks(len(job.prompt), size) * size, size)
        for key in job.keys[needed.start : needed.stop]:
            self.pending[key] += sign
            if not self.pending[key]:
                del self.pending[key]

    def resumable(self, keys: list[bytes], blocks: int, include_pending: bool) -> int:
        def cached(index: int) -> bool:
            return keys[index] in self.keys or (include_pending and keys[index] in self.pending)

        return self.retention.resumable(blocks, self._block_size, cached)
