"""Keeps a link open from every prefill worker to every decode worker."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from kvrelay.common.config import Transport
from kvrelay.common.protocol import messages as m
from kvrelay.proxy.cluster.workers import WorkerHandle, WorkerRegistry

FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 30.0
RECENT_ARRIVALS = 32


@dataclass(eq=False, slots=True)
class LinkHandle:
    id: int
    sender: WorkerHandle
    receiver: WorkerHandle
    transport: Transport
    connecting: bool = False  # the sender has been given the address
    ends_up: set[WorkerHandle] = field(default_factory=set)
    kv_bytes: int = 0
    _arrivals: deque[m.Arrived] = field(default_factory=lambda: deque(maxlen=RECENT_ARRIVALS))
    _fit: tuple[float, float] | None = None  # seconds for any transfer, and for each byte

    @property
    def up(self) -> bool:
        return len(self.ends_up) == 2

    def record(self, arrived: m.Arrived) -> None:
        if arrived.kv_bytes:
            self._arrivals.append(arrived)
            self._fit = None

    def transfer_s(self, kv_bytes: int) -> float:
        """The expected time to move that much, from recent hand-overs. 0.0 before any."""
        if not self._arrivals or not kv_bytes:
            return 0.0
        if self._fit is None:
            self._fit = _fit_line(self._arrivals)
        fixed_s, byte_s = self._fit
        return fixed_s + byte_s * kv_bytes

    def describe(self) -> dict[str, Any]:
        return {
            "from": self.sender.id,
            "to": self.receiver.id,
            "transport": self.transport,
            "state": "up" if self.up else "opening",
            "kv_bytes": self.kv_bytes,
        }


@dataclass(slots=True)
class _Backoff:
    wait_s: float
    until_s: float


class LinkTable:
    def __init__(
        self, workers: WorkerRegistry, transport: Transport | None, ids: Iterator[int]
    ) -> None:
        self.by_id: dict[int, LinkHandle] = {}
        self._workers = workers
        self._transport = transport
        self._ids = ids
        self._backoffs: dict[tuple[WorkerHandle, WorkerHandle], _Backoff] = {}
        self._up: dict[tuple[WorkerHandle, WorkerHandle], LinkHandle] = {}

    def up_from(
        self, senders: Iterable[WorkerHandle], receiver: WorkerHandle
    ) -> Iterator[LinkHandle]:
        """The links that are up, in the order of `senders`."""
        return (link for sender in senders if (link := self._up.get((sender, receiver))))

    def of(self, worker: WorkerHandle) -> list[LinkHandle]:
        return [link for link in self.by_id.values() if worker in (link.sender, link.receiver)]

    def missing(self) -> list[tuple[WorkerHandle, WorkerHandle]]:
        """The pairs that should have a link up and do not."""
        receivers = self._workers.working("decode")
        pairs = ((s, r) for s in self._workers.working("prefill") for r in receivers)
        return [pair for pair in pairs if pair not in self._up]

    def open_missing(self, now_s: float) -> None:
        opening = [link for link in self.by_id.values() if not link.up]
        untried: set[WorkerHandle] = set()
        for pair in self.missing():
            backoff = self._backoffs.get(pair)
            if backoff is None:
                untried.update(pair)
            elif backoff.until_s > now_s:
                continue
            link = LinkHandle(next(self._ids), *pair, self._choose_transport(*pair))
            if not any(_must_wait_for(link, other) for other in opening):
                opening.append(link)
                self.by_id[link.id] = link
                peer_size = link.sender.hardware.parallel_size
                link.receiver.send(m.Listen(link.id, link.transport, peer_size))
        for worker in self._workers.all():
            worker.ready = worker.ready or worker not in untried

    def mark_up(self, link: LinkHandle, end: WorkerHandle) -> None:
        link.ends_up.add(end)
        if link.up:
            self._up[link.sender, link.receiver] = link
            self._backoffs.pop((link.sender, link.receiver), None)

    def back_off(self, link: LinkHandle, now_s: float) -> None:
        pair = (link.sender, link.receiver)
        last = self._backoffs.get(pair)
        wait_s = min(2 * last.wait_s, LONGEST_BACKOFF_S) if last else FIRST_BACKOFF_S
        self._backoffs[pair] = _Backoff(wait_s, now_s + wait_s)

    def close(self, link: LinkHandle) -> None:
        del self.by_id[link.id]
        self._up.pop((link.sender, link.receiver), None)
        link.sender.send(m.CloseLink(link.id))
        link.receiver.send(m.CloseLink(link.id))

    def forget(self, worker: WorkerHandle) -> None:
        self._backoffs = {pair: b for pair, b in self._backoffs.items() if worker not in pair}

    def _choose_transport(self, sender: WorkerHandle, receiver: WorkerHandle) -> Transport:
        ours, theirs = ({rank.device_id for rank in w.hardware.ranks} for w in (sender, receiver))
        separate_gpus = ours.isdisjoint(theirs) and "cpu" not in ours | theirs
        return self._transport or ("nccl" if separate_gpus else "gloo")


def _must_wait_for(link: LinkHandle, other: LinkHandle) -> bool:
    """A worker opens one link at a time, and the whole cluster one NCCL link.

    NCCL set-up blocks a worker's one `NcclThread` until its pending transfers have ended, and
    those may wait for a peer whose own thread is blocked by another set-up.
    """
    shares_an_end = {link.sender, link.receiver} & {other.sender, other.receiver}
    return bool(shares_an_end) or link.transport == other.transport == "nccl"


def _fit_line(arrivals: Iterable[m.Arrived]) -> tuple[float, float]:
    """A fixed time and a time for each byte, through the means of the smaller and larger halves.

    Where the sizes are too alike to tell the two apart, all of the time is put down to the bytes.
    """
    points = sorted((arrived.kv_bytes, arrived.transfer_s) for arrived in arrivals)
    halves = points[: (len(points) + 1) // 2], points[len(points) // 2 :]
    (small, small_s), (large, large_s) = (map(fmean, zip(*half, strict=True)) for half in halves)
    byte_s = (small_s + large_s) / (small + large)
    if large >= 2 * small:
        byte_s = min(byte_s, max(0.0, large_s - small_s) / (large - small))
    return max(0.0, small_s + large_s - byte_s * (small + large)) / 2, byte_s
