"""What both sides of a hand-over need to know of each pool whose blocks travel."""

from dataclasses import dataclass

from kvrelay.common.engine.admission import Admission
from kvrelay.common.engine.links import Links
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Cargo:
    bounded: bool
    pool: BlockPool
    block_bytes: int
    max_blocks: int  # in one transfer

    def blocks(self, sequence: Sequence, first: int, stop: int) -> list[int]:
        """These of the blocks that a sequence's hand-over carries."""
        if not self.bounded:
            return sequence.blocks[first:stop]
        holding = sequence.bounded
        assert holding is not None
        return [holding.blocks[index] for index in holding.shipment[first:stop]]


def cargoes(scheduler: Admission, links: Links) -> tuple[Cargo, Cargo]:
    """The paged pool's, and the bounded one's. Without that pool, no transfer has room for it."""
    paged = Cargo(False, scheduler.pool, links.block_bytes, links.max_blocks)
    if scheduler.bounded is None:
        return paged, Cargo(True, BlockPool(0), 0, 0)
    sizes = links.bounded_block_bytes, links.max_bounded_blocks
    return paged, Cargo(True, scheduler.bounded, *sizes)
