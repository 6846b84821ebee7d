"""The sending side of the KV hand-over: sends each chunk's blocks while the next one computes."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from kvrelay.common.engine.cargo import Cargo, cargoes
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import LinkClosed, LinkEvent, Links, TransferDone
from kvrelay.common.engine.sequence import Sequence, SequenceHooks
from kvrelay.common.protocol import messages as m

# Less than this waits for a busy link, and then travels with whatever has joined it.
SMALL_TRANSFER_BYTES = 1 << 20
BACKLOG_STEPS = 3  # a link that is this many steps behind, and a full transfer, is backed up


@dataclass(slots=True)
class _Run:
    """Consecutive blocks of one job. They fit in one transfer."""

    cargo: Cargo
    job: int
    first: int
    blocks: list[int]
    # A chunk's last run also holds the sequence's earlier blocks. If those were released first,
    # the prefix cache would evict them first and lose the whole prefix.
    held: list[int]
    step: int  # among the steps that gave its link blocks

    @property
    def size_bytes(self) -> int:
        return len(self.blocks) * self.cargo.block_bytes


class _SendingLink:
    """The sending end of one link, which packs the blocks of many jobs into few transfers."""

    def __init__(self, link: int, engine: Engine, links: Links) -> None:
        self.link = link
        self.in_flight: dict[int, list[_Run]] = {}  # by number, oldest first
        self.unsent: deque[_Run] = deque()
        self._engine = engine
        self._links = links
        self.paged, self.bounded = cargoes(engine.scheduler, links)
        self._full_bytes = links.max_blocks * links.block_bytes
        self._next_number = self._steps = 0
        self._unsent_bytes = self._in_flight_bytes = 0
        self._closed = False

    @property
    def backed_up(self) -> bool:
        if self._unsent_bytes + self._in_flight_bytes < self._full_bytes:
            return False
        oldest = next(iter(self.in_flight.values()), self.unsent)[0]
        return self._steps - oldest.step >= BACKLOG_STEPS

    def add(self, cargo: Cargo, sequence: Sequence, start: int, stop: int) -> None:
        """Queue these of the sequence's blocks for the next `flush`."""
        if self._closed:
            return
        for first in range(start, stop, cargo.max_blocks):
            last = min(stop, first + cargo.max_blocks)
            held = cargo.blocks(sequence, 0 if last == stop else first, last)
            cargo.pool.hold(held)
            blocks = cargo.blocks(sequence, first, last)
            self.unsent.append(_Run(cargo, sequence.job.id, first, blocks, held, self._steps))
            self._unsent_bytes += self.unsent[-1].size_bytes

    def withdraw(self, job: int) -> None:
        """Drop a job's blocks that are in no transfer yet."""
        for run in [run for run in self.unsent if run.job == job]:
            self.unsent.remove(run)
            self._unsent_bytes -= run.size_bytes
            run.cargo.pool.release(run.held)

    def flush(self) -> None:
        if self.unsent and self.unsent[-1].step == self._steps:
            self._steps += 1
        enough = min(self._full_bytes, SMALL_TRANSFER_BYTES)
        while self.unsent and (not self.in_flight or self._unsent_bytes >= enough):
            self._start_transfer()

    def done(self, number: int) -> None:
        for run in self.in_flight.pop(number):
            self._in_flight_bytes -= run.size_bytes
            self._engine.stats.kv_bytes_sent += run.size_bytes
            run.cargo.pool.release(run.held)

    def close(self) -> None:
        for runs in (*self.in_flight.values(), self.unsent):
            for run in runs:
                run.cargo.pool.release(run.held)
        self.in_flight.clear()
        self.unsent.clear()
        self._unsent_bytes = self._in_flight_bytes = 0
        self._closed = True

    def _start_transfer(self) -> None:
        """Send the oldest run, with those of its pool that follow, as far as they fit."""
        number, cargo = self._next_number, self.unsent[0].cargo
        runs: list[_Run] = []
        passed: list[_Run] = []
        blocks: list[int] = []
        while self.unsent:
            if self.unsent[0].cargo is not cargo:
                passed.append(self.unsent.popleft())
            elif len(blocks) + len(self.unsent[0].blocks) <= cargo.max_blocks:
                runs.append(self.unsent.popleft())
                blocks += runs[-1].blocks
            else:
                break
        self.unsent.extendleft(reversed(passed))
        self._next_number += 1
        self._unsent_bytes -= len(blocks) * cargo.block_bytes
        self._in_flight_bytes += len(blocks) * cargo.block_bytes
        self.in_flight[number] = runs
        announced = [m.BlockRun(run.job, run.first, len(run.blocks)) for run in runs]
        self._engine.send(m.Announce(self.link, number, announced, cargo.bounded))
        self._links.send(self.link, number, blocks, cargo.bounded)


class _KvSender(SequenceHooks):
    """Gives one job's KV blocks to its link as they are computed."""

    def __init__(self, engine: Engine, end: _SendingLink, prefill: m.Prefill) -> None:
        self._engine = engine
        self._end = end
        # For each pool, the first block that the receiver lacks and the link too.
        self._next, self._next_bounded = prefill.have, prefill.have_bounded
        self._handed_over = False

    def held_back(self, sequence: Sequence) -> bool:
        return self._end.backed_up

    def admitted(self, sequence: Sequence) -> None:
        self._send_blocks(sequence)

    def chunk_done(self, sequence: Sequence) -> None:
        if sequence.length < sequence.stop_at:
            self._send_blocks(sequence)
        elif not sequence.finished or sequence.job.forks:
            self._send_blocks(sequence, last=True)
            self._handed_over = True
            self._engine.send(
                m.Handover(self._end.link, sequence.job.id, sequence.output[-1], sequence.finished)
            )

    def ended(self, sequence: Sequence) -> None:
        if not self._handed_over:
            self._end.withdraw(sequence.job.id)

    def _send_blocks(self, sequence: Sequence, last: bool = False) -> None:
        """Those that are full, and after the last chunk the rest, such as a recurrent state."""
        end, full = self._end, sequence.computed // self._engine.scheduler.block_size
        stop = len(sequence.blocks) if last else full
        end.add(end.paged, sequence, self._next, stop)
        self._next = max(self._next, stop)
        if (holding := sequence.bounded) is not None:
            stop = len(holding.shipment) if last else bisect_left(holding.shipment, full)
            end.add(end.bounded, sequence, self._next_bounded, stop)
            self._next_bounded = max(self._next_bounded, stop)


class Outbound:
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._sending: dict[int, _SendingLink] = {}

    @property
    def transfers(self) -> int:
        return sum(len(end.in_flight) + bool(end.unsent) for end in self._sending.values())

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Connect(link, transport, address, peer_size):
                self._sending[link] = _SendingLink(link, self._engine, self._links)
                self._links.connect(link, transport, address, peer_size)
            # If the link has closed, the proxy is about to learn of it and retries the job.
            case m.Prefill(job, link) if link in self._sending:
                sender = _KvSender(self._engine, self._sending[link], message)
                self._engine.add(job, sender, prefill_only=True)

    def link_event(self, event: LinkEvent) -> None:
        if event.link not in self._sending:
            return
        if isinstance(event, TransferDone):
            self._sending[event.link].done(event.number)
        elif isinstance(event, LinkClosed):
            self._sending.pop(event.link).close()

    def flush(self) -> None:
        for end in self._sending.values():
            end.flush()
