"""How a worker handles the proxy's messages. It has no sockets or threads."""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec.structs import replace

from kvrelay.common.config import Budget, Role
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.links import LinkClosed, LinkEvent, LinkReady, Links
from kvrelay.common.engine.sequence import SequenceHooks
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.step_times import StepWork


class Handler(Protocol):
    """The KV hand-over's sending or receiving side. A worker has both, as its role can change."""

    @property
    def transfers(self) -> int: ...

    def handle(self, message: m.ToWorker) -> None:
        """Act on a message, if it is for this side."""

    def link_event(self, event: LinkEvent) -> None:
        """Act on an event, if the link is one of this side's."""

    def flush(self) -> None:
        """Start the transfers that were put off so that they could be merged."""


class Worker:
    def __init__(
        self,
        engine: Engine,
        links: Links,
        handlers: list[Handler],
        budgets: Mapping[Role, Budget],
        role: Role,
        identity: m.Identity,
        hardware: m.Hardware,
        cpu_s: Callable[[], float] = time.process_time,
    ) -> None:
        self.engine = engine
        self.role = role
        self.id = ""
        self.dismissed = False
        self._last_serial = 0  # of the proxy's messages
        self._links = links
        self._open_links: set[int] = set()
        self._handlers = handlers
        self._budgets = budgets
        self._identity = identity
        self._hardware = hardware
        self._cpu_s = cpu_s

    @property
    def idle(self) -> bool:
        return self.engine.idle and not any(handler.transfers for handler in self._handlers)

    def join(self) -> None:
        """Drop all work and register with the proxy under a new id. Weights and cache stay."""
        for job in list(self.engine.jobs):
            self.engine.cancel(job)
        for link in self._open_links:
            self._links.close(link)
        self._open_links.clear()
        self.id = secrets.token_hex(4)
        self._last_serial = 0
        for pool in self.engine.scheduler.pools:
            pool.report_all_keys()
        self.engine.send(m.Hello(self.id, self.role, self._identity, self._hardware, self.stats()))

    def handle(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Numbered):
            if not message.follows(self._last_serial):
                self.engine.send(m.Missed())
                return
            self._last_serial = message.serial or self._last_serial
        match message:
            case m.Ping(number):
                if number:
                    self.engine.send(m.Heartbeat(self.stats(), number))
            case m.Serve(job):
                self.engine.add(job, SequenceHooks())
            case m.Cancel(job, choice):
                self.engine.cancel(job, choice)
            case m.SetRole(role):
                self.role = role
                self.engine.scheduler.budget = self._budgets[role]
            case m.CloseLink(link):
                self._open_links.discard(link)
                self._links.close(link)
            case m.Dismiss():
                self.dismissed = True
            case _:
                if isinstance(message, m.Listen | m.Connect):
                    self._open_links.add(message.link)
                for handler in self._handlers:
                    handler.handle(message)

    def link_event(self, event: LinkEvent) -> None:
        if event.link in self._open_links:
            if isinstance(event, LinkReady):
                self.engine.send(m.LinkUp(event.link))
            elif isinstance(event, LinkClosed):
                self._open_links.remove(event.link)
                self.engine.send(m.LinkDown(event.link, event.error or "closed"))
        for handler in self._handlers:
            handler.link_event(event)

    def apply_ended(self) -> None:
        """The part of `advance` that launches no step, so that its results need not wait."""
        self.engine.apply_ended()
        self.engine.scheduler.admit_without_prefill()
        self._flush()

    def advance(self) -> None:
        self.engine.advance()
        self._flush()

    def _flush(self) -> None:
        for handler in self._handlers:
            handler.flush()
        scheduler = self.engine.scheduler
        for pool in scheduler.pools:
            stored, removed = pool.take_changes()
            if stored or removed:
                self.engine.send(m.CacheChanges(stored, removed, pool is scheduler.bounded))

    def stats(self) -> m.Stats:
        scheduler = self.engine.scheduler
        budget, streams = scheduler.budget, [s.scheduled for s in scheduler.running if s.decoding]
        step_s = scheduler.pacer.allowed_s(budget, StepWork(len(streams), sum(streams)))
        step_s = step_s if math.isfinite(step_s) else 0.0
        return replace(
            self.engine.stats,
            max_num_batched_tokens=budget.max_num_batched_tokens,
            step_times=scheduler.pacer.step_times,
            target_gap_s=budget.target_gap_s or step_s,
            prefill_step_s=step_s,
            running=len(scheduler.running),
            waiting=self.engine.waiting,
            receiving=len(scheduler.receiving),
            max_num_seqs=budget.max_running,
            blocks_held=scheduler.pool.held,
            blocks_reserved=len({block for s in scheduler.receiving for block in s.blocks}),
            blocks_cached=scheduler.pool.cached,
            bounded_blocks_held=scheduler.bounded.held if scheduler.bounded else 0,
            bounded_blocks_reserved=len(
                {
                    block
                    for s in scheduler.receiving
                    if s.bounded
                    for block in s.bounded.blocks.values()
                }
            ),
            bounded_blocks_cached=scheduler.bounded.cached if scheduler.bounded else 0,
            transfers=sum(handler.transfers for handler in self._handlers),
            preemptions=scheduler.preemptions,
            cpu_s=self._cpu_s(),
        )
