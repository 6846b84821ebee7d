"""The main function of a worker's rank 0, which schedules for all of its ranks."""

import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, get_args

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.common.config import ModelInfo, Role, RunnerConfig, Speculation
from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.parallel.followers import Followers
from kvrelay.common.parallel.messages import RankLinkCommand, Setup
from kvrelay.common.parallel.rendezvous import RankLost
from kvrelay.common.protocol.endpoint import ClusterKeys, Endpoint
from kvrelay.common.transfer.sizes import worker_link_reserve_bytes
from kvrelay.process.imports import import_torch
from kvrelay.settings import configs
from kvrelay.settings.operation import LogOptions
from kvrelay.settings.options import EngineOptions, WorkerOptions
from kvrelay.settings.placement import Place
from kvrelay.worker.host_cores import share_cores
from kvrelay.worker.probes import Probes

if TYPE_CHECKING:
    from kvrelay.common.runner.runner import ModelRunner

log = logging.getLogger(__name__)

FOLLOWER_MODULE = "kvrelay.worker.follower"
# A starting leader reports a lost rank at its next collective, unless it is stuck or still loading.
_START_UP_GRACE_S = 15.0


class WorkerSpec(Struct, frozen=True, kw_only=True, tag=True):
    model: ModelInfo
    role: Role
    place: Place
    engine: EngineOptions
    worker: WorkerOptions
    join: str
    secret: str | None
    peers: int = 0  # the other workers at start-up
    peer_sizes: tuple[int, ...] = ()  # the peers' parallel sizes, where no flag names them
    log: LogOptions = LogOptions()
    speculation: Speculation | None = None  # what `engine.speculative_config` comes to


def link_host(options: WorkerOptions, endpoint: Endpoint, secret: str | None) -> str:
    """The address on which a worker's links listen, checked by binding it."""
    if options.link_host is None:
        if endpoint.host == "0.0.0.0":
            raise ConfigError("with workers accepted on 0.0.0.0, name this host with --link-host")
        return endpoint.own_address()
    host = Endpoint.parse(f"{options.link_host}:1", secret).host
    if host is None or host == "0.0.0.0":
        raise ConfigError("--link-host must be one address at which peers reach this host")
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except OSError as error:
            raise ConfigError(f"--link-host {options.link_host}: {error.strerror}") from None
    return host


def exit_on_sigterm() -> None:
    """Makes SIGTERM exit at once: until a worker has joined, it has nothing to drain."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def run_worker(
    spec: WorkerSpec,
    log_notices: bool,
    build: Callable[[RunnerConfig], "ModelRunner"] | None = None,
    probes: Probes | None = None,
) -> None:
    """Serve until drained. `build` stands in for the real runner of a worker with one rank."""
    exit_on_sigterm()
    followers = Followers(FOLLOWER_MODULE, len(spec.place.followers))
    followers.on_lost = lambda error: _exit_after(_START_UP_GRACE_S, error)
    with closing(followers):
        followers.start()  # before our own imports, so that theirs overlap them
        import_torch()
        try:
            with followers.explaining():
                _lead(spec, followers, log_notices, build, probes or Probes())
        except RankLost as error:
            raise ConfigError(str(error)) from None


def _lead(
    spec: WorkerSpec,
    followers: Followers,
    log_notices: bool,
    build: Callable[[RunnerConfig], "ModelRunner"] | None,
    probes: Probes,
) -> None:
    from kvrelay.common.engine.grammars import Grammars
    from kvrelay.common.engine.loop import WorkerLoop
    from kvrelay.common.transfer.nccl import configure_nccl
    from kvrelay.common.transfer.rank_links import RankLinks, whole_block_bytes
    from kvrelay.common.transfer.worker_links import WorkerLinks
    from kvrelay.worker.assembly import all_notices, assemble_worker
    from kvrelay.worker.rank import build_leader

    endpoint = Endpoint.parse(spec.join, spec.secret)
    host = link_host(spec.worker, endpoint, spec.secret)
    if spec.place.on_gpu:
        configure_nccl(host)
    budgets = configs.budgets(spec.engine, spec.worker, spec.place.on_gpu)
    config = configs.runner_config(
        spec.model, spec.engine, spec.place, list(budgets.values()), reserved_bytes(spec)
    )
    cores = None
    if spec.place.shared_cores and spec.engine.threads is None:
        cores = share_cores(spec.place.shared_cores)
        config = replace(config, shared_cores=cores.count if cores else 0)
    setup = Setup(config, spec.place.devices, host)
    followers.set_up(setup)
    if build:
        runner, drafter = build(config), None
    else:
        runner, drafter = build_leader(setup, followers.rendezvous, spec.speculation)
    grammars = Grammars(spec.model)
    grammars.vocabulary()
    followers.wait_ready(setup)
    for notice in all_notices(runner, followers, drafter) if log_notices else []:
        log.warning("%s", notice)

    keys = None if spec.secret is None else ClusterKeys.derive(spec.secret)
    loop = WorkerLoop(endpoint, keys, spec.worker.step_timeout)

    def on_rank_link_event(event: LinkEvent) -> None:
        loop.call_soon(lambda: links.rank_link_event(event))

    own = RankLinks(runner.model, config, host, on_rank_link_event)
    ranks: list[Callable[[RankLinkCommand], None]] = [own.execute]
    ranks += [partial(followers.tell, rank) for rank in range(1, config.shard.size)]
    block_bytes = whole_block_bytes(runner.model, config)
    links = WorkerLinks(spec.model.spec, ranks, *block_bytes, loop.post_link_event)
    worker = assemble_worker(
        runner, links, grammars, config, spec.engine, budgets, spec.role,
        loop.send, loop.wake, followers, cores, spec.speculation, drafter,
    )  # fmt: skip
    followers.on_rank_link_event = on_rank_link_event
    followers.on_lost = _exit_now
    followers.rendezvous.check()
    loop.on_welcome = partial(setattr, followers, "silence_s")
    gc.freeze()  # a full collection over torch's objects would stall every stream
    signal.signal(signal.SIGTERM, lambda *_: loop.drain())
    log.info("ready on %s; joining %s", ", ".join(spec.place.devices), endpoint.url)
    probes.loop = loop
    loop.run(worker)
    own.shutdown()


def reserved_bytes(spec: WorkerSpec) -> int:
    """The GPU memory that each rank leaves for its rank links and for its collectives."""
    from kvrelay.common.parallel.ranks import group_reserve_bytes

    if not spec.place.on_gpu:
        return 0
    model, size = spec.model.spec, len(spec.place.devices)
    named = {configs.given_parallel_size(spec.engine, spec.worker, r) for r in get_args(Role)}
    peer_sizes = {1, size, *spec.peer_sizes, *(n for n in parallel_sizes(model) if n in named)}
    links = configs.max_links(spec.worker, spec.peers)
    block_size, kv_bytes = spec.engine.block_size, configs.gpu_kv_element_bytes(model, spec.engine)
    link_bytes = worker_link_reserve_bytes(model, size, peer_sizes, block_size, kv_bytes)
    return links * link_bytes + group_reserve_bytes(spec.place.devices)


def _exit_now(error: Exception) -> None:
    """Exits from any thread: the main one may be stuck in a collective that will never end."""
    log.error("%s, so this worker exits", error)
    os._exit(1)


def _exit_after(delay_s: float, error: Exception) -> None:
    timer = threading.Timer(delay_s, _exit_now, [error])
    timer.daemon = True
    timer.start()
