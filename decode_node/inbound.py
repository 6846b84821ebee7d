"""The receiving side of the hand-over: reserves first, and starts a sequence once it is whole."""

from dataclasses import dataclass

from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import LinkClosed, LinkEvent, LinkListening, Links, TransferDone
from kvrelay.common.engine.sequence import Sequence, SequenceHooks, State
from kvrelay.common.protocol import messages as m


@dataclass(slots=True)
class _Reservation:
    sequence: Sequence
    missing: int  # blocks
    handover: m.Handover | None = None
    kv_bytes: int = 0
    transfer_s: float = 0.0


@dataclass(slots=True)
class _Transfer:
    reservation: _Reservation | None  # None: into scratch
    count: int
    held: list[int]


class Inbound(SequenceHooks):
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._reservations: dict[int, _Reservation] = {}
        self._under_way: dict[int, dict[int, _Transfer]] = {}  # by link, then by number

    @property
    def transfers(self) -> int:
        return sum(map(len, self._under_way.values()))

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Listen(link, transport, peer_size):
                self._under_way[link] = {}
                if address := self._links.listen(link, transport, peer_size):
                    self._engine.send(m.Listening(link, address))
            case m.Reserve(job):
                self._engine.add(job, self, remote=True)
            case m.Announce() if message.link in self._under_way:
                self._receive(message)
            case m.Handover() if message.job in self._reservations:
                reservation = self._reservations[message.job]
                reservation.handover = message
                self._start_if_whole(reservation)

    def link_event(self, event: LinkEvent) -> None:
        if event.link not in self._under_way:
            return
        pool = self._engine.scheduler.pool
        if isinstance(event, LinkListening):
            self._engine.send(m.Listening(event.link, event.address))
        elif isinstance(event, TransferDone):
            transfer = self._under_way[event.link].pop(event.number)
            kv_bytes = transfer.count * self._links.block_bytes
            self._engine.stats.kv_bytes_received += kv_bytes
            pool.release(transfer.held)
            if (reservation := transfer.reservation) is not None:
                reservation.missing -= transfer.count
                reservation.kv_bytes += kv_bytes
                reservation.transfer_s += event.busy_s
                self._start_if_whole(reservation)
        elif isinstance(event, LinkClosed):
            # The proxy cancels the reservations that were waiting for this link.
            for transfer in self._under_way.pop(event.link).values():
                pool.release(transfer.held)

    def admitted(self, sequence: Sequence) -> None:
        if not sequence.remote:
            return  # it is back after a preemption, and computes its own KV
        size = self._engine.scheduler.block_size
        have = sequence.computed // size
        missing = -(-len(sequence.tokens) // size) - have
        self._reservations[sequence.job.id] = _Reservation(sequence, missing)
        self._engine.send(m.Granted(sequence.job.id, have))

    def revoke(self, sequence: Sequence) -> None:
        self._engine.send(m.Revoked(sequence.job.id))
        self._engine.cancel(sequence.job.id)

    def ended(self, sequence: Sequence) -> None:
        self._reservations.pop(sequence.job.id, None)

    def _receive(self, announce: m.Announce) -> None:
        reservation = self._reservations.get(announce.job)
        blocks = []
        if reservation is not None:
            blocks = reservation.sequence.blocks[announce.first : announce.first + announce.count]
            self._engine.scheduler.pool.hold(blocks)
        transfer = _Transfer(reservation, announce.count, blocks)
        self._under_way[announce.link][announce.number] = transfer
        self._links.receive(announce.link, announce.number, announce.count, blocks or None)

    def _start_if_whole(self, reservation: _Reservation) -> None:
        sequence, handover = reservation.sequence, reservation.handover
        if handover is None or reservation.missing or sequence.state is not State.RECEIVING:
            return
        del self._reservations[sequence.job.id]
        self._engine.send(m.Arrived(sequence.job.id, reservation.kv_bytes, reservation.transfer_s))
        self._engine.resume_received(sequence, handover.token, handover.finished)
