"""The sending side of the KV hand-over: sends each chunk's blocks while the next one computes."""

from dataclasses import dataclass, field

from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import LinkClosed, LinkEvent, Links, TransferDone
from kvrelay.common.engine.sequence import Sequence, SequenceHooks
from kvrelay.common.protocol import messages as m


@dataclass(slots=True)
class _Transfer:
    count: int
    # A chunk's last transfer also holds the sequence's earlier blocks. If those were released
    # first, the prefix cache would evict them first and lose the whole prefix.
    held: list[int]


@dataclass(slots=True)
class _SendingLink:
    """The sending end of one link."""

    link: int
    next_number: int = 0
    in_flight: dict[int, _Transfer] = field(default_factory=dict)
    closed: bool = False


class _KvSender(SequenceHooks):
    """Sends one job's KV blocks as they are computed."""

    def __init__(self, engine: Engine, links: Links, end: _SendingLink, peer_blocks: int) -> None:
        self._engine = engine
        self._links = links
        self._end = end
        self._next = peer_blocks  # the first block that the receiver lacks and is not being sent

    def admitted(self, sequence: Sequence) -> None:
        self._send_blocks(sequence, sequence.computed // self._engine.scheduler.block_size)

    def chunk_done(self, sequence: Sequence) -> None:
        if len(sequence.tokens) < sequence.stop_at:
            self._send_blocks(sequence, sequence.computed // self._engine.scheduler.block_size)
        elif not sequence.finished or sequence.job.forks:
            self._send_blocks(sequence, len(sequence.blocks))
            self._engine.send(
                m.Handover(self._end.link, sequence.job.id, sequence.tokens[-1], sequence.finished)
            )

    def _send_blocks(self, sequence: Sequence, stop: int) -> None:
        end = self._end
        while self._next < stop and not end.closed:
            first, last = self._next, min(stop, self._next + self._links.max_blocks)
            held = sequence.blocks[0 if last == stop else first : last]
            self._engine.scheduler.pool.hold(held)
            end.in_flight[end.next_number] = _Transfer(last - first, held)
            self._engine.send(
                m.Announce(end.link, end.next_number, sequence.job.id, first, last - first)
            )
            self._links.send(end.link, end.next_number, sequence.blocks[first:last])
            end.next_number += 1
            self._next = last


class Outbound:
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._sending: dict[int, _SendingLink] = {}

    @property
    def transfers(self) -> int:
        return sum(len(end.in_flight) for end in self._sending.values())

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Connect(link, transport, address, peer_size):
                self._sending[link] = _SendingLink(link)
                self._links.connect(link, transport, address, peer_size)
            # If the link has closed, the proxy is about to learn of it and retries the job.
            case m.Prefill(job, link, peer_blocks) if link in self._sending:
                sender = _KvSender(self._engine, self._links, self._sending[link], peer_blocks)
                self._engine.add(job, sender, prefill_only=True)

    def link_event(self, event: LinkEvent) -> None:
        if event.link not in self._sending:
            return
        pool = self._engine.scheduler.pool
        if isinstance(event, TransferDone):
            transfer = self._sending[event.link].in_flight.pop(event.number)
            self._engine.stats.kv_bytes_sent += transfer.count * self._links.block_bytes
            pool.release(transfer.held)
        elif isinstance(event, LinkClosed):
            end = self._sending.pop(event.link)
            end.closed = True
            for transfer in end.in_flight.values():
                pool.release(transfer.held)
