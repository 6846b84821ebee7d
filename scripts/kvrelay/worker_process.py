"""The body of a worker process."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay import settings
from kvrelay.common.config import ConfigError, ModelInfo, Role, RunnerConfig
from kvrelay.common.protocol.endpoint import ClusterKeys, Endpoint
from kvrelay.options import EngineOptions, WorkerOptions
from kvrelay.placement import Place

if TYPE_CHECKING:
    from kvrelay.common.model.runner import ModelRunner

log = logging.getLogger(__name__)

DEFAULT_LINKS = 4


class WorkerSpec(Struct, frozen=True, kw_only=True, tag=True):
    model: ModelInfo
    role: Role
    place: Place
    engine: EngineOptions
    worker: WorkerOptions
    join: str
    secret: str | None
    peers: int = 0  # that it is known to have links with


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
    """Until a worker has joined, there is nothing to drain."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def build_real_runner(config: RunnerConfig) -> "ModelRunner":
    from kvrelay.common.model.build import build_runner
    from kvrelay.decode_node.graphs import DecodeGraphs

    return build_runner(config, DecodeGraphs)


def run_worker(
    spec: WorkerSpec,
    log_notices: bool,
    build: Callable[[RunnerConfig], "ModelRunner"] = build_real_runner,
) -> None:
    """Serve until drained."""
    exit_on_sigterm()
    from kvrelay.assembly import assemble_worker
    from kvrelay.common.engine.grammars import Grammars
    from kvrelay.common.engine.loop import WorkerLoop
    from kvrelay.common.transfer.links import PairLinks, link_reserve_bytes
    from kvrelay.common.transfer.nccl import configure_nccl

    endpoint = Endpoint.parse(spec.join, spec.secret)
    host = link_host(spec.worker, endpoint, spec.secret)
    reserved_bytes = 0
    if spec.place.on_gpu:
        configure_nccl(host)
        reserved_bytes = link_reserve_bytes(spec.worker.max_links or max(DEFAULT_LINKS, spec.peers))
    budgets = settings.budgets(spec.engine, spec.worker, spec.place.on_gpu)
    config = settings.runner_config(
        spec.model, spec.engine, spec.place, list(budgets.values()), reserved_bytes
    )
    runner = build(config)
    for notice in runner.notices if log_notices else []:
        log.warning("%s", notice)
    grammars = Grammars(spec.model)
    grammars.vocabulary()

    keys = None if spec.secret is None else ClusterKeys.derive(spec.secret)
    loop = WorkerLoop(endpoint, keys, spec.worker.step_timeout)
    links = PairLinks(runner.model, config.device, host, loop.post_link_event)
    worker = assemble_worker(
        runner, links, grammars, config, spec.engine, budgets, spec.role, loop.send, loop.wake
    )
    gc.freeze()  # a full collection over torch's objects would stall every stream
    signal.signal(signal.SIGTERM, lambda *_: loop.drain())
    log.info("ready on %s; joining %s", config.device, endpoint.url)
    loop.run(worker)
    links.shutdown()
