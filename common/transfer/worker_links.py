"""A worker's links as the engine sees them: each is made of rank links, from rank to rank."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.common.config import Transport
from kvrelay.common.engine.links import (
    LinkClosed,
    LinkEvent,
    LinkListening,
    LinkReady,
    TransferDone,
)
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.parallel import messages as pm
from kvrelay.common.transfer.plan import RankLink, plan_rank_links
from kvrelay.common.transfer.sizes import blocks_per_transfer

_SEPARATOR = ","


# Makes a transfer's command from a rank link's id and the transfer's number on that rank link.
_CommandMaker = Callable[[int, int], pm.RankLinkCommand]


@dataclass(eq=False, slots=True)
class _Transfer:
    number: int  # on the worker link
    unfinished: int  # rank links
    busy_s: float = 0.0


@dataclass(eq=False, slots=True)
class _RankLinkEnd:
    """This worker's end of one rank link. It numbers only the transfers that it has a part in."""

    id: int
    send: Callable[[pm.RankLinkCommand], None]  # to the rank that owns this end
    plan: RankLink
    numbers: Iterator[int] = field(default_factory=itertools.count)
    transfers: deque[_Transfer] = field(default_factory=deque)  # unfinished here, oldest first
    address: str | None = None
    opened: bool = False
    ready: bool = False
    closed: bool = False


@dataclass(eq=False, slots=True)
class _WorkerLink:
    link: int
    transport: Transport
    sends: bool
    ends: list[_RankLinkEnd]
    queued: list[Callable[[], None]] | None = field(default_factory=list)  # None once ready
    next_number: int = 0
    transfers: deque[_Transfer] = field(default_factory=deque)  # unreported, oldest first
    closing: bool = False
    error: str | None = None


