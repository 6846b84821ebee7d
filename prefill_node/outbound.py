"""The sending side of the hand-over: ships each chunk's blocks while the next one computes."""

from dataclasses import dataclass, field

from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import LinkClosed, LinkEvent, Links, TransferDone
from kvrelay.common.engine.sequence import Sequence, SequenceHooks
from kvrelay.common.protocol import messages as m


@dataclass(slots=True)
class _Transfer:
    count: int
    # A chunk's last transfer holds the table's head too: were that released before the tail,
    # the cache would evict it first and lose the whole prefix.
    held: list[int]


@dataclass(slots=True)
class _Lane:
    """The sending end of one link."""

    link: int
    announced: int = 0
    under_way: dict[int, _Transfer] = field(default_factory=dict)
    closed: bool = False


class _Shipment(SequenceHooks):
    """One job's KV on its way out."""

    def __init__(self, engine: Engine, links: Links, lane: _Lane, have: int) -> None:
        self._engine = engine
        self._links = links
        self._lane = lane
        self._next = have  # the first block that the receiver lacks and is not being sent

    def admitted(self, sequence: Sequence) -> None:
        self._ship(sequence, sequence.computed // self._engine.scheduler.block_size)

    def chunk_done(self, sequence: Sequence) -> None:
        if len(sequence.tokens) < sequence.stop_at:
            self._ship(sequence, sequence.computed // self._engine.scheduler.block_size)
        elif not sequence.finished or sequence.job.forks:
            self._ship(sequence, len(sequence.blocks))
            self._engine.send(
                m.Handover(self._lane.link, sequence.job.id, sequence.tokens[-1], sequence.finished)
            )

    def _ship(self, sequence: Sequence, end: int) -> None:
        lane = self._lane
        while self._next < end and not lane.closed:
            first, last = self._next, min(end, self._next + self._links.max_blocks)
            held = sequence.blocks[0 if last == end else first : last]
            self._engine.scheduler.pool.hold(held)
            lane.under_way[lane.announced] = _Transfer(last - first, held)
            self._engine.send(
                m.Announce(lane.link, lane.announced, sequence.job.id, first, last - first)
            )
            self._links.send(lane.link, lane.announced, sequence.blocks[first:last])
            lane.announced += 1
            self._next = last


class Outbound:
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._lanes: dict[int, _Lane] = {}

    @property
    def transfers(self) -> int:
        return sum(len(lane.under_way) for lane in self._lanes.values())

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Connect(link, transport, address, peer_size):
                self._lanes[link] = _Lane(link)
                self._links.connect(link, transport, address, peer_size)
            # If the link has closed, the proxy is about to hear so and tries the job again.
            case m.Prefill(job, link, have) if link in self._lanes:
                shipment = _Shipment(self._engine, self._links, self._lanes[link], have)
                self._engine.add(job, shipment, prefill_only=True)

    def link_event(self, event: LinkEvent) -> None:
        if event.link not in self._lanes:
            return
        pool = self._engine.scheduler.pool
        if isinstance(event, TransferDone):
            transfer = self._lanes[event.link].under_way.pop(event.number)
            self._engine.stats.kv_bytes_sent += transfer.count * self._links.block_bytes
            pool.release(transfer.held)
        elif isinstance(event, LinkClosed):
            lane = self._lanes.pop(event.link)
            lane.closed = True
            for transfer in lane.under_way.values():
                pool.release(transfer.held)
