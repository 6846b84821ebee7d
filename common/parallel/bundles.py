"""A worker's links as the engine sees them: each is a bundle of strands between ranks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvrelay.common.config import ModelSpec, Transport
from kvrelay.common.engine.links import (
    LinkClosed,
    LinkEvent,
    LinkListening,
    LinkReady,
    TransferDone,
)
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.parallel import messages as pm
from kvrelay.common.parallel.strands import plan_strands

_SEPARATOR = ","


@dataclass(eq=False, slots=True)
class _End:
    """This worker's end of one strand."""

    id: int
    order: Callable[[pm.StrandOrder], None]  # reaches the rank that has it
    heads: tuple[int, int]
    address: str | None = None
    opened: bool = False
    ready: bool = False
    closed: bool = False


@dataclass(eq=False, slots=True)
class _Bundle:
    link: int
    transport: Transport
    sends: bool
    ends: list[_End]
    early: list[Callable[[], None]] | None = field(default_factory=list)  # None once it is ready
    busy_s: dict[int, list[float]] = field(default_factory=dict)  # by transfer, of strands done
    closing: bool = False
    error: str | None = None


class Bundles:
    """Implements `Links`, for one thread, which also gives it the strands' events.

    A link's strands open one at a time, in the order of the plan. NCCL's set-up holds a process's
    issuing thread until its peer does the same, so two at once could wait for each other.
    """

    def __init__(
        self,
        spec: ModelSpec,
        ranks: Sequence[Callable[[pm.StrandOrder], None]],
        block_bytes: int,
        max_blocks: int,
        on_event: Callable[[LinkEvent], None],
    ) -> None:
        """`ranks` take orders without waiting. `block_bytes` is of the whole model."""
        self.block_bytes = block_bytes
        self.max_blocks = max_blocks
        self._spec = spec
        self._ranks = ranks
        self._on_event = on_event
        self._strand_ids = itertools.count()
        self._bundles: dict[int, _Bundle] = {}
        self._ends: dict[int, tuple[_Bundle, _End]] = {}  # by strand, until its last event

    def listen(self, link: int, transport: Transport, peer_size: int = 1) -> None:
        if bundle := self._make(link, transport, peer_size, sends=False):
            for end in bundle.ends:
                self._open(bundle, end)

    def connect(self, link: int, transport: Transport, address: str, peer_size: int = 1) -> None:
        if bundle := self._make(link, transport, peer_size, sends=True):
            addresses = address.split(_SEPARATOR)
            if len(addresses) != len(bundle.ends):
                counts = f"{len(addresses)} strands where {len(bundle.ends)} are due"
                self._close(bundle, f"the other end has {counts}")
                return
            for end, own in zip(bundle.ends, addresses, strict=True):
                end.address = own
            self._open(bundle, bundle.ends[0])

    def send(self, link: int, number: int, blocks: list[int]) -> None:
        blocks = list(blocks)
        self._transfer(link, lambda strand: pm.Send(strand, number, blocks))

    def receive(self, link: int, number: int, count: int, blocks: list[int] | None) -> None:
        blocks = None if blocks is None else list(blocks)
        self._transfer(link, lambda strand: pm.Receive(strand, number, count, blocks))

    def close(self, link: int) -> None:
        if bundle := self._bundles.get(link):
            bundle.error = None
            self._close(bundle, None)

    def strand_event(self, event: LinkEvent) -> None:
        if event.link not in self._ends:
            return  # the address of a strand that failed at once
        bundle, end = self._ends[event.link]
        match event:
            case LinkClosed(error=error):
                del self._ends[end.id]
                end.closed = True
                self._close(bundle, error)
            case TransferDone(number=number, busy_s=busy_s):
                done = bundle.busy_s.setdefault(number, [])
                done.append(busy_s)
                if len(done) == len(bundle.ends):
                    del bundle.busy_s[number]
                    self._on_event(TransferDone(bundle.link, number, max(done)))
            case LinkListening(address=address) if not bundle.closing:
                end.address = address
                addresses = [other.address for other in bundle.ends if other.address]
                if len(addresses) == len(bundle.ends):
                    self._on_event(LinkListening(bundle.link, _SEPARATOR.join(addresses)))
            case LinkReady() if not bundle.closing:
                end.ready = True
                self._go_on_opening(bundle)

    def _make(self, link: int, transport: Transport, peer_size: int, sends: bool) -> _Bundle | None:
        if link in self._bundles:
            self._close(self._bundles[link], "the link was opened twice")
            return None
        if peer_size not in parallel_sizes(self._spec):
            self._on_event(LinkClosed(link, f"no worker of this model has {peer_size} ranks"))
            return None
        size = len(self._ranks)
        sizes = (size, peer_size) if sends else (peer_size, size)
        ends = [
            _End(
                next(self._strand_ids),
                self._ranks[strand.sender if sends else strand.receiver],
                (strand.heads.start, strand.heads.stop),
            )
            for strand in plan_strands(self._spec.num_kv_heads, *sizes, link)
        ]
        bundle = self._bundles[link] = _Bundle(link, transport, sends, ends)
        return bundle

    def _open(self, bundle: _Bundle, end: _End) -> None:
        end.opened = True
        self._ends[end.id] = (bundle, end)
        end.order(pm.OpenStrand(end.id, bundle.transport, end.heads, end.address))

    def _go_on_opening(self, bundle: _Bundle) -> None:
        waiting = [end for end in bundle.ends if not end.ready]
        if not waiting:
            early, bundle.early = bundle.early or [], None
            self._on_event(LinkReady(bundle.link))
            for transfer in early:
                transfer()
        elif bundle.sends:
            self._open(bundle, waiting[0])
        else:
            for end in waiting:  # a deadline measures silence, not the wait for a turn
                end.order(pm.Renew(end.id))

    def _transfer(self, link: int, order_for: Callable[[int], pm.StrandOrder]) -> None:
        bundle = self._bundles.get(link)
        if bundle is None or bundle.closing:
            return
        if bundle.early is not None:
            bundle.early.append(lambda: self._transfer(link, order_for))
            return
        for end in bundle.ends:
            end.order(order_for(end.id))

    def _close(self, bundle: _Bundle, error: str | None) -> None:
        """The first reason stands. The link's last event waits for that of every strand."""
        living = [end for end in bundle.ends if end.opened and not end.closed]
        if not bundle.closing:
            bundle.closing, bundle.error = True, error
            for end in living:
                end.order(pm.CloseStrand(end.id))
        if not living:
            del self._bundles[bundle.link]
            self._on_event(LinkClosed(bundle.link, bundle.error))
