"""Links in virtual time. A transfer takes a latency, and its turn at both workers' ports."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.common.config import Transport
from kvrelay.common.engine.links import (
    LinkClosed,
    LinkEvent,
    LinkListening,
    LinkReady,
    TransferDone,
)
from kvrelay.common.transfer.sizes import blocks_per_transfer
from kvrelay.simulate.events import Events
from kvrelay.simulate.machine import LinkSpeed


@dataclass(slots=True)
class Wire:
    """One link. A transfer starts once both ends have submitted it."""

    receiver: "VirtualLinks"
    sender: "VirtualLinks | None" = None
    sent: deque[tuple[int, int]] = field(default_factory=deque)  # number, bytes
    awaited: int = 0
    free_s: float = 0.0


class VirtualLinks:
    """Implements `Links`. `wires` is shared by all the workers."""

    def __init__(
        self,
        events: Events,
        wires: dict[int, Wire],
        speed: LinkSpeed,
        block_bytes: int,
        on_event: Callable[[LinkEvent], None],
        bounded_block_bytes: int = 0,
    ) -> None:
        self.block_bytes = block_bytes
        self.max_blocks = blocks_per_transfer(block_bytes)
        self.bounded_block_bytes = bounded_block_bytes
        self.max_bounded_blocks = blocks_per_transfer(bounded_block_bytes)
        self._events, self._wires, self._speed, self._on_event = events, wires, speed, on_event
        self._open: set[int] = set()
        self._out_free_s = self._in_free_s = 0.0

    def listen(self, link: int, transport: Transport, peer_size: int) -> None:
        self._wires[link] = Wire(self)
        self._open.add(link)
        self._events.after(0.0, self._report, LinkListening(link, ""))

    def connect(self, link: int, transport: Transport, address: str, peer_size: int) -> None:
        wire = self._wires[link]
        wire.sender = self
        self._open.add(link)
        for end in (self, wire.receiver):
            self._events.after(0.0, end._report, LinkReady(link))

    def send(self, link: int, number: int, blocks: list[int], bounded: bool = False) -> None:
        block_bytes = self.bounded_block_bytes if bounded else self.block_bytes
        self._wires[link].sent.append((number, len(blocks) * block_bytes))
        self._move(link)

    def receive(
        self, link: int, number: int, count: int, blocks: list[int] | None, bounded: bool = False
    ) -> None:
        self._wires[link].awaited += 1
        self._move(link)

    def close(self, link: int) -> None:
        if link in self._open:
            self._open.remove(link)
            self._events.after(0.0, self._on_event, LinkClosed(link, None))

    def _move(self, link: int) -> None:
        wire = self._wires[link]
        sender, receiver = wire.sender, wire.receiver
        if sender is None or not (wire.sent and wire.awaited):
            return
        number, size_bytes = wire.sent.popleft()
        wire.awaited -= 1
        ready_s = max(self._events.now_s, wire.free_s)
        start_s = max(ready_s, sender._out_free_s, receiver._in_free_s)
        sender._out_free_s = start_s + size_bytes / sender._speed.bytes_per_s
        receiver._in_free_s = start_s + size_bytes / receiver._speed.bytes_per_s
        wire.free_s = max(sender._out_free_s, receiver._in_free_s) + self._speed.latency_s
        done = TransferDone(link, number, wire.free_s - ready_s)
        for end in (sender, receiver):
            self._events.at(wire.free_s, end._report, done)

    def _report(self, event: LinkEvent) -> None:
        if event.link in self._open:
            self._on_event(event)
