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

from kvrelay.common.errors import ConfigError
from kvrelay.launch.child import Fatal
from kvrelay.launch.ray.actor import WorkerActor
from kvrelay.launch.supervised import ExitStatus

PLACE_TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 3.0
_CHECK_S = 0.2


def free_by_node(resource: str) -> dict[str, int]:
    return {n: int(free.get(resource, 0)) for n, free in available_resources_per_node().items()}


@dataclass
class NodeRequest:
    """What one worker needs of a node, and the node that it last had or is meant for."""

    resource: str  # "GPU" or "CPU"
    amount: int
    node: str | None
    address: str
    unresponsive: bool = False  # the node did not answer

    def new_actor(self) -> Any:
        on_gpu = self.resource == "GPU"
        needs = {"num_gpus": self.amount * on_gpu, "num_cpus": self.amount * (not on_gpu)}
        actor: Any = ray.remote(WorkerActor)
        return actor.options(**needs, **self._where()).remote()

    def _where(self) -> dict[str, Any]:
        if self.node is None:
            return {"scheduling_strategy": "SPREAD"}
        if self.unresponsive:  # Ray takes up to a minute to give a node up, and uses it until then
            free = free_by_node(self.resource)
            if any(amount >= self.amount for node, amount in free.items() if node != self.node):
                other_nodes = {"ray.io/node-id": f"!{self.node}"}
                return {"scheduling_strategy": "SPREAD", "label_selector": other_nodes}
        # The last node has the model already.
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=True)}


class _Killed(Exception):
    pass


class RemoteChild:
    """A thread relays the worker's events into the channel, and its output to ours."""

    def __init__(self, name: str, spec_json: bytes, request: NodeRequest) -> None:
        self.channel, self._relay = socket.socketpair()
        self.identity: tuple[str, int] | None = None
        self._name, self._spec_json, self._request = name, spec_json, request
        self._killed = threading.Event()
        self._exit_status = ExitStatus(False, "was given up")
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def kill(self) -> None:
        self._killed.set()

    def wait(self) -> ExitStatus:
        self._thread.join(2 * STOP_TIMEOUT_S)
        return self._exit_status

    def _run(self) -> None:
        with self._relay:
            actor = self._request.new_actor()
            self._request.unresponsive = True
            try:
                self._exit_status = self._supervise(actor)
                self._request.unresponsive = False
            except ConfigError as error:
                self._exit_status = ExitStatus(False, "did not start")
                self._send(Fatal(str(error)))
            except (RayError, _Killed) as error:
                self._request.unresponsive = not isinstance(error, ActorDiedError)
                self._exit_status = ExitStatus(
                    False, f"lost its actor or its node, {self._request.address}"
                )
            finally:
                ray.kill(actor)

    def _supervise(self, actor: Any) -> ExitStatus:
        self._launch(actor)
        try:
            return self._relay_until_exit(actor)
        except _Killed:  # its successor should find the memory free
            exit_status: ExitStatus = ray.get(actor.stop.remote(), timeout=STOP_TIMEOUT_S)
            return exit_status

    def _launch(self, actor: Any) -> None:
        request = self._request
        try:
            request.node, request.address = self._await(actor.locate.remote(), PLACE_TIMEOUT_S)
            name = f"{self._name} on {request.address}"
            self.identity = self._await(actor.start.remote(name, self._spec_json))
        except TimeoutError:
            request.node = None
            raise ConfigError(
                f"in {PLACE_TIMEOUT_S:g} s, Ray found no node with {request.amount} free "
                f"{request.resource} for a worker. See `ray status`"
            ) from None
        except RayError as error:
            raise ConfigError(explain(error, request.address)) from None

    def _relay_until_exit(self, actor: Any) -> ExitStatus:
        unfinished = unread = b""
        while True:
            output, events, exit_status = self._await(actor.poll.remote())
            # Whole lines, so that those of two workers do not mix.
            lines, newline, unfinished = (unfinished + output).rpartition(b"\n")
            if exit_status and unfinished:
                lines, newline = lines + newline + unfinished, b"\n"
            sys.stderr.write((lines + newline).decode(errors="replace"))
            *event_lines, unread = (unread + events).split(b"\n")
            for line in event_lines:  # a worker sends no event but Fatal
                error = msgspec.json.decode(line, type=Fatal).error
                self._send(Fatal(f"on node {self._request.address}: {error}"))
            if exit_status:
                return ExitStatus(
                    exit_status.clean, f"{exit_status.how} on {self._request.address}"
                )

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

    def _send(self, event: Fatal) -> None:
        with contextlib.suppress(OSError):
            self._relay.sendall(msgspec.json.encode(event) + b"\n")


def explain(error: RayError, node: str) -> str:
    """Condenses Ray's long report of a failed actor to one line."""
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
