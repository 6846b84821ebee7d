"""A worker on a Ray node, as the launcher sees it."""

import contextlib
import re
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import msgspec
import ray
from ray._private.state import available_resources_per_node  # a developer API with no other home
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.common.config import ConfigError
from kvrelay.launch.child import Fatal
from kvrelay.launch.ray.actor import WorkerActor
from kvrelay.launch.supervised import Ending

PLACE_TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 3.0
_CHECK_S = 0.2


def free_by_node(resource: str) -> dict[str, int]:
    return {n: int(free.get(resource, 0)) for n, free in available_resources_per_node().items()}


@dataclass
class Berth:
    """What one worker needs of a node, and the node that it last had or is meant for."""

    resource: str  # "GPU" or "CPU"
    amount: int
    node: str | None
    address: str
    doubted: bool = False  # the node did not answer

    def new_actor(self) -> Any:
        on_gpu = self.resource == "GPU"
        needs = {"num_gpus": self.amount * on_gpu, "num_cpus": self.amount * (not on_gpu)}
        actor: Any = ray.remote(WorkerActor)
        return actor.options(**needs, **self._where()).remote()

    def _where(self) -> dict[str, Any]:
        if self.node is None:
            return {"scheduling_strategy": "SPREAD"}
        if self.doubted:  # Ray takes up to a minute to give a node up, and uses it until then
            room = free_by_node(self.resource)
            if any(free >= self.amount for node, free in room.items() if node != self.node):
                elsewhere = {"ray.io/node-id": f"!{self.node}"}
                return {"scheduling_strategy": "SPREAD", "label_selector": elsewhere}
        # It has the model already.
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=True)}


class _Killed(Exception):
    pass


class RemoteChild:
    """A thread relays the worker's news into the channel, and its output to ours."""

    def __init__(self, name: str, orders: bytes, berth: Berth) -> None:
        self.channel, self._relay = socket.socketpair()
        self.identity: tuple[str, int] | None = None
        self._name, self._orders, self._berth = name, orders, berth
        self._killed = threading.Event()
        self._ending = Ending(False, "was given up")
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def kill(self) -> None:
        self._killed.set()

    def wait(self) -> Ending:
        self._thread.join(2 * STOP_TIMEOUT_S)
        return self._ending

    def _run(self) -> None:
        with self._relay:
            actor = self._berth.new_actor()
            self._berth.doubted = True
            try:
                self._ending = self._keep(actor)
                self._berth.doubted = False
            except ConfigError as error:
                self._ending = Ending(False, "did not start")
                self._tell(Fatal(str(error)))
            except (RayError, _Killed) as error:
                self._berth.doubted = not isinstance(error, ActorDiedError)
                self._ending = Ending(False, f"lost its actor or its node, {self._berth.address}")
            finally:
                ray.kill(actor)

    def _keep(self, actor: Any) -> Ending:
        self._launch(actor)
        try:
            return self._follow(actor)
        except _Killed:  # its successor should find the memory free
            ending: Ending = ray.get(actor.stop.remote(), timeout=STOP_TIMEOUT_S)
            return ending

    def _launch(self, actor: Any) -> None:
        berth = self._berth
        try:
            berth.node, berth.address = self._await(actor.locate.remote(), PLACE_TIMEOUT_S)
            name = f"{self._name} on {berth.address}"
            self.identity = self._await(actor.start.remote(name, self._orders))
        except TimeoutError:
            berth.node = None
            raise ConfigError(
                f"in {PLACE_TIMEOUT_S:g} s, Ray found no node with {berth.amount} free "
                f"{berth.resource} for a worker. See `ray status`"
            ) from None
        except RayError as error:
            raise ConfigError(explain(error, berth.address)) from None

    def _follow(self, actor: Any) -> Ending:
        unfinished = unread = b""
        while True:
            output, news, ending = self._await(actor.poll.remote())
            # Whole lines, so that those of two workers do not mix.
            lines, newline, unfinished = (unfinished + output).rpartition(b"\n")
            if ending and unfinished:
                lines, newline = lines + newline + unfinished, b"\n"
            sys.stderr.write((lines + newline).decode(errors="replace"))
            *told, unread = (unread + news).split(b"\n")
            for line in told:  # a worker has only one kind of news
                error = msgspec.json.decode(line, type=Fatal).error
                self._tell(Fatal(f"on node {self._berth.address}: {error}"))
            if ending:
                return Ending(ending.clean, f"{ending.how} on {self._berth.address}")

    def _await(self, answer: Any, timeout_s: float = float("inf")) -> Any:
        deadline_s = time.monotonic() + timeout_s
        while True:
            ready, _ = ray.wait([answer], timeout=_CHECK_S)
            if self._killed.is_set():
                raise _Killed
            if ready:
                return ray.get(answer)
            if time.monotonic() > deadline_s:
                raise TimeoutError

    def _tell(self, news: Fatal) -> None:
        with contextlib.suppress(OSError):
            self._relay.sendall(msgspec.json.encode(news) + b"\n")


def explain(error: RayError, node: str) -> str:
    """One line, from the pages that Ray says about a keeper that failed."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, ConfigError):
        return f"on node {node}: {error.cause}"
    if named := re.search(r"\bip[=:] ?([\d.]+)", str(error)):  # Ray may have chosen another
        node = named[1]
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    for line in reversed(lines):
        if line.startswith(("ModuleNotFoundError", "ImportError")):
            return (
                f"kvrelay cannot be imported on node {node} ({line}). Install it on every node, "
                "in the environment that runs `ray start`"
            )
    return f"Ray could not start a worker on node {node}: {lines[-1]}"
