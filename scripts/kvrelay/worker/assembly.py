"""Plugs a runner, links and both roles into one worker."""

import os
import platform
import socket
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from kvrelay.common.config import Budget, Role, RunnerConfig, Speculation
from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.grammars import Grammars
from kvrelay.common.engine.links import Links
from kvrelay.common.engine.pacer import Pacer
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.scheduler import Scheduler
from kvrelay.common.engine.speculation.draft_cache import DraftDevice
from kvrelay.common.engine.speculation.speculator import make_speculator
from kvrelay.common.engine.worker import Handler, Worker
from kvrelay.common.parallel.followers import Followers
from kvrelay.common.parallel.lockstep import LockstepRunner
from kvrelay.common.protocol.messages import Hardware, Identity, Message
from kvrelay.decode_node.inbound import Inbound
from kvrelay.kernels.cpu.build import load_core
from kvrelay.prefill_node.outbound import Outbound
from kvrelay.settings.options import EngineOptions
from kvrelay.worker.host_cores import HostCores

if TYPE_CHECKING:
    from kvrelay.common.runner.drafter import DraftRunner
    from kvrelay.common.runner.runner import ModelRunner


def assemble_worker(
    runner: "ModelRunner",
    links: Links,
    grammars: Grammars,
    config: RunnerConfig,
    options: EngineOptions,
    budgets: Mapping[Role, Budget],
    role: Role,
    send: Callable[[Message], None],
    wake: Callable[[], None],
    followers: Followers | None = None,
    cores: HostCores | None = None,
    speculation: Speculation | None = None,
    drafter: "DraftRunner | None" = None,
) -> Worker:
    """`runner` is the leader's own, and `followers` are ready."""
    from kvrelay.kernels.cpu.executor import CpuExecutor  # building the runner has imported torch

    if cores is not None and isinstance(runner.model, CpuExecutor):
        runner.model.share_cores(cores.ledger)
        if drafter and isinstance(drafter.runner.model, CpuExecutor):
            drafter.runner.model.share_cores(cores.ledger)
    else:
        cores = None
    bounded = None
    if runner.retention:
        bounded = BoundedPool(runner.bounded_blocks, runner.retention, config.block_size)
    pacer, speculator = Pacer(time.monotonic, cores), None
    if speculation:
        device = _draft_device(drafter, options, wake) if drafter else None
        speculator = make_speculator(speculation, config.max_samples, pacer, device)
    scheduler = Scheduler(
        BlockPool(runner.num_blocks),
        config.block_size,
        budgets[role],
        config.max_rows,
        options.enable_prefix_caching,
        pacer,
        bounded,
        speculator,
    )
    steps = LockstepRunner(runner, followers) if followers else runner
    engine = Engine(scheduler, steps, grammars, options.scheduling_policy == "priority", send, wake)
    precision = runner.precision
    identity = Identity(
        model=config.model.fingerprint,
        tokenizer=config.model.tokenizer_digest,
        token_limit=config.model.token_limit,
        eos_token_ids=tuple(sorted(config.model.eos_token_ids)),
        kernels=runner.kernels,
        deterministic=config.deterministic or runner.kernels == "cpu",
        compile=config.compile,
        dtype=runner.dtype,
        quantization=config.quantization or "none",
        kv_cache_dtype=config.kv_cache_dtype,
        weights_dtype=precision.weights,
        arithmetic=precision.arithmetic,
        kv_dtype=precision.kv,
        block_size=config.block_size,
        scheduling_policy=options.scheduling_policy,
        kv_layout=runner.model.kv_layout,
    )
    hardware = Hardware(
        host=socket.gethostname(),
        pid=os.getpid(),
        device=config.device,
        device_id=runner.device_id,
        processor=_processor(config.device, runner.kernels),
        threads=cores.count if cores else config.threads,
        lends_cores=cores is not None,
        blocks_total=runner.num_blocks,
        block_bytes=links.block_bytes,
        bounded_blocks_total=runner.bounded_blocks,
        bounded_block_bytes=links.bounded_block_bytes,
        max_model_len=runner.max_model_len,
        notices=tuple(all_notices(runner, followers, drafter)),
        followers=followers.ranks if followers else (),
        speculative_method=speculation.method if speculation else "",
        max_drafts=config.max_drafts,
        drafter=drafter.config.model.name if drafter else "",
    )
    handlers: list[Handler] = [Outbound(engine, links), Inbound(engine, links)]

    def cpu_s() -> float:
        return time.process_time() + (followers.cpu_s if followers else 0.0)

    return Worker(engine, links, handlers, budgets, role, identity, hardware, cpu_s)


def all_notices(
    runner: "ModelRunner", followers: Followers | None, drafter: "DraftRunner | None"
) -> list[str]:
    sources = (runner, followers, drafter.runner if drafter else None)
    return list(dict.fromkeys(notice for one in sources if one for notice in one.notices))


def _draft_device(
    drafter: "DraftRunner", options: EngineOptions, wake: Callable[[], None]
) -> DraftDevice:
    runner, config = drafter
    return DraftDevice(
        runner=runner,
        max_rows=config.max_rows,
        max_step_tokens=config.max_step_tokens,
        block_size=config.block_size,
        retention=runner.retention,
        caching=options.enable_prefix_caching,
        wake=wake,
    )


def _processor(device: str, kernels: str) -> str:
    import torch  # building the runner has imported it

    if kernels == "cpu":
        return f"{platform.machine()} {load_core().core_instructions().decode()}"
    if device == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return torch.cuda.get_device_name(device)
