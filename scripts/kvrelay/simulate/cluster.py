"""The real proxy logic and real workers, with control messages that take virtual time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvrelay.common.config import ClusterConfig
from kvrelay.common.engine.loop import HEARTBEAT_S
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.request import Token
from kvrelay.proxy.cluster.cluster import Cluster, Observer
from kvrelay.proxy.cluster.service import TICK_S
from kvrelay.simulate.cores import VirtualCores
from kvrelay.simulate.events import Events
from kvrelay.simulate.links import Wire
from kvrelay.simulate.node import Node, NodeSpec

# From the proxy to a worker and back. All of it is charged on the way to the worker: that only
# shifts the workers' clocks against the proxy's, and saves an event for every step.
ROUND_TRIP_S = 400e-6


class _Inbox:
    """A worker's messages. Those that are sent at one moment are read in one turn."""

    def __init__(self, events: Events, node: Node) -> None:
        self._events, self._node = events, node
        self._batch: list[Any] = []
        self._sent_s = -1.0

    def send(self, message: m.Message) -> None:
        if self._sent_s == self._events.now_s:
            self._batch.append(message)
        else:
            self._batch, self._sent_s = [message], self._events.now_s
            self._events.after(ROUND_TRIP_S, self._node.receive, self._batch)


class VirtualCluster:
    """Its workers have joined and its links are up once it is built."""

    def __init__(self, config: ClusterConfig, specs: list[NodeSpec]) -> None:
        self.events = events = Events()
        self.on_tokens: Callable[[list[Token]], None] = lambda tokens: None
        self.on_tick: Callable[[], None] = lambda: None
        self.context_tokens = min(spec.max_model_len for spec in specs)
        self.proxy = Cluster(config, self._post, events.clock, partial(events.after, 0), Observer())
        self.nodes: list[Node] = []
        self._inboxes: dict[bytes, _Inbox] = {}
        self._stopped = False
        wires: dict[int, Wire] = {}
        host: list[VirtualCores] = []
        for spec in specs:
            peer = spec.id.encode()
            node = Node(spec, config.model, events, wires, host, partial(self._receive, peer))
            self.nodes.append(node)
            self._inboxes[peer] = _Inbox(events, node)
            node.join()
        self._open_links()
        events.after(TICK_S, self._tick)
        for number, node in enumerate(self.nodes, 1):
            events.after(HEARTBEAT_S * number / len(specs), self._beat, node)

    def stop(self) -> None:
        """End the timers, so that the events run out once the workers are idle."""
        self._stopped = True

    def _open_links(self) -> None:
        """In rounds: the proxy would go over all the pairs of workers again for each link."""
        while not self.proxy.started:
            while self.events.run(1000):
                pass
            self.proxy.tick(0.0)

    def _tick(self) -> None:
        if not self._stopped:
            self.proxy.tick(TICK_S)
            self.on_tick()
            self.events.after(TICK_S, self._tick)

    def _beat(self, node: Node) -> None:
        if not self._stopped:
            node.send_heartbeat()
            self.events.after(HEARTBEAT_S, self._beat, node)

    def _post(self, peer: bytes, message: m.Message) -> bool:
        if isinstance(message, m.Ping) and not message.number:  # it only shows life
            self.proxy.workers.by_peer[peer].sent_serial -= 1  # so that it is not missed
        else:
            self._inboxes[peer].send(message)
        return True

    def _receive(self, peer: bytes, message: Any) -> None:
        if isinstance(message, m.Tokens):
            self.proxy.receive(peer, message)
            self.on_tokens(message.tokens)
        elif isinstance(message, m.LinkUp) and not self.proxy.started:
            links, worker = self.proxy.links, self.proxy.workers.by_peer[peer]
            links.mark_up(links.by_id[message.link], worker)
            worker.received_serial = message.serial
        else:
            self.proxy.receive(peer, message)
