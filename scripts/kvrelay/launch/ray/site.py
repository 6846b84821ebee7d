"""A Ray cluster as the place for `kvrelay serve`'s workers."""

import ipaddress
import secrets
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import ray
from ray.exceptions import GetTimeoutError, RayError

from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.launch.ray.nodes import spread
from kvrelay.launch.ray.remote import (
    PLACE_TIMEOUT_S,
    NodeRequest,
    RemoteChild,
    explain,
    free_by_node,
)
from kvrelay.launch.remote_worker import RemoteWorkerSpec
from kvrelay.launch.supervised import Child
from kvrelay.process.logs import tell
from kvrelay.settings.options import EngineOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.leader import WorkerSpec

if TYPE_CHECKING:
    from kvrelay.launch.gpu_plan import GpuPlan, GpuPlanner

RELEASE_WAIT_S = 5.0  # Ray is slow to release the resources of a job that has just ended


class RayCluster:
    """The `Site` of a Ray cluster. Ray must be connected for as long as it is used."""

    def __init__(
        self, listen: str | None, secret: str | None, gpus: str | None, engine: EngineOptions
    ) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes}
        has_gpus = any(node["Resources"].get("GPU") for node in nodes)
        if not has_gpus and (engine.device == "cuda" or gpus):
            raise ConfigError("too few GPUs: no node of the Ray cluster has one. See `ray status`")
        self.on_gpu = has_gpus and engine.device != "cpu"
        self._resource = "GPU" if self.on_gpu else "CPU"
        self._totals = {n["NodeID"]: int(n["Resources"].get(self._resource, 0)) for n in nodes}
        self.gpu_count = sum(self._totals.values()) if self.on_gpu else 0
        self._threads = engine.threads or 1
        self._free_gpus: dict[str, int] = {}  # the GPUs that `--gpus all` found free
        self._requests: list[NodeRequest] = []

        self.secret: str | None = secrets.token_urlsafe(32) if secret is None else secret
        here = ray.util.get_node_ip_address()
        endpoint = Endpoint.parse(listen or f"{here}:{_free_port()}", self.secret)
        others = set(self._addresses.values()) - {here}
        if endpoint.is_local and not all(ipaddress.ip_address(a).is_loopback for a in others):
            raise ConfigError(
                f"the other nodes cannot reach {endpoint.url}: give --listen an address "
                "of this host that they can"
            )
        self.listen = endpoint.url
        self.join = endpoint.url.replace("//0.0.0.0:", f"//{here}:")

    def gpu_memory_bytes(self) -> list[int]:
        """Ray chooses a worker's GPUs, so each free one counts as the smallest."""
        self._free_gpus = {node: n for node, n in self._wait_for_free().items() if n}
        if not self._free_gpus:
            raise ConfigError("--gpus all: other jobs hold every GPU of the Ray cluster")
        requests = [
            NodeRequest("GPU", n, node, self._addresses[node])
            for node, n in self._free_gpus.items()
        ]
        sizes_bytes = []
        for request, found in zip(requests, _ask_nodes(requests, "gpu_memory_bytes"), strict=True):
            if len(found) < request.amount:
                raise ConfigError(
                    f"on node {request.address}: Ray has {request.amount} free GPU, and torch sees "
                    f"{len(found)}. See `kvrelay doctor` there"
                )
            sizes_bytes += found
        return [min(sizes_bytes)] * sum(self._free_gpus.values())

    def place_on_all_gpus(self, planner: "GpuPlanner") -> tuple["GpuPlan", list[Place]]:
        plan = planner.choose(lambda plan: spread(plan.sizes, self._free_gpus) is not None)
        tell(planner.explain(plan, name_gpus=False))
        return plan, self._place(plan.sizes, self._free_gpus)

    def place(self, sizes: Sequence[int]) -> list[Place]:
        needs = self._needs(sizes)
        if spread(needs, self._totals) is None:
            raise self._too_few(needs, "have", self._totals)
        places = self._place(sizes, self._wait_for_free(needs))
        if self.on_gpu:  # now, since this host is about to download the model
            _ask_nodes(list({one.node: one for one in self._requests}.values()), "check_driver")
        return places

    def start_worker(self, index: int, spec: WorkerSpec) -> Child:
        spec_json = msgspec.json.encode(RemoteWorkerSpec.of(spec))
        child = RemoteChild(f"worker-{index}", spec_json, self._requests[index])
        child.start()
        return child

    def _needs(self, sizes: Sequence[int]) -> list[int]:
        return [size * (1 if self.on_gpu else self._threads) for size in sizes]

    def _place(self, sizes: Sequence[int], free: dict[str, int]) -> list[Place]:
        needs = self._needs(sizes)
        if (nodes := spread(needs, free)) is None:
            raise self._too_few(needs, "have, beside other jobs,", free)
        self._requests = [
            NodeRequest(self._resource, need, node, self._addresses[node])
            for need, node in zip(needs, nodes, strict=True)
        ]
        if not self.on_gpu:
            return [Place("cpu", n, self._threads, ("cpu",) * (n - 1)) for n in sizes]
        # A worker sees only its own GPUs.
        return [Place("cuda:0", followers=tuple(f"cuda:{i}" for i in range(1, n))) for n in sizes]

    def _wait_for_free(self, needs: Sequence[int] = ()) -> dict[str, int]:
        """What each node has free, once that is everything or enough for `needs`."""
        deadline_s = time.monotonic() + RELEASE_WAIT_S
        while True:
            reported = free_by_node(self._resource)
            free = {node: reported.get(node, 0) for node in self._totals}
            enough = free == self._totals or (needs and spread(needs, free))
            if enough or time.monotonic() > deadline_s:
                return free
            time.sleep(0.2)

    def _too_few(self, needs: Sequence[int], verb: str, free: dict[str, int]) -> ConfigError:
        nodes = ", ".join(f"{free[node]} at {self._addresses[node]}" for node in free)
        return ConfigError(
            f"the workers need {' + '.join(map(str, needs))} {self._resource}, each on one node, "
            f"and the Ray cluster's nodes {verb} {nodes}. Add nodes, or ask for less"
        )


def _ask_nodes(requests: list[NodeRequest], method: str) -> list[Any]:
    """Each node's answer to a method of `WorkerActor`, from an actor that then ends."""
    actors = [request.new_actor() for request in requests]
    pending = [getattr(actor, method).remote() for actor in actors]
    answers = []
    for request, actor, answer in zip(requests, actors, pending, strict=True):
        try:
            answers.append(ray.get(answer, timeout=PLACE_TIMEOUT_S))
        except GetTimeoutError:
            raise ConfigError(f"node {request.address} did not report its GPUs") from None
        except RayError as error:
            raise ConfigError(explain(error, request.address)) from None
        ray.kill(actor)
    return answers


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port
