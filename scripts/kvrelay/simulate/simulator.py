"""Turns a model, hardware and flags into virtual clusters, and a load on one into a `Run`."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvrelay.bench.caveats import find_warnings
from kvrelay.bench.client.target import WORKER_FACTS
from kvrelay.bench.figures import make_run
from kvrelay.bench.loads.load import Load
from kvrelay.bench.results import Limits, Run
from kvrelay.bench.shapes import ClusterShape, ParallelSizes
from kvrelay.common.config import ClusterConfig, ModelInfo, Role
from kvrelay.common.errors import ConfigError
from kvrelay.common.runner.pool_split import check_bounded_blocks
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.simulate.cluster import VirtualCluster
from kvrelay.simulate.gpus import GPUS, NamedGpu
from kvrelay.simulate.machine import Machine, WorkerModel
from kvrelay.simulate.node import NodeSpec
from kvrelay.simulate.player import Player
from kvrelay.simulate.profile import Profiled, load_profile

EVENTS_PER_TURN = 2000
MOST_BLOCKS = 1 << 24
_NO_ENGINE_FLAGS, _NO_WORKER_FLAGS = EngineOptions(), WorkerOptions()


class Simulator:
    """`hardware` is the name of a GPU, or the path of a profile."""

    def __init__(
        self,
        model: ModelInfo,
        hardware: str,
        engine: EngineOptions = _NO_ENGINE_FLAGS,
        worker: WorkerOptions = _NO_WORKER_FLAGS,
    ) -> None:
        self._model, self._engine, self._worker = model, engine, worker
        self.machine: Machine
        if gpu := GPUS.get(hardware.lower()):
            configs.check_engine(engine, worker, on_gpu=True)
            self.machine = NamedGpu(gpu, model.spec, engine, worker)
        elif os.path.exists(hardware):
            self.machine = Profiled(load_profile(Path(hardware)), model, engine, worker)
            configs.check_engine(engine, worker, self.machine.on_gpu)
        else:
            raise ConfigError(
                f"--hardware takes {', '.join(GPUS)} or a profile's path; not {hardware!r}"
            )
        configs.check_parallel_sizes(model.spec, engine, worker, configs.ROLES)
        configs.check_bounded_flag(model.spec, engine)
        if (engine.max_model_len or 0) > model.spec.max_positions:
            raise ConfigError(
                f"--max-model-len {engine.max_model_len} is past the "
                f"{model.spec.max_positions:,} positions of {model.name}"
            )

    def choose_sizes(self, load: Load, gpus: int = 0) -> ParallelSizes:
        """A size that no flag gives is the least that divides the GPUs, and has a roomy pool."""
        known, longest = self.machine.parallel_sizes(), _longest(load)
        models = {
            size: self.machine.worker(size, max(1, gpus // size), gpus or size)
            for size in known
            if not gpus % size and self.machine.on_gpu
        }
        fitting = [n for n, model in models.items() if self._pool_tokens(model) >= longest]
        roomy = [n for n in fitting if self.machine.is_roomy(models[n], n)]
        default = roomy[0] if roomy else max(fitting or models or known)
        sizes = {}
        for role in configs.ROLES:
            sizes[role] = configs.given_parallel_size(self._engine, self._worker, role) or default
            if sizes[role] not in known:
                raise ConfigError(
                    f"a tensor-parallel size of {sizes[role]} cannot be simulated on this "
                    f"hardware. Sizes that can: {', '.join(map(str, known))}"
                )
        return ParallelSizes(**sizes)

    def start(self, load: Load, shape: ClusterShape, sizes: ParallelSizes) -> "Simulation":
        """Raises ConfigError if the shape cannot serve the load."""
        specs = self._node_specs(shape, sizes)
        context = min(spec.max_model_len for spec in specs)
        if (longest := _longest(load)) > context:
            raise ConfigError(
                f"the load's longest request has {longest:,} tokens in and out, and the context "
                f"is {context:,}: lower --input-len and --output-len, or a trace's --input-scale "
                "and --output-scale"
            )
        config = ClusterConfig(
            model=self._model,
            expected=shape.counts,
            max_requests=load.requests + (load.background.chats if load.background else 0),
            kv_transport="gloo",  # only so that links open several at a time
            disaggregate="auto" if shape.auto else "always",
        )
        hardware: dict[str, Any] = {"cpu": self.machine.name, "cores": self.machine.cores}
        if self.machine.on_gpu:
            hardware = {"gpus": [self.machine.name] * shape.ranks(sizes)}
        return Simulation(VirtualCluster(config, specs), load, shape.label, hardware)

    def _node_specs(self, shape: ClusterShape, sizes: ParallelSizes) -> list[NodeSpec]:
        engine, worker, machine = self._engine, self._worker, self.machine
        if shape.chunk_tokens and shape.colocated:
            engine = replace(engine, max_num_batched_tokens=shape.chunk_tokens)
        elif shape.chunk_tokens:
            worker = replace(worker, prefill_max_num_batched_tokens=shape.chunk_tokens)
        if shape.auto:
            worker = configs.for_auto(engine, worker, machine.on_gpu)
        budgets = configs.budgets(engine, worker, machine.on_gpu)
        devices = (f"cuda:{n}" if machine.on_gpu else "cpu" for n in itertools.count())
        specs = []
        for role, count in shape.counts.items():
            size = getattr(sizes, role)
            model = machine.worker(size, sum(shape.counts.values()), shape.ranks(sizes))
            if model.link is None and not shape.colocated:
                raise ConfigError(
                    "the profile has no link's speed: take it from a disaggregated server"
                )
            num_blocks, max_model_len = self._pool(model, role, size)
            specs += [
                NodeSpec(
                    id=f"{role}-{number}",
                    role=role,
                    devices=tuple(itertools.islice(devices, size)),
                    model=model,
                    num_blocks=num_blocks,
                    max_model_len=max_model_len,
                    budgets=budgets,
                    options=engine,
                )
                for number in range(count)
            ]
        return specs

    def _pool_tokens(self, model: WorkerModel) -> int:
        """0 if the pool that the flags ask for does not fit."""
        engine = self._engine
        tokens = (engine.num_blocks or model.pool_tokens // engine.block_size) * engine.block_size
        too_large = self.machine.on_gpu and tokens > model.pool_tokens
        return 0 if too_large or tokens < (engine.max_model_len or 0) else tokens

    def _pool(self, model: WorkerModel, role: Role, size: int) -> tuple[int, int]:
        """A worker's blocks, and its context length."""
        engine, positions = self._engine, self._model.spec.max_positions
        if not (tokens := self._pool_tokens(model)):
            raise ConfigError(
                f"a {role} worker with {size} × {self.machine.name} has room for "
                f"{model.pool_tokens:,} tokens of KV beside its weights and links, which is too "
                "few. Try more GPUs, --quantization int8, or a lower --max-model-len or "
                "--num-blocks"
            )
        if max(tokens // engine.block_size, model.bounded_blocks) > MOST_BLOCKS:
            raise ConfigError(f"a pool of over {MOST_BLOCKS:,} blocks cannot be simulated")
        context = engine.max_model_len or min(positions, tokens)
        check_bounded_blocks(
            self._model.spec, engine.num_bounded_blocks, context, engine.block_size
        )
        return tokens // engine.block_size, context


class Simulation:
    """One load on one virtual cluster."""

    def __init__(
        self, cluster: VirtualCluster, load: Load, label: str, hardware: dict[str, Any]
    ) -> None:
        self.cluster = cluster
        self.player = Player(cluster, load)
        self._load, self._label, self._hardware = load, label, hardware

    def advance(self) -> bool:
        """Simulate for some milliseconds of real time, and say whether there is more to do."""
        with _without_collection():
            return self.cluster.events.run(EVENTS_PER_TURN)

    def result(self, limits: Limits) -> Run:
        proxy = self.cluster.proxy
        workers = [worker.describe() for worker in proxy.workers.all()]
        server = {
            "model": proxy.config.model.name,
            "context_tokens": self.cluster.context_tokens,
            "workers": [{fact: worker.get(fact) for fact in WORKER_FACTS} for worker in workers],
            "counters": dict(proxy.counters),
        }
        run = make_run(self.player.records, limits, self._load, self._label)
        run.warnings = find_warnings(run)
        return replace(run, simulated=True, server=server, hardware=self._hardware)


def _longest(load: Load) -> int:
    return max(conversation.context_tokens for conversation in load.conversations)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk the prompts' long lists again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
