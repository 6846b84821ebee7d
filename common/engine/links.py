"""The interface between the roles, which decide what KV to send, and the links that send it."""

from typing import Protocol

from msgspec import Struct

from kvrelay.common.config import Transport

DISCARD = -1  # as a destination: the block is received, and not written to the pool


class LinkListening(Struct, frozen=True, tag=True):
    """The receiving end is open."""

    link: int
    address: str  # for the sender


class LinkReady(Struct, frozen=True, tag=True):
    """The link has passed a checksummed test transfer."""

    link: int


class TransferDone(Struct, frozen=True, tag=True):
    """A transfer has completed. Received blocks are in the pool, for any stream to read."""

    link: int
    number: int
    busy_s: float  # from its start or the previous transfer's end, whichever was later


class LinkClosed(Struct, frozen=True, tag=True):
    """A link's last event, sent exactly once. The link touches no block afterwards."""

    link: int
    error: str | None  # None if `close` is what ended it


LinkEvent = LinkListening | LinkReady | TransferDone | LinkClosed


class Links(Protocol):
    """A worker's one-way links. No call waits for a peer; outcomes arrive as events.

    Transfers are numbered from 0 on each link, and both ends submit them in that order with the
    same number of blocks. The blocks are complete and no step writes them meanwhile. Calls that
    name a closed or unknown link do nothing.
    """

    @property
    def block_bytes(self) -> int:
        """The size of one block, counting each of the model's KV heads once."""

    @property
    def max_blocks(self) -> int:
        """The most blocks in one transfer, equal on all workers with one model and block size."""

    @property
    def bounded_block_bytes(self) -> int:
        """As `block_bytes`, for the bounded pool; 0 if there is none."""

    @property
    def max_bounded_blocks(self) -> int: ...

    def listen(self, link: int, transport: Transport, peer_size: int) -> None:
        """Open the receiving end. Its address follows in `LinkListening`.

        `peer_size` is the other worker's tensor-parallel size.
        """

    def connect(self, link: int, transport: Transport, address: str, peer_size: int) -> None:
        """Open the sending end."""

    def send(self, link: int, number: int, blocks: list[int], bounded: bool = False) -> None:
        """A transfer's blocks are all of the paged pool, or all of the bounded one."""

    def receive(
        self, link: int, number: int, count: int, blocks: list[int] | None, bounded: bool = False
    ) -> None:
        """Receive `count` blocks into `blocks`. None stands for `DISCARD` in every place."""

    def close(self, link: int) -> None:
        """Close the link and abandon its unfinished transfers, even if the peer is frozen."""
