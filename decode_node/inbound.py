"""The receiving side of the KV hand-over: reserves blocks, and decodes once all KV is in."""

from dataclasses import dataclass

from kvrelay.common.engine.cargo import cargoes
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import (
    DISCARD,
    LinkClosed,
    LinkEvent,
    LinkListening,
    Links,
    TransferDone,
)
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.sequence import Sequence, SequenceHooks, State
from kvrelay.common.protocol import messages as m


@dataclass(slots=True)
class _Reservation:
    sequence: Sequence
    missing_blocks: int
    handover: m.Handover | None = None
    kv_bytes: int = 0
    transfer_s: float = 0.0


@dataclass(slots=True)
class _Run:
    """One job's part of a transfer."""

    reservation: _Reservation | None  # None: the job is gone, and the blocks are discarded
    count: int
    pool: BlockPool
    held: list[int]
    size_bytes: int


class Inbound(SequenceHooks):
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._cargoes = cargoes(engine.scheduler, links)
        self._reservations: dict[int, _Reservation] = {}
        self._in_flight: dict[int, dict[int, list[_Run]]] = {}  # by link, then by transfer

    @property
    def transfers(self) -> int:
        return sum(map(len, self._in_flight.values()))

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Listen(link, transport, peer_size):
                self._in_flight[link] = {}
                self._links.listen(link, transport, peer_size)
            case m.Reserve(job):
                self._engine.add(job, self, remote=True)
            case m.Announce() if message.link in self._in_flight:
                self._receive(message)
            case m.Handover() if message.job in self._reservations:
                reservation = self._reservations[message.job]
                reservation.handover = message
                self._start_if_complete(reservation)

    def link_event(self, event: LinkEvent) -> None:
        if event.link not in self._in_flight:
            return
        if isinstance(event, LinkListening):
            self._engine.send(m.Listening(event.link, event.address))
        elif isinstance(event, TransferDone):
            self._received(self._in_flight[event.link].pop(event.number), event.busy_s)
        elif isinstance(event, LinkClosed):
            # The proxy cancels the reservations that were waiting for this link.
            for runs in self._in_flight.pop(event.link).values():
                for run in runs:
                    run.pool.release(run.held)

    def flush(self) -> None:
        """The receiving side puts nothing off."""

    def admitted(self, sequence: Sequence) -> None:
        if not sequence.remote:
            return  # readmitted after a preemption, so it recomputes its own KV
        size = self._engine.scheduler.block_size
        cached_blocks = sequence.computed // size
        missing_blocks = -(-sequence.length // size) - cached_blocks
        holding, cached_bounded = sequence.bounded, 0
        if holding is not None:
            cached_bounded = holding.hits
            missing_blocks += len(holding.shipment) - cached_bounded
        self._reservations[sequence.job.id] = _Reservation(sequence, missing_blocks)
        self._engine.send(m.Granted(sequence.job.id, cached_blocks, cached_bounded))

    def revoke(self, sequence: Sequence) -> None:
        self._engine.send(m.Revoked(sequence.job.id))
        self._engine.cancel(sequence.job.id)

    def ended(self, sequence: Sequence) -> None:
        self._reservations.pop(sequence.job.id, None)

    def _receive(self, announce: m.Announce) -> None:
        count = sum(run.count for run in announce.runs)
        cargo = self._cargoes[announce.bounded]
        if count > cargo.max_blocks:  # this fails the link
            self._links.receive(announce.link, announce.number, count, None, announce.bounded)
            return
        runs, destinations = [], []
        for run in announce.runs:
            reservation = self._reservations.get(run.job)
            if reservation is None:
                blocks = []
                destinations += [DISCARD] * run.count
            else:
                blocks = cargo.blocks(reservation.sequence, run.first, run.first + run.count)
                cargo.pool.hold(blocks)
                destinations += blocks
            size_bytes = run.count * cargo.block_bytes
            runs.append(_Run(reservation, run.count, cargo.pool, blocks, size_bytes))
        self._in_flight[announce.link][announce.number] = runs
        self._links.receive(announce.link, announce.number, count, destinations, announce.bounded)

    def _received(self, runs: list[_Run], busy_s: float) -> None:
        count = sum(run.count for run in runs)
        for run in runs:
            self._engine.stats.kv_bytes_received += run.size_bytes
            run.pool.release(run.held)
            if (reservation := run.reservation) is not None:
                reservation.missing_blocks -= run.count
                reservation.kv_bytes += run.size_bytes
                reservation.transfer_s += busy_s * run.count / count
                self._start_if_complete(reservation)

    def _start_if_complete(self, reservation: _Reservation) -> None:
        sequence, handover = reservation.sequence, reservation.handover
        if handover is None or reservation.missing_blocks or sequence.state is not State.RECEIVING:
            return
        del self._reservations[sequence.job.id]
        self._engine.send(m.Arrived(sequence.job.id, reservation.kv_bytes, reservation.transfer_s))
        self._engine.resume_received(sequence, handover.token, handover.finished)