class WorkerLinks:
    """Implements `Links`, for one thread, which also passes it the rank links' events.

    Rank links open one at a time, in the order of the plan. NCCL's set-up blocks a process's
    `NcclThread` until its peer does the same, so two at once could deadlock.
    """

    def __init__(
        self,
        spec: ModelSpec,
        ranks: Sequence[Callable[[pm.RankLinkCommand], None]],
        block_bytes: int,
        bounded_block_bytes: int,
        on_event: Callable[[LinkEvent], None],
    ) -> None:
        """`ranks[i]` sends rank i a command without blocking. The sizes count every head once."""
        self.block_bytes = block_bytes
        self.max_blocks = blocks_per_transfer(block_bytes)
        self.bounded_block_bytes = bounded_block_bytes
        self.max_bounded_blocks = blocks_per_transfer(bounded_block_bytes)
        self._spec = spec
        self._ranks = ranks
        self._on_event = on_event
        self._rank_link_ids = itertools.count()
        self._worker_links: dict[int, _WorkerLink] = {}
        self._ends: dict[int, tuple[_WorkerLink, _RankLinkEnd]] = {}  # by id, until they close

    def listen(self, link: int, transport: Transport, peer_size: int) -> None:
        if worker_link := self._make(link, transport, peer_size, sends=False):
            for end in worker_link.ends:
                self._open(worker_link, end)

    def connect(self, link: int, transport: Transport, address: str, peer_size: int) -> None:
        if worker_link := self._make(link, transport, peer_size, sends=True):
            addresses = address.split(_SEPARATOR)
            if len(addresses) != len(worker_link.ends):
                counts = f"{len(addresses)} rank links instead of {len(worker_link.ends)}"
                self._close(worker_link, f"the other end has {counts}")
                return
            for end, own in zip(worker_link.ends, addresses, strict=True):
                end.address = own
            self._open(worker_link, worker_link.ends[0])

    def send(self, link: int, number: int, blocks: list[int], bounded: bool = False) -> None:
        blocks = list(blocks)
        self._transfer(link, number, bounded, lambda end, n: pm.Send(end, n, blocks, bounded))

    def receive(
        self, link: int, number: int, count: int, blocks: list[int] | None, bounded: bool = False
    ) -> None:
        blocks = None if blocks is None else list(blocks)
        self._transfer(
            link, number, bounded, lambda end, n: pm.Receive(end, n, count, blocks, bounded)
        )

    def close(self, link: int) -> None:
        if worker_link := self._worker_links.get(link):
            worker_link.error = None
            self._close(worker_link, None)

    def rank_link_event(self, event: LinkEvent) -> None:
        if event.link not in self._ends:
            return  # the address of a rank link that failed at once
        worker_link, end = self._ends[event.link]
        match event:
            case LinkClosed(error=error):
                del self._ends[end.id]
                end.closed = True
                self._close(worker_link, error)
            case TransferDone(busy_s=busy_s):
                transfer = end.transfers.popleft()
                transfer.unfinished -= 1
                transfer.busy_s = max(transfer.busy_s, busy_s)
                self._report_transfers(worker_link)
            case LinkListening(address=address) if not worker_link.closing:
                end.address = address
                addresses = [other.address for other in worker_link.ends if other.address]
                if len(addresses) == len(worker_link.ends):
                    self._on_event(LinkListening(worker_link.link, _SEPARATOR.join(addresses)))
            case LinkReady() if not worker_link.closing:
                end.ready = True
                self._continue_opening(worker_link)

    def _make(
        self, link: int, transport: Transport, peer_size: int, sends: bool
    ) -> _WorkerLink | None:
        if link in self._worker_links:
            self._close(self._worker_links[link], "the link was opened twice")
            return None
        if peer_size not in parallel_sizes(self._spec):
            self._on_event(LinkClosed(link, f"no worker of this model has {peer_size} ranks"))
            return None
        size = len(self._ranks)
        sizes = (size, peer_size) if sends else (peer_size, size)
        ends = [
            _RankLinkEnd(
                next(self._rank_link_ids),
                self._ranks[rank_link.sender if sends else rank_link.receiver],
                rank_link,
            )
            for rank_link in plan_rank_links(self._spec.pools, *sizes, link)
        ]
        worker_link = self._worker_links[link] = _WorkerLink(link, transport, sends, ends)
        return worker_link

    def _open(self, worker_link: _WorkerLink, end: _RankLinkEnd) -> None:
        end.opened = True
        self._ends[end.id] = (worker_link, end)
        paged, bounded = ((r.start, r.stop) for r in (end.plan.heads, end.plan.bounded_heads))
        end.send(pm.OpenRankLink(end.id, worker_link.transport, paged, bounded, end.address))

    def _continue_opening(self, worker_link: _WorkerLink) -> None:
        waiting = [end for end in worker_link.ends if not end.ready]
        if not waiting:
            queued, worker_link.queued = worker_link.queued or [], None
            self._on_event(LinkReady(worker_link.link))
            for transfer in queued:
                transfer()
        elif worker_link.sends:
            self._open(worker_link, waiting[0])
        else:
            for end in waiting:  # a deadline measures silence, not the wait for a turn
                end.send(pm.Renew(end.id))

    def _transfer(self, link: int, number: int, bounded: bool, command: _CommandMaker) -> None:
        """Some rank link carries both pools, and it fails if the two ends name different ones."""
        worker_link = self._worker_links.get(link)
        if worker_link is None or worker_link.closing:
            return
        if worker_link.queued is not None:
            worker_link.queued.append(lambda: self._transfer(link, number, bounded, command))
            return
        ends = [e for e in worker_link.ends if (e.plan.bounded_heads if bounded else e.plan.heads)]
        if number != (expected := worker_link.next_number):
            self._close(worker_link, f"transfer {number} came where {expected} was expected")
        elif not ends:
            self._close(worker_link, f"transfer {number} is of a pool that this model lacks")
        else:
            worker_link.next_number += 1
            worker_link.transfers.append(transfer := _Transfer(number, len(ends)))
            for end in ends:
                end.transfers.append(transfer)
                end.send(command(end.id, next(end.numbers)))

    def _report_transfers(self, worker_link: _WorkerLink) -> None:
        """In order, though one that uses fewer rank links can overtake the one before it."""
        while worker_link.transfers and not worker_link.transfers[0].unfinished:
            transfer = worker_link.transfers.popleft()
            self._on_event(TransferDone(worker_link.link, transfer.number, transfer.busy_s))

    def _close(self, worker_link: _WorkerLink, error: str | None) -> None:
        """Report `LinkClosed` once every rank link has closed."""
        still_open = [end for end in worker_link.ends if end.opened and not end.closed]
        if not worker_link.closing:
            worker_link.closing, worker_link.error = True, error
            for end in still_open:
                end.send(pm.CloseRankLink(end.id))
        elif error and worker_link.error and error not in worker_link.error:
            # The peer's reaction to a rank's fault can be reported before the fault is.
            worker_link.error += f"; {error}"
        if not still_open:
            del self._worker_links[worker_link.link]
            self._on_event(LinkClosed(worker_link.link, worker_link.error))
