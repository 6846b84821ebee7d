"""The contract between the roles, which decide what to ship, and the links that ship it."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.common.config import Transport


@dataclass(frozen=True, slots=True)
class LinkReady:
    """The link has passed its checksummed transfer."""

    link: int


@dataclass(frozen=True, slots=True)
class TransferDone:
    """A transfer has really ended. Received blocks are in the pool, for any stream to read."""

    link: int
    number: int
    busy_s: float  # from the start of this transfer's own work, without its time in the queue


@dataclass(frozen=True, slots=True)
class LinkClosed:
    """A link's last event, given exactly once. It touches no block after this."""

    link: int
    error: str | None  # None after `close`


LinkEvent = LinkReady | TransferDone | LinkClosed


class Links(Protocol):
    """A worker's one-way links. No call waits for a peer; outcomes arrive as events.

    Transfers are numbered from 0 on each link, and both ends give them in that order with the
    same number of blocks. The blocks are complete and no step writes them meanwhile. Calls that
    name a closed or unknown link do nothing.
    """

    @property
    def block_bytes(self) -> int: ...

    @property
    def max_blocks(self) -> int:
        """The most blocks in one transfer, equal on all workers with one model and block size."""

    def listen(self, link: int, transport: Transport) -> str:
        """Open the receiving end, and return the address for the sender."""

    def connect(self, link: int, transport: Transport, address: str) -> None:
        """Open the sending end."""

    def send(self, link: int, number: int, blocks: list[int]) -> None: ...

    def receive(self, link: int, number: int, count: int, blocks: list[int] | None) -> None:
        """Take `count` blocks into `blocks`, or with None into scratch."""

    def close(self, link: int) -> None:
        """Give up the link and its unfinished transfers, even if the peer is frozen."""
