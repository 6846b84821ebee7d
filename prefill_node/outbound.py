"""The sending side of the KV hand-over: sends each chunk's blocks while the next one computes."""

from collections import deque
from dataclasses import dataclass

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

    job: int
    first: int
    blocks: list[int]
    # A chunk's last run also holds the sequence's earlier blocks. If those were released first,
    # the prefix cache would evict them first and lose the whole prefix.
    held: list[int]
    step: int  # among the steps that gave its link blocks


class _SendingLink:
    """The sending end of one link, which packs the blocks of many jobs into few transfers."""

    def __init__(self, link: int, engine: Engine, links: Links) -> None:
        self.link = link
        self.in_flight: dict[int, list[_Run]] = {}  # by number, oldest first
        self.unsent: deque[_Run] = deque()
        self._engine = engine
        self._links = links
        self._pool = engine.scheduler.pool
        self._next_number = self._steps = 0
        self._unsent_blocks = self._in_flight_blocks = 0
        self._closed = False

    @property
    def backed_up(self) -> bool:
        if self._unsent_blocks + self._in_flight_blocks < self._links.max_blocks:
            return False
        oldest = next(iter(self.in_flight.values()), self.unsent)[0]
        return self._steps - oldest.step >= BACKLOG_STEPS

    def add(self, sequence: Sequence, start: int, stop: int) -> None:
        """Queue these of the sequence's blocks for the next `flush`."""
        if self._closed:
            return
        for first in range(start, stop, self._links.max_blocks):
            last = min(stop, first + self._links.max_blocks)
            held = sequence.blocks[0 if last == stop else first : last]
            self._pool.hold(held)
            blocks = sequence.blocks[first:last]
            self.unsent.append(_Run(sequence.job.id, first, blocks, held, self._steps))
            self._unsent_blocks += last - first

    def withdraw(self, job: int) -> None:
        """Drop a job's blocks that are in no transfer yet."""
        for run in [run for run in self.unsent if run.job == job]:
            self.unsent.remove(run)
            self._unsent_blocks -= len(run.blocks)
            self._pool.release(run.held)

    def flush(self) -> None:
        if self.unsent and self.unsent[-1].step == self._steps:
            self._steps += 1
        enough = min(self._links.max_blocks, SMALL_TRANSFER_BYTES // self._links.block_bytes)
        while self.unsent and (not self.in_flight or self._unsent_blocks >= enough):
            self._start_transfer()

    def done(self, number: int) -> None:
        for run in self.in_flight.pop(number):
            self._in_flight_blocks -= len(run.blocks)
            self._engine.stats.kv_bytes_sent += len(run.blocks) * self._links.block_bytes
            self._pool.release(run.held)

    def close(self) -> None:
        for runs in (*self.in_flight.values(), self.unsent):
            for run in runs:
                self._pool.release(run.held)
        self.in_flight.clear()
        self.unsent.clear()
        self._unsent_blocks = self._in_flight_blocks = 0
        self._closed = True

    def _start_transfer(self) -> None:
        number, runs = self._next_number, []
        blocks: list[int] = []
        while self.unsent and len(blocks) + len(self.unsent[0].blocks) <= self._links.max_blocks:
            runs.append(self.unsent.popleft())
            blocks += runs[-1].blocks
        self._next_number += 1
        self._unsent_blocks -= len(blocks)
        self._in_flight_blocks += len(blocks)
        self.in_flight[number] = runs
        announced = [m.BlockRun(run.job, run.first, len(run.blocks)) for run in runs]
        self._engine.send(m.Announce(self.link, number, announced))
        self._links.send(self.link, number, blocks)


class _KvSender(SequenceHooks):
    """Gives one job's KV blocks to its link as they are computed."""

    def __init__(self, engine: Engine, end: _SendingLink, peer_blocks: int) -> None:
        self._engine = engine
        self._end = end
        self._next = peer_blocks  # the first block that the receiver lacks and the link too
        self._handed_over = False

    def held_back(self, sequence: Sequence) -> bool:
        return self._end.backed_up

    def admitted(self, sequence: Sequence) -> None:
        self._send_blocks(sequence, sequence.computed // self._engine.scheduler.block_size)

    def chunk_done(self, sequence: Sequence) -> None:
        if sequence.length < sequence.stop_at:
            self._send_blocks(sequence, sequence.computed // self._engine.scheduler.block_size)
        elif not sequence.finished or sequence.job.forks:
            self._send_blocks(sequence, len(sequence.blocks))
            self._handed_over = True
            self._engine.send(
                m.Handover(self._end.link, sequence.job.id, sequence.output[-1], sequence.finished)
            )

    def ended(self, sequence: Sequence) -> None:
        if not self._handed_over:
            self._end.withdraw(sequence.job.id)

    def _send_blocks(self, sequence: Sequence, stop: int) -> None:
        self._end.add(sequence, self._next, stop)
        self._next = max(self._next, stop)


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
            case m.Prefill(job, link, peer_blocks) if link in self._sending:
                sender = _KvSender(self._engine, self._sending[link], peer_blocks)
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
