"""A cluster of one colocated worker inside the caller's process, with no server."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

from kvrelay.common.config import ClusterConfig, ModelInfo, Speculation
from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.models.partition import check_parallel_size
from kvrelay.common.parallel.followers import Followers
from kvrelay.common.parallel.messages import Setup
from kvrelay.common.parallel.ranks import group_reserve_bytes
from kvrelay.common.protocol import messages as m
from kvrelay.common.runner.drafter import DraftRunner
from kvrelay.common.runner.runner import Graphs, ModelRunner
from kvrelay.common.transfer.rank_links import whole_block_bytes
from kvrelay.common.transfer.worker_links import WorkerLinks
from kvrelay.proxy.backend import Delta, Prompt
from kvrelay.proxy.cluster.cluster import Cluster, Observer
from kvrelay.proxy.cluster.generation import ClusterGeneration
from kvrelay.settings import configs
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import place_workers
from kvrelay.settings.speculation import find_speculation
from kvrelay.worker.assembly import all_notices, assemble_worker
from kvrelay.worker.leader import FOLLOWER_MODULE
from kvrelay.worker.rank import build_leader

_ABORT_S = 10.0


class InProcessRun:
    """A generation whose `read` runs the engine until there is something to return."""

    def __init__(self, generation: ClusterGeneration, work: Callable[[], None]) -> None:
        self.reports = generation.reports
        self.stop = generation.stop
        self.close = generation.close
        self._generation = generation
        self._work = work

    def read(self) -> list[Delta]:
        while (deltas := self._generation.take()) is None:
            self._work()
        return deltas


class InProcessEngine:
    """A colocated worker and the proxy's cluster logic, run by one calling thread at a time."""

    def __init__(self, model: ModelInfo, options: EngineOptions) -> None:
        size = configs.parallel_size(options, WorkerOptions(), "colocated")
        check_parallel_size(model.spec, size, "tensor_parallel_size")
        (place,) = place_workers(1, options.device, None, [size])
        configs.check_engine(options, WorkerOptions(), place.on_gpu)
        budgets = configs.budgets(options, WorkerOptions(target_gap_ms=0), place.on_gpu)
        config = configs.runner_config(
            model, options, place, [budgets["colocated"]], group_reserve_bytes(place.devices)
        )
        setup = Setup(config, place.devices, "127.0.0.1")
        speculation = find_speculation(options, model)
        self._followers = Followers(FOLLOWER_MODULE, size - 1)
        self._runner, self._drafter = _start_ranks(self._followers, setup, speculation)
        self._end_ranks = weakref.finalize(self, _end_ranks, self._followers, self._runner.graphs)
        self._grammars = Grammars(model)
        self._calls: deque[Callable[[], None]] = deque()
        self._woken = threading.Event()
        self._cluster = Cluster(
            ClusterConfig(model=model), self._post, time.monotonic, self._calls.append, Observer()
        )
        # A colocated worker is never asked to open a link.
        block_bytes = whole_block_bytes(self._runner.model, config)
        links = WorkerLinks(model.spec, [], *block_bytes, lambda _: None)
        self._worker = assemble_worker(
            self._runner, links, self._grammars, config, options, budgets, "colocated",
            self._send, self._woken.set, self._followers, None, speculation, self._drafter,
        )  # fmt: skip
        self._worker.join()
        self._deliver()
        self.max_model_len = self._runner.max_model_len
        self.honours_priority = options.scheduling_policy == "priority"
        self.notices = all_notices(self._runner, self._followers, self._drafter)

    @property
    def stats(self) -> m.Stats:
        return self._worker.stats()

    def run(self, prompts: list[Prompt]) -> InProcessRun:
        return InProcessRun(self._cluster.dispatcher.submit(prompts), self._work)

    def reset_prefix_cache(self) -> None:
        self._deliver()  # a sequence whose cancel still waited could publish blocks afterwards
        scheduler = self._worker.engine.scheduler
        for pool in scheduler.pools:
            pool.forget_prefixes()
        if scheduler.speculator:
            scheduler.speculator.drafter.forget_prefixes()

    def close(self) -> None:
        self._grammars.close()
        if self._drafter:
            self._drafter.runner.close()
        self._runner.close()
        self._end_ranks()

    def _work(self) -> None:
        self._woken.clear()
        self._deliver()
        self._worker.advance()
        if self._calls:
            self._deliver()
        else:
            wait_s = self._worker.engine.due_s - time.monotonic()
            self._woken.wait(wait_s if math.isfinite(wait_s) else None)

    def _deliver(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _post(self, peer: bytes, message: m.Message) -> bool:
        self._calls.append(partial(self._worker.handle, cast(m.ToWorker, message)))
        return True

    def _send(self, message: m.Message) -> None:
        self._calls.append(partial(self._cluster.receive, b"", cast(m.ToProxy, message)))


def _start_ranks(
    followers: Followers, setup: Setup, speculation: Speculation | None
) -> tuple[ModelRunner, DraftRunner | None]:
    try:
        followers.start()
        with followers.explaining():
            followers.set_up(setup)
            runners = build_leader(setup, followers.rendezvous, speculation)
            followers.wait_ready(setup)
    except BaseException:
        followers.close(_ABORT_S)
        raise
    return runners


def _end_ranks(followers: Followers, graphs: Graphs | None) -> None:
    if graphs:
        graphs.close()  # first: NCCL's abort waits for every graph that holds its communicator
    followers.close(_ABORT_S)
