"""Where `kvrelay serve` puts its workers: on this host, or on a Ray cluster."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

import msgspec

from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.launch.ray.connection import connected
from kvrelay.launch.supervised import Child, LocalChild
from kvrelay.process.logs import tell
from kvrelay.settings import placement
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.leader import WorkerSpec, link_host

if TYPE_CHECKING:
    from kvrelay.launch.gpu_plan import GpuPlan, GpuPlanner


class Site(Protocol):
    """The hosts that a cluster's workers are placed and started on."""

    listen: str  # the proxy's control address
    join: str  # the same, as the workers reach it
    secret: str | None
    on_gpu: bool
    gpu_count: int  # on all hosts; 0 if the workers are on the CPU

    def gpu_memory_bytes(self) -> list[int]: ...

    def place_on_all_gpus(self, planner: "GpuPlanner") -> tuple["GpuPlan", list[Place]]:
        """Choose the workers for `--gpus all`, say why, and place them."""

    def place(self, sizes: Sequence[int]) -> list[Place]: ...

    def start_worker(self, index: int, spec: WorkerSpec) -> Child: ...


class ThisHost:
    def __init__(
        self,
        stack: ExitStack,
        listen: str | None,
        secret: str | None,
        gpus: str | None,
        engine: EngineOptions,
        worker: WorkerOptions,
    ) -> None:
        address = listen or f"ipc://{stack.enter_context(_private_folder())}/control"
        endpoint = Endpoint.parse(address, secret)
        link_host(worker, endpoint, secret)
        self.listen, self.secret = endpoint.url, secret
        self.join = endpoint.url.replace("//0.0.0.0:", "//127.0.0.1:")
        self.on_gpu = placement.wants_gpus(engine.device, gpus)
        self.gpu_count = placement.count_gpus() if self.on_gpu else 0
        self._device, self._gpus = engine.device, gpus

    def gpu_memory_bytes(self) -> list[int]:
        return placement.gpu_memory_bytes()

    def place_on_all_gpus(self, planner: "GpuPlanner") -> tuple["GpuPlan", list[Place]]:
        plan = planner.choose()
        tell(planner.explain(plan))
        gpus = ",".join(map(str, plan.gpus))
        return plan, placement.place_workers(len(plan.sizes), self._device, gpus, plan.sizes)

    def place(self, sizes: Sequence[int]) -> list[Place]:
        return placement.place_workers(len(sizes), self._device, self._gpus, sizes)

    def start_worker(self, index: int, spec: WorkerSpec) -> Child:
        return LocalChild(f"worker-{index}", msgspec.json.encode(spec))


def on_ray(
    stack: ExitStack,
    address: str | None,
    listen: str | None,
    secret: str | None,
    gpus: str | None,
    engine: EngineOptions,
    worker: WorkerOptions,
) -> Site:
    if gpus not in (None, "all"):
        raise ConfigError("Ray chooses each worker's GPUs: leave out --gpus, or use --gpus all")
    if gpus and engine.device == "cpu":
        raise ConfigError("--gpus contradicts --device cpu")
    if worker.link_host is not None:
        raise ConfigError(
            "--link-host names one host, and Ray's workers are on many. Each uses its address "
            "that faces the proxy, so choose the network with --listen"
        )
    stack.enter_context(connected(address))
    from kvrelay.launch.ray.site import RayCluster

    return RayCluster(listen, secret, gpus, engine)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    # A Unix socket's path holds about 100 bytes, and $TMPDIR can take most of them.
    parent = tempfile.gettempdir()
    return tempfile.TemporaryDirectory(
        prefix="kvrelay-", dir=parent if len(parent) < 70 else "/tmp"
    )
