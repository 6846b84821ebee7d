"""How the proxy handles the workers' messages and its timer ticks. It has no sockets."""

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
from kvrelay.proxy.cluster.drafts import DraftCounts
from kvrelay.proxy.cluster.links import LinkHandle, LinkTable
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
    "prefilled_on_decode",
    "kept_on_prefill",
    "workers_lost",
    "workers_refused",
    "links_failed",
    "role_changes",
    "malformed_messages",
)


class Observer:
    """Callbacks for the cluster events that a launcher must act on."""

    def started(self, description: dict[str, Any]) -> None: ...

    def joined(self, worker: WorkerHandle) -> None: ...

    def frozen(self, worker: WorkerHandle) -> None: ...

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
        """`post` returns False if the peer has disconnected. `defer` calls its argument soon."""
        self.config = config
        self.started = False
        self.formats: dict[str, str] | None = None  # of calls and reasoning, only to describe them
        self.awaiting_workers = 0  # requests that cannot be checked or admitted until one is ready
        self.counters = Counter(dict.fromkeys(COUNTERS, 0))
        self.draft_counts = DraftCounts()  # of past and present workers, from when each joined
        # From a random start, so that no id repeats one that an earlier proxy gave a worker.
        ids = itertools.count(secrets.randbits(60))
        self.workers = WorkerRegistry(config.model)
        self.links = LinkTable(self.workers, config.kv_transport, ids)
        router = Router(config, self.workers, self.links, clock)
        self.dispatcher = Dispatcher(config, router, ids, self.counters, clock, defer)
        self._rebalancer = Rebalancer(config.rebalance_window_s) if config.rebalance else None
        self._post = post
        self._clock = clock
        self._observer = observer

    @property
    def healthy(self) -> bool:
        return self.started and any(worker.ready for worker in self.workers.working())

    def receive(self, peer: bytes, message: m.ToProxy) -> None:
        worker = self.workers.by_peer.get(peer)
        if worker is None:
            self._register(peer, message)
            return
        worker.silent_s = 0.0
        if isinstance(message, m.Missed) or not message.follows(worker.received_serial):
            # Any of its jobs, transfers or cached blocks may have depended on the lost message.
            worker.send(m.Rejoin())
            self._remove(worker, "a control message went missing")
            return
        worker.received_serial = message.serial or worker.received_serial
        match message:
            case m.Tokens(tokens):
                self.dispatcher.on_tokens(tokens)
            case m.CacheChanges(bounded=True) if worker.bounded_cache is not None:
                worker.bounded_cache.apply(message)
            case m.CacheChanges(stored, removed):
                worker.cache.update(stored)
                worker.cache.difference_update(removed)
            case m.Arrived(job):
                if (attempt := self.dispatcher.attempts.get(job)) and attempt.route.link:
                    attempt.route.link.record(message)
                self.dispatcher.on_job_message(message)
            case m.Granted() | m.Prefilled() | m.Revoked() | m.Failed():
                self.dispatcher.on_job_message(message)
            case m.Heartbeat(stats, ping):
                self.draft_counts += DraftCounts.between(worker.stats, stats)
                if worker.speculates:
                    worker.recent_drafts.add(worker.stats, stats)
                worker.stats, worker.last_ping = stats, max(ping, worker.last_ping)
                worker.stats_at_s = self._clock()
            case m.Draining():
                log.info("%s worker %s is draining", worker.role, worker.id)
                worker.draining = True
                self._reconcile()
            case m.Hello():
                self.counters["malformed_messages"] += 1
            case _ if link := self.links.by_id.get(message.link):
                self._on_link_message(worker, link, message)

    def drop_worker(self, peer: bytes) -> None:
        """Remove a worker that sent a malformed message. It may join again."""
        self.counters["malformed_messages"] += 1
        if (worker := self.workers.by_peer.get(peer)) is not None:
            worker.send(m.Rejoin())
            self._remove(worker, "it sent a malformed message")

    def reject_frame(self, peer: bytes, reason: str) -> None:
        """Drop or refuse the sender. Ignoring the frame could leave a join or a request hanging."""
        if peer in self.workers.by_peer:
            log.warning("refused a worker's message: %r", reason)
            self.drop_worker(peer)
        else:
            self.counters["malformed_messages"] += 1
            self.refuse(peer, reason)

    def tick(self, elapsed_s: float) -> None:
        """Call this several times a second, with the time in which the proxy was listening."""
        for worker in self.workers.all():
            worker.silent_s += elapsed_s
            if worker.silent_s > self.config.worker_timeout_s:
                worker.send(m.Rejoin())
                self._remove(worker, f"silent for {self.config.worker_timeout_s:g} s")
                self._observer.frozen(worker)
            else:
                worker.send(m.Ping())
        self.dispatcher.expire(elapsed_s)
        self._reconcile()
        self.dispatcher.meter.tick()
        if self._rebalancer is not None and self.started:
            prefillers, decoders = self.workers.working("prefill"), self.workers.working("decode")
            if move := self._rebalancer.observe(prefillers, decoders, elapsed_s):
                self.set_role(*move)

    def set_role(self, worker: WorkerHandle, role: Role) -> None:
        """The worker's decoding sequences finish where they are. Hand-overs in progress restart."""
        if role == worker.role:
            return
        log.info("worker %s changes from %s to %s", worker.id, worker.role, role)
        self.counters["role_changes"] += 1
        worker.role = role
        worker.send(m.SetRole(role))
        # If hand-overs went on, two workers that swap roles could each fill its pool with
        # reservations for prefills that the other has no room to run.
        for link in self.links.of(worker):
            self.links.close(link)
            self._retry_hand_overs(link, Cause.REROUTE)
        self._observer.joined(worker)
        self._reconcile()

    def describe(self) -> dict[str, Any]:
        workers = self.workers.all() + self.workers.recently_lost(self._clock())
        return {
            "model": self.config.model.name,
            "max_model_len": self.workers.max_model_len,
            "formats": self.formats,
            "workers": [worker.describe() for worker in workers],
            "links": [link.describe() for link in self.links.by_id.values()],
            "requests_open": self.dispatcher.admitted,
            "requests_unrouted": self.dispatcher.queued,
            "counters": dict(self.counters),
            **({"speculation": self.draft_counts.describe()} if self.workers.max_drafts else {}),
        }

    def _register(self, peer: bytes, message: m.ToProxy) -> None:
        if not isinstance(message, m.Hello):
            self._post(peer, m.Rejoin())
            return
        refusal_reason = self.workers.refusal_reason(
            message.identity, self.dispatcher.answers_begun
        )
        if self.config.kv_transport == "nccl" and message.hardware.device_id == "cpu":
            refusal_reason = "device differs: --kv-transport nccl needs a GPU"
        if refusal_reason is not None:
            self.refuse(peer, refusal_reason)
            return
        difference = self.workers.rounding_difference(message.hardware)
        if difference is not None and message.identity.deterministic:
            log.warning(
                "worker %s rounds differently, so an answer can depend on which workers serve "
                "it: %s", message.id, difference,
            )  # fmt: skip
        worker = WorkerHandle(
            peer, message.id, message.role, message.identity, message.hardware, message.stats,
            self._post, stats_at_s=self._clock(), received_serial=message.serial,
        )  # fmt: skip
        self.workers.add(worker)
        worker.send(m.Welcome(self.config.worker_timeout_s))
        log.info("%s worker %s joined", worker.role, worker.id)
        self._observer.joined(worker)
        self._reconcile()

    def refuse(self, peer: bytes, reason: str) -> None:
        log.warning("refused a worker: %r", reason)
        self.counters["workers_refused"] += 1
        self._post(peer, m.Refused(reason))

    def _on_link_message(self, worker: WorkerHandle, link: LinkHandle, message: m.ToProxy) -> None:
        match message:
            case m.Announce(runs=runs, bounded=bounded):
                hardware = worker.hardware
                block_bytes = hardware.bounded_block_bytes if bounded else hardware.block_bytes
                link.kv_bytes += sum(run.count for run in runs) * block_bytes
                link.receiver.send(message)
            case m.Handover():
                link.receiver.send(message)
            case m.Listening(_, address) if not link.connecting:
                link.connecting = True
                peer_size = link.receiver.hardware.parallel_size
                link.sender.send(m.Connect(link.id, link.transport, address, peer_size))
            case m.LinkUp():
                self.links.mark_up(link, worker)
                if link.up:
                    self.dispatcher.end_fallbacks()
                self._reconcile()
            case m.LinkDown(_, error):
                self.links.back_off(link, self._clock())
                self.links.close(link)
                # Closing has just written to both ends, which shows whether one of them died.
                died = link.sender.unreachable or link.receiver.unreachable
                self._retry_hand_overs(link, Cause.WORKER if died else Cause.LINK)
                if not died:
                    log.warning("link %s -> %s failed: %r", link.sender.id, link.receiver.id, error)
                    self.counters["links_failed"] += 1
                    self._observer.link_failed(error)
                self._reconcile()

    def _retry_hand_overs(self, link: LinkHandle, cause: Cause) -> None:
        hand_overs = [
            attempt
            for attempt in self.dispatcher.jobs_of(link.receiver)
            if attempt.route.link is link and attempt.phase is not Phase.DECODING
        ]
        self.dispatcher.retry(hand_overs, cause)

    def _remove(self, worker: WorkerHandle, why: str) -> None:
        self.workers.remove(worker, self._clock())
        self.links.forget(worker)
        self.dispatcher.retry(self.dispatcher.jobs_of(worker), Cause.WORKER)
        for link in self.links.of(worker):
            self.links.close(link)
        if worker.dismissed:
            log.info("%s worker %s has left", worker.role, worker.id)
            return
        log.warning("%s worker %s is lost: %s", worker.role, worker.id, why)
        self.counters["workers_lost"] += 1

    def _reconcile(self) -> None:
        """Bring links, drains and waiting tasks in line with the workers as they are now."""
        for worker in self.workers.all():
            if worker.unreachable:
                self._remove(worker, "its connection closed")
            elif worker.draining and not worker.jobs and not worker.dismissed:
                worker.dismissed = True
                for link in self.links.of(worker):
                    self.links.close(link)
                worker.send(m.Dismiss())
        self.links.open_missing(self._clock())
        if not self.started and self._has_started():
            self.started = True
            self._observer.started(self.describe())
        self.dispatcher.retry_parked()

    def _has_started(self) -> bool:
        return (
            bool(self.workers.working())
            and all(len(self.workers.working(r)) >= n for r, n in self.config.expected.items())
            and not self.links.missing()
        )
