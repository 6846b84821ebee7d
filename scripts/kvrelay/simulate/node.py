"""One worker of a virtual cluster: the real engine and roles, and a loop in virtual time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvrelay.common.config import Budget, ModelInfo, Role
from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.engine.pacer import Pacer
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.scheduler import Scheduler
from kvrelay.common.engine.worker import Handler, Worker
from kvrelay.common.protocol import messages as m
from kvrelay.decode_node.inbound import Inbound
from kvrelay.prefill_node.outbound import Outbound
from kvrelay.settings.options import EngineOptions
from kvrelay.simulate.cores import VirtualCores
from kvrelay.simulate.device import TimedRunner
from kvrelay.simulate.events import Events
from kvrelay.simulate.links import VirtualLinks, Wire
from kvrelay.simulate.machine import LinkSpeed, WorkerModel

TIMER_S = 1e-3  # a worker's loop rounds its sleeps up to this
_UNUSED = LinkSpeed(latency_s=0.0, bytes_per_s=math.inf)  # colocated workers need no link


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    id: str
    role: Role
    devices: tuple[str, ...]  # one for each rank
    model: WorkerModel
    num_blocks: int
    max_model_len: int
    budgets: Mapping[Role, Budget]
    options: EngineOptions


class Node:
    def __init__(
        self,
        spec: NodeSpec,
        info: ModelInfo,
        events: Events,
        wires: dict[int, Wire],
        host: list[VirtualCores],
        send: Callable[[m.Message], None],
    ) -> None:
        self._events = events
        self._timer_s = math.inf
        model, options = spec.model, spec.options
        runner = TimedRunner(
            events, model.step_times, spec.num_blocks, spec.max_model_len, self.advance,
            model.bounded_blocks, model.window_times,
        )  # fmt: skip
        bounded = None
        if retention := info.spec.pools.retention:
            bounded = BoundedPool(model.bounded_blocks, retention, options.block_size)
        # Where the step-time model is not the whole truth, the worker fits one as real workers do.
        known_times = None if model.window_times else model.step_times
        cores = VirtualCores(host, model.threads, runner) if model.lends_cores else None
        scheduler = Scheduler(
            BlockPool(spec.num_blocks),
            options.block_size,
            spec.budgets[spec.role],
            max(budget.max_running for budget in spec.budgets.values()),
            options.enable_prefix_caching,
            Pacer(events.clock, cores, known_times),
            bounded,
        )
        by_priority = options.scheduling_policy == "priority"
        self._engine = Engine(scheduler, runner, Grammars(info), by_priority, send, lambda: None)
        block_bytes = model.token_bytes * options.block_size
        links = VirtualLinks(
            events,
            wires,
            model.link or _UNUSED,
            block_bytes,
            self._link_event,
            model.bounded_block_bytes,
        )
        handlers: list[Handler] = [Outbound(self._engine, links), Inbound(self._engine, links)]
        identity, hardware = _identity(info, options), _hardware(spec, block_bytes)
        self.worker = Worker(
            self._engine, links, handlers, spec.budgets, spec.role, identity, hardware, lambda: 0.0
        )
        self.worker.id = spec.id
        self._hello = m.Hello(spec.id, spec.role, identity, hardware, self.worker.stats())

    def join(self) -> None:
        """Under the spec's id, where `Worker.join` would draw a random one."""
        self._engine.send(self._hello)

    def receive(self, messages: list[m.ToWorker]) -> None:
        for message in messages:
            assert not isinstance(message, m.Refused | m.Rejoin), message
            self.worker.handle(message)
        self.advance()

    def send_heartbeat(self) -> None:
        self._engine.send(m.Heartbeat(self.worker.stats()))

    def advance(self) -> None:
        self.worker.advance()
        if (due_s := self._engine.due_s) + TIMER_S < self._timer_s:
            now_s = self._events.now_s
            self._timer_s = now_s + TIMER_S * max(1, math.ceil((due_s - now_s) / TIMER_S))
            self._events.at(self._timer_s, self._wake)

    def _wake(self) -> None:
        if self._events.now_s == self._timer_s:  # otherwise an earlier timer took its place
            self._timer_s = math.inf
            self.advance()

    def _link_event(self, event: LinkEvent) -> None:
        self.worker.link_event(event)
        self.advance()


def _identity(info: ModelInfo, options: EngineOptions) -> m.Identity:
    dtype = info.spec.checkpoint_dtype
    return m.Identity(
        model=info.fingerprint,
        tokenizer=info.tokenizer_digest,
        token_limit=info.token_limit,
        eos_token_ids=tuple(sorted(info.eos_token_ids)),
        kernels="simulated",
        deterministic=False,
        compile=False,
        dtype=dtype,
        quantization=options.quantization or "none",
        kv_cache_dtype=options.kv_cache_dtype,
        weights_dtype=dtype,
        arithmetic=dtype,
        kv_dtype=dtype,
        block_size=options.block_size,
        scheduling_policy=options.scheduling_policy,
        kv_layout="simulated",
    )


def _hardware(spec: NodeSpec, block_bytes: int) -> m.Hardware:
    leader, *followers = spec.devices
    return m.Hardware(
        host="simulated",
        pid=0,
        device=leader,
        device_id=leader,
        processor="simulated",
        threads=spec.model.threads,
        lends_cores=spec.model.lends_cores,
        blocks_total=spec.num_blocks,
        block_bytes=block_bytes,
        bounded_blocks_total=spec.model.bounded_blocks,
        bounded_block_bytes=spec.model.bounded_block_bytes,
        max_model_len=spec.max_model_len,
        followers=tuple(m.Rank(0, device, device) for device in followers),
    )
