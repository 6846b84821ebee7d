"""The proxy's answers to the workers' messages and to the passing of time, free of sockets."""

import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvrelay.common.config import ClusterConfig, Role
from kvrelay.common.protocol import messages as m
from kvrelay.proxy.cluster.attempt import Phase
from kvrelay.proxy.cluster.dispatcher import Cause, Dispatcher
from kvrelay.proxy.cluster.links import Link, LinkTable
from kvrelay.proxy.cluster.rebalance import Rebalancer
from kvrelay.proxy.cluster.router import Router
from kvrelay.proxy.cluster.workers import WorkerHandle, WorkerRegistry

log = logging.getLogger(__name__)

COUNTERS = (
    "requests",
    "requests_failed",
    "requests_shed",
    "failovers",
    "reroutes",
    "fallbacks",
    "workers_lost",
    "workers_refused",
    "links_failed",
    "role_changes",
    "malformed_messages",
)


class Observer:
    """Hears of what a launcher must act on."""

    def started(self, description: dict[str, Any]) -> None: ...

    def joined(self, member: WorkerHandle) -> None: ...

    def frozen(self, member: WorkerHandle) -> None: ...

    def link_failed(self, error: str) -> None: ...


class Cluster:
    def __init__(
        self,
        config: ClusterConfig,
        post: Callable[[bytes, m.Message], bool],
        clock: Callable[[], float],
        defer: Callable[[Callable[[], None]], object],
        observer: Observer,
    ) -> None:
        """`post` is false if the peer's connection is gone. `defer` calls its argument soon."""
        self.config = config
        self.started = False
        self.counters = Counter(dict.fromkeys(COUNTERS, 0))
        # From a random start, so that no id repeats one that an earlier proxy gave a worker.
        ids = itertools.count(secrets.randbits(60))
        self.members = WorkerRegistry(config.model)
        self.links = LinkTable(self.members, config.kv_transport, ids)
        router = Router(config, self.members, self.links)
        self.dispatcher = Dispatcher(config, router, ids, self.counters, clock, defer)
        self._rebalancer = Rebalancer(config.rebalance_window_s) if config.rebalance else None
        self._post = post
        self._clock = clock
        self._observer = observer

    @property
    def healthy(self) -> bool:
        return self.started and any(worker.warm for worker in self.members.working())

    def receive(self, peer: bytes, message: m.ToProxy) -> None:
        member = self.members.by_peer.get(peer)
        if member is None:
            self._meet(peer, message)
            return
        member.silent_s = 0.0
        match message:
            case m.Tokens(tokens):
                self.dispatcher.on_tokens(tokens)
            case m.CacheChanges(stored, removed):
                member.cache.update(stored)
                member.cache.difference_update(removed)
            case m.Granted() | m.Prefilled() | m.Arrived() | m.Revoked() | m.Failed():
                self.dispatcher.on_job_message(message)
            case m.Heartbeat(stats, ping):
                member.stats, member.last_ping = stats, max(ping, member.last_ping)
                member.stats_at_s = self._clock()
            case m.Draining():
                log.info("%s worker %s is draining", member.role, member.id)
                member.draining = True
                self._settle()
            case m.Hello():
                self.counters["malformed_messages"] += 1
            case _ if link := self.links.by_id.get(message.link):
                self._on_link_message(member, link, message)

    def expel(self, peer: bytes) -> None:
        """Give up a worker whose message made no sense. It may join again."""
        self.counters["malformed_messages"] += 1
        if (member := self.members.by_peer.get(peer)) is not None:
            member.send(m.Rejoin())
            self._remove(member, "it sent a message that made no sense")

    def reject_frame(self, peer: bytes, reason: str) -> None:
        """Dropping a frame would leave a join or a request waiting for ever."""
        if peer in self.members.by_peer:
            log.warning("refused a worker's message: %r", reason)
            self.expel(peer)
        else:
            self.counters["malformed_messages"] += 1
            self.refuse(peer, reason)

    def tick(self, elapsed_s: float) -> None:
        """Call this several times a second, with the time in which the proxy was listening."""
        for member in self.members.all():
            member.silent_s += elapsed_s
            if member.silent_s > self.config.worker_timeout_s:
                member.send(m.Rejoin())
                self._remove(member, f"silent for {self.config.worker_timeout_s:g} s")
                self._observer.frozen(member)
            else:
                member.send(m.Ping())
        self.dispatcher.expire(elapsed_s)
        self._settle()
        self.dispatcher.meter.tick()
        if self._rebalancer is not None and self.started:
            prefillers, decoders = self.members.working("prefill"), self.members.working("decode")
            if move := self._rebalancer.observe(prefillers, decoders, elapsed_s):
                self.set_role(*move)

    def set_role(self, member: WorkerHandle, role: Role) -> None:
        """Its running streams finish where they are. Hand-overs under way start again."""
        if role == member.role:
            return
        log.info("worker %s changes from %s to %s", member.id, member.role, role)
        self.counters["role_changes"] += 1
        member.role = role
        member.send(m.SetRole(role))
        # Were they left to finish, two workers that swap roles could each fill its pool with
        # reservations for prefills that the other has no room to run.
        for link in self.links.of(member):
            self.links.close(link)
            self._retry_crossing(link, Cause.PLAN)
        self._observer.joined(member)
        self._settle()

    def describe(self) -> dict[str, Any]:
        workers = self.members.all() + self.members.recently_lost(self._clock())
        return {
            "model": self.config.model.name,
            "max_model_len": self.members.max_model_len,
            "workers": [worker.describe() for worker in workers],
            "links": [link.describe() for link in self.links.by_id.values()],
            "requests_open": self.dispatcher.admitted,
            "requests_unrouted": self.dispatcher.queued,
            "counters": dict(self.counters),
        }

    def _meet(self, peer: bytes, message: m.ToProxy) -> None:
        if not isinstance(message, m.Hello):
            self._post(peer, m.Rejoin())
            return
        objection = self.members.objection(message.identity)
        if self.config.kv_transport == "nccl" and message.hardware.device_id == "cpu":
            objection = "device differs: --kv-transport nccl needs a GPU"
        if objection is not None:
            self.refuse(peer, objection)
            return
        difference = self.members.rounding_difference(message.hardware)
        if difference is not None and message.identity.deterministic:
            log.warning(
                "worker %s rounds differently, so an answer can depend on which workers serve "
                "it: %s", message.id, difference,
            )  # fmt: skip
        member = WorkerHandle(
            peer, message.id, message.role, message.identity, message.hardware, message.stats,
            self._post, stats_at_s=self._clock(),
        )  # fmt: skip
        self.members.add(member)
        member.send(m.Welcome(self.config.worker_timeout_s))
        log.info("%s worker %s joined", member.role, member.id)
        self._observer.joined(member)
        self._settle()

    def refuse(self, peer: bytes, reason: str) -> None:
        log.warning("refused a worker: %r", reason)
        self.counters["workers_refused"] += 1
        self._post(peer, m.Refused(reason))

    def _on_link_message(self, member: WorkerHandle, link: Link, message: m.ToProxy) -> None:
        match message:
            case m.Announce(count=count):
                link.kv_bytes += count * member.hardware.block_bytes
                link.receiver.send(message)
            case m.Handover():
                link.receiver.send(message)
            case m.Listening(_, address) if not link.connecting:
                link.connecting = True
                peer_size = link.receiver.hardware.parallel_size
                link.sender.send(m.Connect(link.id, link.transport, address, peer_size))
            case m.LinkUp():
                self.links.mark_up(link, member)
                if link.up:
                    self.dispatcher.end_fallbacks()
                self._settle()
            case m.LinkDown(_, error):
                self.links.back_off(link, self._clock())
                self.links.close(link)
                # Closing has just written to both ends, which shows whether one of them died.
                died = link.sender.unreachable or link.receiver.unreachable
                self._retry_crossing(link, Cause.WORKER if died else Cause.LINK)
                if not died:
                    log.warning("link %s -> %s failed: %r", link.sender.id, link.receiver.id, error)
                    self.counters["links_failed"] += 1
                    self._observer.link_failed(error)
                self._settle()

    def _retry_crossing(self, link: Link, cause: Cause) -> None:
        crossing = [
            attempt
            for attempt in self.dispatcher.jobs_of(link.receiver)
            if attempt.route.link is link and attempt.phase is not Phase.DECODING
        ]
        self.dispatcher.retry(crossing, cause)

    def _remove(self, member: WorkerHandle, why: str) -> None:
        self.members.remove(member, self._clock())
        self.links.forget(member)
        self.dispatcher.retry(self.dispatcher.jobs_of(member), Cause.WORKER)
        for link in self.links.of(member):
            self.links.close(link)
        if member.dismissed:
            log.info("%s worker %s has left", member.role, member.id)
            return
        log.warning("%s worker %s is lost: %s", member.role, member.id, why)
        self.counters["workers_lost"] += 1

    def _settle(self) -> None:
        """Bring links, drains and waiting tasks in line with the members as they are now."""
        for member in self.members.all():
            if member.unreachable:
                self._remove(member, "its connection closed")
            elif member.draining and not member.jobs and not member.dismissed:
                member.dismissed = True
                for link in self.links.of(member):
                    self.links.close(link)
                member.send(m.Dismiss())
        self.links.open_missing(self._clock())
        if not self.started and self._has_started():
            self.started = True
            self._observer.started(self.describe())
        self.dispatcher.reconsider()

    def _has_started(self) -> bool:
        return (
            bool(self.members.working())
            and all(len(self.members.working(r)) >= n for r, n in self.config.expected.items())
            and not self.links.missing()
        )
